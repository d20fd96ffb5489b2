"""The state of the Gymnasium wrappers around a script's environments, such as NormalizeReward's running variance."""

import collections
import types
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch


def list_wrappers(envs: Any) -> Iterator[Any]:
    while isinstance(envs, gym.vector.VectorWrapper):
        yield envs
        envs = envs.env


def encode_state(value: Any, depth: int = 3) -> tuple[str, Any] | None:
    """Return the kind and the contents of the data in `value`, in types that a checkpoint can load; else None."""
    if isinstance(value, np.ndarray | np.generic):
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return None if value.dtype.kind not in "biuf" else (kind, torch.from_numpy(np.array(value)))
    if type(value) in (bool, int, float) or isinstance(value, torch.Tensor):
        return "plain", value
    if isinstance(value, np.random.Generator):
        return "generator", value.bit_generator.state
    if isinstance(value, list | collections.deque):
        items = [encode_state(item, depth) for item in value]
        return ("sequence", items) if all(items) else None
    is_configuration = callable(value) or isinstance(value, gym.Space | types.ModuleType)
    if not depth or is_configuration or not hasattr(value, "__dict__"):
        return None
    states = {name: encode_state(item, depth - 1) for name, item in vars(value).items() if name != "env"}
    return "object", {name: state for name, state in states.items() if state}


def decode_state(state: tuple[str, Any], live_value: Any) -> Any:
    """Invert `encode_state`. An object is restored in place."""
    kind, contents = state
    if kind in ("array", "scalar"):
        return contents.numpy() if kind == "array" else contents.numpy()[()]
    if kind == "sequence":
        items = [decode_state(item, None) for item in contents]
        return collections.deque(items, live_value.maxlen) if isinstance(live_value, collections.deque) else items
    if kind == "generator":
        live_value = live_value or np.random.default_rng()
        live_value.bit_generator.state = contents
    elif kind == "object":
        for name, item in contents.items():
            vars(live_value)[name] = decode_state(item, vars(live_value).get(name))
    return contents if kind == "plain" else live_value
