"""The world record, which holds one game, and the operations that keep it consistent. Maps are indexed [x, y]."""

from typing import Any

import numpy as np

from crafter_engine import rng
from crafter_engine.data import (
    ACHIEVEMENTS,
    AREA,
    CHUNK,
    CHUNKS_PER_SIDE,
    DX,
    DY,
    HEALTH_START,
    ITEMS,
    MATERIALS,
    VARIANT_COUNT,
    Item,
    Kind,
    Material,
)
from crafter_engine.jit import jit

# Saved states and checkpoints hold WORLD's bytes: a change to these records needs a migration.
CREATURE = np.dtype(
    [
        ("kind", np.int8),
        ("x", np.int8),
        ("y", np.int8),
        ("health", np.int8),
        ("facing", np.int8),
        ("variant", np.int8),
        ("cooldown", np.int8),  # steps until a zombie attacks or a skeleton shoots again
        ("age", np.int16),  # of a plant
    ]
)
PLAYER = np.dtype(
    [
        ("inventory", np.int64, len(ITEMS)),
        ("achievements", np.int64, len(ACHIEVEMENTS)),
        ("hunger", np.float64),
        ("thirst", np.float64),
        ("fatigue", np.float64),
        ("recovery", np.float64),
        ("previous_health", np.int64),
        ("sleeping", np.bool_),
    ],
    align=True,
)
SETTINGS = np.dtype(
    [
        *((name, np.float64) for name in ("tree", "coal", "cow", "zombie", "skeleton")),  # abundance thresholds
        ("variant_bounds", np.float64, VARIANT_COUNT - 1),  # cumulative probabilities of the variants
        ("length", np.int64),
        ("world_offset", np.int64),
    ],
    align=True,
)

EMPTY_SLOT = 0
PLAYER_SLOT = 1
# A tile holds one creature, and in a step each creature adds at most one more, so the list cannot overflow.
SLOTS = 1 + 2 * AREA * AREA
WORLD = np.dtype(
    [
        ("settings", SETTINGS),
        ("seed", np.int64),
        ("episode", np.int64),
        ("step", np.int64),
        ("episode_reward", np.float64),
        ("done", np.bool_),
        ("stream", rng.STREAM),
        ("variant_stream", np.uint64),
        ("player", PLAYER),
        ("material", np.uint8, (AREA, AREA)),
        ("variant", np.uint8, (AREA, AREA)),
        ("occupant", np.int16, (AREA, AREA)),  # a slot in `creatures`, or EMPTY_SLOT
        ("chunk_material_counts", np.int16, (CHUNKS_PER_SIDE**2, len(MATERIALS))),  # tiles of each material
        ("chunk_visited", np.uint8, CHUNKS_PER_SIDE**2),
        ("chunk_order", np.int8, CHUNKS_PER_SIDE**2),  # the chunks that have held a creature, earliest first
        ("chunk_count", np.int64),
        ("slot_count", np.int64),
        ("has_gaps", np.bool_),
        ("creatures", CREATURE, SLOTS),  # in creation order; the player, arrows and plants too
    ],
    align=True,
)
# Records of the dtypes above, whose fields compiled code reads as attributes.
World = Any
Creature = Any


@jit
def is_inside(x: int, y: int) -> bool:
    return 0 <= x < AREA and 0 <= y < AREA


@jit
def get_chunk_index(x: int, y: int) -> int:
    return x // CHUNK * CHUNKS_PER_SIDE + y // CHUNK


@jit
def get_adjacent_position(creature: Creature, direction: int) -> tuple[int, int]:
    return creature.x + DX[direction], creature.y + DY[direction]


@jit
def get_material(world: World, x: int, y: int) -> np.int64:
    return np.int64(world.material[x, y]) if is_inside(x, y) else Material.OUTSIDE


@jit
def get_occupant(world: World, x: int, y: int) -> int:
    return world.occupant[x, y] if is_inside(x, y) else EMPTY_SLOT


@jit
def is_free(world: World, x: int, y: int, walkable: np.ndarray) -> bool:
    return walkable[get_material(world, x, y)] and world.occupant[x, y] == EMPTY_SLOT


@jit
def is_present(world: World, slot: int) -> bool:
    """Return False for a removed creature, whose slot remains until `compact_slots`."""
    creature = world.creatures[slot]
    return world.occupant[creature.x, creature.y] == slot


@jit
def get_player_distance(world: World, x: int, y: int) -> int:
    body = world.creatures[PLAYER_SLOT]
    return abs(body.x - x) + abs(body.y - y)


@jit
def set_material(world: World, x: int, y: int, material: int) -> None:
    material_counts = world.chunk_material_counts[get_chunk_index(x, y)]
    material_counts[world.material[x, y]] -= 1
    material_counts[material] += 1
    world.material[x, y] = material
    has_variants = material == Material.TREE or material == Material.STONE or material == Material.COAL
    world.variant[x, y] = rng.sample_variant(world) if has_variants else 0


@jit
def set_position(world: World, slot: int, x: int, y: int) -> None:
    creature = world.creatures[slot]
    creature.x, creature.y = x, y
    world.occupant[x, y] = slot
    chunk = get_chunk_index(x, y)
    if not world.chunk_visited[chunk]:
        world.chunk_visited[chunk] = True
        world.chunk_order[world.chunk_count] = chunk
        world.chunk_count += 1


@jit
def add_creature(world: World, kind: int, x: int, y: int) -> int:
    """Create a creature on a free tile and return its slot."""
    slot = world.slot_count
    world.slot_count += 1
    creature = world.creatures[slot]
    creature.kind = kind
    creature.health = HEALTH_START[kind]
    creature.facing = creature.cooldown = creature.age = 0
    creature.variant = rng.sample_variant(world) if Kind.COW <= kind <= Kind.SKELETON else 0
    set_position(world, slot, x, y)
    return slot


@jit
def remove_creature(world: World, slot: int) -> None:
    creature = world.creatures[slot]
    world.occupant[creature.x, creature.y] = EMPTY_SLOT
    world.has_gaps = True


@jit
def move_creature(world: World, slot: int, direction: int, walkable: np.ndarray) -> bool:
    """Move one tile if the target is free, and return whether it is. A creature removed this step does not move."""
    creature = world.creatures[slot]
    x, y = get_adjacent_position(creature, direction)
    free = is_free(world, x, y, walkable)
    if free and is_present(world, slot):
        world.occupant[creature.x, creature.y] = EMPTY_SLOT
        set_position(world, slot, x, y)
    return free


@jit
def apply_damage(world: World, slot: int, damage: int) -> None:
    if slot == PLAYER_SLOT:
        inventory = world.player.inventory
        inventory[Item.HEALTH] = max(0, inventory[Item.HEALTH] - damage)
    else:
        creature = world.creatures[slot]
        creature.health = max(0, creature.health - damage)


@jit
def compact_slots(world: World) -> None:
    """Free the slots of removed creatures, keeping the others in creation order."""
    if not world.has_gaps:
        return
    next_slot = PLAYER_SLOT + 1
    for slot in range(next_slot, world.slot_count):
        if is_present(world, slot):
            creature = world.creatures[slot]
            world.occupant[creature.x, creature.y] = next_slot
            world.creatures[next_slot] = creature
            next_slot += 1
    world.slot_count = next_slot
    world.has_gaps = False
