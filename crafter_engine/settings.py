"""Validation of the environment's keywords, and their conversion to the record that the engine reads."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from crafter_engine.data import CRAFTER_RULES, VARIANT_COUNT, get_crafter_rules
from crafter_engine.state import SETTINGS

ABUNDANCE = {  # a tree, coal, cow, zombie or skeleton appears where uniform() exceeds its threshold
    "default": (0.8, 0.85, 0.985, 0.993, 0.95),
    "easy2": (0.6, 0.7, 0.97, 0.9968, 0.977),
    "easy4": (0.2, 0.4, 0.91, 0.998, 0.99),
    "hard2": (0.9, 0.92, 0.993, 0.985, 0.9),
    "hard4": (0.945, 0.963, 0.9968, 0.96, 0.8),
    "mix4": (0.2, 0.4, 0.91, 0.96, 0.8),
}
UNLIMITED_LENGTH = 2**62  # the stored value of length=None
MIN_IMAGE_SIZE = 18  # below this the digits would have no pixels
MAX_IMAGE_SIZE = 1024


class InputError(ValueError):
    """Invalid input from the user. Entry points print the message without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_unchanged_rules() -> None:
    if (rules := get_crafter_rules()) != CRAFTER_RULES:
        name = next(name for name in rules if rules[name] != CRAFTER_RULES[name])
        raise InputError(
            f"crafter.constants.{name} was edited after crafter_ood_env was imported, and the engine is compiled with "
            "the earlier rules: make the edit before that import"
        )


def variant_shares(value: float | Sequence[float], name: str = "variant_probs") -> tuple[float, ...]:
    """Return the four variants' probabilities, given variant 1's or all four. `name` is for error messages."""
    try:
        probs = np.array(value, float).reshape(-1).tolist()
    except (TypeError, ValueError):
        raise InputError(f"{name} takes one number or four, not {value!r}") from None
    text = " ".join(f"{prob:g}" for prob in probs)
    require(len(probs) in (1, VARIANT_COUNT), f"{name} takes one probability or four, not {len(probs)}")
    if not all(0 <= prob <= 1 for prob in probs):
        are_percentages = all(0 <= prob <= 100 for prob in probs)
        hint = f"; did you mean {' '.join(f'{prob / 100:g}' for prob in probs)}?" if are_percentages else ""
        raise InputError(f"{name} takes probabilities between 0 and 1, not {text}{hint}")
    if len(probs) == 1:
        probs += [(1 - probs[0]) / (VARIANT_COUNT - 1)] * (VARIANT_COUNT - 1)
    if abs(sum(probs) - 1) > 0.0015:  # accepts 0.333 three times
        raise InputError(f"{name} takes four probabilities that sum to 1, but {text} sum to {sum(probs):g}")
    return tuple(round(prob / sum(probs), 12) for prob in probs)


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if not is_integer(value) or not minimum <= value <= maximum:  # type: ignore[operator]
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")


def check_seed(seed: object) -> None:
    if seed is not None and (not is_integer(seed) or seed < 0):  # type: ignore[operator]
        raise InputError(f"a seed must be None or a non-negative integer, not {seed!r}")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The environment's keywords. See docs/environment.md."""

    variant_probs: float | Sequence[float] = 1.0
    inventory: bool = True
    image_size: int = 64
    abundance: str = "default"
    texture_dir: str | os.PathLike[str] | None = None
    length: int | None = 10_000
    held_out: bool = False
    reward: bool = True

    def __post_init__(self) -> None:
        require_unchanged_rules()
        variant_shares(self.variant_probs)
        check_integer("image_size", self.image_size, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
        if self.length is not None:
            check_integer("length", self.length, 1, 1_000_000)
        for name in "inventory", "held_out", "reward":
            value = getattr(self, name)
            require(value in (True, False), f"{name} must be True or False, not {value!r}")
        if self.abundance not in ABUNDANCE:
            raise InputError(f"abundance must be one of {', '.join(ABUNDANCE)}, not {self.abundance!r}")

    def to_record(self) -> np.ndarray:
        bounds = np.cumsum(variant_shares(self.variant_probs))
        # Crafter's world seeds are all below 2**31, so no ordinary seed leads to a held-out world.
        world_offset = 2**31 if self.held_out else 0
        length = self.length or UNLIMITED_LENGTH
        return np.array((*ABUNDANCE[self.abundance], bounds[:-1] / bounds[-1], length, world_offset), SETTINGS)
