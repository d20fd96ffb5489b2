"""The report's figures. Bands and error bars are 95 % intervals over seeds."""

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from internal.comparison import Method, find_agent, list_details
from internal.experiments import AGENTS, Experiment, make_experiment
from internal.intervals import compute_interval, compute_prediction_interval
from internal.tables import Cell
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from crafter_ood_env import ACHIEVEMENTS

matplotlib.rcParams.update({"text.parse_math": False, "figure.constrained_layout.use": True, "savefig.dpi": 110})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
matplotlib.rcParams["pdf.fonttype"] = 42  # TrueType: many publishers reject Type 3 fonts
SPLITS = {"score": "training", "eval_score": "evaluation on variants 2-4"}
AGENT_COLOURS = {spec.title: f"C{index}" for index, spec in enumerate(AGENTS.values())}
OTHER_COLOURS = ["#c000c0", "#bcbd22", "#17becf", "#7f7f7f", "#000075", "#ffc400", "#006d5b", "#800000", "#000000"]
METHODS_PER_FIGURE = len(OTHER_COLOURS)
Colours = Mapping[Experiment, str]


def assign_colours(methods: Sequence[Method]) -> Colours:
    """Give each shipped agent's colour to its experiment with the fewest flags, and OTHER_COLOURS to the rest."""
    colours: dict[Experiment, str] = {}
    for method in sorted(methods, key=lambda method: len(list_details(method.experiment))):
        agent = find_agent(method.experiment)
        if agent and AGENT_COLOURS[AGENTS[agent].title] not in colours.values():
            colours[method.experiment] = AGENT_COLOURS[AGENTS[agent].title]
    baseline_colour, *other_colours = OTHER_COLOURS
    palette = itertools.cycle(OTHER_COLOURS if methods[0].experiment in colours else other_colours)
    colours.setdefault(methods[0].experiment, baseline_colour)
    return colours | {method.experiment: next(palette) for method in methods if method.experiment not in colours}


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str], title: str | None = None) -> None:
    wrapped_labels = [textwrap.fill(label, 34, break_on_hyphens=False) for label in labels]
    figure.legend(handles, wrapped_labels, loc="outside right center", title=title)


def format_probability(cell: Cell) -> str:
    return f"{100 * float(cell.flags.split()[-1]):.0f} %"


def plot_heat_map(cells: list[Cell]) -> Figure:
    """Plot the paper's Figure 4 from Table 2's cells: our scores beside the paper's, on one scale."""
    agents = list(dict.fromkeys(cell.agent for cell in cells))
    row_names = [f"{format_probability(cell)}, {SPLITS[cell.score].split()[0]}" for cell in cells]
    rows = list(dict.fromkeys(row_names))
    means = np.full((2, len(rows), len(agents)), np.nan)
    for cell, row_name in zip(cells, row_names, strict=True):
        means[:, rows.index(row_name), agents.index(cell.agent)] = cell.mean, cell.paper[0] if cell.paper else np.nan
    figure = Figure(figsize=(12, 6))
    colour_map = matplotlib.colormaps["viridis"].with_extremes(bad="0.93")
    scale = matplotlib.colors.LogNorm(max(np.nanmin(means), 0.1), np.nanmax(means), clip=True)
    for axis, title, values in zip(figure.subplots(1, 2, sharey=True), ("Ours", "The paper"), means, strict=True):
        axis.imshow(values, cmap=colour_map, norm=scale, aspect="auto")
        axis.set_xticks(range(len(agents)), agents, rotation=30, ha="right")
        axis.set(title=f"{title}: score by probability of variant 1", yticks=range(len(rows)), yticklabels=rows)
        for (y, x), value in np.ndenumerate(values):
            colour = "white" if not np.isnan(value) and scale(value) < 0.6 else "black"
            axis.text(x, y, "–" if np.isnan(value) else f"{value:.1f}", ha="center", va="center", color=colour)
    return figure


def plot_score_by_probability(cells: list[Cell]) -> Figure:
    figure = Figure(figsize=(11, 4.2))
    for axis, (score, title) in zip(figure.subplots(1, 2, sharey=True), SPLITS.items(), strict=True):
        for agent, colour in AGENT_COLOURS.items():
            line = [cell for cell in cells if (cell.agent, cell.score) == (agent, score)]
            ticks = [format_probability(cell) for cell in line]
            axis.plot(ticks, [cell.paper[0] if cell.paper else np.nan for cell in line], ":", color=colour)
            stds = [cell.std for cell in line]
            axis.errorbar(ticks, [cell.mean for cell in line], stds, fmt="o-", color=colour, label=agent)
        axis.set(title=title.capitalize(), xlabel="Probability of variant 1 in training", ylabel="Score")
    axis.set_yscale("log")
    score_ticks = [3, 5, 7, 10, 15, 20, 30, 50]
    axis.set_yticks(score_ticks, labels=map(str, score_ticks))
    axis.minorticks_off()
    handles, labels = axis.get_legend_handles_labels()
    add_legend(figure, handles, labels, title="Solid: ours, ± std\nDotted: the paper")
    return figure


def plot_sweep(cells: list[Cell]) -> Figure:
    """Plot Table 3: a panel per flag with each seed's score, over the default's prediction interval."""
    cells_by_flag = defaultdict(list)
    for cell in cells:
        cells_by_flag[cell.flags.split()[0]].append(cell)
    figure = Figure(figsize=(12, 5.5))
    axes = figure.subplots(2, math.ceil(len(cells_by_flag) / 2), sharey=True)
    for axis, (flag, flag_cells) in zip(axes.flat, cells_by_flag.items(), strict=False):
        ticks = []
        for index, cell in enumerate(flag_cells):
            is_default = not make_experiment("cnn", cell.flags).flags
            if is_default and len(cell.values) > 1:
                axis.axhspan(*compute_prediction_interval(cell.values), color="0.88")
            axis.plot([index] * len(cell.values), cell.values, "o", color="black" if is_default else "C0")
            ticks.append(cell.flags.split()[1] + ("" if cell.values else "\nnot run"))
        axis.plot([cell.mean for cell in flag_cells], color="C0", zorder=1.5)
        axis.set_xticks(range(len(ticks)), ticks, fontsize="small")
        axis.set(xlabel=flag, xlim=(-0.5, len(ticks) - 0.5))
    figure.supylabel("Score")
    figure.suptitle("PPO-CNN, one point per seed. Black: the default. Grey: its 95 % prediction interval.")
    return figure


def plot_curves(methods: Sequence[Method], colours: Colours, field: str) -> Figure:
    """Plot the `curve` or the `eval_curve` of the methods' results."""
    figure = Figure(figsize=(12, 4.2))
    episodes = "recent training episodes" if field == "curve" else "each evaluation"
    for column, (axis, quantity) in enumerate(zip(figure.subplots(1, 2), ("Score", "Return"), strict=True), 1):
        labels = []
        for method in methods:
            curves = [curve for result in method.results if (curve := getattr(result, field))]
            values_by_step = defaultdict(list)
            for point in itertools.chain(*curves):
                values_by_step[point[0]].append(point[column])
            steps = sorted(values_by_step)
            lows, highs = np.transpose([compute_interval(values_by_step[step]) for step in steps])
            means = [np.mean(values_by_step[step]) for step in steps]
            axis.plot(steps, means, ".-", color=colours[method.experiment])
            axis.fill_between(steps, lows, highs, color=colours[method.experiment], alpha=0.15, linewidth=0)
            labels.append(f"{method.label} (n={len(curves)})")
        # Intervals from two seeds are very wide, so the means set the limits.
        plotted_means = np.concatenate([line.get_ydata() for line in axis.lines])
        limits = min(0, 1.3 * plotted_means.min()), max(0.1, 1.3 * plotted_means.max())
        axis.set(
            title=f"{quantity} of {episodes}", xlabel="Environment steps", ylabel=quantity, xlim=(0, None), ylim=limits
        )
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(figure, axis.lines, labels, title="Mean and 95 % interval")
    return figure


def plot_success_rates(methods: Sequence[Method], colours: Colours) -> Figure:
    figure = Figure(figsize=(13, 4.8))
    axis = figure.subplots()
    bar_width = 0.8 / len(methods)
    positions = np.arange(len(ACHIEVEMENTS))
    handles = []
    labels = []
    for index, method in enumerate(methods):
        rates = [result.success_rates for result in method.results if result.success_rates]
        samples = [[rate[name] for rate in rates] for name in ACHIEVEMENTS]
        means = np.mean(samples, axis=1)
        bounds = np.transpose([compute_interval(sample) for sample in samples]).clip(0, 100)
        offsets = positions - 0.4 + (index + 0.5) * bar_width
        handles.append(axis.bar(offsets, means, bar_width, color=colours[method.experiment]))
        axis.vlines(offsets, *bounds, color="0.3", linewidth=0.7)
        labels.append(f"{method.label} (n={len(rates)})")
    axis.set_xticks(positions, [name.replace("_", " ") for name in ACHIEVEMENTS], rotation=45, ha="right")
    axis.set(ylim=(0.01, 100), yscale="log", ylabel="Success rate in training, %")
    axis.yaxis.set_major_formatter("{x:g}")
    add_legend(figure, handles, labels, title="Mean and 95 % interval")
    return figure
