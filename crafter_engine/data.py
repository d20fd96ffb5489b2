"""The game's names and rule tables, read from the installed crafter package."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from crafter import constants


def make_constants(title: str, names: Iterable[str]) -> Any:
    """Return 0, 1, 2, ... by upper-case name. Unlike an enum's members, they can index arrays in compiled code."""
    fields = [name.upper() for name in names]
    return collections.namedtuple(title, fields)(*range(len(fields)))


def get_crafter_rules() -> dict[str, Any]:
    names = "actions", "achievements", "items", "materials", "walkable", "collect", "place", "make"
    return {name: getattr(constants, name) for name in names}


CRAFTER_RULES = copy.deepcopy(get_crafter_rules())  # as they are compiled into the engine, with any earlier edits
ASSET_DIRECTORY = constants.root / "assets"
ACTIONS: tuple[str, ...] = tuple(constants.actions)
ACHIEVEMENTS: tuple[str, ...] = tuple(constants.achievements)
ITEMS: tuple[str, ...] = tuple(constants.items)
MATERIALS: tuple[str, ...] = ("outside", *constants.materials)
EPISODE_KEYS = [f"achievement_{name}" for name in ACHIEVEMENTS]
Episode = dict[str, float]  # a line of crafter.Recorder's stats.jsonl: length, reward and the EPISODE_KEYS counts

Action = make_constants("Actions", ACTIONS)
Achievement = make_constants("Achievements", ACHIEVEMENTS)
Item = make_constants("Items", ITEMS)
Material = make_constants("Materials", MATERIALS)
Kind = make_constants("Kinds", ["player", "cow", "zombie", "skeleton", "arrow", "plant"])  # in the semantic map's order
Direction = make_constants("Directions", ["left", "right", "up", "down", "nowhere"])
DX = np.array([-1, 1, 0, 0, 0])
DY = np.array([0, 0, -1, 1, 0])

AREA = 64  # the map's side, in tiles
CHUNK = 12  # the side of the squares in which populations are balanced
CHUNKS_PER_SIDE = -(-AREA // CHUNK)
VARIANT_COUNT = 4  # variants of an object
RIPE_AGE = 300  # a plant older than this can be eaten

ITEM_START = np.array([constants.items[name]["initial"] for name in ITEMS])
ITEM_MAX = np.array([constants.items[name]["max"] for name in ITEMS])
HEALTH_START = np.array([0, 3, 5, 3, 0, 1])  # by Kind; the player's health is an item


def make_material_mask(names: Iterable[str]) -> np.ndarray:
    return np.isin(MATERIALS, list(names))


def make_item_counts(amounts: dict[str, int]) -> list[int]:
    return [amounts.get(name, 0) for name in ITEMS]


WALKABLE = make_material_mask(constants.walkable)
PLAYER_WALKABLE = make_material_mask([*constants.walkable, "lava"])
ARROW_WALKABLE = make_material_mask([*constants.walkable, "water", "lava"])

# One record type serves collecting, placing and making; each uses the fields that crafter's data gives it.
RULE = np.dtype(
    [
        ("exists", np.bool_),
        ("items", np.int64, len(ITEMS)),  # needed to collect, consumed to place or make
        ("materials", np.uint8, len(MATERIALS)),  # where it can be placed, or what must be nearby to make it
        ("product", np.int64),  # the Item gained
        ("amount", np.int64),
        ("probability", np.float64),
        ("leaves", np.int64),  # the Material in front of the player afterwards
        ("achievement", np.int64),
    ],
    align=True,
)


def build_collect_rules() -> np.ndarray:
    """Return a rule for each Material."""
    rules = np.zeros(len(MATERIALS), RULE)
    for material, entry in constants.collect.items():
        ((product, amount),) = entry["receive"].items()
        rule = rules[MATERIALS.index(material)]
        rule["exists"] = True
        rule["achievement"] = ACHIEVEMENTS.index(f"collect_{product}")
        rule["items"] = make_item_counts(entry["require"])
        rule["probability"] = entry.get("probability", 1)
        rule["product"] = ITEMS.index(product)
        rule["amount"] = amount
        rule["leaves"] = MATERIALS.index(entry["leaves"])
    return rules


def build_action_rules(verb: str) -> np.ndarray:
    """Return a rule for each Action that begins with `verb`, which is "place" or "make"."""
    rules = np.zeros(len(ACTIONS), RULE)
    for name, entry in getattr(constants, verb).items():
        rule = rules[ACTIONS.index(f"{verb}_{name}")]
        rule["exists"] = True
        rule["achievement"] = ACHIEVEMENTS.index(f"{verb}_{name}")
        rule["items"] = make_item_counts(entry["uses"])
        rule["materials"] = make_material_mask(entry["where" if verb == "place" else "nearby"])
        if verb == "make":
            rule["product"] = ITEMS.index(name)
            rule["amount"] = entry["gives"]
        elif entry["type"] == "material":
            rule["leaves"] = MATERIALS.index(name)
    return rules


COLLECT = build_collect_rules()
PLACE = build_action_rules("place")
MAKE = build_action_rules("make")
