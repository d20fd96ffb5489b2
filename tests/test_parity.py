"""The engine against the crafter package. `LockstepEnvs` compares frames, rewards, endings and info at every step."""

import numpy as np
import pytest
from oracle import LockstepEnvs

from crafter_ood_env import ACHIEVEMENTS, ACTIONS

START_POSITION = (32, 32)
FACED_POSITION = (32, 33)
FULL_NEEDS = {"health": 9, "food": 9, "drink": 9, "energy": 9}
FULL_INVENTORY = dict.fromkeys(
    ["sapling", "wood", "stone", "coal", "iron", "wood_pickaxe", "stone_pickaxe", "iron_pickaxe"], 5
)
CRAFTING_TILES = {(31, 31): "table", (33, 32): "furnace"}


@pytest.fixture
def envs():
    envs = LockstepEnvs(seed=3)
    envs.clear_world()
    return envs


def get_unlocked(envs):
    return {name for name, count in envs.info["achievements"].items() if count}


@pytest.mark.parametrize(("seed", "size"), [(0, 64), (1, 72), (2**40 + 7, 64), (3, 45), (4, 100)])
def test_random_play_over_several_episodes(seed, size):
    envs = LockstepEnvs(seed, size)
    rng = np.random.default_rng(seed)
    for _ in range(3):
        while not envs.done:
            envs.step(int(rng.integers(len(ACTIONS))))
        envs.reset()


def test_many_worlds():
    envs = LockstepEnvs(seed=99)
    for _ in range(25):
        envs.step("noop")  # the semantic map is the whole world
        envs.reset()


SCENES = {  # achievement: the scene, and the action that is then repeated
    **{
        f"collect_{ore}": ({"tiles": {FACED_POSITION: ore}, **FULL_INVENTORY}, "do")
        for ore in ("coal", "diamond", "iron", "stone")
    },
    "collect_wood": ({"tiles": {FACED_POSITION: "tree"}}, "do"),
    "collect_drink": ({"tiles": {FACED_POSITION: "water"}, "drink": 3}, "do"),
    "collect_sapling": ({}, "do"),
    "defeat_skeleton": ({"creatures": [("Skeleton", FACED_POSITION, {})], "iron_sword": 1}, "do"),
    "defeat_zombie": ({"creatures": [("Zombie", FACED_POSITION, {})], "stone_sword": 1}, "do"),
    "eat_cow": ({"creatures": [("Cow", FACED_POSITION, {})], "stone_sword": 1, "food": 1}, "do"),
    "eat_plant": ({"creatures": [("Plant", FACED_POSITION, {"grown": 295})], "food": 1}, "do"),
    **{
        name: ({"tiles": CRAFTING_TILES, **FULL_INVENTORY}, name)
        for name in ACTIONS
        if name.startswith(("make", "place"))
    },
    "wake_up": ({"energy": 7}, "sleep"),
}


@pytest.mark.parametrize("achievement", ACHIEVEMENTS)
def test_achievement(envs, achievement):
    scene, action = SCENES[achievement]
    envs.set_scene(**scene)
    envs.run_actions(*[action] * 40)
    assert achievement in get_unlocked(envs)


@pytest.mark.parametrize("action", [name for name in ACTIONS if name.startswith(("make", "place"))])
def test_crafting_and_placing_need_items(envs, action):
    envs.set_scene(tiles=CRAFTING_TILES)
    envs.step(action)
    assert not get_unlocked(envs)


def test_two_unlocks_in_one_step_give_one_reward(envs):
    envs.player.sleeping = True
    envs.set_scene(tiles={FACED_POSITION: "tree"})
    envs.step("do")
    assert get_unlocked(envs) == {"wake_up", "collect_wood"}
    assert envs.reward == 1


def test_zombie_attacks_in_the_step_that_kills_it(envs):
    envs.set_scene(
        creatures=[("Zombie", FACED_POSITION, {"health": 1})],
        tiles=dict.fromkeys([(31, 33), (33, 33), (32, 34)], "stone"),
    )
    envs.step("do")
    assert get_unlocked(envs) == {"defeat_zombie"}
    assert envs.info["inventory"]["health"] == 7


def test_creatures_freeze_from_18_steps_away(envs):
    envs.set_scene(creatures=[("Plant", (32, 49), {}), ("Plant", (32, 14), {})])
    envs.run_actions(*["noop"] * 5)
    assert [plant.grown for plant in envs.world.objects[1:]] == [5, 0]
    assert envs.env.batch.worlds["creatures"]["age"][0, 2:4].tolist() == [5, 0]


def test_chunks_are_balanced_in_order_of_first_occupation(envs):
    envs.world._chunks.clear()
    envs.world._chunks[envs.world.chunk_key(START_POSITION)].add(envs.player)
    envs.set_scene(creatures=[("Cow", (45, 40), {}), ("Cow", (20, 20), {})], step=150)
    for _ in range(12):
        envs.run_actions(*["move_left"] * 10)
        envs.set_scene(**FULL_NEEDS)
    assert 3 < len(envs.world.chunks) < 36


@pytest.mark.parametrize(
    ("at", "table", "expected_count"), [((0, 9), (1, 9), 0), ((9, 0), (9, 1), 0), ((63, 63), (62, 63), 1)]
)
def test_crafting_fails_on_row_or_column_0(envs, at, table, expected_count):
    envs.set_scene(at=at, tiles={table: "table"}, wood=1)
    envs.step("make_wood_sword")
    assert envs.info["inventory"]["wood_sword"] == expected_count


@pytest.mark.parametrize(("recovery", "health"), [(0, 0), (25, 1)])
def test_regeneration_can_prevent_death_in_lava(envs, recovery, health):
    envs.player._recover = recovery
    envs.set_scene(tiles={FACED_POSITION: "lava"})
    envs.step("move_down")
    assert (envs.info["inventory"]["health"], envs.done) == (health, not health)


def test_waking_from_damage_unlocks_nothing(envs):
    envs.set_scene(creatures=[("Arrow", (32, 36), {"facing": "up"})], energy=3)
    envs.run_actions("sleep", *["noop"] * 6)
    assert not envs.player.sleeping
    assert not get_unlocked(envs)


@pytest.mark.parametrize("target", ["table", "furnace"])
def test_arrows_destroy_tables_and_furnaces(envs, target):
    envs.set_scene(tiles={(34, 33): target}, creatures=[("Arrow", (36, 33), {"facing": "left"})])
    envs.run_actions(*["noop"] * 3)
    assert envs.world[34, 33][0] == "path"


@pytest.mark.parametrize("corner", [(0, 0), (63, 0), (0, 63), (63, 63)])
def test_map_edges(envs, corner):
    inward = [(abs(corner[0] - 2), corner[1]), (corner[0], abs(corner[1] - 3))]
    envs.set_scene(
        at=corner, creatures=[("Skeleton", inward[0], {}), ("Arrow", inward[1], {"facing": "left"})], **FULL_INVENTORY
    )
    for side in "left", "right", "up", "down":
        envs.set_scene(facing=side, **FULL_NEEDS)
        envs.run_actions("do", "place_stone", "do", "place_plant", "place_table", f"move_{side}")
    assert envs.info["inventory"]["health"] > 0


def test_plant_count_is_unlimited(envs):
    envs.set_scene(
        creatures=[("Plant", (x, y), {"grown": 298}) for x in range(64) for y in range(64) if abs(x - 32) > 1]
    )
    envs.set_scene(creatures=[("Cow", (32, 30), {}), ("Zombie", (33, 36), {})], sapling=9)
    envs.run_actions(*["place_plant", "move_up", "move_down", "do"] * 4)
    assert len(envs.world.objects) > 3800


@pytest.mark.parametrize("seed", range(4))
def test_random_play_in_crowded_scenes(seed):
    envs = LockstepEnvs(seed, image_size=(64, 72)[seed % 2])
    rng = np.random.default_rng(seed)
    materials = ["grass"] * 5 + ["path"] * 5 + ["sand", "water", "stone", "tree", "coal", "iron", "diamond", "table"]
    for _ in range(8):
        envs.reset()
        envs.clear_world()
        positions = [(x, y) for x in range(26, 39) for y in range(26, 39) if (x, y) != START_POSITION]
        tiles = {position: rng.choice([*materials, "furnace", "lava"]) for position in positions}
        kinds = rng.choice(["Cow", "Zombie", "Skeleton", "Plant"], 16)
        creatures = [(kind, positions[i], {}) for kind, i in zip(kinds, rng.permutation(len(positions)), strict=False)]
        inventory = {name: int(rng.integers(10)) for name in envs.player.inventory if name != "health"}
        envs.set_scene(tiles=tiles, creatures=creatures, step=int(rng.integers(300)), **inventory)
        for _ in range(60):
            if not envs.done:
                envs.set_scene(health=9)
                envs.step(int(rng.choice([*range(len(ACTIONS)), 1, 2, 3, 4, 5, 5, 5])))


@pytest.mark.parametrize("step_count", [1200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_long_episode(step_count):
    """Only the inventory is refilled, so the rest of the state is never copied from the oracle."""
    envs = LockstepEnvs(seed=7)
    rng = np.random.default_rng(7)
    envs.world._mat_map[envs.world._mat_map == envs.world._mat_ids["lava"]] = envs.world._mat_ids["path"]
    envs.set_scene()
    actual = envs.env.batch.worlds["player"]
    steps = 0
    while not envs.done and steps < step_count:
        if steps % 50 == 0:
            envs.player.inventory.update(FULL_INVENTORY, food=9, drink=9, iron_sword=1)
        envs.player.inventory["energy"] = 9  # awake, no step can take all nine health
        envs.player.health = envs.oracle._last_health = 9
        actual["inventory"] = list(envs.player.inventory.values())
        envs.step(int(rng.choice([*range(len(ACTIONS)), *[1, 2, 3, 4, 5] * 6])))
        steps += 1
    assert (steps, envs.done) == (step_count, step_count == 10_000)
