"""Crafter and CrafterOOD as Gymnasium environments. This is the one project module that a script imports.

    env = gym.make("CrafterOOD-v0", variant_probs=0.88)
    envs = gym.make_vec("CrafterOOD-v0", num_envs=16)  # one compiled call steps them all

`python -m crafter_ood_env` plays by keyboard. docs/environment.md lists the keywords.
Crafter is by Danijar Hafner (2021); CrafterOOD by Stanić, Tang, Ha and Schmidhuber (2022).
"""

import dataclasses
import importlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numba
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

import crafter_runs as runs
from crafter_engine import layout
from crafter_engine.batch import RESET, SKIP, Batch
from crafter_engine.data import ACHIEVEMENTS, ACTIONS, Episode
from crafter_engine.dropin import Env
from crafter_engine.settings import (
    ABUNDANCE,
    InputError,
    Settings,
    check_integer,
    check_seed,
    require,
    require_unchanged_rules,
    variant_shares,
)
from crafter_runs.episodes import SCORES, EpisodeLog, Tally, read_episodes, scalars, score_table, summarize
from crafter_runs.executions import start_recording
from crafter_runs.identity import read_library
from crafter_runs.limits import limit_core_count
from crafter_runs.memory import reuse_freed_memory
from crafter_runs.policy import load_policy
from crafter_runs.recorder import RecordStats

if TYPE_CHECKING:
    import crafter_kernels as kernels

__all__ = [
    "ABUNDANCE",
    "ACHIEVEMENTS",
    "ACTIONS",
    "MAX_ENVS",
    "SCORES",
    "CrafterEnv",
    "CrafterVectorEnv",
    "Env",
    "Episode",
    "EpisodeLog",
    "InputError",
    "RecordStats",
    "Tally",
    "kernels",
    "load_policy",
    "read_episodes",
    "require",
    "reuse_freed_memory",
    "runs",
    "scalars",
    "score_table",
    "summarize",
    "variant_shares",
]

MAX_ENVS = 65_536
METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 10}


def __getattr__(name: str) -> Any:
    """Import `kernels` on first use, so that importing the environment does not load torch."""
    if name == "kernels":
        return importlib.import_module("crafter_kernels")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class EnvBase:
    """The methods that the single and the vector environment share."""

    def __init__(self, count: int, thread_count: int, render_mode: str | None, settings: Settings) -> None:
        require(render_mode in (None, "rgb_array"), f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self.batch = Batch(count, settings, thread_count)
        self.has_reset = False

    @property
    def spec(self) -> EnvSpec | None:
        return self.__dict__.get("spec")

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        """Gymnasium sets this, and its wrappers look for the time limit in it."""
        self.__dict__["spec"] = spec and dataclasses.replace(spec, max_episode_steps=self.batch.settings.length)

    def make_spaces(self) -> tuple[gym.Space, gym.Space]:
        size = self.batch.settings.image_size
        return gym.spaces.Box(0, 255, (size, size, 3), np.uint8), gym.spaces.Discrete(len(ACTIONS))

    def require_reset(self) -> None:
        if not self.has_reset:
            raise gym.error.ResetNeeded("call reset() first")

    def large_frame(self, index: int = 0) -> np.ndarray:
        """Render environment `index` at 576 × 576 pixels, without changing its state."""
        self.require_reset()
        return self.batch.render_frame(index)

    def get_episode(self, index: int = 0) -> Episode:
        """Return the current episode of environment `index` so far, as a line of stats.jsonl."""
        world = self.batch.worlds[index]
        return layout.make_episode(world["step"], world["episode_reward"], world["player"]["achievements"])

    def get_state(self) -> np.ndarray:
        """Return the complete game state as a uint8 array. It does not include the last observation."""
        self.require_reset()
        return self.batch.get_state()

    def set_state(self, state: np.ndarray | bytes) -> None:
        """Restore a `get_state()` of this environment, or of one made with the same keywords."""
        self.batch.set_state(state)
        self.has_reset = True


class CrafterEnv(EnvBase, gym.Env):
    """After `reset(seed=s)`, the game of `crafter.Env(seed=s)`."""

    metadata = METADATA

    def __init__(self, render_mode: str | None = None, step_info: bool = True, **settings: Any) -> None:
        require(step_info in (True, False), f"step_info must be True or False, not {step_info!r}")
        super().__init__(1, 1, render_mode, Settings(**settings))
        self.step_info = step_info
        self.metadata = dict(METADATA)  # SyncVectorEnv of Gymnasium 1.1 writes to it
        self.observation_space, self.action_space = self.make_spaces()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        check_seed(seed)
        require_unchanged_rules()
        super().reset(seed=None if seed is None else int(seed))
        if seed is not None:
            self.batch.set_seed(0, int(seed))
        self.has_reset = True
        frames, reports = self.batch.run_commands(layout.RESET_COMMAND)
        return frames[0, 0], layout.unpack_report(reports)[2] if self.step_info else {}

    def step(self, action: int | np.integer | np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.require_reset()
        if self.batch.worlds["done"][0]:
            raise gym.error.ResetNeeded("the episode has ended: call reset()")
        frames, reports = self.batch.run_commands(layout.parse_action(action))
        reward = reports["reward"].item() if self.batch.settings.reward else 0.0
        if self.step_info or self.batch.worlds["done"][0]:
            return frames[0, 0], reward, *layout.unpack_report(reports)
        return frames[0, 0], reward, False, False, {}

    def render(self) -> Any:
        return self.large_frame()


def parse_autoreset_mode(value: AutoresetMode | str) -> AutoresetMode:
    """Accept "NextStep", "next-step" and "NEXT_STEP" alike."""
    if isinstance(value, AutoresetMode):
        return value
    modes = {mode.value.lower(): mode for mode in AutoresetMode}
    key = re.sub("[-_]", "", str(value).lower())
    require(key in modes, f"autoreset_mode must be next-step, same-step or disabled, not {value!r}")
    return modes[key]


class CrafterVectorEnv(EnvBase, gym.vector.VectorEnv):
    """Many environments in one compiled call, with the results that `SyncVectorEnv` would give."""

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        threads: int | None = None,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **settings: Any,
    ) -> None:
        threads = limit_core_count(numba.config.NUMBA_NUM_THREADS) if threads is None else threads  # type: ignore[attr-defined]
        check_integer("num_envs", num_envs, 1, MAX_ENVS)
        check_integer("threads", threads, 1, 4096)
        if max_episode_steps not in (None, -1):  # as in `gym.make`, where -1 means no TimeLimit wrapper
            check_integer("max_episode_steps", max_episode_steps, 1, 2**63)
            settings["length"] = min(max_episode_steps, Settings(**settings).length or max_episode_steps)  # type: ignore[type-var]
        super().__init__(num_envs, threads, render_mode, Settings(**settings))
        self.num_envs = num_envs
        self.autoreset_mode = parse_autoreset_mode(autoreset_mode)
        self.metadata = {**METADATA, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = self.make_spaces()
        self.observation_space = layout.batch_frame_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.finished: dict[int, Episode] = {}  # the episodes that the last step ended, by environment index

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        require_unchanged_rules()
        seeds: Any = seed
        if np.ndim(seeds) == 0:
            check_seed(seeds)
            super().reset(seed=None if seeds is None else int(seeds))
            seeds = [None if seeds is None else int(seeds) + index for index in range(self.num_envs)]
        require(len(seeds) == self.num_envs, f"seed must have num_envs={self.num_envs} entries, not {len(seeds)}")
        for value in seeds:
            check_seed(value)
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise InputError(f"reset_mask must be bool with shape ({self.num_envs},), not {mask.dtype} {mask.shape}")
        if not mask.all():
            self.require_reset()
        for index, value in enumerate(seeds):
            if mask[index] and value is not None:
                self.batch.set_seed(index, int(value))
        (frames,), (reports,) = self.batch.run_commands(np.where(mask, RESET, SKIP))
        if not mask.all():
            frames[~mask] = self.batch.render_last_observations(~mask)
        self.has_reset = True
        self.finished = {}
        return frames, layout.make_vector_info(reports, mask)

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        is_same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        frames, reports = self.batch.run_commands(self.make_commands(actions), autoreset=is_same_step)
        # An environment that was reset within this call wrote its last step to row 1.
        done_mask = reports["step"][0] == 0 if is_same_step else self.batch.worlds["done"]
        done_indices = done_mask.nonzero()[0].tolist()
        rewards, terminated, truncated = (reports[key][0].copy() for key in ("reward", "terminated", "truncated"))
        info = layout.make_vector_info(reports[0], np.ones(self.num_envs, bool))
        self.finished = {}
        for i in done_indices:
            report = reports[-1, i]
            self.finished[i] = layout.make_episode(report["step"], report["episode_reward"], report["achievements"])
            rewards[i] = report["reward"]
            terminated[i] = report["terminated"]
            truncated[i] = report["truncated"]
        if is_same_step and done_indices:
            final_obs = np.full(self.num_envs, None)
            for i in done_indices:
                final_obs[i] = frames[1, i].copy()
            info |= {"final_obs": final_obs, "_final_obs": done_mask}
            info |= {"final_info": layout.make_vector_info(reports[1], done_mask), "_final_info": done_mask.copy()}
        if not self.batch.settings.reward:
            rewards[:] = 0.0
        return frames[0], rewards, terminated, truncated, info

    def make_commands(self, actions: Any) -> np.ndarray:
        """Validate `actions`, and substitute a reset for each environment whose episode ended on the last step."""
        self.require_reset()
        commands = layout.parse_actions(actions, self.num_envs)
        done_mask = self.batch.worlds["done"]
        if self.autoreset_mode is AutoresetMode.DISABLED and done_mask.any():
            raise gym.error.ResetNeeded(f"environments {done_mask.nonzero()[0]} have ended: reset with a reset_mask")
        commands[done_mask] = RESET
        return commands

    def set_state(self, state: np.ndarray | bytes) -> None:
        super().set_state(state)
        self.finished = {}

    def render(self) -> Any:
        return tuple(self.large_frame(index) for index in range(self.num_envs))


if __name__ == "__main__":
    import crafter_ood_env  # noqa: F401  # registers the environment under the module's own name
    from crafter_engine.keyboard import main

    main()
else:
    start_recording()
    read_library()
    gym.register("CrafterOOD-v0", "crafter_ood_env:CrafterEnv", vector_entry_point="crafter_ood_env:CrafterVectorEnv")
