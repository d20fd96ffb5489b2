"""Scoring a policy on held-out worlds, and recording videos of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import torch
from tqdm import tqdm

from crafter_engine.data import Episode
from crafter_runs.episodes import Tally

MAX_EVAL_ENVS = 32
Play = Callable[[Any, Any, int, torch.Tensor, str], Iterator[Any]]  # a script's `play`


@contextmanager
def use_evaluation_mode(agent: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in agent.modules()}
    agent.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def play_episodes(
    play: Play, agent: Any, envs: Any, seed: int, episode_count: int, device: str, video_writer: Any = None
) -> list[Episode]:
    """Start `episode_count` episodes and play each to its end. Taking the first to finish would favour early deaths."""
    episodes: list[Episode] = []
    active_mask = torch.ones(envs.num_envs, dtype=torch.bool)
    with tqdm(desc="evaluating", total=episode_count, unit="episode", leave=False, delay=3, disable=None) as bar:
        for _ in play(agent, envs, seed, active_mask, device):
            for i, episode in envs.unwrapped.finished.items():
                if active_mask[i]:
                    episodes.append(episode)
                    active_mask[i] = len(episodes) + envs.num_envs <= episode_count
                    bar.update()
            if len(episodes) == episode_count:
                break
            if video_writer is not None:
                video_writer.append_data(envs.unwrapped.large_frame())
    return episodes


@dataclass
class Evaluator:
    """Evaluates `agent` with its script's `make_envs` and `play`. Training's random stream is left unchanged."""

    agent: torch.nn.Module
    args: Any
    make_envs: Callable[..., Any]
    play: Play

    def evaluate(self, setting: str, episode_count: int, step: int, video_path: Path | None = None) -> list[Episode]:
        """Return episodes in the "train" or the "eval" setting. `args.seed` and `step` select the worlds."""
        if not episode_count:
            return []
        envs = self.make_envs(self.args, min(episode_count, MAX_EVAL_ENVS), setting, held_out=True)
        seed = abs(hash((self.args.seed, step)))
        with (
            torch.random.fork_rng(devices=[]),
            use_evaluation_mode(self.agent),
            imageio.get_writer(video_path, fps=8) if video_path else nullcontext() as video_writer,
        ):
            torch.default_generator.manual_seed(seed)
            return play_episodes(self.play, self.agent, envs, seed, episode_count, self.args.device, video_writer)

    def record_video(self, setting: str, step: int, directory: Path) -> None:
        """Record one episode, if --capture-video is given."""
        if self.args.capture_video:
            directory.mkdir(parents=True, exist_ok=True)
            self.evaluate(setting, 1, step, directory / f"step-{step}-{setting}.mp4")

    def score_final_policy(self, step: int, video_directory: Path) -> dict[str, Tally]:
        tallies = {}
        for name, setting in ("final_score", "train"), ("final_eval_score", "eval"):
            tallies[name] = Tally().add(self.evaluate(setting, self.args.final_episodes, step))
            self.record_video(setting, step, video_directory)
        return tallies
