"""World records as bytes. Compiled code does no bounds checks, so a state is validated before it is restored."""

import zlib

import numpy as np

from crafter_engine import rng
from crafter_engine.data import AREA, ITEM_MAX, MATERIALS, VARIANT_COUNT, Kind
from crafter_engine.settings import InputError, require
from crafter_engine.state import PLAYER_SLOT, SLOTS, WORLD, World

# Each saved record has its CRC-32 in the padding after `done`. States saved by 0.1.0 have zeros there.
CHECKSUM = np.dtype({"names": ["crc"], "formats": [np.uint32], "offsets": [116], "itemsize": WORLD.itemsize})
MAX_STEP = 10**7


def serialize_worlds(worlds: np.ndarray) -> np.ndarray:
    state = worlds.view(np.uint8).copy()
    state.view(CHECKSUM)["crc"] = [zlib.crc32(row.data) for row in state.reshape(len(worlds), -1)]
    return state


def deserialize_worlds(state: np.ndarray | bytes, current_worlds: np.ndarray) -> np.ndarray:
    """Return the world records in `state`, which must match `current_worlds` in count and settings."""
    is_bytes = isinstance(state, bytes | bytearray | memoryview)
    array = np.frombuffer(state, np.uint8).copy() if is_bytes else np.array(state)
    expected_shape = (current_worlds.nbytes,)
    if array.dtype != np.uint8 or array.shape != expected_shape:
        raise InputError(
            f"state must be uint8 with shape {expected_shape} for num_envs={len(current_worlds)}, "
            f"got {array.dtype} {array.shape}"
        )
    checksums = array.view(CHECKSUM)["crc"].tolist()
    array.view(CHECKSUM)["crc"] = 0
    worlds = array.view(WORLD)
    for index, row in enumerate(array.reshape(len(worlds), -1)):
        require(
            checksums[index] in (0, zlib.crc32(row.data)), f"state is damaged: wrong checksum for environment {index}"
        )
        require(is_consistent(worlds[index]), f"state is damaged: invalid values for environment {index}")
    if (worlds["settings"] != current_worlds["settings"]).any():
        raise InputError("state was saved with another variant_probs, abundance, length or held_out")
    return worlds


def is_in_range(values: np.ndarray, stop: int | np.ndarray) -> bool:
    return bool(((values >= 0) & (values < stop)).all())


def is_consistent(world: World) -> bool:
    """Check every field that compiled code uses as an index."""
    creatures = world["creatures"][PLAYER_SLOT : world["slot_count"]]
    chunk_order = world["chunk_order"][: world["chunk_count"]]
    return bool(
        0 <= world["step"] <= min(world["settings"]["length"], MAX_STEP)
        and 0 <= world["stream"]["position"] <= rng.WORDS
        and PLAYER_SLOT < world["slot_count"] <= SLOTS
        and is_in_range(world["player"]["inventory"], ITEM_MAX + 1)
        and is_in_range(world["material"], len(MATERIALS))
        and is_in_range(world["variant"], VARIANT_COUNT)
        and world["chunk_count"] == np.count_nonzero(world["chunk_visited"])
        and is_in_range(chunk_order, len(world["chunk_visited"]))
        and is_in_range(creatures["kind"], len(Kind))
        and is_in_range(creatures["x"], AREA)
        and is_in_range(creatures["y"], AREA)
        and is_in_range(creatures["facing"], 4)
        and is_in_range(creatures["variant"], VARIANT_COUNT - creatures["facing"])
        and np.count_nonzero(world["occupant"]) == len(creatures)
        and (world["occupant"][creatures["x"], creatures["y"]] == np.arange(PLAYER_SLOT, world["slot_count"])).all()
    )
