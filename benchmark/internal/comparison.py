"""The user's experiments as labelled methods, beside a baseline."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from internal.experiments import AGENTS, Experiment
from internal.intervals import compute_difference_interval, compute_interval
from internal.results_file import Result
from internal.settings import get_method, is_setting, list_setting, split_flags
from internal.tables import Cell, format_interval, format_notes, get_scores

from crafter_ood_env import require
from crafter_runs.releases import is_shipped_name

NO_BASELINE = "no baseline has this setting and budget"
CSV_COLUMNS = ["method", "script", "flags", "notes", "score", "seeds", "mean", "std", "low", "high"]
CSV_COLUMNS += ["difference", "difference_low", "difference_high", "setting", "baseline"]


class Method(NamedTuple):
    experiment: Experiment
    label: str
    results: list[Result]
    is_baseline: bool = False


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
    """Return the flags and notes that two or more experiments all have. They are stated once, not in each label."""
    counts = Counter(detail for experiment in experiments for detail in list_details(experiment))
    return [detail for detail, count in counts.items() if count == len(experiments) > 1]


def make_labels(experiments: Sequence[Experiment]) -> dict[Experiment, str]:
    """Return a distinct label for each experiment. A user's script shows its code hash only if it has several."""
    common_details = list_common_details(experiments)
    code_notes = {(item.script, note) for item in experiments for note in get_method(item).notes[:1] or [""]}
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


def select_experiments(option: str, query: str, labels: Mapping[Experiment, str]) -> list[Experiment]:
    """Return the method with the label `query`, or else the one with fewest flags that has its name and flags.

    The result has that method in each setting that `query` allows, with the plainest first.
    """
    name, *flags = split_flags(query.strip()) or [""]
    matches = [
        experiment
        for experiment in labels
        if (agent := find_agent(experiment)) == name or name in (experiment.script, agent and AGENTS[agent].title)
        if set(flags) <= set(split_flags(experiment.flags))
    ] or [experiment for experiment, label in labels.items() if label == query]
    matches.sort(key=lambda experiment: (labels[experiment] != query, len(list_details(experiment))))
    counts = {get_method(match): len(list_details(get_method(match))) for match in matches}
    methods = [get_method(match) for match in matches if labels[match] == query][:1]
    methods = methods or [method for method, count in counts.items() if count == min(counts.values())]
    choices = "; ".join(labels[match] for match in matches if get_method(match) in methods) or "; ".join(
        labels.values()
    )
    require(len(methods) == 1, f"{option} {query!r} matches {len(methods)} methods; use one of: {choices}")
    return [match for match in matches if get_method(match) == methods[0]]


def find_baseline(experiment: Experiment, baselines: Sequence[Experiment], score: str) -> Experiment | None:
    """Return the one of `baselines` whose `score` is measured in the same setting and with the same budget."""
    matches = [baseline for baseline in baselines if list_setting(baseline, score) == list_setting(experiment, score)]
    return min(matches, key=lambda match: list_setting(match) != list_setting(experiment), default=None)


def build_methods(
    groups: Mapping[Experiment, list[Result]],
    selected: Sequence[Experiment],
    baseline: str | None,
    renames: Sequence[str],
    score: str = "score",
) -> list[Method]:
    """Return the baseline in each setting of the `selected` experiments, and then those. It may be any of `groups`."""
    labels = make_labels(list(groups)) | make_labels(selected)

    def select(option: str, query: str) -> list[Experiment]:
        """Prefer the selected experiments to those that only the project's results have."""
        preferred = {item: labels[item] for item in selected if query in (find_agent(item), item.script)}
        return select_experiments(option, query, preferred or labels)

    renamed: dict[Experiment, str] = {}
    for rename in renames:
        query, separator, label = rename.partition("=")
        require(separator and label, f"--labels takes METHOD=LABEL, not {rename!r}")
        renamed |= dict.fromkeys(select("--labels", query), label)
    if baseline is None:
        candidates = [experiment for experiment in groups if find_agent(experiment) == "cnn"] or selected
        first = min(candidates, key=lambda item: (item not in selected, len(list_details(get_method(item)))))
    else:
        first, *_ = [item for item, label in renamed.items() if label == baseline] or select("--baseline", baseline)
    candidates = [experiment for experiment in groups if get_method(experiment) == get_method(first)]
    baselines = [match for item in selected if (match := find_baseline(item, candidates, score))] or [first]
    baselines.sort(key=lambda experiment: len(list_details(experiment)))
    experiments = list(dict.fromkeys([*baselines, *selected]))
    labels = make_labels(experiments)
    common_details = list_common_details(experiments)
    for experiment in renamed.keys() & set(experiments):
        setting = [detail for detail in list_details(experiment) if is_setting(detail) and detail not in common_details]
        labels[experiment] = renamed[experiment] + format_notes(setting)
    return [Method(item, labels[item], groups[item], item in baselines) for item in experiments]


def build_comparison(methods: Sequence[Method], score: str) -> tuple[list[list[str]], list[list[str | float]]]:
    """Return each method beside the baseline of its setting, as rows of text and as rows for a CSV file."""
    text_rows = [["Method", score, "95 % interval", "Difference", "95 % interval of the difference", "Setting"]]
    csv_rows: list[list[str | float]] = [[*CSV_COLUMNS]]
    baselines = {method.experiment: method for method in methods if method.is_baseline}
    for experiment, label, results, is_baseline in methods:
        cell = Cell(label, "", score, get_scores(results, score))
        interval = compute_interval(cell.values)
        match = None if is_baseline else find_baseline(experiment, list(baselines), score)
        baseline_values = get_scores(baselines[match].results, score) if match else ()
        difference = cell.mean - float(np.mean(baseline_values)) if baseline_values else math.nan
        bounds = compute_difference_interval(cell.values, baseline_values)
        baseline_text = "baseline" if is_baseline else baselines[match].label if match else NO_BASELINE
        difference_text = "baseline" if is_baseline else "" if math.isnan(difference) else f"{difference:+.1f}"
        bounds_text = format_interval(bounds, "+") if is_baseline or match else NO_BASELINE
        setting = ", ".join(list_setting(experiment))
        text_rows.append(
            [label, cell.format_result(), format_interval(interval), difference_text, bounds_text, setting]
        )
        description = label, experiment.script, experiment.flags, ", ".join(experiment.notes), score
        statistics = len(cell.values), cell.mean, cell.std, *interval, difference, *bounds
        csv_rows.append([*description, *statistics, setting, baseline_text])
    has_settings = any(row[-1] for row in text_rows[1:])
    return [row if has_settings else row[:-1] for row in text_rows], csv_rows
