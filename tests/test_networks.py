"""The paper's networks, against its tables and direct reference computations."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

import ppo_ca
import ppo_cnn
import ppo_lstm
import ppo_sa
import ppo_spcnn

NATURE_PARAMETERS = (8 * 8 * 3 + 1) * 32 + (4 * 4 * 32 + 1) * 64 + (3 * 3 * 64 + 1) * 64 + (4 * 4 * 64 + 1) * 512
TRUNK_PARAMETERS = (5 * 5 * 3 + 1) * 64 + 3 * (5 * 5 * 64 + 1) * 64
SPCNN_PARAMETERS = TRUNK_PARAMETERS + (64 * 64 * 64 + 1) * 512
LSTM_PARAMETERS = 4 * 256 * (512 + 256 + 2)
SMALL_TRUNK_FLAGS = {"conv_layers": 1, "conv_channels": 4}


def make_frames(*shape, size=72):
    return torch.randint(256, (*shape, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def build_agent(script, **flags):
    torch.manual_seed(0)
    return script.Agent(script.Args(**flags)).requires_grad_(False)


@pytest.mark.parametrize(
    ("script", "flags", "parameters"),
    [
        (ppo_cnn, {}, NATURE_PARAMETERS + 513 * 18),
        (ppo_spcnn, {}, SPCNN_PARAMETERS + 513 * 18),
        (ppo_sa, {}, TRUNK_PARAMETERS + 256 + (8 * 8 * 64 + 1) * 256 + 3 * 256 * 256 + 257 * 18),
        (ppo_ca, {}, TRUNK_PARAMETERS + 8 * 256 + 256 * 256 + 2 * (16 * 16 * 64 + 13) * 256 + 257 * 18),
        (ppo_lstm, {}, NATURE_PARAMETERS + 2 * LSTM_PARAMETERS + 257 * 18),
        (ppo_lstm, {"critic": "linear"}, NATURE_PARAMETERS + LSTM_PARAMETERS + 513 * 256 + 257 * 18),
        (ppo_lstm, {"encoder": "spcnn"}, SPCNN_PARAMETERS + LSTM_PARAMETERS + 513 * 256 + 257 * 18),
        (ppo_lstm, {"encoder": "spcnn", "critic": "lstm"}, SPCNN_PARAMETERS + 2 * LSTM_PARAMETERS + 257 * 18),
    ],
)
def test_tables_6_to_11(script, flags, parameters):
    args = script.Args(**flags)
    with torch.device("meta"):
        agent = script.Agent(args)
        obs = torch.empty(5, args.image_size, args.image_size, 3, dtype=torch.uint8)
        assert sum(parameter.numel() for parameter in agent.parameters()) == parameters
        assert agent.encoder(obs).shape == (5, 256 if script in (ppo_sa, ppo_ca) else 512)


@pytest.mark.parametrize("size", [36, 64, 72, 84])
def test_cropping_the_frame_changes_nothing(size):
    encoder = build_agent(ppo_cnn, image_size=size).encoder
    obs = make_frames(3, size=size)
    whole = encoder.convolutions(obs.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(encoder(obs), encoder.dense(whole).relu())


def compute_reference_attention(layer, queries, tokens, heads, competition=False):
    outputs = []
    maps = layer.query(queries), layer.key(tokens), layer.value(tokens)
    for q, k, v in zip(*(tensor.chunk(heads, -1) for tensor in maps), strict=True):
        weights = (q @ k.mT / math.sqrt(256 / heads)).softmax(-2 if competition else -1)
        outputs.append(weights / weights.sum(-1, keepdim=True) @ v)
    return torch.cat(outputs, -1)


def extract_reference_patches(encoder, obs, size, stride):
    features = encoder.trunk(obs)
    corners = range(0, 72 - size + 1, stride)
    return torch.stack([features[:, y : y + size, x : x + size].flatten(1) for y in corners for x in corners], 1)


@pytest.mark.parametrize(("layers", "heads", "size", "stride"), [(1, 8, 8, 8), (2, 4, 12, 8), (3, 1, 16, 16)])
def test_self_attention_matches_reference(layers, heads, size, stride):
    flags = {"num_layers": layers, "num_heads": heads, "patch_size": size, "patch_stride": stride}
    encoder = build_agent(ppo_sa, **SMALL_TRUNK_FLAGS, **flags).encoder
    obs = make_frames(3)
    projection = encoder.project.weight.permute(0, 2, 3, 1).flatten(1)
    tokens = functional.linear(extract_reference_patches(encoder, obs, size, stride), projection, encoder.project.bias)
    wave = [
        [(math.sin, math.cos)[d % 2](i / 10_000 ** (d // 2 / 128)) for d in range(256)] for i in range(tokens.shape[1])
    ]
    tokens = torch.cat([tokens + torch.tensor(wave), encoder.cls.expand(3, 1, 256)], 1)
    for layer in [*encoder.layers, encoder.last]:
        tokens = compute_reference_attention(layer, tokens, tokens, heads)
    torch.testing.assert_close(encoder(obs), tokens[:, -1], atol=1e-4, rtol=1e-4)


TABLE_5 = [{}, {"residual_mlp": True}, {"layer_norm": True}, {"residual_mlp": True, "layer_norm": True}]
TABLE_5 += [{"slot_competition": True}, {"num_slots": 1}, {"num_slots": 16}, {"num_heads": 1}, {"num_heads": 16}]
TABLE_5 += [
    {"patch_size": size, "patch_stride": stride} for size, stride in [(1, 1), (8, 8), (12, 8), (12, 12), (16, 8)]
]


@pytest.mark.parametrize("flags", TABLE_5, ids=str)
def test_cross_attention_matches_reference(flags):
    args = ppo_ca.Args(**flags)
    encoder = build_agent(ppo_ca, **SMALL_TRUNK_FLAGS, **flags).encoder
    obs = make_frames(2)
    patches = extract_reference_patches(encoder, obs, args.patch_size, args.patch_stride)
    index = 2 * torch.arange(patches.shape[1]) / (patches.shape[1] - 1) - 1
    waves = [wave(index * math.pi * k) for wave in (torch.sin, torch.cos) for k in (1, 1.8, 2.6, 3.4, 4.2, 5)]
    tokens = torch.cat([patches, torch.stack([index, *waves], 1).expand(2, -1, -1)], -1)

    def norm(x):
        return functional.layer_norm(x, x.shape[-1:]) if args.layer_norm else x

    slots = compute_reference_attention(
        encoder.attention, norm(encoder.slots), norm(tokens), args.num_heads, args.slot_competition
    )
    if args.residual_mlp:
        slots = slots + encoder.slots
        slots = slots + encoder.mlp[3](functional.gelu(encoder.mlp[1](norm(slots))))
    torch.testing.assert_close(encoder(obs), slots.mean(1), atol=1e-4, rtol=1e-4)
    assert torch.allclose(encoder(obs), build_agent(ppo_ca, **SMALL_TRUNK_FLAGS).encoder(obs)) == (not flags)


@pytest.mark.parametrize("script", [ppo_sa, ppo_ca])
def test_swapping_two_patches_changes_the_output(script):
    encoder = build_agent(script, conv_layers=0).encoder
    obs = make_frames(1)
    side = script.Args.patch_size
    swapped = obs.clone()
    swapped[:, :side, : 2 * side] = obs[:, :side, : 2 * side].roll(side, 2)
    assert (encoder(obs) - encoder(swapped)).abs().max() > 1e-4
    encoder.positions.zero_()  # without positions, the patch order has no effect
    assert (encoder(obs) - encoder(swapped)).abs().max() < 1e-5


@pytest.mark.parametrize("spare_count", [0, 36], ids=["segments", "packed"])
@pytest.mark.parametrize("critic", ["lstm", "linear"])
def test_whole_sequences_match_a_step_by_step_loop(critic, spare_count):
    agent = build_agent(ppo_lstm, image_size=36, critic=critic)
    obs = make_frames(12, 3, size=36)
    memory = torch.randn_like(agent.make_initial_memory(3))
    dones = torch.rand(12, 3) < 0.2
    dones[0, 0] = dones[-1, 1] = True
    logprobs, values, _ = agent(obs, torch.cat([memory, agent.make_initial_memory(spare_count)]), dones)
    states = [memory[:, i].unbind(1) for i in range(len(agent.lstms))]
    for t in range(12):
        features = agent.encoder(obs[t])
        states = [
            torch.lstm_cell(features, state, *lstm.all_weights[0])
            for state, lstm in zip(states, agent.lstms, strict=True)
        ]
        torch.testing.assert_close(logprobs[t], agent.actor(states[0][0]).log_softmax(-1))
        hidden = states[1][0] if critic == "lstm" else agent.critic_layer(features)
        torch.testing.assert_close(values[t], agent.critic(hidden)[:, 0])
        states = [[part * ~dones[t, :, None] for part in state] for state in states]


@pytest.mark.parametrize(("envs", "steps", "size"), [(16, 256, 128), (1, 512, 128), (8, 16, 64), (6, 20, 24)])
def test_each_step_is_used_once_an_epoch_and_in_order(envs, steps, size):
    args = ppo_lstm.Args(num_envs=envs, num_steps=steps, minibatch_size=size, update_epochs=1, device="cpu")
    numbers = torch.arange(envs * steps).view(envs, steps).T
    batches = [batch.actions for batch in ppo_lstm.sample_minibatches(ppo_lstm.Rollout(*[numbers] * 7), args)]
    assert sorted(torch.cat(batches).flatten().tolist()) == list(range(envs * steps))
    for batch in batches:
        assert batch.numel() == size
        assert (batch.diff(dim=0) == 1).all()
        assert (batch[0] // steps == batch[-1] // steps).all()


def test_memory_is_reset_between_evaluation_episodes(monkeypatch):
    args = ppo_lstm.Args(image_size=36, device="cpu")
    agent = ppo_lstm.Agent(args)
    is_zero = []
    agent.register_forward_pre_hook(lambda _, inputs: is_zero.append(not inputs[1].any()))
    envs = ppo_lstm.ood.CrafterVectorEnv(1, "SameStep", image_size=36, length=3)
    for _ in zip(range(8), ppo_lstm.play(agent, envs, 0, torch.tensor([True]), "cpu"), strict=False):
        pass
    assert is_zero == [True, False, False, True, False, False, True]


def test_joint_initialization_is_one_orthogonal_matrix():
    layer = build_agent(ppo_sa, **SMALL_TRUNK_FLAGS).encoder.last
    weight = torch.cat([layer.query.weight, layer.key.weight, layer.value.weight])
    torch.testing.assert_close(weight.T @ weight, 2 * torch.eye(256))


def test_evaluation_on_a_gpu_keeps_one_batch_size():
    batch_sizes = []

    def agent(obs):
        batch_sizes.append(len(obs))
        return torch.zeros(len(obs), 17), None

    envs = ppo_cnn.make_envs(ppo_cnn.Args(), 3)
    for device in "cpu", "meta":
        list(itertools.islice(ppo_cnn.play(agent, envs, 0, torch.tensor([True, False, False]), device), 2))
    assert batch_sizes == [1, 3]
