"""Interfaces for other code bases: the drop-in Env, RecordStats and keyboard play."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import crafter
import gymnasium as gym
import numpy as np
import pygame
import pytest
from internal.results import load_results
from oracle import Oracle
from stable_baselines3.common.env_util import make_vec_env

from crafter_engine import keyboard
from crafter_ood_env import CrafterEnv, CrafterVectorEnv, Env, InputError, RecordStats, Tally, read_episodes

ENV_ID = "CrafterOOD-v0"


@pytest.mark.parametrize("keywords", [{"seed": 3}, {"seed": -1, "size": 45, "reward": False, "length": 20}])
def test_recorder_writes_the_same_files_as_with_crafter(keywords, monkeypatch):
    videos = []
    monkeypatch.setattr(crafter.recorder.imageio, "mimsave", lambda _, frames: videos.append(frames))
    for name, env_type in ("actual", Env), ("expected", Oracle):
        env = crafter.Recorder(env_type(**keywords), name, video_size=(50, 50))
        rng = np.random.default_rng(0)
        for index in range(2):
            env.reset()
            while not env.step(rng.integers(env.action_space.n))[2]:
                pass
            (path,) = Path(name).glob("*.npz")  # its name has a timestamp, and can equal the next episode's
            path.rename(f"{name}-{index}.npz")
    assert Path("actual/stats.jsonl").read_bytes() == Path("expected/stats.jsonl").read_bytes()
    assert all(np.array_equal(actual, expected) for actual, expected in zip(videos[:2], videos[2:], strict=True))
    assert "length" in keywords or max(map(len, videos)) > 160  # includes the night
    for index in range(2):
        actual, expected = (np.load(f"{name}-{index}.npz") for name in ("actual", "expected"))
        assert list(actual) == list(expected)
        for key in expected:
            np.testing.assert_array_equal(actual[key], expected[key], strict=True)


def test_env_has_the_attributes_and_the_default_seed_of_crafter():
    envs = []
    for env_type in Env, crafter.Env:
        np.random.seed(0)
        envs.append(env_type((64, 64), (9, 9), (72, 72), True, None))
    for name in "observation_space", "action_space", "action_names", "reward_range", "metadata":
        assert getattr(envs[0], name) == getattr(envs[1], name)
    assert np.array_equal(envs[0].reset(), envs[1].reset())
    assert np.array_equal(envs[0].render((512, 512)), envs[1].render((512, 512)))
    assert not np.array_equal(Env(seed=0, variant_probs=0).reset(), Env(seed=0).reset())


@pytest.mark.parametrize("keywords", [{"area": (32, 32)}, {"view": 11}, {"size": (64, 84)}, {"size": 8}, {"seed": 0.5}])
def test_unsupported_env_arguments_are_refused_by_name(keywords):
    with pytest.raises(InputError, match=f"^{next(iter(keywords))} must be"):
        Env(**keywords)


@pytest.mark.parametrize("interface", ["sync", "async", "sb3"])
def test_record_stats_logs_the_episodes_of_the_native_vector_env(interface):
    wrapper = functools.partial(RecordStats, directory="logs/method/0")
    keywords = {"length": 180, "reward": False, "step_info": interface == "sync"}
    if interface == "sb3":
        envs = make_vec_env(ENV_ID, 3, seed=4, wrapper_class=wrapper, env_kwargs=keywords)
        envs.reset()
    else:
        envs = gym.make_vec(ENV_ID, 3, interface, {"autoreset_mode": "SameStep"}, [wrapper], **keywords)
        envs.reset(seed=4)
    native_envs = CrafterVectorEnv(3, "SameStep", length=180)
    native_envs.reset(seed=4)
    expected = []
    for actions in np.random.default_rng(0).integers(17, size=(400, 3)):
        envs.step(actions)
        native_envs.step(actions)
        expected += native_envs.finished.values()
    actual = read_episodes(Path("logs/method/0/stats.jsonl"))
    assert sorted(map(json.dumps, actual)) == sorted(map(json.dumps, expected))
    assert list(envs.get_attr("score")) == [Tally().add(expected).score] * 3
    envs.close()
    (result,) = load_results([Path("logs")])
    assert (result.script, result.scores["score"]) == ("method", Tally().add(expected).score)


def test_record_stats_does_not_pool_two_runs_by_default():
    for resume in False, True:
        env = RecordStats(gym.make(ENV_ID, max_episode_steps=1), "run", resume=resume)
        env.reset()
        env.step(0)
    assert env.read_tally().episodes == 2
    with pytest.raises(InputError, match="earlier run.*resume=True"):
        RecordStats(gym.make(ENV_ID), "run")
    with pytest.raises(InputError, match="single CrafterOOD-v0 environment"):
        RecordStats(gym.make_vec(ENV_ID), "other")


def test_keyboard_play_executes_key_presses_shorter_than_a_step(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    actions = []
    step = CrafterEnv.step

    def record_step(env, action):
        actions.append(action)
        for key in {1: [pygame.K_a, pygame.K_SPACE], 5: [pygame.K_6], 8: [pygame.K_ESCAPE]}.get(len(actions), []):
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
            pygame.event.post(pygame.event.Event(pygame.KEYUP, key=key))
        return step(env, action)

    monkeypatch.setattr(CrafterEnv, "step", record_step)
    keyboard.play_game(keyboard.Options(variant_probs=(0,), fps=1000))
    assert [action for action in actions if action] == [1, 5, 16]


def test_assigning_the_seed_acts_as_in_crafter():
    maps = []
    for env in crafter.Env(seed=5), Env(seed=5):
        env.reset()
        env._seed = 6
        env.reset()
        maps.append(env.step(0)[3]["semantic"])
    assert np.array_equal(*maps)
    assert (env._seed, env._episode) == (6, 2)
    with pytest.raises(ValueError, match="cannot change _length"):
        env._length = 5


@pytest.mark.parametrize(
    ("keywords", "expected"), [({}, 10_000), ({"length": 20_000}, 20_000), ({"max_episode_steps": 7}, 7)]
)
def test_gymnasium_wrappers_find_the_time_limit(keywords, expected):
    assert gym.wrappers.TimeAwareObservation(gym.make("CrafterOOD-v0", **keywords)).max_timesteps == expected
    assert gym.make_vec("CrafterOOD-v0", 2, **keywords).spec.max_episode_steps == expected


def test_edit_to_crafters_rules_after_the_import_is_refused(monkeypatch):
    envs = Env(), gym.make("CrafterOOD-v0"), gym.make_vec("CrafterOOD-v0", 2)
    monkeypatch.setitem(crafter.constants.items["health"], "max", 5)
    for function in Env, *(env.reset for env in envs):
        with pytest.raises(ValueError, match="crafter.constants.items was edited after"):
            function()


@pytest.mark.slow
def test_edit_to_crafters_rules_before_the_import_takes_effect_in_that_process_only():
    edit = "import crafter; crafter.constants.items['health'].update(max=12, initial=12)"
    source = """
import crafter, crafter_ood_env
steps = [(env.reset(), env.step(0))[1] for env in (crafter.Env(seed=0), crafter_ood_env.Env(seed=0))]
print(steps[1][3]["inventory"]["health"], (steps[0][0] == steps[1][0]).all())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": "cache"}
    outputs = [
        subprocess.check_output([sys.executable, "-c", code], env=environment) for code in (edit + source, source)
    ]
    assert outputs == [b"12 True\n", b"9 True\n"]
