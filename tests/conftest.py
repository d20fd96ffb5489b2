import importlib
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch

from crafter_ood_env import ACHIEVEMENTS, CrafterEnv, CrafterVectorEnv
from crafter_runs.flags import format_flag

ROOT = Path(__file__).parent.parent
SMALL_TRUNK_FLAGS = {"conv_layers": 1, "conv_channels": 2, "image_size": 36}
SMALL_MODEL_FLAGS = {
    "ppo_cnn": {"image_size": 36},
    "ppo_spcnn": SMALL_TRUNK_FLAGS | {"image_size": 18},
    "ppo_lstm": {"image_size": 36},
    "ppo_sa": SMALL_TRUNK_FLAGS,
    "ppo_ca": SMALL_TRUNK_FLAGS,
    "ppo_tile": {},
}
SHORT_RUN_FLAGS = {"num_envs": 4, "num_steps": 64, "minibatch_size": 128, "update_epochs": 1, "total_timesteps": 1024}
SHORT_RUN_FLAGS |= {"eval_every": 512, "eval_episodes": 2, "final_episodes": 2, "device": "cpu", "threads": 1}
NO_EVALUATION_FLAGS = {"eval_every": 0, "final_episodes": 0}


def pytest_configure():
    """Give each worker and subprocess one thread: idle ones would spin on the other worker's core."""
    os.environ["OMP_NUM_THREADS"] = "1"


def make_args(script, **flags):
    """Return `Args` for a run that takes about a second. A user's copy gets the model flags of ppo_cnn.py."""
    model_flags = SMALL_MODEL_FLAGS.get(script.SCRIPT.stem, SMALL_MODEL_FLAGS["ppo_cnn"])
    if "run_dir" in flags:
        flags["run_dir"] = str(flags["run_dir"])
    return script.Args(**{**SHORT_RUN_FLAGS, **model_flags, **flags})


def train_briefly(script, run_dir, **flags):
    return script.train_agent(make_args(script, run_dir=run_dir, **NO_EVALUATION_FLAGS | flags))


def build_argv(**flags):
    """Return `make_args` for ppo_cnn.py as a command line."""
    flags = SHORT_RUN_FLAGS | SMALL_MODEL_FLAGS["ppo_cnn"] | flags
    return [token for key, value in flags.items() for token in shlex.split(format_flag(key, value))]


def make_training_setup(script, envs=None, **flags):
    args = script.prepare(make_args(script, **flags))
    envs = envs or script.make_envs(args, args.num_envs)
    return args, script.Agent(args).to(args.device), envs, script.State(torch.from_numpy(envs.reset(seed=0)[0]))


def run_update(script, agent, optimizer, rollout, args):
    train_step = script.make_train_step(agent, optimizer, args)
    return script.update_agent(train_step, script.sample_minibatches(rollout, args))


def use_gpu_trunk(monkeypatch):
    """Make convolutions take their GPU path on a CPU."""
    monkeypatch.setattr("crafter_kernels.convolution.needs_alignment", lambda _: True)


def copy_script(path, *replacements, source="ppo_cnn.py"):
    """Write a copy of a script in which each (old, new) pair of `replacements` is applied."""
    text = (ROOT / source).read_text(encoding="utf-8")
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path).resolve()


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def read_checkpoint(run_dir):
    return torch.load(Path(run_dir) / "checkpoint.pt", weights_only=True)


def assert_same_training(actual_dir, expected_dir):
    assert Path(actual_dir, "stats.jsonl").read_bytes() == Path(expected_dir, "stats.jsonl").read_bytes() != b""
    actual_weights = read_checkpoint(actual_dir)["agent"]
    torch.testing.assert_close(actual_weights, read_checkpoint(expected_dir)["agent"], atol=0, rtol=0)


def make_episode(**counts):
    return {"length": 5, "reward": 0.1} | {f"achievement_{name}": counts.get(name, 0) for name in ACHIEVEMENTS}


@pytest.fixture
def run_main(monkeypatch):
    def run(script, *argv):
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", [str(script.SCRIPT), *map(str, argv)])
        script.main()

    return run


@pytest.fixture(params=list(SMALL_MODEL_FLAGS))
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")


@pytest.fixture(autouse=True, scope="session")
def compile_engine():
    torch.set_num_threads(1)
    CrafterEnv().reset()


@pytest.fixture
def shorten_evaluations(monkeypatch):
    """End evaluation episodes after 25 steps."""

    def make_envs(**keywords):
        return CrafterVectorEnv(**keywords, **{"length": 25} if keywords["held_out"] else {})

    monkeypatch.setattr("crafter_ood_env.CrafterVectorEnv", make_envs)
