"""Actions and a batch's results in the layouts of Gymnasium and crafter.Recorder."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from crafter_engine.batch import REPORT, RESET
from crafter_engine.data import ACHIEVEMENTS, ACTIONS, EPISODE_KEYS, ITEMS, Episode

INFO_KEYS = "inventory", "achievements", "discount", "semantic", "player_pos", "reward"
NESTED_INFO = [
    (key, names, ["_" + name for name in names])
    for key, names in [("inventory", ITEMS), ("achievements", ACHIEVEMENTS)]
]
RESET_COMMAND = np.array([RESET], np.int64)
ACTION_COMMANDS = [np.array([action], np.int64) for action in range(len(ACTIONS))]


def parse_action(action: Any) -> np.ndarray:
    """Return the command array for a single environment's action."""
    value = np.asarray(action)
    if value.dtype.kind not in "iu" or value.size != 1 or not 0 <= value.item() < len(ACTIONS):
        raise ValueError(f"action must be an integer from 0 to {len(ACTIONS) - 1}, not {action!r}")
    return ACTION_COMMANDS[value.item()]


def parse_actions(actions: Any, count: int) -> np.ndarray:
    """Return a new command array for the actions of `count` environments."""
    actions = np.asarray(actions)
    if actions.shape != (count,) or actions.dtype.kind not in "iu":
        raise ValueError(f"actions must be integers with shape ({count},), not {actions.dtype} {actions.shape}")
    commands = actions.astype(np.int64)
    if commands.view(np.uint64).max() >= len(ACTIONS):  # a negative action is a large unsigned integer
        raise ValueError(f"actions must be from 0 to {len(ACTIONS) - 1}, not {actions.min()} to {actions.max()}")
    return commands


def unpack_report(reports: np.ndarray) -> tuple[bool, bool, dict[str, Any]]:
    """Return `terminated`, `truncated` and Crafter's `info` from an array with one REPORT."""
    inventory, achievements, position, discount, reward, _, _, terminated, truncated, semantic = reports.item()
    info = {
        "inventory": dict(zip(ITEMS, inventory.tolist(), strict=True)),
        "achievements": dict(zip(ACHIEVEMENTS, achievements.tolist(), strict=True)),
        "discount": discount,
        "semantic": semantic,
        "player_pos": position,
        "reward": reward,
    }
    return terminated, truncated, info


def make_episode(length: int, reward: float, achievements: np.ndarray) -> Episode:
    counts = dict(zip(EPISODE_KEYS, achievements.tolist(), strict=True))
    return {"length": int(length), "reward": round(float(reward), 1), **counts}


def batch_frame_space(space: Any, count: int) -> gym.Space:
    """`batch_space` with broadcast bounds. Materialized bounds would take four frames of memory per environment."""
    batched = batch_space(space, 1)
    batched._shape = (count, *space.shape)
    for bound in "low", "high", "bounded_below", "bounded_above":
        setattr(batched, bound, np.broadcast_to(getattr(space, bound), batched._shape))
    return batched


def make_vector_info(reports: np.ndarray, mask: np.ndarray) -> dict[str, Any]:
    """Return infos in Gymnasium's vector layout: zeros outside `mask`, and a copy of `mask` as `_key` for each key."""
    if not mask.all():
        selected_reports = reports[mask]
        reports = np.zeros(len(mask), REPORT)
        reports[mask] = selected_reports
    masks = iter(mask[None].repeat(len(ITEMS) + len(ACHIEVEMENTS) + len(INFO_KEYS), axis=0))
    info: dict[str, Any] = {}
    for key in INFO_KEYS:
        info[key] = reports[key]
        info["_" + key] = next(masks)
    for key, names, mask_names in NESTED_INFO:
        info[key] = dict(zip(names, reports[key].T.copy(), strict=False))
        info[key].update(zip(mask_names, masks, strict=False))
    return info
