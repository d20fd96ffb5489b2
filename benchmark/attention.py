"""Draws the attention of PPO-SA or PPO-CA, as in Figures 5-9 of the paper: `python benchmark/attention.py RUN_DIR`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import imageio.v2 as imageio
import numpy as np
import torch
import tyro
from internal.experiments import load_saved_agent, run_tool
from matplotlib.figure import Figure
from PIL import Image

import crafter_ood_env as ood
from crafter_ood_env import require

PANEL_SIZE = 288  # height and width in pixels


@dataclass
class Options:
    """Draw an episode, frames above and attention below: a video, an overview and a strip for each achievement."""

    run_dir: tyro.conf.Positional[Path]
    """a run of ppo_sa.py or ppo_ca.py"""
    per: Literal["mean", "head", "slot"] = "mean"
    """one row for all the attention, or a row for each head or slot"""
    seed: int = 0
    """seed of the episode"""
    setting: Literal["train", "eval"] = "train"
    """the run's setting to play in"""
    columns: int = 8
    """frames in a strip"""
    out: Path | None = None
    """output directory; by default in the run's attention/"""
    script: Path | None = None
    """the script that made the run, if it is not a shipped one"""


@torch.no_grad()
def record_attention(
    script: Any, agent: Any, args: Any, options: Options
) -> tuple[list[np.ndarray], torch.Tensor, dict[str, int]]:
    """Return an episode's frames, its attention [step, head, slot, row, column], and each first unlock's step."""
    envs = script.make_envs(args, 1, options.setting, held_out=True)
    frames = []
    weights = []
    unlocks: dict[str, int] = {}
    torch.manual_seed(options.seed)
    for step, obs in enumerate(script.play(agent, envs, options.seed, torch.tensor([True]), args.device)):
        if envs.unwrapped.finished:
            break
        frames.append(
            np.array(
                Image.fromarray(envs.unwrapped.large_frame()).resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.BOX)
            )
        )
        weights.append(agent.encoder.attend(torch.from_numpy(obs).to(args.device))[1][0].cpu())
        episode = envs.unwrapped.get_episode()
        unlocks = {name: unlocks.get(name, step) for name in ood.ACHIEVEMENTS if episode[f"achievement_{name}"]}
    return frames, torch.stack(weights), unlocks


def upsample_attention(weights: torch.Tensor, args: Any) -> np.ndarray:
    """Map patch weights [rows, n, n] to pixels, averaging overlaps and scaling each row's maximum to 1."""
    centres = (np.arange(PANEL_SIZE) + 0.5) * args.image_size / PANEL_SIZE
    offsets = centres[:, None] - np.arange(weights.shape[-1]) * args.patch_stride
    covers = (offsets >= 0) & (offsets < args.patch_size)
    coverage = covers / np.maximum(covers.sum(1, keepdims=True), 1)
    heat = coverage @ weights.numpy() @ coverage.T
    return heat / np.maximum(heat.max((1, 2), keepdims=True), 1e-12)


def make_panels(frame: np.ndarray, weights: torch.Tensor, args: Any) -> list[np.ndarray]:
    """Return the frame, then the frame weighted by each row of attention. Brightening keeps dark frames legible."""
    bright = 50 + 205 * (frame / 255) ** 0.8
    return [frame, *(bright * (0.12 + 0.88 * upsample_attention(weights, args)[..., None])).astype(np.uint8)]


def draw_strip(path: Path, columns: dict[int, list[np.ndarray]], labels: Sequence[str]) -> None:
    figure = Figure(figsize=(1.5 * len(columns) + 0.3, 1.5 * len(labels) + 0.3), layout="constrained")
    axes = figure.subplots(len(labels), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, (step, images) in zip(axes.T, columns.items(), strict=True):
        column[0].set_title(f"step {step}", fontsize=10)
        for axis, image in zip(column, images, strict=True):
            axis.imshow(image)
    for axis, label in zip(axes[:, 0], labels, strict=True):
        axis.set_ylabel(label)
    figure.savefig(path, dpi=100)


def draw_attention(options: Options) -> Path:
    require(1 <= options.columns <= 50 and options.seed >= 0, "--columns must be from 1 to 50, and --seed at least 0")
    script, args, agent, _ = load_saved_agent(options.run_dir, options.script)
    require(hasattr(args, "patch_size"), f"{script.SCRIPT.name} has no attention: give a run of ppo_sa.py or ppo_ca.py")
    require(options.per != "slot" or hasattr(args, "num_slots"), f"{script.SCRIPT.name} has no slots: try --per head")
    frames, weights, unlocks = record_attention(script, agent, args, options)
    rows = {"mean": weights.mean((1, 2))[:, None], "head": weights.mean(2), "slot": weights.mean(1)}[options.per]
    labels = [
        "frame",
        *(f"{options.per} {i + 1}" if options.per != "mean" else "attention" for i in range(rows.shape[1])),
    ]
    output_directory = options.out or options.run_dir / "attention" / f"{options.setting}-{options.seed}-{options.per}"
    output_directory.mkdir(parents=True, exist_ok=True)
    strips = {name: list(range(max(0, step + 1 - options.columns), step + 1)) for name, step in unlocks.items()}
    strips["episode"] = np.linspace(0, len(frames) - 1, options.columns).astype(int).tolist()
    for title, steps in strips.items():
        draw_strip(
            output_directory / f"{title}.png",
            {step: make_panels(frames[step], rows[step], args) for step in steps},
            labels,
        )
    with imageio.get_writer(output_directory / "episode.mp4", fps=5) as video:
        for frame, row in zip(frames, rows, strict=True):
            top, *attention_panels = make_panels(frame, row, args)
            column_count = min(len(attention_panels), 4)
            cells = (
                [top] * column_count + attention_panels + [np.zeros_like(top)] * (-len(attention_panels) % column_count)
            )
            video.append_data(
                np.vstack([np.hstack(cells[i : i + column_count]) for i in range(0, len(cells), column_count)])
            )
    return output_directory


if __name__ == "__main__":
    run_tool(lambda: print(f"The figures are in {draw_attention(tyro.cli(Options))}"))
