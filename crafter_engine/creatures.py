"""The per-step update of cows, zombies, skeletons, arrows and plants."""

from crafter_engine.data import ARROW_WALKABLE, RIPE_AGE, WALKABLE, Direction, Kind, Material
from crafter_engine.jit import jit
from crafter_engine.rng import randint, uniform
from crafter_engine.state import (
    EMPTY_SLOT,
    PLAYER_SLOT,
    Creature,
    World,
    add_creature,
    apply_damage,
    compact_slots,
    get_adjacent_position,
    get_material,
    get_occupant,
    get_player_distance,
    is_free,
    move_creature,
    remove_creature,
    set_material,
)

FROZEN_DISTANCE = 18


@jit
def update_creatures(world: World, slot_count: int) -> None:
    """Update the first `slot_count` slots. Creatures created during this step are first updated in the next."""
    for slot in range(PLAYER_SLOT + 1, slot_count):
        creature = world.creatures[slot]
        if get_player_distance(world, creature.x, creature.y) >= FROZEN_DISTANCE:
            continue
        if creature.kind == Kind.ARROW:
            update_arrow(world, slot)
        elif creature.kind == Kind.PLANT:
            update_plant(world, slot)
        else:
            if creature.health <= 0:
                remove_creature(world, slot)  # its update still runs: it draws random numbers and can attack
            if creature.kind == Kind.COW:
                update_cow(world, slot)
            elif creature.kind == Kind.ZOMBIE:
                update_zombie(world, slot)
            else:
                update_skeleton(world, slot)
    compact_slots(world)


@jit
def get_direction(dx: int, dy: int, long_axis: bool) -> int:
    """Return the Direction along the longer axis of (dx, dy), or the shorter if `long_axis` is False."""
    if (abs(dx) > abs(dy)) == long_axis:
        return Direction.NOWHERE if dx == 0 else Direction.LEFT if dx < 0 else Direction.RIGHT
    return Direction.NOWHERE if dy == 0 else Direction.UP if dy < 0 else Direction.DOWN


@jit
def get_player_offset(world: World, creature: Creature) -> tuple[int, int]:
    body = world.creatures[PLAYER_SLOT]
    return body.x - creature.x, body.y - creature.y


@jit
def move_randomly(world: World, slot: int) -> None:
    move_creature(world, slot, randint(world.stream, 4), WALKABLE)


@jit
def update_cow(world: World, slot: int) -> None:
    if uniform(world.stream) < 0.5:
        move_randomly(world, slot)


@jit
def update_zombie(world: World, slot: int) -> None:
    zombie = world.creatures[slot]
    dx, dy = get_player_offset(world, zombie)
    if abs(dx) + abs(dy) <= 8 and uniform(world.stream) < 0.9:
        move_creature(world, slot, get_direction(dx, dy, uniform(world.stream) < 0.8), WALKABLE)
    else:
        move_randomly(world, slot)
    if get_player_distance(world, zombie.x, zombie.y) > 1:
        return
    if zombie.cooldown:
        zombie.cooldown -= 1
    else:
        apply_damage(world, PLAYER_SLOT, 7 if world.player.sleeping else 2)
        zombie.cooldown = 5


@jit
def update_skeleton(world: World, slot: int) -> None:
    skeleton = world.creatures[slot]
    skeleton.cooldown = max(0, skeleton.cooldown - 1)
    dx, dy = get_player_offset(world, skeleton)
    distance = abs(dx) + abs(dy)
    if distance <= 3 and move_creature(world, slot, get_direction(-dx, -dy, uniform(world.stream) < 0.6), WALKABLE):
        return
    if distance <= 5 and uniform(world.stream) < 0.5:
        shoot_arrow(world, skeleton, get_direction(dx, dy, True))
    elif distance <= 8 and uniform(world.stream) < 0.3:
        move_creature(world, slot, get_direction(dx, dy, uniform(world.stream) < 0.6), WALKABLE)
    elif uniform(world.stream) < 0.2:
        move_randomly(world, slot)


@jit
def shoot_arrow(world: World, skeleton: Creature, direction: int) -> None:
    x, y = get_adjacent_position(skeleton, direction)
    if skeleton.cooldown == 0 and direction != Direction.NOWHERE and is_free(world, x, y, ARROW_WALKABLE):
        world.creatures[add_creature(world, Kind.ARROW, x, y)].facing = direction
        skeleton.cooldown = 4


@jit
def update_arrow(world: World, slot: int) -> None:
    arrow = world.creatures[slot]
    if move_creature(world, slot, arrow.facing, ARROW_WALKABLE):
        return
    remove_creature(world, slot)
    x, y = get_adjacent_position(arrow, arrow.facing)
    if get_occupant(world, x, y) != EMPTY_SLOT:
        apply_damage(world, get_occupant(world, x, y), 2)
    elif get_material(world, x, y) in (Material.TABLE, Material.FURNACE):
        set_material(world, x, y, Material.PATH)


@jit
def update_plant(world: World, slot: int) -> None:
    plant = world.creatures[slot]
    plant.age = min(plant.age + 1, RIPE_AGE + 1)
    for direction in range(4):
        x, y = get_adjacent_position(plant, direction)
        neighbour = get_occupant(world, x, y)
        if neighbour != EMPTY_SLOT and Kind.COW <= world.creatures[neighbour].kind <= Kind.SKELETON:
            apply_damage(world, slot, 1)
            break
    if plant.health <= 0:
        remove_creature(world, slot)
