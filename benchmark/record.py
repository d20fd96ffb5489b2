"""Appends finished full runs to results.csv: `python benchmark/record.py runs`."""

from pathlib import Path

import tyro
from internal import BENCHMARK_DIR
from internal.experiments import BUDGET, run_tool
from internal.results import load_results, read_result_episodes
from internal.results_file import append_results

from crafter_runs.episodes import compute_curve
from crafter_runs.files import hold_lock

LOCK_TIMEOUT = 120


def record_runs(directories: list[Path], /, to: Path = BENCHMARK_DIR / "results.csv") -> None:
    """Append finished full runs to a results file, and their curves to the file beside it. Existing rows are unchanged.

    Args:
        directories: run directories, or directories that contain them
        to: the results file
    """
    path = to.resolve()
    found = load_results(directories)
    with hold_lock(path.with_name(f".{path.name}.lock"), LOCK_TIMEOUT):
        existing = load_results([path]) if path.exists() and path.stat().st_size else []
        known = {key for result in existing for key in (result.identity, (result.experiment, result.seed))}
        new_results = [
            result
            for result in found
            if result.budget == BUDGET
            and result.hardware
            and not {result.identity, (result.experiment, result.seed)} & known
        ]
        for result in new_results:
            result.curve = result.curve or compute_curve(read_result_episodes(result), result.budget)
        if new_results:
            append_results(path, new_results)
    print(f"Added {len(new_results)} of {len(found)} finished runs to {to}; any others are there or are not full runs")


if __name__ == "__main__":
    run_tool(lambda: tyro.cli(record_runs))
