"""The tile agent's learned rules, the plans and rewards that follow from them, and its map."""

import math

import pytest
import torch
from conftest import make_args, make_training_setup
from crafter import constants
from test_tile import Driver, make_agent

import ppo_tile
from crafter_engine.data import Action, Item, Material
from ppo_tile import State

STATION_MATERIALS = {Action.PLACE_TABLE: Material.TABLE, Action.PLACE_FURNACE: Material.FURNACE}


@pytest.fixture
def driver(monkeypatch):
    """Return a driver whose stations come from the engine, because its classifier is untrained."""
    driver = Driver()

    def read_stations(_):
        stations = torch.zeros(1, 17, dtype=torch.bool)
        for action, material in STATION_MATERIALS.items():
            stations[0, action] = bool((driver.world["material"][31:34, 31:34] == material).any())
        return stations

    monkeypatch.setattr(ppo_tile, "detect_stations", read_stations)
    driver.world["material"][31:34, 31:34] = Material.GRASS
    return driver


def get_plan(driver, **flags):
    driver.agent.args = make_args(ppo_tile, num_envs=1, **flags)
    return driver.encoder.encode_frames(driver.frames).plan


def make_iron_pickaxe(driver):
    """End with 3 wood, 4 stone, 1 coal and 1 iron, no station nearby, and a new episode's memory."""
    driver.world["player"]["inventory"][[Item.WOOD_PICKAXE, Item.STONE_PICKAXE]] = 1
    driver.step(Action.NOOP)
    for material, count in (Material.TREE, 6), (Material.STONE, 8), (Material.COAL, 2), (Material.IRON, 2):
        for _ in range(count):
            driver.use_tile(material)
    driver.use_tile(Material.GRASS, Action.PLACE_TABLE)
    driver.use_tile(Material.GRASS, Action.PLACE_FURNACE)
    driver.world["material"][31, 32] = Material.TABLE
    driver.step(Action.MAKE_IRON_PICKAXE)
    driver.world["material"][31:34, 31:34] = Material.GRASS
    driver.encoder.reset_memory(torch.tensor([0]))


def test_learned_rules_equal_crafters_data(driver):
    make_iron_pickaxe(driver)
    rules = driver.agent.rules
    for action, rule in [
        (Action.PLACE_TABLE, constants.place["table"]),
        (Action.PLACE_FURNACE, constants.place["furnace"]),
        (Action.MAKE_IRON_PICKAXE, constants.make["iron_pickaxe"]),
    ]:
        assert rules.costs[action].tolist() == [rule["uses"].get(name, 0) for name in constants.items]
        stations = {constants.actions[index] for index in rules.station_rates[action].nonzero()[:, 0]}
        assert stations == {f"place_{name}" for name in rule.get("nearby", [])}
    assert rules.tools[Item.IRON, Item.STONE_PICKAXE] and not rules.tools[Item.IRON, Item.IRON]


def test_plan_places_missing_stations_and_then_crafts(driver):
    make_iron_pickaxe(driver)
    driver.agent.rules.action_weights[Action.MAKE_IRON_PICKAXE] = 1
    suggestions = []
    progress = []
    for position, material in ((31, 31), Material.GRASS), ((31, 32), Material.TABLE), ((33, 32), Material.FURNACE):
        driver.world["material"][position] = material
        plan = get_plan(driver, optimism_shift=0.0)
        suggestions.append((plan.action_shifts[0] == 4).nonzero()[:, 0].tolist())
        progress.append(plan.progress.item())
    assert suggestions == [[Action.PLACE_TABLE, Action.PLACE_FURNACE], [Action.PLACE_FURNACE], [13]]
    assert progress == pytest.approx([math.exp(-0.8), math.exp(-0.4), 1])
    driver.step(Action.MAKE_IRON_PICKAXE)
    driver.encoder.memory.event_actions[0, Action.MAKE_IRON_PICKAXE] = 1
    assert get_plan(driver).progress == 0


def test_missing_ingredient_becomes_a_goal_and_masks_its_action(driver):
    make_iron_pickaxe(driver)
    rules = driver.agent.rules
    rules.action_weights[Action.MAKE_IRON_PICKAXE] = 1
    rules.item_weights[Item.WOOD] = 0.25
    rules.success_counts[Action.PLACE_TABLE] = 6
    driver.world["player"]["inventory"][Item.WOOD] = 1  # the pickaxe needs 1 and its table 2
    driver.step(Action.NOOP)
    plan = get_plan(driver, optimism_shift=0.0)
    assert plan.action_shifts[0].tolist() == [-3 * (action == Action.PLACE_TABLE) for action in range(17)]
    assert (plan.goal_weights - plan.rare_item_weights)[0, 4:].nonzero()[:, 0].tolist() == [Item.WOOD - 4]
    assert plan.progress.item() == pytest.approx(math.exp(-2 * 0.25 - 0.8))
    assert not get_plan(driver, optimism_shift=0.0, mask_shift=0.0).action_shifts.any()


def test_optimism_decays_with_failures_and_returns_with_a_new_item(driver):
    def get_shift():
        return get_plan(driver).action_shifts[0, Action.MAKE_WOOD_SWORD].item()

    shifts = []
    for _ in range(4):
        shifts.append(get_shift())
        driver.step(Action.MAKE_WOOD_SWORD)
    assert shifts == pytest.approx([10, 5, 10 / 3, 0])
    driver.use_tile(Material.TREE)
    assert get_shift() == 10
    driver.step(Action.MAKE_WOOD_SWORD)
    driver.world["player"]["inventory"][Item.WOOD] = 0
    driver.step(Action.NOOP)
    assert get_plan(driver).failure_counts[0, Action.MAKE_WOOD_SWORD] == 4  # a failure with wood counts without it


def test_success_removes_the_failures_that_it_contradicts(driver):
    for _ in range(2):
        driver.use_tile(Material.TREE)
    driver.use_tile(Material.STONE, Action.PLACE_TABLE)
    assert driver.agent.rules.failures[Action.PLACE_TABLE].any()
    driver.use_tile(Material.GRASS, Action.PLACE_TABLE)
    assert not driver.agent.rules.failures[Action.PLACE_TABLE].any()


def test_weights_follow_the_rates_of_events():
    rules = make_agent().rules
    rules.costs[Action.MAKE_WOOD_SWORD, Item.WOOD] = 1
    rates = {("event", Action.DO, (Item.COAL,)): 0.3, ("event", Action.MAKE_WOOD_SWORD, (Item.WOOD, 13)): 0.5}
    rules.update_weights(State(torch.empty(0), occurrence_rates=rates, replay=dict.fromkeys(rates)))
    assert rules.item_weights.tolist() == pytest.approx([0.9 * (item == Item.COAL) for item in range(16)])
    assert rules.action_weights.tolist() == pytest.approx([0.35 * (action == 14) for action in range(17)])


def test_station_is_an_adjacent_placed_tile_that_cannot_be_collected():
    logits = torch.full((1, 63, 33), -5.0)
    logits[0, 30, [Item.STONE, 16 + Action.PLACE_STONE]] = 2.5
    logits[0, 21, 16 + Action.PLACE_TABLE] = 3  # diagonal
    logits[0, 33, 16 + Action.PLACE_FURNACE] = 3  # two tiles away
    assert ppo_tile.detect_stations(logits).nonzero()[:, 1].tolist() == [Action.PLACE_TABLE]


def test_station_bonus_is_paid_once_per_station_count(driver):
    driver.use_tile(Material.TREE)
    state = State(driver.frames)
    bonuses = []
    for material in Material.GRASS, Material.TABLE, Material.TABLE, Material.FURNACE:
        driver.world["material"][31, 31 + (material == Material.FURNACE)] = material
        observation = driver.encoder.encode_frames(driver.frames)
        bonuses.append(ppo_tile.compute_station_bonuses(state, observation, driver.agent.args).item())
    assert bonuses == [0, 1.5, 0, 1.5]


def test_detection_threshold_decays_with_examples():
    classifier = make_agent().landmarks
    classifier.example_counts[:3] = torch.tensor([0, 64, 448])
    assert classifier.compute_thresholds(3.5)[:3].tolist() == [4.5, 2.75, 1.4375]
    assert classifier.compute_thresholds(0).unique().tolist() == [1]


@pytest.mark.parametrize("landmarks", [True, False])
def test_map_follows_the_player_and_rewards_only_new_cells(landmarks):
    driver = Driver(egocentric=False, rules=False, landmarks=landmarks)
    driver.world["material"][20:45, 25:40] = Material.GRASS
    driver.world["material"][37, 30:35] = Material.STONE
    driver.step(Action.NOOP)
    for action in [Action.MOVE_RIGHT] * 6 + [Action.MOVE_LEFT] * 2 + [Action.NOOP]:  # the stone blocks two moves
        driver.step(action)
    assert driver.encoder.memory.position.tolist() == [[2, 0]]
    observation = driver.encoder.encode_frames(driver.frames)
    assert observation.potentials.item() == pytest.approx(0.015 * 6 * 3)  # 4 x 3 cells, and two more columns
    left, right, up, down = driver.encoder.update_seen_map(torch.zeros(1, 2))[0].tolist()
    assert max(left, right) < min(up, down)


def test_shifts_reach_the_logits():
    agent = make_agent()
    obs = Driver().encoder.encode_frames(Driver().frames).inputs.zero_()
    agent.context[0].weight.zero_()  # the shifts are also inputs of this layer and of the move head
    agent.move_query.weight.zero_()
    expected_logprobs = agent(obs)[0]
    features = ppo_tile.Features(*ppo_tile.split_observation(obs, agent.args)[3].split(agent.feature_sizes, dim=1))
    features.action_shifts[0, 9] = 1
    expected_logprobs[0, 9] += 5
    torch.testing.assert_close(agent(obs)[0], expected_logprobs.log_softmax(-1))


def collect_rewards(monkeypatch, **flags):
    calls = []
    monkeypatch.setattr(
        ppo_tile, "compute_gae", lambda rewards, _, dones, *__: calls.append((rewards, dones)) or rewards
    )
    args, agent, envs, state = make_training_setup(ppo_tile, num_envs=2, **flags)
    envs.batch.worlds["player"]["inventory"][0, : Item.SAPLING] = [1, 0, 0, 0]  # so that the first player dies
    ppo_tile.collect_rollout(agent, agent, envs, state, args)
    return *calls[0], state


def test_potentials_reach_the_rewards(monkeypatch):
    rewards, dones, state = collect_rewards(monkeypatch)
    assert dones.sum(0).tolist() == [1, 0]
    frontier_rewards = rewards - collect_rewards(monkeypatch, frontier_coef=0.0)[0]
    new_cell_count = state.memory[1, -(ppo_tile.MAP_SIZE**2) :].sum().item() - 12
    assert new_cell_count > 0 and not frontier_rewards[dones].any()
    assert frontier_rewards[:-1, 1].sum().item() == pytest.approx(0.015 * new_cell_count, abs=1e-5)
