"""Writes a comparison, the paper's tables and figures from results: `python benchmark/report.py runs`."""

import itertools
import json
import os
import re
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro
from internal import BENCHMARK_DIR, comparison, figures, formats, tables
from internal.comparison import Method
from internal.experiments import BUDGET, run_tool
from internal.results import group_by_experiment, load_results, read_result_episodes
from internal.results_file import Result
from internal.settings import is_setting
from matplotlib.figure import Figure

from crafter_engine.data import EPISODE_KEYS
from crafter_ood_env import require, runs
from crafter_runs.episodes import compute_curve
from crafter_runs.limits import limit_core_count

PROJECT_RESULTS = BENCHMARK_DIR / "results.csv"
TABLES_SECTION = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- /tables -->)", re.DOTALL)
MANIFEST = ".report-files.json"  # lists the files of the last report, so that the next one deletes only those


@dataclass
class Options:
    """Write tables (Markdown, LaTeX, CSV), figures (PNG, PDF) and Crafter's scoreboard JSON, and print the tables."""

    sources: tyro.conf.Positional[tuple[Path, ...]] = (PROJECT_RESULTS,)
    """directories of runs, stats.jsonl files of crafter.Recorder, and files like results.csv"""
    out: Path = Path("report")
    """output directory"""
    update: Path | None = None
    """Markdown file in which to replace the text between <!-- tables --> and <!-- /tables -->"""
    baseline: str | None = None
    """method that the others are compared with: a label, or an agent or script with flags; by default cnn"""
    labels: tuple[str, ...] = ()
    """new labels, as in --labels 'my_rnd.py --rnd-coef 0.5=RND' cnn=PPO"""
    score: Literal["score", "eval_score", "final_score", "final_eval_score"] = "score"
    """score to compare"""
    budget: runs.Steps = BUDGET
    """steps at which the stats.jsonl files of other code are cut"""


def process_logs(result: Result, scoreboard_header: dict[str, str] | None) -> tuple[list[list[float]], str]:
    """Return the result's learning curve and, given its header, its entry for Crafter's scoreboard."""
    episodes = read_result_episodes(result)
    entry: dict[str, Any] = {}
    if scoreboard_header:
        entry = scoreboard_header | {"xs": list(itertools.accumulate(episode["length"] for episode in episodes))}
        entry |= {key: [episode[key] for episode in episodes] for key in ("length", "reward", *EPISODE_KEYS)}
    return result.curve or compute_curve(episodes, result.budget), json.dumps(entry)


def read_all_logs(methods: Sequence[Method], directory: Path) -> None:
    """Add the curves that summaries lack, and write scoreboard JSON for full runs with default flags."""
    with ProcessPoolExecutor(limit_core_count(os.cpu_count() or 1)) as pool:
        futures = []
        for method in methods:
            details = comparison.list_details(method.experiment)
            has_flags = any(detail.startswith("--") or is_setting(detail) for detail in details)
            results = [result for result in method.results if result.logs and result.success_rates]
            for index, result in enumerate(results):
                # Crafter's analysis needs the same seed labels in every file, and its published files start at 0.
                header = {"task": "crafter_reward", "method": method.label, "seed": str(index)}
                is_eligible = result.budget == BUDGET and not has_flags
                if is_eligible or not result.curve:
                    future = pool.submit(process_logs, result, header if is_eligible else None)
                    futures.append((method.label if is_eligible else "", result, future))
        for label, group in itertools.groupby(futures, key=lambda item: item[0]):
            entries = []
            for _, result, future in group:
                result.curve, entry = future.result()
                entries.append(entry)
            if label:
                name = "crafter_reward-" + re.sub(r"\W+", "_", label.lower().removesuffix(".py"))[:100].strip("_")
                while (directory / f"{name}.json").exists():
                    name += "_"
                (directory / f"{name}.json").write_text(f"[{', '.join(entries)}]", encoding="utf-8")


def plot_methods(methods: Sequence[Method]) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with its file name. Many methods are split over several figures, each with the baseline."""
    colours = figures.assign_colours(methods)
    page_size = figures.METHODS_PER_FIGURE - 1
    for field, name in ("curve", "learning_curves"), ("eval_curve", "eval_curves"), ("success_rates", "success_rates"):
        available = [method for method in methods if any(getattr(result, field) for result in method.results)]
        for page, start in enumerate(range(1, max(2, len(available)), page_size) if available else [], 1):
            shown = [available[0], *available[start : start + page_size]]
            is_curve = field != "success_rates"
            figure = (
                figures.plot_curves(shown, colours, field) if is_curve else figures.plot_success_rates(shown, colours)
            )
            if common_details := comparison.list_common_details([method.experiment for method in methods]):
                figure.suptitle(textwrap.fill(f"All with {', '.join(common_details)}", 140), fontsize="small")
            yield name if page == 1 else f"{name}_{page}", figure


def write_table(path: Path, text_rows: list[list[str]], csv_rows: list[list[str | float]]) -> None:
    path.with_suffix(".md").write_text(formats.format_markdown(text_rows), encoding="utf-8")
    path.with_suffix(".tex").write_text(formats.format_latex(text_rows), encoding="utf-8")
    path.with_suffix(".csv").write_text(formats.format_csv(csv_rows), encoding="utf-8")


def write_comparison(methods: Sequence[Method], score: str, directory: Path) -> str:
    """Write comparison.*, and return its section of the printed report."""
    text_rows, csv_rows = comparison.build_comparison(methods, score)
    write_table(directory / "comparison", text_rows, csv_rows)
    common_details = comparison.list_common_details([method.experiment for method in methods])
    footnote = f"\nIn every row: {formats.escape_markdown(', '.join(common_details))}\n" if common_details else ""
    return f"### Comparison\n\n{formats.format_markdown(text_rows)}{footnote}\n"


def replace_report(staging_directory: Path, output_directory: Path) -> None:
    """Move the new files into `output_directory`, and delete those that only the previous report had."""
    manifest_path = output_directory / MANIFEST
    old_names = runs.read_json(manifest_path)["files"] if manifest_path.exists() else []
    new_names = sorted(path.name for path in staging_directory.iterdir())
    for name in old_names:
        (output_directory / Path(name).name).unlink(missing_ok=True)
    runs.write_json(manifest_path, {"files": new_names})
    for name in new_names:
        (staging_directory / name).replace(output_directory / name)


def write_report(options: Options) -> str:
    page = options.update.read_text(encoding="utf-8") if options.update else ""
    has_section = not options.update or TABLES_SECTION.search(page)
    require(has_section, f"{options.update} has no <!-- tables --> ... <!-- /tables -->")
    require(options.budget > 0, f"--budget must be at least 1, not {options.budget}")
    groups = group_by_experiment(load_results(options.sources, options.budget))
    require(groups, f"no finished runs in {', '.join(map(str, options.sources))}")
    user_experiments = [
        experiment
        for experiment, results in groups.items()
        if any(result.source and result.source.resolve() != PROJECT_RESULTS for result in results)
    ]
    methods = comparison.build_methods(
        groups, user_experiments or list(groups), options.baseline, options.labels, options.score
    )
    cells = tables.build_tables(groups)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.out, prefix=".") as name:
        directory = Path(name)
        comparison_section = write_comparison(methods, options.score, directory)
        for table_name, table in cells.items():
            write_table(directory / table_name, tables.build_rows(table_name, table), tables.build_csv_rows(table))
        read_all_logs(methods, directory)
        paper_figures = [
            ("heat_map", figures.plot_heat_map(cells["table2"])),
            ("score_by_share", figures.plot_score_by_probability(cells["table2"])),
        ]
        if any(cell.values for cell in cells["table3"]):
            paper_figures.append(("sweep", figures.plot_sweep(cells["table3"])))
        for figure_name, figure in itertools.chain(paper_figures, plot_methods(methods)):
            figure.savefig(directory / f"{figure_name}.png")
            figure.set_layout_engine("none")  # reuses the layout, which takes most of the time
            figure.savefig(directory / f"{figure_name}.pdf")
        replace_report(directory, options.out)
    document = tables.format_document(cells)
    if options.update:
        runs.write_whole(options.update, TABLES_SECTION.sub(lambda _: document, page).encode())
    lead = comparison_section if user_experiments or options.baseline else ""
    return f"{lead}{document}\nThe tables and figures are in {options.out}"


if __name__ == "__main__":
    run_tool(lambda: print(write_report(tyro.cli(Options))))
