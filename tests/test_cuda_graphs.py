"""--cuda-graphs on a CPU, under the test double in fake_cuda_graph.py."""

import functools
from dataclasses import replace

import pytest
import torch
from conftest import assert_same_training, read_checkpoint, train_briefly, use_gpu_trunk
from fake_cuda_graph import FakeGraph, patch_cuda_graphs
from test_runs import interrupt_at

import ppo_cnn
from crafter_ood_env import CrafterVectorEnv, InputError


@pytest.fixture
def enable_graphs(monkeypatch):
    """Return a function that makes a script honour --cuda-graphs on a CPU, with episodes of at most 100 steps."""

    def enable(script):
        prepare = script.prepare
        monkeypatch.setattr(script, "prepare", lambda args: replace(prepare(args), cuda_graphs=args.cuda_graphs))
        monkeypatch.setattr(script.ood, "CrafterVectorEnv", functools.partial(CrafterVectorEnv, length=100))
        use_gpu_trunk(monkeypatch)

    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # its tensors cannot be replayed
    with patch_cuda_graphs(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield enable


@pytest.mark.extended
def test_graphs_match_eager_execution_across_a_resume(script, enable_graphs, monkeypatch, tmp_path):
    enable_graphs(script)
    flags = {"cuda_graphs": True, "anneal_lr": True, "total_timesteps": 768, "checkpoint_every": 256}
    flags |= {"num_envs": 4, "num_steps": 64, "minibatch_size": 64, "abundance_train": "hard4"}
    with monkeypatch.context() as patch:
        patch.setattr(script.kernels, "wrap_cuda_graph", lambda function, _: function)
        train_briefly(script, "eager", **flags)
    lengths = [episode["length"] for episode in script.ood.read_episodes(tmp_path / "eager/stats.jsonl")]
    assert min(lengths) < 100 == max(lengths)  # deaths and time limits
    replay_count = FakeGraph.replay_count
    with interrupt_at(512, monkeypatch):
        train_briefly(script, "graphs", **flags)
    train_briefly(script, "graphs", **flags)
    assert FakeGraph.replay_count - replay_count > 3 * 64
    assert_same_training("graphs", "eager")


def test_run_resumes_with_and_without_graphs(enable_graphs):
    enable_graphs(ppo_cnn)
    for index, cuda_graphs in enumerate([True, False, True], 1):
        train_briefly(ppo_cnn, "run", cuda_graphs=cuda_graphs, anneal_lr=True, total_timesteps=512 * index)
        (group,) = read_checkpoint("run")["optimizer"]["param_groups"]
        assert (type(group["lr"]), group["capturable"]) == (float, False)
        assert group["lr"] == pytest.approx(3e-4 / (2 * index))


def test_graphs_freeze_python_scalars_and_capture_failure_names_the_flag(enable_graphs):
    args = ppo_cnn.Args(cuda_graphs=True)
    scale = [2.0]
    multiply = ppo_cnn.kernels.wrap_cuda_graph(lambda tensor: tensor * scale[0], args)
    assert multiply(torch.tensor(1.0)) == 2
    scale[0] = 3.0
    assert multiply(torch.tensor(5.0)) == 10
    with pytest.raises(InputError, match="without --cuda-graphs"):
        ppo_cnn.kernels.wrap_cuda_graph(lambda tensor: tensor.item(), args)(torch.tensor(1.0))
