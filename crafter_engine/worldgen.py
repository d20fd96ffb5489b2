"""A new episode's terrain and creatures. Every draw happens in Crafter's order, and only where Crafter makes it."""

import math
from typing import Any

import numpy as np

from crafter_engine.data import AREA, WALKABLE, Kind, Material
from crafter_engine.jit import jit
from crafter_engine.noise import NOISE, add_layer, sample_noise, seed_noise
from crafter_engine.rng import randint, uniform
from crafter_engine.state import World, add_creature, set_material

CENTER = AREA // 2
FIELDS = [(name, np.float64, (AREA, AREA)) for name in ("clearing", "water", "height")]
SCRATCH = np.dtype([("noise", NOISE), *FIELDS, ("tunnel", np.uint8, (AREA, AREA))], align=True)


@jit
def generate_world(world: World, scratch: Any) -> None:
    """`scratch` is a SCRATCH record."""
    seed_noise(scratch.noise, randint(world.stream, 2**31 - 1))
    scratch.clearing[:] = scratch.water[:] = scratch.height[:] = 0.0
    add_layer(scratch.noise, 8.0, 3.0, 2.0, scratch.clearing)
    add_layer(scratch.noise, 3.0, 15.0, 1.0, scratch.water)
    add_layer(scratch.noise, 3.0, 5.0, 0.15, scratch.water)
    add_layer(scratch.noise, 0.0, 15.0, 1.0, scratch.height)
    add_layer(scratch.noise, 0.0, 5.0, 0.3, scratch.height)
    for x in range(AREA):
        for y in range(AREA):
            clearing = 1 / (1 + math.exp(-(4 - get_center_distance(x, y) + scratch.clearing[x, y])))
            water = scratch.water[x, y] + 0.1 - 2 * clearing
            height = scratch.height[x, y] / 1.3 - (4 * clearing + 0.3 * water)
            material, scratch.tunnel[x, y] = sample_terrain(
                world, scratch.noise, float(x), float(y), clearing, water, height
            )
            set_material(world, x, y, material)
    for x in range(AREA):
        for y in range(AREA):
            sample_creature(world, x, y, scratch.tunnel[x, y])


@jit
def get_center_distance(x: int, y: int) -> float:
    return math.sqrt((x - CENTER) ** 2 + (y - CENTER) ** 2)


@jit
def sample_terrain(world: World, noise: Any, x: float, y: float, clearing: float, water: float, height: float) -> tuple:
    """Return a tile's material, and whether it is part of a tunnel."""
    if clearing > 0.5:
        return Material.GRASS, False
    if height > 0.15:
        if height > 0.3 and sample_noise(noise, x, y, 6.0, 7.0) > 0.15:
            return Material.PATH, False  # a cave
        if sample_noise(noise, 2 * x, y / 5, 7.0, 3.0) > 0.4 or sample_noise(noise, x / 5, 2 * y, 7.0, 3.0) > 0.4:
            return Material.PATH, True
        return sample_mountain_material(world, noise, x, y, height), False
    if 0.25 < water <= 0.35 and sample_noise(noise, x, y, 4.0, 9.0) > -0.2:
        return Material.SAND, False
    if water > 0.3:
        return Material.WATER, False
    if sample_noise(noise, x, y, 5.0, 7.0) > 0 and uniform(world.stream) > world.settings.tree:
        return Material.TREE, False
    return Material.GRASS, False


@jit
def sample_mountain_material(world: World, noise: Any, x: float, y: float, height: float) -> int:
    if sample_noise(noise, x, y, 1.0, 8.0) > 0 and uniform(world.stream) > world.settings.coal:
        return Material.COAL
    if sample_noise(noise, x, y, 2.0, 6.0) > 0.4 and uniform(world.stream) > 0.75:
        return Material.IRON
    if height > 0.18 and uniform(world.stream) > 0.994:
        return Material.DIAMOND
    if height > 0.3 and sample_noise(noise, x, y, 6.0, 5.0) > 0.35:
        return Material.LAVA
    return Material.STONE


@jit
def sample_creature(world: World, x: int, y: int, tunnel: bool) -> None:
    """Add a cow, zombie or skeleton at (x, y) if its random draw exceeds the abundance threshold."""
    material = world.material[x, y]
    distance = get_center_distance(x, y)
    if not WALKABLE[material]:
        return
    if distance > 3 and material == Material.GRASS and uniform(world.stream) > world.settings.cow:
        add_creature(world, Kind.COW, x, y)
    elif distance > 10 and uniform(world.stream) > world.settings.zombie:
        add_creature(world, Kind.ZOMBIE, x, y)
    elif tunnel and uniform(world.stream) > world.settings.skeleton:
        add_creature(world, Kind.SKELETON, x, y)
