"""Plays a saved policy on the crafter package itself: `python benchmark/confirm.py RUN_DIR`."""

from pathlib import Path

import crafter
import numpy as np
import torch
import tyro
from internal.experiments import load_saved_agent, run_tool

import crafter_ood_env as ood
from crafter_ood_env import require
from crafter_runs.evaluation import MAX_EVAL_ENVS, play_episodes

FIRST_SEED = 2**60  # above the seeds of every training run


class ReferenceVectorEnv:
    """Instances of crafter.Env, with the part of CrafterVectorEnv's interface that a script's `play` uses."""

    def __init__(self, env_count: int, image_size: int) -> None:
        self.num_envs = env_count
        self.unwrapped = self
        self.image_size = image_size
        self.finished: dict[int, ood.Episode] = {}

    def reset(self, seed: int) -> tuple[np.ndarray, dict]:
        size = self.image_size, self.image_size
        self.envs = [crafter.Env(size=size, seed=seed + index) for index in range(self.num_envs)]
        return np.stack([env.reset() for env in self.envs]), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        frames, rewards, dones, infos = zip(*map(crafter.Env.step, self.envs, actions), strict=True)
        done_mask = np.array(dones)
        obs = np.stack(frames)
        self.finished = {}
        for i in done_mask.nonzero()[0].tolist():
            self.finished[i] = {f"achievement_{name}": count for name, count in infos[i]["achievements"].items()}
            obs[i] = self.envs[i].reset()
        return obs, np.array(rewards), done_mask, np.zeros_like(done_mask), {}


def confirm_score(run_dir: Path, /, episodes: int = 200, script: Path | None = None) -> str:
    """Score a saved policy on default Crafter, using the crafter package instead of this project's engine.

    Args:
        run_dir: the run directory
        episodes: the number of episodes, each played to its end
        script: the script that made the run, if it is not a shipped one
    """
    module, args, agent, _ = load_saved_agent(run_dir, script)
    require(episodes > 0, f"--episodes must be at least 1, not {episodes}")
    require(args.inventory, f"{run_dir} was trained with --no-inventory, which the crafter package does not support")
    envs = ReferenceVectorEnv(min(episodes, MAX_EVAL_ENVS), args.image_size)
    torch.manual_seed(args.seed)
    seed = FIRST_SEED + args.seed * MAX_EVAL_ENVS
    tally = ood.Tally().add(play_episodes(module.play, agent, envs, seed, episodes, args.device))
    table = ood.score_table(ood.summarize(final_score=tally))
    return table.replace(ood.SCORES["final_score"], "the last policy, on default Crafter")


if __name__ == "__main__":
    run_tool(lambda: print(tyro.cli(confirm_score)))
