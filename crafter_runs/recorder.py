"""The episode log as a Gymnasium wrapper, for training loops other than this project's."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import gymnasium as gym

from crafter_engine.settings import Settings, require, variant_shares
from crafter_runs.episodes import Tally, append_episodes, read_episodes
from crafter_runs.files import hold_lock, read_json, write_json
from crafter_runs.textures import hash_textures

SETTINGS_NAME = "env_settings.json"
LOCK_TIMEOUT = 60


def claim_log(directory: Path, settings: Settings) -> None:
    """Store `settings` beside the log, or require that they are the stored ones."""
    values = dataclasses.asdict(settings) | {"variant_probs": variant_shares(settings.variant_probs)}
    values["texture_hash"] = hash_textures(values.pop("texture_dir"))
    values = json.loads(json.dumps(values, default=lambda scalar: scalar.item()))
    path = directory / SETTINGS_NAME
    with hold_lock(directory / ".settings.lock", LOCK_TIMEOUT):
        if not path.exists():
            write_json(path, values)
        saved = read_json(path)
    differences = [f"{key}={saved.get(key)}, not {value}" for key, value in values.items() if saved.get(key) != value]
    require(not differences, f"{directory} logs episodes with {'; '.join(differences)}: use a directory per setting")


class RecordStats(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Appends each finished episode to `directory`/stats.jsonl. The environments of one run share a directory.

    A log that already has episodes is refused unless `resume` is True, so that two runs are never pooled.
    So is a log of other environment settings.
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
        claim_log(self.path.parent, env.unwrapped.batch.settings)  # type: ignore[attr-defined]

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
