"""Results from the stats.jsonl files of other code, written by crafter.Recorder or by RecordStats."""

import heapq
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from internal.experiments import BUDGET
from internal.results_file import Result, is_near_budget
from internal.settings import add_setting_flags

import crafter_ood_env as ood
from crafter_engine.settings import Settings
from crafter_ood_env import runs
from crafter_runs.episodes import compute_curve
from crafter_runs.recorder import SETTINGS_NAME

ENV_DIRECTORY = re.compile(r"env\d+")  # DreamerV3 writes LOGDIR/env0/stats.jsonl, LOGDIR/env1/stats.jsonl and so on
SEED_DIRECTORY = re.compile(r"(?:seed[-_]?)?(\d+)")


def merge_logs(paths: Sequence[Path]) -> Iterator[tuple[int, ood.Episode]]:
    """Yield each episode with the total steps at its end. Several logs are from environments that ran in parallel."""

    def add_end_steps(path: Path) -> Iterator[tuple[int, ood.Episode]]:
        step = 0
        for episode in ood.read_episodes(path):
            step += int(episode["length"])
            yield step, episode

    total_steps = 0
    for _, episode in heapq.merge(*map(add_end_steps, paths), key=lambda pair: pair[0]):
        total_steps += int(episode["length"])
        yield total_steps, episode


def read_setting(log: Path) -> tuple[str, dict[str, str]]:
    """Return the flags and the tags for the settings that RecordStats stored beside `log`."""
    path = log.with_name(SETTINGS_NAME)
    if not path.exists():
        return "", {}
    settings = runs.read_json(path)
    values = settings | {"ood_train": settings["variant_probs"], "abundance_train": settings["abundance"]}
    tags = {
        "textures": settings["texture_hash"],
        "length": settings["length"] != Settings.length and str(settings["length"]),
        "no": not settings["reward"] and "reward",
        "held": settings["held_out"] and "out",
    }
    return add_setting_flags("", values), {key: value for key, value in tags.items() if value}


def read_recorder_run(method: str, seed: str, logs: Sequence[Path], budget: int) -> Iterator[Result]:
    episodes = []
    steps = 0
    for end_step, episode in merge_logs(logs):
        if end_step > budget:
            print(f"Cut at {budget:,} steps, which --budget sets: {logs[0]}", file=sys.stderr)
            break
        episodes.append(episode)
        steps = end_step
    if not episodes:
        print(f"Left out, no episodes: {logs[0]}", file=sys.stderr)
        return
    tally = ood.Tally().add(episodes)
    budget = next((candidate for candidate in (budget, BUDGET) if is_near_budget(steps, candidate)), steps)
    flags, tags = read_setting(logs[0])
    yield Result(
        script=method,
        flags=flags,
        seed=seed,
        steps=steps,
        scores=dict.fromkeys(ood.SCORES) | {"score": tally.score},
        budget=budget,
        tags=tags,
        logs=tuple(logs),
        success_rates=tally.success_rates,
        curve=compute_curve(episodes, budget),
    )


def align_budgets(results: Iterable[Result]) -> Iterator[Result]:
    """A log omits unfinished episodes, so seeds of one short budget differ slightly in steps. Give them the largest."""
    budgets: dict[str, int] = {}
    for result in sorted(results, key=lambda result: -result.budget):
        budget = budgets.get(result.script, BUDGET)
        if BUDGET in (budget, result.budget) or budget - result.budget > max(0.02 * budget, min(3000, 0.25 * budget)):
            budget = budgets[result.script] = result.budget
        yield replace(result, budget=budget)


def name_method(directory: Path, directories: Collection[Path]) -> str:
    """Return the shortest end of `directory` that no other of `directories` has."""
    length = 1
    while any(other != directory and other.parts[-length:] == directory.parts[-length:] for other in directories):
        length += 1
    return Path(*directory.parts[-length:]).as_posix()


def read_recorder_logs(sources: Mapping[Path, Path], budget: int) -> Iterator[Result]:
    """Yield a result per run, for logs with the arguments that led to them. A run is METHOD/SEED, or METHOD."""
    logs_by_run = defaultdict(list)
    file_ids = set()
    for path in sorted(sources, key=Path.is_symlink):
        if (file_id := (path.stat().st_dev, path.stat().st_ino)) not in file_ids:
            file_ids.add(file_id)
            directory = path.parent.resolve()
            is_part = ENV_DIRECTORY.fullmatch(directory.name)
            logs_by_run[directory.parent if is_part else directory, path.name].append(path)
    method_directories = {run: run.parent if SEED_DIRECTORY.fullmatch(run.name) else run for run, _ in logs_by_run}
    distinct_directories = set(method_directories.values())
    results = []
    for (run, _), logs in logs_by_run.items():
        method = name_method(method_directories[run], distinct_directories)
        seed = match[1] if (match := SEED_DIRECTORY.fullmatch(run.name)) else run.name
        results += [replace(item, source=sources[logs[0]]) for item in read_recorder_run(method, seed, logs, budget)]
    return align_budgets(results)
