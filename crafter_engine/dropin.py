"""A replacement for `crafter.Env` of crafter 1.8.3, for code that uses the four-value step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from crafter.env import BaseClass, BoxSpace, DiscreteSpace

from crafter_engine.batch import Batch
from crafter_engine.data import ACTIONS, AREA
from crafter_engine.layout import RESET_COMMAND, parse_action, unpack_report
from crafter_engine.settings import (
    MAX_IMAGE_SIZE,
    MIN_IMAGE_SIZE,
    Settings,
    check_integer,
    is_integer,
    require,
    require_unchanged_rules,
)
from crafter_engine.textures import COLUMNS

Size = int | Sequence[int] | np.ndarray
UNSUPPORTED_ATTRIBUTES = {"_area", "_view", "_size", "_reward", "_length", "_world", "_player", "_textures", "_step"}


def parse_square(name: str, value: Size, minimum: int, maximum: int) -> int:
    """Return the side of a square that is given as `side` or `(side, side)`."""
    sides = np.ravel(value).tolist()
    expected = f"({minimum}, {minimum})" if minimum == maximum else "square"
    is_square = len(sides) in (1, 2) and sides[0] == sides[-1]
    require(is_square and (minimum < maximum or sides[0] == minimum), f"{name} must be {expected}, not {value!r}")
    check_integer(name, sides[0], minimum, maximum)
    return sides[0]


class Env(BaseClass):
    """`crafter.Env` on the compiled engine. `keywords` are those of CrafterOOD-v0, such as `variant_probs`."""

    def __init__(
        self,
        area: Size = (64, 64),
        view: Size = (9, 9),
        size: Size = (64, 64),
        reward: bool = True,
        length: int | None = 10_000,
        seed: int | None = None,
        **keywords: Any,
    ) -> None:
        parse_square("area", area, AREA, AREA)
        parse_square("view", view, COLUMNS, COLUMNS)
        require("image_size" not in keywords, "Env takes size, not image_size")
        image_size = parse_square("size", size, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
        self.batch = Batch(1, Settings(image_size=image_size, reward=reward, length=length or None, **keywords))
        self._seed = seed
        self.has_reset = False
        self.observation_space = BoxSpace(0, 255, (image_size, image_size, 3), np.uint8)
        self.action_space = DiscreteSpace(len(ACTIONS))
        self.action_names = list(ACTIONS)
        self.reward_range = None
        self.metadata = None

    def __setattr__(self, name: str, value: Any) -> None:
        """Other code reseeds crafter.Env by assigning `_seed`. An assignment that would have no effect is refused."""
        require(name not in UNSUPPORTED_ATTRIBUTES, f"Env cannot change {name}: pass the value to its constructor")
        if name == "_seed":
            require(value is None or is_integer(value), f"seed must be None or an integer, not {value!r}")
            value = np.random.randint(0, 2**31 - 1) if value is None else value
            episode = self._episode
            self.batch.set_seed(0, value)
            self._episode = episode
        super().__setattr__(name, value)

    @property
    def _episode(self) -> int:
        return int(self.batch.worlds["episode"][0])

    @_episode.setter
    def _episode(self, episode: int) -> None:
        self.batch.worlds["episode"][0] = episode

    def reset(self) -> np.ndarray:
        require_unchanged_rules()
        self.has_reset = True
        return self.batch.run_commands(RESET_COMMAND).frames[0, 0]

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        require(self.has_reset, "call reset() before step()")
        frames, reports = self.batch.run_commands(parse_action(action))
        terminated, truncated, info = unpack_report(reports)
        reward = info["reward"] if self.batch.settings.reward else 0.0
        return frames[0, 0], reward, terminated or truncated, info

    def render(self, size: Size | None = None) -> np.ndarray:
        """Return the current frame. Unlike crafter's, this does not advance the game's random stream."""
        require(self.has_reset, "call reset() before render()")
        size = self.batch.settings.image_size if size is None else size
        return self.batch.render_frame(0, parse_square("size", size, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE))

    def close(self) -> None:
        """Do nothing: the environment holds no external resources."""
