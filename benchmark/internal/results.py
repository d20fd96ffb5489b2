"""One result per finished run, from run directories, crafter.Recorder's logs and CSV files like results.csv."""

import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from internal.experiments import BUDGET, Experiment, parse_shipped_args
from internal.recorder_logs import merge_logs, read_recorder_logs
from internal.results_file import Result, read_results_file
from internal.settings import add_setting_flags

import crafter_ood_env as ood
from crafter_ood_env import InputError, require, runs
from crafter_runs.config import get_code_label
from crafter_runs.episodes import read_summary
from crafter_runs.files import list_archived_budgets
from crafter_runs.flags import format_experiment
from crafter_runs.releases import VERSIONS, describe_code, is_shipped_name


def read_result_episodes(result: Result) -> list[ood.Episode]:
    """An extended run's log goes on past its earlier results, so it is cut at the result's episode count."""
    pairs = itertools.takewhile(lambda pair: pair[0] <= result.budget, merge_logs(result.logs))
    return [episode for _, episode in itertools.islice(pairs, result.episode_count)]


def read_run_directory(directory: Path) -> Iterator[Result]:
    """Yield a result for each budget at which the run has finished."""
    config = runs.read_config(directory)
    flags = config["flags"]
    archived_budgets = list_archived_budgets(directory)
    summary_paths = {budget: directory / f"summary-{budget}.json" for budget in archived_budgets}
    if (directory / "summary.json").exists():
        summary_paths[flags["total_timesteps"]] = directory / "summary.json"
    else:
        print(f"Left out, not finished: {directory} ({flags['total_timesteps']:,} steps)", file=sys.stderr)
    has_code = "code_hash" in config or (directory / config["script"]).exists()
    code = get_code_label(directory, config) if has_code else "unknown"
    origins = [config, *config.get("resumed_with", [])]
    for budget, path in summary_paths.items():
        summary = read_summary(path)
        tags = {"code": code, "textures": config.get("texture_hash") or ""}
        # An extension equals an unbroken run only if no schedule depends on the budget, as in a user's script it may.
        if code not in VERSIONS or flags.get("anneal_lr"):
            earlier_budgets = sorted({*config.get("extended_from", []), *archived_budgets})
            tags["extended-from"] = "+".join(str(earlier) for earlier in earlier_budgets if earlier < budget)
        yield Result(
            script=config["script"],
            flags=config["experiment"] if code in VERSIONS else add_setting_flags(config["experiment"], flags),
            seed=str(flags["seed"]),
            steps=summary["steps"],
            scores={name: summary[name] for name in ood.SCORES},
            budget=budget if budget == BUDGET else summary["steps"],
            tags={key: value for key, value in tags.items() if value},
            seconds=f"{summary['seconds']:.0f}",
            hardware=" + ".join(dict.fromkeys(origin["hardware"] for origin in origins)),
            commit=" + ".join(dict.fromkeys(origin["commit"] for origin in origins if origin["commit"])),
            logs=tuple(filter(Path.exists, [directory / "stats.jsonl"])),
            episode_count=summary["episodes"],
            success_rates=summary["success_rates"],
            curve=summary.get("curve", []),
            eval_curve=summary.get("eval_curve", []),
        )


def is_run_directory(directory: Path) -> bool:
    config = runs.read_json(directory / "config.json")
    return isinstance(config, dict) and {"format", "script"} <= config.keys()


def find_sources(path: Path) -> Iterator[Result | Path]:
    """Yield the results of run directories and of CSV files, and the paths of other code's logs."""
    require(path.exists(), f"{path} does not exist")
    if path.is_file() and path.name != "stats.jsonl":
        yield from [path] if path.suffix.lower() == ".jsonl" else read_results_file(path)
        return
    visited_directories = set()
    for name, subdirectories, files in os.walk(path if path.is_dir() else path.parent, followlinks=True):
        directory = Path(name)
        is_visited = directory.resolve() in visited_directories
        visited_directories.add(directory.resolve())
        is_run = "config.json" in files and is_run_directory(directory)
        subdirectories[:] = [] if is_run or is_visited or path.is_file() else sorted(subdirectories)
        if is_run and not is_visited:
            yield from read_run_directory(directory)
        elif "stats.jsonl" in files and not is_visited:
            yield directory / "stats.jsonl"


def normalize_flags(result: Result) -> Result:
    """Give a shipped script's row the canonical flags: `--ood-train 1.0` is the default experiment."""
    if result.logs or not is_shipped_name(result.script) or result.tags.get("code") not in VERSIONS:
        return result
    try:
        args = parse_shipped_args(result.script, result.flags)
        is_full = result.steps == BUDGET // args.batch_size * args.batch_size
        # The flags of an earlier algorithm are relative to that release's defaults.
        flags = result.flags if describe_code(result.script, result.tags["code"]) else format_experiment(args)
        return replace(result, flags=flags, budget=BUDGET if is_full else result.budget)
    except (InputError, ValueError, ZeroDivisionError):  # flags that the script rejects keep the row apart
        return result


def load_results(paths: Iterable[Path], budget: int = BUDGET) -> list[Result]:
    """Return each seed of each experiment once. A run directory takes precedence over its row in a CSV file.

    The logs of other code are cut at `budget` steps.
    """
    items = [(item, path) for path in paths for item in find_sources(path)]
    found = [normalize_flags(replace(item, source=path)) for item, path in items if isinstance(item, Result)]
    found += read_recorder_logs({item: path for item, path in items if isinstance(item, Path)}, budget)
    results: dict[tuple[Experiment, str], Result] = {}
    log_identities = {result.identity for result in found if result.logs}
    for result in sorted(found, key=lambda result: not result.logs):
        if result.logs or result.identity not in log_identities:
            kept = results.setdefault((result.experiment, result.seed), result)
            if kept.identity != result.identity:
                name = result.logs[0].parent if result.logs else f"{result.script} {result.flags}"
                print(f"Left out, a second run of seed {result.seed}: {name}", file=sys.stderr)
    return list(results.values())


def group_by_experiment(results: Iterable[Result]) -> dict[Experiment, list[Result]]:
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: (len(result.seed), result.seed)):
        groups[result.experiment].append(result)
    return dict(sorted(groups.items()))
