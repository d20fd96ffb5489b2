"""The reset and the step of one world."""

import functools
from typing import Any

import numpy as np

from crafter_engine import creatures, population, rng, worldgen
from crafter_engine.data import ITEM_START, Direction, Item, Kind, Material
from crafter_engine.jit import jit, njit
from crafter_engine.player import Player, update_player
from crafter_engine.state import EMPTY_SLOT, PLAYER_SLOT, World, add_creature

SCRATCH = np.dtype(
    [("worldgen", worldgen.SCRATCH), ("creature_counts", np.int64, population.CREATURE_COUNTS_SHAPE)], align=True
)


@functools.cache
def compute_daylight(length: int) -> np.ndarray:
    """Return the daylight at steps 0 to `length`. It uses numpy scalars, as Crafter does, to round identically."""
    return np.array([1 - np.abs(np.cos(np.pi * (step / 300 % 1 + 0.3))) ** 3 for step in range(length + 1)])


@jit
def clear_world(world: World) -> None:
    """Empty the map and reset the player's record."""
    world.step = world.episode_reward = world.chunk_count = 0
    world.done = world.has_gaps = False
    world.slot_count = PLAYER_SLOT
    world.material[:] = Material.OUTSIDE
    world.occupant[:] = EMPTY_SLOT
    world.chunk_material_counts[:] = 0
    world.chunk_visited[:] = False
    player = world.player
    for item in range(len(ITEM_START)):
        player.inventory[item] = ITEM_START[item]
    player.achievements[:] = 0
    player.hunger = player.thirst = player.fatigue = player.recovery = 0
    player.previous_health = ITEM_START[Item.HEALTH]
    player.sleeping = False


@njit(_nrt=True)
def compute_episode_seed(seed: int, episode: int) -> int:
    """numba's `hash` is CPython's, but does not compile without reference counting."""
    return hash((seed, episode)) % (2**31 - 1)


@jit
def reset_world(world: World, scratch: Any) -> None:
    clear_world(world)
    world.episode += 1
    world_seed = compute_episode_seed(world.seed, world.episode) + world.settings.world_offset
    rng.seed_stream(world.stream, world_seed)
    world.variant_stream = world_seed
    add_creature(world, Kind.PLAYER, worldgen.CENTER, worldgen.CENTER)
    world.creatures[PLAYER_SLOT].facing = Direction.DOWN
    worldgen.generate_world(world, scratch.worldgen)


@jit
def step_world(world: World, action: int, daylight: np.ndarray, scratch: Any) -> float:
    """Apply one action and return its reward."""
    player = world.player
    slot_count = world.slot_count
    previous_health = player.inventory[Item.HEALTH]
    previously_unlocked = count_unlocked(player)
    world.step += 1
    update_player(world, action)
    creatures.update_creatures(world, slot_count)
    if world.step % 10 == 0:
        population.balance_chunks(world, daylight[world.step], scratch.creature_counts)
    reward = (player.inventory[Item.HEALTH] - previous_health) / 10
    if count_unlocked(player) > previously_unlocked:
        reward += 1.0  # once, however many were unlocked
    world.episode_reward += reward
    world.done = player.inventory[Item.HEALTH] <= 0 or world.step >= world.settings.length
    return reward


@jit
def count_unlocked(player: Player) -> int:
    unlocked = 0
    for count in player.achievements:
        unlocked += count > 0
    return unlocked
