"""Results arranged as the paper's tables."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from internal import BENCHMARK_DIR
from internal.experiments import AGENTS, Experiment, expand_definition, make_experiment, read_definition
from internal.formats import escape_markdown, format_markdown
from internal.intervals import compute_interval
from internal.results_file import Result, read_rows

from crafter_ood_env import SCORES, InputError

TITLES = {
    "table1": "Table 1: Crafter, with and without the inventory",
    "table2": "Table 2: CrafterOOD, evaluated on variants 2-4",
    "table3": "Table 3: the sweep",
    "table5": "Table 5: ablations of PPO-CA",
    "oodnum": "CrafterOODnum",
    "ingredients": "The tile agent without each ingredient",
    "others": "Other runs",
}
SWEEP_AGENTS = {"table3": "cnn", "table5": "ca", "ingredients": "tile"}
TABLES_WITH_EVAL_SCORE = "table2", "oodnum", "ingredients"


class Cell(NamedTuple):
    """One score of one experiment."""

    agent: str
    flags: str
    score: str
    values: tuple[float, ...]  # one per seed
    paper: tuple[float, float] | None = None  # mean and standard deviation

    @property
    def mean(self) -> float:
        return float(np.mean(self.values)) if self.values else math.nan

    @property
    def std(self) -> float:
        """The population standard deviation, as in Crafter's analysis scripts."""
        return float(np.std(self.values)) if len(self.values) > 1 else math.nan

    @property
    def is_published(self) -> bool:
        return self.agent.endswith(", published")

    def format_result(self) -> str:
        if not self.values:
            return "" if self.is_published else "not run"
        std_text = f" ± {self.std:.1f}" if len(self.values) > 1 else ""
        return f"{self.mean:.1f}{std_text} (n={len(self.values)})"

    def format_paper(self) -> str:
        return "{:.1f} ± {:.1f}".format(*self.paper) if self.paper else ""


def get_scores(results: Iterable[Result], score: str) -> tuple[float, ...]:
    return tuple(value for result in results if (value := result.scores[score]) is not None)


def format_notes(notes: Iterable[str]) -> str:
    text = ", ".join(notes)
    return f" ({text})" if text else ""


def format_interval(bounds: tuple[float, float], sign: str = "") -> str:
    return "" if math.isnan(bounds[0]) else f"{bounds[0]:{sign}.1f} to {bounds[1]:{sign}.1f}"


def read_paper_scores(path: Path) -> dict[tuple[str, ...], tuple[float, float]]:
    """Return the mean and the standard deviation by table, agent, flags and score."""
    scores = {}
    for line_number, row in read_rows(path, ["table", "agent", "flags", "score", "mean", "std"], required_count=6):
        *key, mean, std = row.values()
        try:
            scores[tuple(key)] = float(mean.replace(",", ".")), float(std.replace(",", "."))
        except ValueError as error:
            raise InputError(f"line {line_number} of {path}: {error}") from None
    return scores


def build_tables(groups: Mapping[Experiment, list[Result]]) -> dict[str, list[Cell]]:
    """Return the cells of each table in TITLES. An experiment with notes appears only under "others"."""
    paper = read_paper_scores(BENCHMARK_DIR / "paper.csv")
    tables: dict[str, list[Cell]] = {name: [] for name in TITLES}
    for (_, agent, *_), paper_score in paper.items():
        if agent not in AGENTS:  # the baselines that the paper quotes
            tables["table1"].append(Cell(f"{agent}, published", "", "score", (), paper_score))
    other_experiments = dict(groups)
    for name in list(TITLES)[:-1]:
        for agent, flags in expand_definition(read_definition(name)):
            experiment = make_experiment(agent, flags)
            other_experiments.pop(experiment, None)
            for score in ["score", "eval_score"] if name in TABLES_WITH_EVAL_SCORE else ["score"]:
                values = get_scores(groups.get(experiment, []), score)
                paper_cell = paper.get((name[-1], agent, flags, score))
                tables[name].append(Cell(AGENTS[agent].title, flags, score, values, paper_cell))
    for experiment, results in other_experiments.items():
        flags = (experiment.flags + format_notes(experiment.notes)).strip()
        tables["others"] += [Cell(experiment.script, flags, score, get_scores(results, score)) for score in SCORES]
    return tables


def format_setting(flags: str) -> str:
    return re.sub(r"--ood-eval 1 --abundance-train (\w+) --abundance-eval", r"\1 →", flags)


def build_rows(name: str, cells: list[Cell]) -> list[list[str]]:
    """Return a table's text, with its header first."""
    texts: dict[tuple[str, str], list[str]] = defaultdict(list)
    if name in ("ingredients", "others"):
        for cell in cells:
            texts[cell.agent, cell.flags].append(cell.format_result() if cell.values or cell.score == "score" else "-")
        header = ["Agent", "Flags", *dict.fromkeys(cell.score for cell in cells)]
    elif name in TABLES_WITH_EVAL_SCORE:
        for cell in cells:
            paper_text = f" [{cell.format_paper()}]" if cell.paper else ""
            texts[format_setting(cell.flags), cell.score].append(cell.format_result() + paper_text)
        header = ["Setting", "Score", *dict.fromkeys(cell.agent + " [paper]" * bool(cell.paper) for cell in cells)]
    else:
        rows = [["Agent", "Flags", "Ours", "95 % interval", "Paper"]]
        for cell in cells:
            interval = format_interval(compute_interval(cell.values))
            rows.append([cell.agent, cell.flags, cell.format_result(), interval, cell.format_paper()])
        return rows if any(cell.paper for cell in cells) else [row[:-1] for row in rows]
    return [header, *([*key, *row] for key, row in texts.items())]


def build_csv_rows(cells: list[Cell]) -> list[list[str | float]]:
    rows: list[list[str | float]] = [
        ["agent", "flags", "score", "seeds", "mean", "std", "low", "high", "paper_mean", "paper_std"]
    ]
    for cell in cells:
        statistics = cell.mean, cell.std, *compute_interval(cell.values), *(cell.paper or (math.nan, math.nan))
        rows.append([cell.agent, cell.flags, cell.score, len(cell.values), *statistics])
    return rows


def format_section(name: str, cells: list[Cell]) -> str:
    """Return a table as Markdown, with its rows and columns that have no run collapsed into one line."""
    completed = {(cell.agent, cell.flags) for cell in cells if cell.values or cell.is_published}
    if not any(cell.values for cell in cells):
        return f"Not run: `benchmark/{name}.sh` trains it.\n"
    if name in SWEEP_AGENTS and not any(make_experiment(SWEEP_AGENTS[name], flags).flags for _, flags in completed):
        cell = next(cell for cell in cells if cell.values)  # a sweep lists the default once per flag
        return f"Only the default has run: {cell.format_result()}. `benchmark/{name}.sh` trains the rest.\n"
    agents = {agent for agent, _ in completed}
    settings = {flags for _, flags in completed}
    is_grid = name in ("table2", "oodnum")
    shown = [
        cell
        for cell in cells
        if (cell.agent, cell.flags) in completed or (is_grid and cell.agent in agents and cell.flags in settings)
    ]
    missing = dict.fromkeys(
        cell.agent if cell.agent not in agents else format_setting(cell.flags) or f"{cell.agent} with default flags"
        for cell in cells
        if cell not in shown
    )
    summary = escape_markdown("; ".join(missing)) if len(missing) <= 8 else f"{len(missing)} other settings"
    return format_markdown(build_rows(name, shown)) + (f"\nNot run: {summary}.\n" if missing else "")


def format_document(tables: Mapping[str, list[Cell]]) -> str:
    return "\n".join(f"### {TITLES[name]}\n\n{format_section(name, cells)}" for name, cells in tables.items() if cells)
