"""Spawning and despawning, which keep each chunk's creatures near their target counts."""

from typing import NamedTuple

import numpy as np

from crafter_engine.data import AREA, CHUNK, CHUNKS_PER_SIDE, Kind, Material
from crafter_engine.jit import jit
from crafter_engine.rng import randint, uniform
from crafter_engine.state import (
    EMPTY_SLOT,
    PLAYER_SLOT,
    World,
    add_creature,
    compact_slots,
    get_chunk_index,
    get_player_distance,
    is_present,
    remove_creature,
)


class Species(NamedTuple):
    kind: int
    habitat: int  # the Material on which it spawns
    min_habitat_count: int  # habitat tiles that a chunk needs for a spawn
    spawn_probability: float
    spawn_distance: int  # the minimum distance from the player
    despawn_probability: float
    despawn_distance: int


ZOMBIES = Species(Kind.ZOMBIE, Material.GRASS, 50, 0.3, 6, 0.4, 0)
SKELETONS = Species(Kind.SKELETON, Material.PATH, 6, 0.1, 7, 0.1, 7)
COWS = Species(Kind.COW, Material.GRASS, 30, 0.01, 5, 0.1, 5)
CREATURE_COUNTS_SHAPE = (CHUNKS_PER_SIDE**2, len(Kind))


@jit
def balance_chunks(world: World, daylight: float, creature_counts: np.ndarray) -> None:
    creature_counts[:] = 0
    for slot in range(PLAYER_SLOT + 1, world.slot_count):
        creature = world.creatures[slot]
        creature_counts[get_chunk_index(creature.x, creature.y), creature.kind] += 1
    zombie_target = int(3.5 - 3 * daylight)
    for chunk in world.chunk_order[: world.chunk_count]:
        balance_species(world, chunk, creature_counts, ZOMBIES, zombie_target, zombie_target)
        balance_species(world, chunk, creature_counts, SKELETONS, 1, 2)
        balance_species(world, chunk, creature_counts, COWS, 1, int(1.5 + daylight))
    compact_slots(world)


@jit
def balance_species(
    world: World, chunk: int, creature_counts: np.ndarray, species: Species, min_count: int, max_count: int
) -> None:
    count = creature_counts[chunk, species.kind]
    habitat_count = world.chunk_material_counts[chunk, species.habitat]
    if (
        count < min_count
        and habitat_count >= species.min_habitat_count
        and uniform(world.stream) < species.spawn_probability
    ):
        spawn_creature(world, chunk, species, randint(world.stream, np.int64(habitat_count)))
    elif count > max_count and uniform(world.stream) < species.despawn_probability:
        despawn_creature(world, chunk, species, randint(world.stream, count))


@jit
def spawn_creature(world: World, chunk: int, species: Species, index: int) -> None:
    """Add a creature on the chunk's `index`th tile of habitat, unless that is occupied or near the player."""
    left, top = chunk // CHUNKS_PER_SIDE * CHUNK, chunk % CHUNKS_PER_SIDE * CHUNK
    for x in range(left, min(left + CHUNK, AREA)):
        for y in range(top, min(top + CHUNK, AREA)):
            index -= world.material[x, y] == species.habitat
            if index < 0:
                if world.occupant[x, y] == EMPTY_SLOT and get_player_distance(world, x, y) >= species.spawn_distance:
                    add_creature(world, species.kind, x, y)
                return


@jit
def despawn_creature(world: World, chunk: int, species: Species, index: int) -> None:
    """Remove the chunk's `index`th oldest creature of a species, unless it is near the player."""
    for slot in range(PLAYER_SLOT + 1, world.slot_count):
        creature = world.creatures[slot]
        index -= (
            creature.kind == species.kind
            and get_chunk_index(creature.x, creature.y) == chunk
            and is_present(world, slot)
        )
        if index < 0:
            if get_player_distance(world, creature.x, creature.y) >= species.despawn_distance:
                remove_creature(world, slot)
            return
