"""The algorithm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import make_args, make_training_setup, run_update, train_briefly
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import ppo_ca
import ppo_cnn
import ppo_lstm
import ppo_sa
import ppo_spcnn
import ppo_tile
from crafter_ood_env import CrafterVectorEnv, runs


def test_gae_by_hand():
    rewards = torch.tensor([[1.0], [2.0], [3.0]])
    values = torch.tensor([[4.0], [2.0], [6.0], [8.0]])
    dones = torch.tensor([[False], [True], [False]])
    # The errors are 1 + 0.5 * 2 - 4 = -2, then 2 - 2 = 0 at the death, then 3 + 0.5 * 8 - 6 = 1.
    assert ppo_cnn.compute_gae(rewards, values, dones, 0.5, 0.5).flatten().tolist() == [-2, 0, 1]
    # With no death the second is 2 + 0.5 * 6 - 2 = 3, and each advantage adds a quarter of the next.
    assert ppo_cnn.compute_gae(rewards, values, dones & False, 0.5, 0.5).flatten().tolist() == [-1.1875, 3.25, 1]


@pytest.mark.parametrize("script", [ppo_cnn, ppo_lstm, ppo_tile])
def test_time_limit_bootstraps_and_death_does_not(script, monkeypatch):
    envs = CrafterVectorEnv(2, "SameStep", image_size=36, length=2)
    flags = {"num_envs": 2, "num_steps": 2, "minibatch_size": 2, "gamma": 0.5, "gae_lambda": 0.5, "image_size": 36}
    flags |= {"egocentric": False, "long_coef": 1.0, "inventory": False} if script is ppo_tile else {}
    args, agent, _, state = make_training_setup(script, envs, **flags)
    envs.batch.worlds["material"][1, 32, 33] = 7  # lava, below the second player
    forward = agent.forward

    def move_down_with_value_8(*inputs):
        logprobs, values, *others = forward(*inputs)
        return torch.eye(17)[4].log().expand_as(logprobs), torch.full_like(values, 8.0), *others

    monkeypatch.setattr(agent, "forward", move_down_with_value_8)
    rollout, _ = script.collect_rollout(agent, agent, envs, state, args)
    # Environment 0: 0.5 * 8 - 8 = -4 at its limit, and -4 + 0.25 * -4 before. Environment 1: -0.9 - 8 at its death.
    expected = torch.tensor([-5, -8.9, -4, -4])
    if script is ppo_tile:  # the second critic's TD error is 0.99 * 8 - 8, and its trace decays by 0.99 * 0.8
        expected += torch.tensor([-0.08 * 1.792, -8.9, -0.08, -0.08])
    torch.testing.assert_close(rollout.advantages.flatten(), expected)


def test_no_stored_step_spans_a_reset():
    args, agent, envs, state = make_training_setup(ppo_cnn, num_steps=256)
    rollout, episodes = ppo_cnn.collect_rollout(agent, agent, envs, state, args)
    assert len(episodes) >= 3
    for i in range(args.num_envs):
        env = gym.make("CrafterOOD-v0", image_size=36)
        frame = env.reset(seed=i)[0]
        for obs, action in zip(rollout.obs[:, i], rollout.actions[:, i].tolist(), strict=True):
            assert np.array_equal(obs, frame)
            frame, _, dead, _, _ = env.step(action)
            frame = env.reset()[0] if dead else frame


def test_the_first_ratio_is_1(script):
    args, agent, envs, state = make_training_setup(script, num_steps=128, minibatch_size=64)
    torch.nn.init.normal_(agent.actor.weight, std=0.1)  # a policy that depends on what it sees
    optimizer = torch.optim.SGD(agent.parameters(), lr=0.0)
    for _ in range(2):  # the second rollout starts in mid-episode and has resets in it
        rollout, episodes = script.collect_rollout(agent, agent, envs, state, args)
        metrics = run_update(script, agent, optimizer, rollout, args)
        assert (metrics["approx_kl"], metrics["clipfrac"]) == (pytest.approx(0, abs=1e-7), 0)
    assert episodes


def test_an_update_agrees_with_stable_baselines(monkeypatch):
    args = ppo_cnn.Args(num_envs=4, num_steps=32, update_epochs=3, learning_rate=1e-3, ent_coef=0.01, device="cpu")
    envs = make_vec_env("CrafterOOD-v0", 4, seed=0)
    baseline = PPO("CnnPolicy", envs, 1e-3, 32, 64, 3, args.gamma, args.gae_lambda, ent_coef=0.01, seed=0, device="cpu")
    agent = ppo_cnn.Agent(ppo_cnn.prepare(args))

    def get_baseline_weights():
        weights = [weight.detach().clone() for weight in baseline.policy.parameters()]
        weights[6] = weights[6].view(512, 64, 4, 4).permute(0, 2, 3, 1).flatten(1)  # we flatten channels last
        return dict(zip(agent.state_dict(), weights, strict=True))

    def permute_with_torch(size):
        return torch.randperm(size).numpy().astype(int)

    agent.load_state_dict(before := get_baseline_weights())
    monkeypatch.setattr(np.random, "permutation", permute_with_torch)
    train = baseline.train
    monkeypatch.setattr(baseline, "train", lambda: (torch.manual_seed(1), train()))
    baseline.learn(128)
    data = baseline.rollout_buffer  # flattened environment by environment
    columns = (
        data.observations.transpose(0, 2, 3, 1),
        data.actions.astype(int),
        data.log_probs,
        data.advantages,
        data.returns,
    )
    rollout = ppo_cnn.Rollout(*(torch.tensor(column).squeeze()[None] for column in columns))
    torch.manual_seed(1)
    metrics = run_update(ppo_cnn, agent, ppo_cnn.make_optimizer(agent, args), rollout, args)
    assert metrics["clipfrac"] > 0
    for name, expected in get_baseline_weights().items():
        assert (agent.state_dict()[name] - expected).norm() < 0.01 * (expected - before[name]).norm()
    logged = baseline.logger.name_to_value
    assert ppo_cnn.compute_explained_variance(rollout) == pytest.approx(logged["train/explained_variance"], abs=1e-4)
    assert metrics["value_loss"] == pytest.approx(logged["train/value_loss"], rel=1e-3)
    assert metrics["policy_loss"] == pytest.approx(logged["train/policy_gradient_loss"], rel=1e-2)


def test_sampling_follows_the_probabilities():
    torch.manual_seed(0)
    probs = torch.tensor([0.1, 0.0, 0.6, 0.3])
    counts = ppo_cnn.sample_actions(probs.log().expand(20_000, 4)).bincount()
    assert (counts / 20_000).tolist() == pytest.approx(probs.tolist(), abs=0.01)


def test_evaluation_plays_every_started_episode_and_preserves_the_random_state(monkeypatch):
    args, agent, _, _ = make_training_setup(ppo_cnn)
    envs = ppo_cnn.make_envs(args, 32, "eval", held_out=True)
    ended = [[] for _ in range(32)]

    def step(actions):
        result = CrafterVectorEnv.step(envs, actions)
        for i, episode in envs.finished.items():
            ended[i].append(episode)
        return result

    monkeypatch.setattr(envs, "step", step)
    rng_state = torch.get_rng_state()
    episodes = runs.Evaluator(agent, args, lambda *_, **__: envs, ppo_cnn.play).evaluate("eval", 40, step=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert len(episodes) == 40
    assert {id(env_episodes[0]) for env_episodes in ended} < set(map(id, episodes))  # the longest first episode too


class CueEnv:
    """A mock environment. A red or blue frame says whether action 5 or 6 is rewarded, `delay` steps later."""

    def __init__(self, count, size, delay):
        self.shape = (count, size, size, 3)
        self.delay = delay
        self.unwrapped = self
        self.finished = {}
        self.rng = np.random.default_rng(0)

    def reset(self, seed=None):
        self.cues = self.rng.integers(2, size=self.shape[0])
        self.remaining_steps = self.delay
        frames = np.zeros(self.shape, np.uint8)
        frames[np.arange(len(frames)), :, :, 2 * self.cues] = 255
        return frames, {}

    def step(self, actions):
        self.remaining_steps -= 1
        dones = np.full(len(actions), self.remaining_steps < 0)
        rewards = 1.0 * dones * (actions == 5 + self.cues)
        self.finished = {i: {"reward": rewards[i]} for i in dones.nonzero()[0]}
        return self.reset()[0] if dones[0] else np.zeros(self.shape, np.uint8), rewards, dones, dones & False, {}


def reaches_success_rate(script, delay, rollouts, **flags):
    """Return whether the success rate exceeds 80 %. An agent that ignores the cue cannot exceed 50 %."""
    env = CueEnv(32, make_args(script).image_size, delay)
    args, agent, _, state = make_training_setup(
        script, env, num_envs=32, num_steps=8, minibatch_size=64, update_epochs=2, **flags
    )
    optimizer = script.make_optimizer(agent, args)
    for _ in range(rollouts):
        rollout, episodes = script.collect_rollout(agent, agent, env, state, args)
        if np.mean([episode["reward"] for episode in episodes]) > 0.8:
            return True
        run_update(script, agent, optimizer, rollout, args)
    return False


@pytest.mark.parametrize("script", [ppo_cnn, ppo_spcnn, ppo_sa, ppo_ca, ppo_tile])
def test_each_feed_forward_agent_learns_to_follow_a_cue(script):
    assert reaches_success_rate(script, delay=0, rollouts=60)


def test_the_lstm_learns_to_remember_a_cue():
    assert reaches_success_rate(ppo_lstm, delay=1, rollouts=100, learning_rate=1e-3, ent_coef=0.02)


def test_evaluation_uses_held_out_worlds_in_the_requested_setting(script, monkeypatch):
    calls = []

    def make_recorded_envs(**keywords):
        calls.append((keywords["held_out"], keywords["variant_probs"], keywords["abundance"]))
        return CrafterVectorEnv(**keywords, length=5)

    monkeypatch.setattr(script.ood, "CrafterVectorEnv", make_recorded_envs)
    flags = {"ood_train": (0.9,), "ood_eval": (0.1,), "abundance_train": "easy2", "abundance_eval": "hard2"}
    train_briefly(script, "run", total_timesteps=256, eval_every=256, final_episodes=1, **flags)
    train_setting = (0.9,), "easy2"
    eval_setting = (0.1,), "hard2"
    assert calls == [(False, *train_setting), (True, *eval_setting), (True, *train_setting), (True, *eval_setting)]


def test_annealing_sets_every_parameter_group():
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(2)]
    optimizer = torch.optim.Adam(groups)
    ppo_cnn.set_learning_rate(optimizer, 0.25)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.25]
