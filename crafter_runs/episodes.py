"""The episode log, the Crafter score, the learning curve and the run summary."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crafter_engine.data import ACHIEVEMENTS, EPISODE_KEYS, Episode
from crafter_engine.settings import InputError, require
from crafter_runs.files import check_types, read_json

SCORES = {
    "score": "all training episodes: the Crafter score",
    "eval_score": "the evaluations held during training, in the evaluation setting",
    "final_score": "the last policy, in the training setting",
    "final_eval_score": "the last policy, in the evaluation setting",
}
CURVE_POINT_COUNT = 20


@dataclasses.dataclass
class Tally:
    """The number of episodes, and the number of them in which each achievement was unlocked."""

    episodes: int = 0
    successes: list[int] = dataclasses.field(default_factory=lambda: [0] * len(ACHIEVEMENTS))

    def add(self, episodes: Iterable[Episode]) -> "Tally":
        for episode in episodes:
            self.episodes += 1
            self.successes = [n + (episode[key] > 0) for n, key in zip(self.successes, EPISODE_KEYS, strict=True)]
        return self

    @property
    def success_rates(self) -> dict[str, float]:
        """In percent; empty before the first episode."""
        if not self.episodes:
            return {}
        return {name: 100 * count / self.episodes for name, count in zip(ACHIEVEMENTS, self.successes, strict=True)}

    @property
    def score(self) -> float | None:
        """Crafter's score: exp(mean(ln(1 + success rate))) - 1."""
        return float(np.expm1(np.log1p([*self.success_rates.values()]).mean())) if self.episodes else None


def read_episodes(path: Path, skip_partial: bool = False) -> Iterator[Episode]:
    """Yield the episodes of a stats.jsonl. `skip_partial` ignores a last line that is still being written."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip() and (line.endswith("\n") or not skip_partial):
                    episode = json.loads(line)
                    yield {key: episode[key] + 0 for key in ("length", "reward", *EPISODE_KEYS)}
            except (ValueError, KeyError, TypeError):
                message = f"line {line_number} of {path} is not an episode in crafter.Recorder's format"
                raise InputError(message) from None


def append_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    """Append with one write call, so that lines from several processes do not interleave."""
    with path.open("ab") as file:
        file.write("".join(json.dumps(episode) + "\n" for episode in episodes).encode())


class EpisodeLog:
    """A stats.jsonl and its tally. Opening truncates the file to `size`, its size at the last checkpoint."""

    def __init__(self, path: Path, size: int = 0) -> None:
        path.touch()
        require(path.stat().st_size >= size, f"{path} has lost episodes: it had {size:,} bytes at the last checkpoint")
        os.truncate(path, size)
        self.path = path
        self.tally = Tally().add(read_episodes(path))

    def add(self, episodes: Sequence[Episode]) -> None:
        append_episodes(self.path, episodes)
        self.tally.add(episodes)

    def sync(self) -> int:
        """Flush the file to disk, and return its size."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()


def compute_curve(episodes: Iterable[Episode], budget: int) -> list[list[float]]:
    """Split `budget` into equal windows, and return [end step, score, mean return] for each that has episodes."""
    windows = defaultdict(list)
    step = 0
    for episode in episodes:
        step += int(episode["length"])
        windows[-(-step * CURVE_POINT_COUNT // budget)].append(episode)
    return [
        [
            index * budget // CURVE_POINT_COUNT,
            round(Tally().add(window).score or 0.0, 3),
            round(sum(episode["reward"] for episode in window) / len(window), 3),
        ]
        for index, window in windows.items()
    ]


def scalars(latest: Sequence[Episode], tally: Tally, prefix: str = "") -> dict[str, Any]:
    """Return TensorBoard scalars: the mean return and length of `latest`, and the score and rates of `tally`."""
    if not latest:
        return {}
    reward, length = np.mean([(episode["reward"], episode["length"]) for episode in latest], axis=0)
    charts = {"episodic_return": reward, "episodic_length": length, "score": tally.score}
    rates = {f"{prefix}success_rates/{name}": rate for name, rate in tally.success_rates.items()}
    return {f"charts/{prefix}{name}": value for name, value in charts.items()} | rates


def summarize(**tallies: Tally) -> dict[str, Any]:
    """For `eval_score=tally`, return `eval_score`, `eval_episodes` and `eval_success_rates`; likewise for SCORES."""
    fields = "score", "episodes", "success_rates"
    return {name.replace("score", field): getattr(tally, field) for field in fields for name, tally in tallies.items()}


def read_summary(path: Path) -> dict[str, Any]:
    summary = read_json(path)
    check_types(path, summary, {"steps": int, "seconds": int | float})
    for name in SCORES:
        rates_key = name.replace("score", "success_rates")
        check_types(path, summary, {name: int | float | None, name.replace("score", "episodes"): int, rates_key: dict})
        if summary[rates_key]:
            check_types(path, summary[rates_key], dict.fromkeys(ACHIEVEMENTS, int | float))
    return summary


def score_table(summary: dict[str, Any]) -> str:
    """Format a summary: its success rates, with a column for each score, and then the scores."""
    names = [name for name in SCORES if name in summary]
    columns = [summary[name.replace("score", "success_rates")] for name in names]
    lines = [f"{'Success rate, %':<20}" + "".join(f"{name:>18}" for name in names)]
    for key in ACHIEVEMENTS:
        cells = (f"{rates[key]:.1f}" if rates else "-" for rates in columns)
        lines.append(f"{key.replace('_', ' '):<20}" + "".join(f"{cell:>18}" for cell in cells))
    lines.append("")
    for name in names:
        episode_count = summary[name.replace("score", "episodes")]
        value = f"{summary[name]:.2f}" if episode_count else "-"
        lines.append(f"{name:<18}{value:>6}   {SCORES[name]} ({episode_count:,} episodes)")
    return "\n".join(lines)
