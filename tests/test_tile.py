"""The tile agent's geometry, memory, learned tables and rewards, and the limits on its inputs."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
from conftest import make_args, make_training_setup, run_update

import ppo_tile
from crafter_engine.data import Action, Item, Material
from crafter_ood_env import CrafterVectorEnv
from ppo_tile import DOWN, UP, Agent, ObservationEncoder, State, split_observation

LEFT = 0
RIGHT = 1


def make_agent(**flags):
    torch.manual_seed(0)
    return Agent(make_args(ppo_tile, **flags)).requires_grad_(False)


def encode_grid(agent, grid, heading):
    """Return the inputs for a frame of uniform tiles, given a 7 x 9 grid of colours."""
    frame = torch.zeros(1, 64, 64, 3, dtype=torch.uint8)
    frame[0, :49, :63] = grid.repeat_interleave(7, 0).repeat_interleave(7, 1)
    encoder = ObservationEncoder(agent, 1)
    encoder.memory.heading[:] = heading
    return encoder.encode_frames(frame).inputs


class Driver:
    """Steps one environment with given actions, and updates the memory and the tables as a rollout does."""

    def __init__(self, perturb=lambda frames: frames, **flags):
        self.perturb = lambda frames: perturb(frames.int()).clamp(0, 255).byte()
        self.agent = make_agent(num_envs=1, **flags)
        self.envs = ppo_tile.make_envs(self.agent.args, 1)
        self.frames = self.perturb(torch.from_numpy(self.envs.reset(seed=0)[0]))
        self.world = self.envs.batch.worlds[0]
        self.encoder = ObservationEncoder(self.agent, 1)

    def step(self, action):
        """Return the shaping reward."""
        actions = torch.tensor([action])
        observation = self.encoder.encode_frames(self.frames)
        env_actions = self.encoder.to_env_actions(observation, actions)
        frames, rewards, dones = map(torch.from_numpy, self.envs.step(env_actions.numpy())[:3])
        self.frames = self.perturb(frames)
        self.outcome = self.encoder.update_memory(observation, env_actions, self.frames, rewards, dones)
        changes = ppo_tile.update_tables(self.encoder, observation, actions, self.outcome, self.frames)
        self.encoder.reset_memory(dones)
        shaped_rewards = ppo_tile.compute_rewards(self.agent, self.outcome, torch.zeros(1), changes, self.agent.args)
        return float(shaped_rewards[0, 0] - rewards.float())

    def use_tile(self, material, action=Action.DO):
        self.world["material"][32, 33] = material  # the player starts at (32, 32), facing down
        return self.step(action)


def test_rotated_world_gives_the_same_inputs_to_a_rotated_player():
    agent = make_agent()
    grid = torch.randint(256, (7, 9, 3), dtype=torch.uint8)
    rotated_grid = grid.clone()
    rotated_grid[:, 1:8] = grid[:, 1:8].rot90()  # anticlockwise: the tile above is now on the left
    near, _, pooled, _ = split_observation(encode_grid(agent, grid, UP), agent.args)
    rotated_near, _, rotated_pooled, _ = split_observation(encode_grid(agent, rotated_grid, LEFT), agent.args)
    assert near[0, UP, :3].tolist() == grid[2, 4].tolist()
    assert torch.equal(near, rotated_near)
    torch.testing.assert_close(pooled[:, 8 * 32 :], rotated_pooled[:, 8 * 32 :])


def test_moves_are_relative_to_the_heading():
    driver = Driver()
    headings = []
    for move in UP, LEFT, LEFT, DOWN, RIGHT:  # from facing down: forward, left, left, backward, right
        driver.step(1 + move)
        headings.append(int(driver.encoder.memory.heading))
    assert headings == [DOWN, RIGHT, UP, DOWN, LEFT]


def test_heading_equals_the_engines_also_around_sleep():
    driver = Driver()
    matches = []
    sleeping_steps = 0
    for action in np.random.default_rng(0).choice([1, 2, 3, 4, Action.SLEEP], 600):
        driver.step(action)
        sleeping_steps += driver.world["player"]["sleeping"]
        matches.append(int(driver.encoder.memory.heading) == driver.world["creatures"]["facing"][1])
    assert sleeping_steps > 50
    assert all(matches)


@pytest.mark.parametrize("size", [64, 72, 70])
def test_item_tile_changes_when_its_item_does(size):
    driver = Driver(image_size=size)
    driver.use_tile(Material.TREE)
    assert driver.outcome.effects.nonzero()[:, 1].tolist() == [Item.WOOD, 16]  # index 16 marks an event
    assert driver.encoder.memory.event_actions.nonzero()[:, 1].tolist() == [Action.DO]


@pytest.mark.parametrize("size", [54, 63, 72, 128])
def test_image_size_is_accepted_if_its_counts_can_be_told_apart(size):
    envs = CrafterVectorEnv(10, image_size=size)
    envs.reset(seed=0)
    envs.batch.worlds["player"]["inventory"] = np.arange(10)[:, None]
    tiles = ppo_tile.extract_item_tiles(torch.from_numpy(envs.step([0] * 10)[0]))
    assert not tiles[0].any()
    is_distinct = torch.equal(ppo_tile.is_same_image(tiles[:, None], tiles).any(-1), torch.eye(10, dtype=torch.bool))
    with contextlib.nullcontext() if is_distinct else pytest.raises(ValueError, match="at least 63"):
        make_agent(image_size=size)


@pytest.mark.parametrize(
    "perturb",
    [
        lambda frames: frames + torch.randint_like(frames, -2, 3),
        lambda frames: frames + 2,
        lambda frames: (0.98 * frames).round(),
    ],
    ids=["noise", "offset", "brightness"],
)
def test_small_pixel_changes_alter_no_effect_level_or_heading(perturb):
    traces = []
    for driver in Driver(), Driver(perturb=perturb):
        trace = []
        for action in [Action.DO] * 3 + [Action.NOOP] * 32 + [Action.SLEEP] + [1, 2, 3] * 5:
            driver.use_tile(Material.TREE, action)
            levels = driver.agent.levels.get_levels(driver.outcome.item_tiles)
            trace.append(torch.cat([driver.outcome.effects, levels, driver.encoder.memory.heading], dim=1))
        traces.append(torch.cat(trace))
    assert traces[0][36, 17 + Item.WOOD] == 3 and traces[0][36, -1] == DOWN  # asleep, so the move is ignored
    assert torch.equal(*traces)


def test_levels_of_a_run_without_the_inventory_are_learned_later():
    driver = Driver(inventory=False)
    driver.step(Action.NOOP)
    weights = driver.agent.state_dict()
    driver = Driver()
    driver.agent.load_state_dict(weights)
    driver.world["player"]["thirst"] = 20
    driver.step(Action.NOOP)
    assert driver.agent.levels.get_levels(driver.outcome.item_tiles)[0, :4].tolist() == [0, 0, 1, 0]


def test_occurrence_is_rewarded_once_per_episode_and_its_rarity_decays():
    state = State(torch.empty(0))
    rarities = [ppo_tile.record_occurrence(state, env_index, ("x",)) for env_index in (0, 0, 1, 2)]
    assert rarities == pytest.approx([1, 0, 0.99, 0.98])


def test_levels_shaping_and_landmark_labels_by_hand():
    driver = Driver()
    assert [driver.use_tile(Material.TREE) for _ in range(5)] == [0] * 5  # no action has consumed wood yet
    assert driver.use_tile(Material.GRASS, Action.PLACE_TABLE) == 0  # 5 -> 3, by the first consumer
    assert driver.step(Action.MAKE_WOOD_SWORD) == pytest.approx(
        0.7 * math.log(3 / 4), abs=1e-6
    )  # 3 -> 2, by the second
    assert driver.use_tile(Material.TREE) == pytest.approx(0.7 * math.log(4 / 3))
    for _ in range(2):
        driver.world["player"]["thirst"] = 20
        driver.step(Action.NOOP)
    levels = driver.agent.levels.get_levels(driver.outcome.item_tiles)[0]
    assert levels[[Item.WOOD, Item.WOOD_SWORD, Item.DRINK]].tolist() == [3, 1, 2]
    assert driver.use_tile(Material.WATER) == pytest.approx(0.5 * 2 / 9)
    counts = driver.agent.landmarks.example_counts
    assert {label: int(counts[label]) for label in counts.nonzero()[:, 0].tolist()} == {
        Item.DRINK: 1,
        Item.WOOD: 6,
        16 + Action.PLACE_TABLE: 1,
    }


def test_landmark_offset_is_tracked_out_of_view_and_through_blocked_moves():
    driver = Driver(egocentric=False, landmark_margin=0.0)
    driver.world["material"][20:45, 25:40] = Material.GRASS
    driver.world["material"][30, 32] = Material.WATER
    driver.world["material"][39, 30:35] = Material.STONE
    driver.step(Action.NOOP)
    water = driver.agent.embed_tiles(ppo_tile.extract_tiles(driver.frames))[0, 29]
    driver.agent.landmarks.linear.forward = lambda embeddings: (
        3 - (embeddings - water).norm(dim=-1, keepdim=True).expand(-1, -1, 33) * 2
    )
    for action in [Action.MOVE_RIGHT] * 9 + [Action.MOVE_UP, Action.NOOP]:  # the stone blocks three moves
        driver.step(action)
    player = driver.world["creatures"][1]
    assert (player["x"], player["y"]) == (38, 31)
    assert driver.encoder.memory.landmark_offsets[0, :2].tolist() == [-8, 1]


class RestrictedEnv:
    """Exposes only frames, rewards and episode ends."""

    def __init__(self, envs):
        self.num_envs = envs.num_envs
        self.unwrapped = self
        self.finished = {}
        self.reset = lambda seed: (envs.reset(seed=seed)[0], {})
        self.step = lambda actions: self.remove_info(*envs.step(actions))

    @staticmethod
    def remove_info(*transition):
        return *transition[:4], {"final_obs": transition[4].get("final_obs")}


def test_training_and_play_use_only_frames_rewards_and_episode_ends():
    results = []
    for wrap in RestrictedEnv, lambda envs: envs:
        args, agent, envs, state = make_training_setup(ppo_tile, wrap(CrafterVectorEnv(4, "SameStep", length=90)))
        optimizer = ppo_tile.make_optimizer(agent, args)
        for _ in range(3):
            rollout, _ = ppo_tile.collect_rollout(agent, agent, envs, state, args)
            run_update(ppo_tile, agent, optimizer, rollout, args)
        assert len(rollout.replay)
        weights = {key: value.clone() for key, value in agent.state_dict().items()}
        frames = list(itertools.islice(ppo_tile.play(agent, envs, 0, torch.ones(4, dtype=torch.bool), "cpu"), 100))
        torch.testing.assert_close(agent.state_dict(), weights, atol=0, rtol=0)  # evaluation changes no table
        results.append((weights, rollout.actions, torch.from_numpy(frames[-1])))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_no_memory_keeps_the_inputs_from_the_current_frame():
    inputs = []
    for memory in True, False:
        driver = Driver(memory=memory)
        driver.use_tile(Material.TREE)
        driver.step(Action.MOVE_LEFT)
        inputs.append(split_observation(driver.encoder.encode_frames(driver.frames).inputs, driver.agent.args))
    expected_pooled, expected_memory = inputs[0][2:]
    assert expected_pooled[:, -8:].any() and expected_memory[:, :98].any()
    expected_pooled[:, -8:] = expected_memory[:, :98] = expected_memory[:, 117:121] = 0  # filled_items and light stay
    torch.testing.assert_close(inputs[1], inputs[0])


def test_no_egocentric_keeps_the_screen_orientation_and_the_faced_tile():
    agent = make_agent(egocentric=False)
    grid = torch.randint(256, (7, 9, 3), dtype=torch.uint8)
    inputs = encode_grid(agent, grid, LEFT)
    near_tiles = split_observation(inputs, agent.args)[0]
    assert near_tiles[0, UP, :3].tolist() == grid[2, 4].tolist()
    assert ppo_tile.select_faced_tiles(near_tiles, inputs, agent.args)[0, :3].tolist() == grid[3, 3].tolist()


@pytest.mark.parametrize(("flag", "removed_count"), [("landmarks", 5 * 33), ("frontier", 4), ("rules", 4 + 1 + 17)])
def test_input_flag_removes_its_features(flag, removed_count):
    grid = torch.zeros(7, 9, 3, dtype=torch.uint8)
    sizes = [encode_grid(make_agent(**{flag: value}), grid, UP).shape[1] for value in (True, False)]
    assert sizes[0] - sizes[1] == removed_count


@pytest.mark.parametrize(
    ("flag", "function_name", "expected"),
    [
        ("effect_coef", "compute_effect_error", 17 * 1.0),
        ("barrier_coef", "compute_barrier_loss", 0.0006),
        ("landmark_coef", "compute_landmark_loss", 0.5),
        ("recolour_coef", "compute_consistency_loss", 1.0),
    ],
)
def test_loss_flag_weights_only_its_term(flag, function_name, expected, monkeypatch):
    args, agent, envs, state = make_training_setup(ppo_tile)
    batch = next(ppo_tile.sample_minibatches(ppo_tile.collect_rollout(agent, agent, envs, state, args)[0], args))
    term = torch.zeros((), requires_grad=True)
    monkeypatch.setattr(ppo_tile, function_name, lambda *_: term)
    for flags, expected_gradient in ({}, expected), ({flag: 0.0}, 0):
        loss, _ = ppo_tile.compute_minibatch_loss(agent, batch, make_args(ppo_tile, **flags))
        assert torch.autograd.grad(loss, term, materialize_grads=True)[0] == pytest.approx(expected_gradient)


def test_replay_imitation_and_barrier_flags():
    args, agent, envs, state = make_training_setup(ppo_tile)
    batch = next(ppo_tile.sample_minibatches(ppo_tile.collect_rollout(agent, agent, envs, state, args)[0], args))
    assert (len(batch.replay), ppo_tile.sample_replay(state, make_args(ppo_tile, replay_size=0))) == (48, [])
    losses = [
        ppo_tile.compute_minibatch_loss(agent, batch, make_args(ppo_tile, imitation_coef=coef))[0] for coef in (1, 0)
    ]
    logprobs, _, _ = agent(batch.replay[:, :-18])
    torch.testing.assert_close(losses[0] - losses[1], -logprobs[range(48), batch.replay[:, -18].long()].mean())
    for move_barrier in 0.0, 1.0:
        ppo_tile.update_barrier_weights(agent, State(torch.empty(0)), make_args(ppo_tile, move_barrier=move_barrier))
        assert agent.barrier_weights.tolist() == [1, *[move_barrier] * 4, *[1] * 12]
    for boost in 0.0, 8.0:
        loss = ppo_tile.compute_barrier_loss(
            agent, -torch.ones(1, 17), torch.ones(1), make_args(ppo_tile, barrier_boost=boost)
        )
        assert loss == 17 * (1 + boost)


def test_rollout_adds_bonuses_and_shaping_and_fills_the_tables(monkeypatch):
    actions = iter([Action.DO] * 4 + [Action.PLACE_TABLE, Action.MAKE_WOOD_SWORD])
    args, agent, envs, state = make_training_setup(ppo_tile, num_envs=1, num_steps=6, minibatch_size=2, frontier_coef=0)

    def select_next_action(_):
        action = next(actions)
        if action != Action.MAKE_WOOD_SWORD:
            envs.batch.worlds["material"][0, 32, 33] = Material.TREE if action == Action.DO else Material.GRASS
        return torch.tensor([action])

    rewards = []
    monkeypatch.setattr(ppo_tile, "sample_actions", select_next_action)
    monkeypatch.setattr(ppo_tile, "compute_gae", lambda values, *_: rewards.append(values[:, 0].tolist()) or values)
    ppo_tile.collect_rollout(agent, agent, envs, state, args)
    # A first event pays 1 + 4. The sword is the second consumer of wood, which it lowers from 2 to 1.
    assert rewards == [pytest.approx([5, 0, 0, 0, 5, 5 + 0.7 * math.log(2 / 3)])] * 2
    assert agent.landmarks.example_counts[[Item.WOOD, 16 + Action.PLACE_TABLE]].tolist() == [4, 1]
    assert agent.rules.costs[[Action.PLACE_TABLE, Action.MAKE_WOOD_SWORD], Item.WOOD].tolist() == [2, 1]


def test_learning_rate_warms_up_and_then_decays(monkeypatch):
    rates = []
    monkeypatch.setattr(ppo_tile, "set_learning_rate", lambda _, rate: rates.append(rate))
    ppo_tile.train_agent(make_args(ppo_tile, warmup_steps=512, eval_every=0, final_episodes=0))
    assert rates == pytest.approx([0.5e-3, 0.75e-3, 0.5e-3, 0.25e-3])


def test_flat_colour_replaces_whole_colours_with_one():
    torch.manual_seed(0)
    palettes = torch.randint(256, (500, 7, 3)).float()
    pixels = palettes.repeat_interleave(7, dim=1)  # seven pixels of each of seven colours
    noise = torch.rand(500, 1, 8)
    noise[..., 4] = 0.5  # selects the pixels up to the median, which is in the fourth colour
    noise[..., 5:] = torch.tensor([0.0, 0.5, 1.0])
    recoloured = ppo_tile.apply_flat_colour(pixels, noise)
    is_changed = (recoloured != pixels).any(-1)
    assert (recoloured[is_changed] == torch.tensor([0, 127.5, 255])).all()
    colour_masks = is_changed.view(500, 7, 7).all(-1)
    assert (colour_masks.sum(1) == 4).all()
    assert (is_changed.sum(1) == 28).all()
    assert len(colour_masks.unique(dim=0)) == math.comb(7, 4)


@pytest.mark.parametrize("probability", [0.0, 0.25, 1.0])
def test_flat_colour_prob_is_the_fraction_of_tiles(probability, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(ppo_tile, "apply_flat_colour", lambda pixels, _: torch.full_like(pixels, -1))
    args = make_args(ppo_tile, flat_colour_prob=probability)
    recoloured = ppo_tile.recolour_tiles(torch.zeros(4000, 147), torch.rand(4, 4000, 1, 7), args)
    assert (recoloured == -1).float().mean().item() == pytest.approx(probability, abs=0.02)
