"""The episode log and the score."""

import json

import crafter
import numpy as np
import pytest
from conftest import make_episode
from oracle import Oracle

from crafter_ood_env import ACHIEVEMENTS, CrafterVectorEnv, EpisodeLog, InputError, Tally, read_episodes
from crafter_runs.episodes import compute_curve


def test_the_score_by_hand():
    tally = Tally().add([make_episode(wake_up=3, eat_cow=1), make_episode(wake_up=1)])
    assert (tally.success_rates["wake_up"], tally.success_rates["eat_cow"]) == (100, 50)
    assert tally.score == pytest.approx((101 * 51) ** (1 / 22) - 1)
    assert Tally().add([make_episode()]).score == 0
    assert Tally().add([make_episode(**dict.fromkeys(ACHIEVEMENTS, 1))]).score == pytest.approx(100)
    assert Tally().score is None


def test_the_log_is_what_crafters_recorder_writes(tmp_path):
    recorder = crafter.Recorder(Oracle(seed=4), tmp_path / "expected", save_video=False, save_episode=False)
    envs = CrafterVectorEnv(1, "SameStep")
    log = EpisodeLog(tmp_path / "stats.jsonl")
    envs.reset(seed=4), recorder.reset()
    for action in np.random.default_rng(0).integers(17, size=600):
        envs.step([action])
        log.add(list(envs.finished.values()))
        if recorder.step(action)[2]:
            recorder.reset()
    assert log.tally.episodes >= 2
    assert log.path.read_bytes() == (tmp_path / "expected" / "stats.jsonl").read_bytes()


def test_reopened_log_is_truncated_to_its_checkpointed_size(tmp_path):
    log = EpisodeLog(tmp_path / "stats.jsonl")
    log.add([make_episode(wake_up=1)])
    size = log.sync()
    log.add([make_episode(eat_cow=1)])
    assert EpisodeLog(log.path, size).tally == Tally().add([make_episode(wake_up=1)])
    with pytest.raises(InputError, match="has lost episodes"):
        EpisodeLog(log.path, size + 1)


def test_a_log_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "stats.jsonl"
    line = json.dumps(make_episode(wake_up=1))
    path.write_bytes(f"\ufeff{line}\r\n\r\n{line}".encode())
    assert list(read_episodes(path)) == [make_episode(wake_up=1)] * 2
    path.write_text(f"{line}\n{line[:30]}")
    with pytest.raises(InputError, match="line 2"):
        list(read_episodes(path))


def test_learning_curve_by_hand():
    episodes = [make_episode(wake_up=1), make_episode() | {"reward": 1.1}, make_episode() | {"length": 25}]
    # A budget of 200 has windows of 10 steps. The episodes end at steps 5, 10 and 35.
    assert compute_curve(episodes, 200) == [[10, round(51 ** (1 / 22) - 1, 3), 0.6], [40, 0, 0.1]]
