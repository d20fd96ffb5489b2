"""Draws the docs' pictures of the textures and of an agent at play: `python benchmark/pictures.py RUN_DIR`."""

from pathlib import Path

import torch
import tyro
from internal import BENCHMARK_DIR
from internal.experiments import load_saved_agent, run_tool
from matplotlib.figure import Figure
from PIL import Image

from crafter_engine.textures import load_original, load_variants


def draw_textures(path: Path) -> None:
    variants = load_variants(None)
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots(4, len(variants), subplot_kw={"xticks": [], "yticks": []})
    for column, (name, images) in zip(axes.T, variants.items(), strict=True):
        column[0].set_title(name)
        for axis, image in zip(column, images, strict=True):
            axis.imshow(Image.alpha_composite(load_original("grass"), image), interpolation="nearest")
    for number, axis in enumerate(axes[:, 0], 1):
        axis.set_ylabel(f"variant {number}")
    figure.savefig(path, dpi=100)


def draw_pictures(run_dir: Path, /, seed: int = 0, steps: int = 145, out: Path = BENCHMARK_DIR.parent / "docs") -> None:
    """Write textures.png, and agent.gif with an episode's first day.

    Args:
        run_dir: the run whose policy plays
        seed: the seed of the episode
        steps: the maximum number of frames; night noise compresses badly
        out: the output directory
    """
    draw_textures(out / "textures.png")
    script, args, agent, _ = load_saved_agent(run_dir)
    envs = script.make_envs(args, 1, held_out=True)
    frames: list[Image.Image] = []
    torch.manual_seed(seed)
    for _ in script.play(agent, envs, seed, torch.tensor([True]), args.device):
        if envs.unwrapped.finished or len(frames) == steps:
            break
        frames.append(Image.fromarray(envs.unwrapped.large_frame()[::2, ::2]))
    frames[0].save(out / "agent.gif", save_all=True, append_images=frames[1:], duration=140, loop=0)


if __name__ == "__main__":
    run_tool(lambda: tyro.cli(draw_pictures))
