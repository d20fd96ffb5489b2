"""load_policy."""

import itertools
import threading

import numpy as np
import pytest
import torch
from conftest import copy_script, train_briefly

import ppo_cnn
from crafter_ood_env import CrafterVectorEnv, InputError, load_policy
from crafter_runs.importing import import_script


def test_select_actions_gives_the_actions_that_evaluation_executes(script):
    train_briefly(script, "run", total_timesteps=256)
    rng_state = torch.get_rng_state()
    policy = load_policy("run", "cpu")
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.nn.init.normal_(policy.agent.actor.weight)  # makes the actions depend on the frames and the memory
    envs = CrafterVectorEnv(3, "SameStep", image_size=policy.args.image_size, length=15)
    expected = []
    envs.step = lambda actions: expected.append(actions.copy()) or CrafterVectorEnv.step(envs, actions)
    torch.manual_seed(0)
    list(itertools.islice(script.play(policy.agent, envs, 5, torch.ones(3, dtype=torch.bool), "cpu"), 41))
    del envs.step
    torch.manual_seed(0)
    frames, _ = envs.reset(seed=5)
    episode_starts = np.ones(3, bool)
    rewards = np.zeros(3)
    for expected_actions in expected:
        actions = policy.select_actions(frames, episode_starts, rewards)
        assert actions.dtype == np.int64 and actions.tolist() == expected_actions.tolist()
        frames, rewards, terminated, truncated, _ = envs.step(actions)
        episode_starts = terminated | truncated
    assert len(expected) == 40 and torch.is_grad_enabled()


def test_invalid_inputs_are_named_and_the_thread_ends_with_the_policy():
    train_briefly(ppo_cnn, "run", total_timesteps=256)
    policy = load_policy("run", "cpu")
    frames = np.zeros((2, 36, 36, 3), np.uint8)
    policy.select_actions(frames, [True, True])
    for inputs, message in [
        ((frames[0], [True]), r"shape \(N, 36, 36, 3\)"),
        ((frames / 255, [True, True]), "must be uint8"),
        ((frames, [True]), "episode_starts must have shape"),
        ((frames[:1], [False]), "batch size changed"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.select_actions(*inputs)
    assert policy.select_actions(frames[:1], [True]).shape == (1,)
    thread = policy.proxy.thread
    del policy
    assert thread not in threading.enumerate()


def test_script_that_needs_rewards_gets_a_clear_error_without_them():
    edit = (
        "*_ = envs.step(actions.numpy())",
        "rewards, *_ = envs.step(actions.numpy())\n        rewards[0]",
    )
    train_briefly(import_script(copy_script("my_ppo.py", edit)), "run", total_timesteps=256)
    policy = load_policy("run", "cpu")
    frames = np.zeros((1, 36, 36, 3), np.uint8)
    policy.select_actions(frames, [True])
    policy.select_actions(frames, [False], [0.0])
    with pytest.raises(InputError, match="reads rewards"):
        policy.select_actions(frames, [False])
