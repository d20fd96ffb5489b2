"""The episode log as a Gymnasium wrapper, for training loops other than this project's."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym

from crafter_engine.settings import require
from crafter_runs.episodes import Tally, append_episodes, read_episodes


class RecordStats(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Appends each finished episode to `directory`/stats.jsonl. The environments of one run share a directory.

    A log that already has episodes is refused unless `resume` is True, so that two runs are never pooled.
    """

    def __init__(self, env: gym.Env, directory: str | os.PathLike[str], resume: bool = False) -> None:
        is_crafter = isinstance(env, gym.Env) and hasattr(env.unwrapped, "get_episode")
        require(is_crafter, f"RecordStats wraps a single CrafterOOD-v0 environment, not {type(env).__name__}")
        gym.utils.RecordConstructorArgs.__init__(self, directory=os.fspath(directory), resume=resume)
        gym.Wrapper.__init__(self, env)
        self.path = Path(directory).expanduser().resolve() / "stats.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        message = f"{self.path} has the episodes of an earlier run: use a new directory, or pass resume=True to append"
        require(resume or not self.path.stat().st_size, message)

    def step(self, action: Any) -> Any:
        transition = self.env.step(action)
        if transition[2] or transition[3]:
            append_episodes(self.path, [self.env.unwrapped.get_episode()])  # type: ignore[attr-defined]
        return transition

    def read_tally(self) -> Tally:
        return Tally().add(read_episodes(self.path, skip_partial=True))

    @property
    def score(self) -> float | None:
        """The Crafter score of all episodes in the log, from every environment that shares it; None if it is empty."""
        return self.read_tally().score

    @property
    def success_rates(self) -> dict[str, float]:
        return self.read_tally().success_rates
