"""Device, compilation, CUDA graphs and precision. Each comparison changes one of them. See benchmark/gpu.sh."""

import importlib
from dataclasses import replace

import pytest
import torch
from conftest import SMALL_MODEL_FLAGS, make_args, make_training_setup, train_briefly, use_gpu_trunk

import ppo_cnn

CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
# Bounds on the relative error of the whole gradient. With unit roundoff u, rounding alone contributes a few u. It also
# flips the sign of about a fraction u of the ReLU inputs, and each flip changes a term entirely, which adds sqrt(u).
FLOAT32_TOLERANCE = 4 * 2**-12  # u = 2**-24; a margin of 4, because a single flip exceeds the average
TF32_TOLERANCE = 2**-5.5  # u = 2**-11
BFLOAT16_TOLERANCE = 2**-4  # u = 2**-8


def compute_gradient(script, allow_tf32=False, **flags):
    """Return the metrics and the gradient of one train step, from the same weights and minibatch for all `flags`."""
    cpu_args, cpu_agent, envs, state = make_training_setup(script, num_steps=128, precision="float32")
    rollout, _ = script.collect_rollout(cpu_agent, cpu_agent, envs, state, cpu_args)
    args = script.prepare(replace(cpu_args, **flags))
    agent = script.Agent(args).to(args.device)
    agent.load_state_dict(cpu_agent.state_dict())
    fields = {name: tensor.to(args.device) for name, tensor in rollout._asdict().items() if name != "dones"}
    torch.manual_seed(0)
    batches = list(script.sample_minibatches(rollout._replace(**fields), args))
    # Prefer a minibatch in which an LSTM's state is reset.
    batch = max(batches, key=lambda batch: int(batch.dones.sum())) if hasattr(rollout, "dones") else batches[0]
    train_step = script.make_train_step(agent, torch.optim.SGD(agent.parameters(), lr=0.0), args)
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
        for _ in range(2 if args.device != "cpu" else 0):  # warm-up and capture, on other values of the same shapes
            train_step(*batch._replace(obs=batch.obs.flip(0)))
        metrics = train_step(*batch)
    gradient = torch.cat([parameter.grad.flatten() for parameter in agent.parameters()])
    return metrics.cpu(), gradient.cpu()


def assert_close(actual, expected, tolerance):
    error = float((actual[1] - expected[1]).norm() / expected[1].norm())
    print(f"relative gradient error {error:.1e}, tolerance {tolerance:.1e}")
    assert error < tolerance
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=tolerance / 10)


GPU = {"device": "cuda"}
COMPARISONS = [  # the reference's flags, the one change, and the tolerance
    pytest.param({}, {"precision": "bfloat16"}, BFLOAT16_TOLERANCE, id="cpu-bfloat16"),
    pytest.param({}, {"compile": True}, FLOAT32_TOLERANCE, id="cpu-compile", marks=pytest.mark.slow),
    pytest.param({}, GPU, FLOAT32_TOLERANCE, id="gpu", marks=CUDA),
    pytest.param(GPU, {"allow_tf32": True}, TF32_TOLERANCE, id="gpu-tf32", marks=CUDA),
    pytest.param(GPU, {"precision": "bfloat16"}, BFLOAT16_TOLERANCE, id="gpu-bfloat16", marks=CUDA),
    pytest.param(GPU, {"compile": True}, FLOAT32_TOLERANCE, id="gpu-compile", marks=CUDA),
    pytest.param(GPU, {"cuda_graphs": True}, FLOAT32_TOLERANCE, id="gpu-graph", marks=CUDA),
    pytest.param(GPU | {"cuda_graphs": True}, {"compile": True}, FLOAT32_TOLERANCE, id="gpu-graph-compile", marks=CUDA),
]


@pytest.mark.parametrize(("reference", "change", "tolerance"), COMPARISONS)
def test_gradient_matches_reference(script, reference, change, tolerance, monkeypatch):
    if change == {"compile": True}:
        use_gpu_trunk(monkeypatch)
    actual = compute_gradient(script, **reference | change)
    expected = compute_gradient(script, **reference)
    assert_close(actual, expected, tolerance)
    assert "precision" not in change or not torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("name", [pytest.param(name, marks=CUDA) for name in SMALL_MODEL_FLAGS])
def test_run_resumes_across_devices_and_cuda_graphs(name):
    script = importlib.import_module(name)
    graphs = {"device": "cuda", "cuda_graphs": True}
    for index, flags in enumerate([graphs, {"device": "cpu"}, graphs, {"device": "cuda"}], 1):
        summary = train_briefly(script, "run", total_timesteps=512 * index, anneal_lr=True, compile=False, **flags)
        assert summary["steps"] == 512 * index
        optimizer = torch.load("run/checkpoint.pt", weights_only=True)["optimizer"]
        assert optimizer["param_groups"][0]["lr"] == pytest.approx(script.Args.learning_rate / (2 * index))
        assert optimizer["state"][0]["step"] == 4 * index


@pytest.mark.parametrize(
    ("device", "flag", "expected"),
    [("cuda:0", None, True), ("cuda:0", False, False), ("cpu", None, False), ("cpu", True, True)],
)
def test_compilation_is_the_default_only_on_a_gpu(script, monkeypatch, device, flag, expected):
    monkeypatch.setattr("crafter_runs.hardware.select_device", lambda _: device)
    monkeypatch.setattr(script.runs, "require_memory", lambda *_: None, raising=False)
    args = script.prepare(make_args(script, compile=flag, cuda_graphs=True))
    assert (args.compile, args.cuda_graphs) == (expected, device != "cpu")


def test_compilation_happens_once_and_is_announced(monkeypatch, capsys):
    """Traces as --compile does, but generates no code."""
    graphs = []
    original_compile = torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: original_compile(function, backend=record_graph))
    torch.compiler.reset()
    train_briefly(ppo_cnn, "run", compile=True)
    assert len(graphs) == 2  # the policy and the loss, without graph breaks
    assert not any("to_dense" in graph.code for graph in graphs)  # torch 2.11 drops its gradient when compiling
    assert "Compiling with torch.compile" in capsys.readouterr().err


def test_checkpoint_with_cuda_tensors_opens_on_a_cpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        train_briefly(ppo_cnn, "run")
    assert b"cuda:7" in (tmp_path / "run/checkpoint.pt").read_bytes()
    assert train_briefly(ppo_cnn, "run", total_timesteps=1280)["steps"] == 1280
