"""Saves the curves so far of an unfinished run: `python benchmark/record_unfinished.py RUN_DIR`."""

import json
from pathlib import Path

import tyro
from internal import BENCHMARK_DIR
from internal.experiments import run_tool

import crafter_ood_env as ood
from crafter_ood_env import require, runs
from crafter_runs.checkpoint import read_checkpoint
from crafter_runs.config import get_code_label
from crafter_runs.episodes import compute_curve

KEY_NAMES = "script", "flags", "seed", "code"


def record_unfinished_run(run_dir: Path, /, to: Path = BENCHMARK_DIR / "unfinished.jsonl") -> None:
    """Write a line for a run up to its last checkpoint. Only the longest run of an experiment and seed is kept.

    Args:
        run_dir: the run directory; the run may still be training
        to: the file of unfinished runs, which the report does not read
    """
    config = runs.read_config(run_dir)
    require(not (run_dir / "summary.json").exists(), f"{run_dir} has finished: use benchmark/record.py")
    checkpoint = read_checkpoint(run_dir)
    state = checkpoint["state"]
    episodes = list(map(json.loads, (run_dir / "stats.jsonl").read_bytes()[: state["log_size"]].splitlines()))
    budget = config["flags"]["total_timesteps"]
    entry = {
        "status": "unfinished",
        "script": config["script"],
        "flags": config["experiment"],
        "seed": config["flags"]["seed"],
        "code": get_code_label(run_dir, config),
        "steps": state["step"],
        "budget": budget,
        "seconds": round(state["seconds"]),
        "hardware": list(dict.fromkeys(origin["hardware"] for origin in [config, *config.get("resumed_with", [])])),
        "score_so_far": ood.Tally().add(episodes).score,
        "curve": [[min(step, state["step"]), *values] for step, *values in compute_curve(episodes, budget)],
        "eval_curve": checkpoint.get("eval_curve", []),
    }
    entries = [*map(json.loads, to.read_bytes().splitlines() if to.exists() else []), entry]
    entries.sort(key=lambda item: item["steps"])
    longest_entries = {tuple(item[name] for name in KEY_NAMES): item for item in entries}
    runs.write_whole(to, "".join(json.dumps(item) + "\n" for item in longest_entries.values()).encode())
    print(f"{run_dir} is at step {state['step']:,} of {budget:,}; its curves are in {to}")


if __name__ == "__main__":
    run_tool(lambda: tyro.cli(record_unfinished_run))
