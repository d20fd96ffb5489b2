"""The user's experiments as labelled methods, beside a baseline."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from internal.experiments import AGENTS, Experiment
from internal.intervals import NO_INTERVAL, compute_difference_interval, compute_interval
from internal.results_file import Result
from internal.tables import Cell, format_interval, format_notes, get_scores

from crafter_ood_env import require
from crafter_runs.releases import is_shipped_name

CSV_COLUMNS = ["method", "script", "flags", "notes", "score", "seeds", "mean", "std", "low", "high"]
CSV_COLUMNS += ["difference", "difference_low", "difference_high"]


class Method(NamedTuple):
    experiment: Experiment
    label: str
    results: list[Result]


def split_flags(flags: str) -> list[str]:
    """Split text into one string per flag, with its values."""
    return re.split(r"\s+(?=--[a-z](?:[^']*'[^']*')*[^']*$)", flags) if flags else []  # not inside quotes


def find_agent(experiment: Experiment) -> str | None:
    """Return the short name of the shipped agent that `experiment` runs, or None for any other code."""
    if any(note.startswith("code ") for note in experiment.notes):
        return None
    flags = ["", *split_flags(experiment.flags)]
    names = [
        name for name, spec in AGENTS.items() if spec.script == experiment.script and shlex.join(spec.flags) in flags
    ]
    return names[-1] if names else None


def list_details(experiment: Experiment) -> list[str]:
    """Return the flags that the agent's name does not imply, and the notes."""
    agent = find_agent(experiment)
    implied_flag = shlex.join(AGENTS[agent].flags) if agent else None
    return [*(flag for flag in split_flags(experiment.flags) if flag != implied_flag), *experiment.notes]


def list_common_details(experiments: Sequence[Experiment]) -> list[str]:
    """Return the flags and notes that two or more experiments all have. Labels omit them."""
    counts = Counter(detail for experiment in experiments for detail in list_details(experiment))
    return [detail for detail, count in counts.items() if count == len(experiments) > 1]


def make_labels(experiments: Sequence[Experiment]) -> dict[Experiment, str]:
    """Return a distinct label for each experiment. A user's script shows its code hash only if it has several."""
    common_details = list_common_details(experiments)
    code_notes = {
        (item.script, note) for item in experiments for note in item.notes[:1] or [""] if not note[:1].isdigit()
    }
    version_counts = Counter(script for script, _ in code_notes)
    labels = {}
    for experiment in experiments:
        agent = find_agent(experiment)
        details = [detail for detail in list_details(experiment) if detail not in common_details]
        if not is_shipped_name(experiment.script) and version_counts[experiment.script] == 1:
            details = [detail for detail in details if not detail.startswith("code ")]
        name = AGENTS[agent].title if agent else experiment.script
        flags = [detail for detail in details if detail not in experiment.notes]
        labels[experiment] = " ".join([name, *flags]) + format_notes(
            note for note in experiment.notes if note in details
        )
    return labels


def select_experiment(option: str, query: str, labels: Mapping[Experiment, str]) -> Experiment:
    """Return the experiment with the label `query`, or else the one with fewest flags that has its name and flags."""
    name, *flags = split_flags(query.strip()) or [""]
    matches = [experiment for experiment, label in labels.items() if label == query] or [
        experiment
        for experiment in labels
        if (agent := find_agent(experiment)) == name or name in (experiment.script, agent and AGENTS[agent].title)
        if set(flags) <= set(split_flags(experiment.flags))
    ]
    detail_counts = [len(list_details(experiment)) for experiment in matches]
    matches = [match for match, count in zip(matches, detail_counts, strict=True) if count == min(detail_counts)]
    choices = "; ".join(labels[experiment] for experiment in matches or labels)
    require(len(matches) == 1, f"{option} {query!r} matches {len(matches)} methods; use one of: {choices}")
    return matches[0]


def build_methods(
    groups: Mapping[Experiment, list[Result]],
    selected: Sequence[Experiment],
    baseline: str | None,
    renames: Sequence[str],
) -> list[Method]:
    """Return the `selected` experiments after the baseline, which may be any experiment in `groups`."""
    labels = make_labels(selected)
    renamed = {}
    for rename in renames:
        query, separator, label = rename.partition("=")
        require(separator and label, f"--labels takes METHOD=LABEL, not {rename!r}")
        renamed[select_experiment("--labels", query, make_labels(list(groups)) | labels)] = label
    if baseline is None:
        candidates = [experiment for experiment in groups if find_agent(experiment) == "cnn"] or selected
        first = min(candidates, key=lambda experiment: (experiment not in selected, len(list_details(experiment))))
    else:
        in_selected = [experiment for experiment in selected if baseline in (find_agent(experiment), experiment.script)]
        choices = {experiment: labels[experiment] for experiment in in_selected} or make_labels(list(groups)) | labels
        by_new_label = [experiment for experiment, label in renamed.items() if label == baseline]
        first = by_new_label[0] if by_new_label else select_experiment("--baseline", baseline, choices)
    experiments = list(dict.fromkeys([first, *selected]))
    labels = make_labels(experiments) | renamed
    return [Method(experiment, labels[experiment], groups[experiment]) for experiment in experiments]


def build_comparison(methods: Sequence[Method], score: str) -> tuple[list[list[str]], list[list[str | float]]]:
    """Return the comparison with `methods[0]` as rows of text, and as rows for a CSV file."""
    text_rows = [["Method", score, "95 % interval", "Difference", "95 % interval of the difference"]]
    csv_rows: list[list[str | float]] = [[*CSV_COLUMNS]]
    baseline_values = get_scores(methods[0].results, score)
    for index, (experiment, label, results) in enumerate(methods):
        cell = Cell(label, "", score, get_scores(results, score))
        interval = compute_interval(cell.values)
        difference = cell.mean - float(np.mean(baseline_values)) if index and baseline_values else math.nan
        bounds = compute_difference_interval(cell.values, baseline_values) if index else NO_INTERVAL
        difference_text = "baseline" if not index else "" if math.isnan(difference) else f"{difference:+.1f}"
        text_rows.append(
            [label, cell.format_result(), format_interval(interval), difference_text, format_interval(bounds, "+")]
        )
        description = label, experiment.script, experiment.flags, ", ".join(experiment.notes), score
        csv_rows.append([*description, len(cell.values), cell.mean, cell.std, *interval, difference, *bounds])
    return text_rows, csv_rows
