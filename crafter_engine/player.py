"""The player's per-step update: the action, then hunger, thirst, fatigue and health."""

from typing import Any

from crafter_engine.data import (
    COLLECT,
    ITEM_MAX,
    MAKE,
    PLACE,
    PLAYER_WALKABLE,
    RIPE_AGE,
    Achievement,
    Action,
    Item,
    Kind,
    Material,
)
from crafter_engine.jit import jit
from crafter_engine.rng import uniform
from crafter_engine.state import (
    EMPTY_SLOT,
    PLAYER_SLOT,
    World,
    add_creature,
    apply_damage,
    get_adjacent_position,
    get_material,
    get_occupant,
    move_creature,
    set_material,
)

Player = Any  # records: state.PLAYER and data.RULE
Rule = Any


@jit
def update_player(world: World, action: int) -> None:
    player = world.player
    is_tired = player.inventory[Item.ENERGY] < ITEM_MAX[Item.ENERGY]
    if player.sleeping and not is_tired:
        player.sleeping = False
        player.achievements[Achievement.WAKE_UP] += 1
    if action == Action.SLEEP and is_tired:
        player.sleeping = True
    if not player.sleeping:
        apply_action(world, action)
    update_needs(player)
    update_health(player)
    for item in range(len(ITEM_MAX)):
        player.inventory[item] = max(0, min(player.inventory[item], ITEM_MAX[item]))
    if player.inventory[Item.HEALTH] < player.previous_health:
        player.sleeping = False  # woken by damage, which earns no achievement
    player.previous_health = player.inventory[Item.HEALTH]


@jit
def apply_action(world: World, action: int) -> None:
    body = world.creatures[PLAYER_SLOT]
    x, y = get_adjacent_position(body, body.facing)
    occupant = get_occupant(world, x, y)
    if Action.MOVE_LEFT <= action <= Action.MOVE_DOWN:
        body.facing = action - Action.MOVE_LEFT
        move_creature(world, PLAYER_SLOT, body.facing, PLAYER_WALKABLE)
        if world.material[body.x, body.y] == Material.LAVA:
            world.player.inventory[Item.HEALTH] = 0  # regeneration comes later in the step and can undo this
    elif action == Action.DO and occupant != EMPTY_SLOT:
        attack_creature(world, occupant)
    elif action == Action.DO:
        collect_material(world, x, y)
    elif PLACE[action].exists and occupant == EMPTY_SLOT:
        place_object(world, action, x, y)
    elif MAKE[action].exists:
        craft_tool(world, MAKE[action])


@jit
def get_weapon_damage(player: Player) -> int:
    if player.inventory[Item.IRON_SWORD]:
        return 5
    if player.inventory[Item.STONE_SWORD]:
        return 3
    return 2 if player.inventory[Item.WOOD_SWORD] else 1


@jit
def attack_creature(world: World, slot: int) -> None:
    player = world.player
    target = world.creatures[slot]
    if target.kind == Kind.PLANT:
        if target.age > RIPE_AGE:
            target.age = 0
            player.inventory[Item.FOOD] += 4
            player.achievements[Achievement.EAT_PLANT] += 1
        return
    apply_damage(world, slot, get_weapon_damage(player))
    if target.health > 0:
        return
    if target.kind == Kind.ZOMBIE:
        player.achievements[Achievement.DEFEAT_ZOMBIE] += 1
    elif target.kind == Kind.SKELETON:
        player.achievements[Achievement.DEFEAT_SKELETON] += 1
    elif target.kind == Kind.COW:
        player.inventory[Item.FOOD] += 6
        player.hunger = 0
        player.achievements[Achievement.EAT_COW] += 1


@jit
def has_items(player: Player, rule: Rule) -> bool:
    for item in range(len(rule.items)):
        if player.inventory[item] < rule.items[item]:
            return False
    return True


@jit
def consume_items(player: Player, rule: Rule) -> None:
    for item in range(len(rule.items)):
        player.inventory[item] -= rule.items[item]


@jit
def receive_product(player: Player, rule: Rule) -> None:
    player.inventory[rule.product] += rule.amount
    player.achievements[rule.achievement] += 1


@jit
def collect_material(world: World, x: int, y: int) -> None:
    material = get_material(world, x, y)
    if material == Material.WATER:
        world.player.thirst = 0
    rule = COLLECT[material]
    if rule.exists and has_items(world.player, rule):
        set_material(world, x, y, rule.leaves)
        if uniform(world.stream) <= rule.probability:  # drawn even when the outcome is certain
            receive_product(world.player, rule)


@jit
def place_object(world: World, action: int, x: int, y: int) -> None:
    rule = PLACE[action]
    if rule.materials[get_material(world, x, y)] and has_items(world.player, rule):
        consume_items(world.player, rule)
        if action == Action.PLACE_PLANT:
            add_creature(world, Kind.PLANT, x, y)
        else:
            set_material(world, x, y, rule.leaves)
        world.player.achievements[rule.achievement] += 1


@jit
def is_nearby(world: World, material: int) -> bool:
    body = world.creatures[PLAYER_SLOT]
    if body.x == 0 or body.y == 0:
        return False  # Crafter slices its map from index -1 here, which gives an empty slice
    for x in range(body.x - 1, body.x + 2):
        for y in range(body.y - 1, body.y + 2):
            if get_material(world, x, y) == material:
                return True
    return False


@jit
def craft_tool(world: World, rule: Rule) -> None:
    if not has_items(world.player, rule):
        return
    for material in range(len(rule.materials)):
        if rule.materials[material] and not is_nearby(world, material):
            return
    consume_items(world.player, rule)
    receive_product(world.player, rule)


@jit
def update_needs(player: Player) -> None:
    rate = 0.5 if player.sleeping else 1.0
    player.hunger += rate
    if player.hunger > 25:
        player.hunger = 0
        player.inventory[Item.FOOD] -= 1
    player.thirst += rate
    if player.thirst > 20:
        player.thirst = 0
        player.inventory[Item.DRINK] -= 1
    player.fatigue = min(player.fatigue - 1, 0.0) if player.sleeping else player.fatigue + 1
    if not -10 <= player.fatigue <= 30:
        player.inventory[Item.ENERGY] += 1 if player.fatigue < 0 else -1
        player.fatigue = 0


@jit
def update_health(player: Player) -> None:
    inventory = player.inventory
    if inventory[Item.FOOD] > 0 and inventory[Item.DRINK] > 0 and (inventory[Item.ENERGY] > 0 or player.sleeping):
        player.recovery += 2.0 if player.sleeping else 1.0
    else:
        player.recovery -= 0.5 if player.sleeping else 1.0
    if not -15 <= player.recovery <= 25:
        inventory[Item.HEALTH] += 1 if player.recovery > 0 else -1
        player.recovery = 0
