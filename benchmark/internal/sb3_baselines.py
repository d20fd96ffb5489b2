"""The speed baseline: Stable-Baselines3 on the crafter package, with direct implementations of the paper's networks."""

import functools
from typing import Any

import crafter
import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch import Tensor, nn


class GymnasiumCrafter(gym.Env):
    """crafter.Env behind Gymnasium's interface."""

    def __init__(self, seed: int, size: int) -> None:
        self.env = crafter.Env(size=(size, size), seed=seed)
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(17)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        return self.env.reset(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        frame, reward, done, _ = self.env.step(action)
        return frame, reward, done, False, {}


def make_trunk(args: Any) -> tuple[nn.Sequential, int]:
    """Return the size-preserving CNN and its number of output channels."""
    trunk = nn.Sequential()
    channels = 3
    for _ in range(args.conv_layers):
        trunk.extend([nn.Conv2d(channels, args.conv_channels, 5, padding=2), nn.ReLU()])
        channels = args.conv_channels
    return trunk, channels


class SPCNN(BaseFeaturesExtractor):
    def __init__(self, space: gym.Space, args: Any) -> None:
        super().__init__(space, 512)
        trunk, channels = make_trunk(args)
        self.layers = nn.Sequential(trunk, nn.Flatten(), nn.Linear(args.image_size**2 * channels, 512), nn.ReLU())

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames)


class Attention(BaseFeaturesExtractor):
    """PPO-SA's encoder or PPO-CA's. Positions are random: their values do not change the time."""

    def __init__(self, space: gym.Space, args: Any) -> None:
        super().__init__(space, 256)
        self.is_cross = hasattr(args, "num_slots")
        trunk, channels = make_trunk(args)
        patch_width = args.patch_size**2 * channels
        patch_count = ((args.image_size - args.patch_size) // args.patch_stride + 1) ** 2
        width = patch_width + 13 if self.is_cross else 256
        self.patches = nn.Sequential(trunk, nn.Unfold(args.patch_size, stride=args.patch_stride))
        self.project = None if self.is_cross else nn.Linear(patch_width, 256)
        self.positions = nn.Buffer(torch.randn(patch_count, 13 if self.is_cross else 256))
        self.queries = nn.Parameter(torch.randn(getattr(args, "num_slots", 1), 256))
        self.projections = nn.ModuleList(nn.Linear(inputs, 256, bias=False) for inputs in (256, width, width))

    def forward(self, frames: Tensor) -> Tensor:
        patches = self.patches(frames).mT
        queries = self.queries.expand(len(frames), -1, -1)
        if self.project is None:
            tokens = torch.cat([patches, self.positions.expand(len(frames), -1, -1)], -1)
        else:
            queries = tokens = torch.cat([self.project(patches) + self.positions, queries], 1)
        q, k, v = (
            f(x).unflatten(-1, (8, 32)).transpose(1, 2)
            for f, x in zip(self.projections, (queries, tokens, tokens), strict=True)
        )
        outputs = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return outputs.mean(1) if self.is_cross else outputs[:, -1]


def make_baseline(agent: str, args: Any) -> Any:
    """Return Stable-Baselines3 on crafter, with the network, rollout, minibatch and epochs of `args`."""
    policy: dict[str, Any] = {"net_arch": []}
    if agent.endswith("spcnn"):  # orthogonal initialization would only lengthen the untimed set-up
        policy |= {"features_extractor_class": SPCNN, "features_extractor_kwargs": {"args": args}, "ortho_init": False}
    if agent in ("sa", "ca"):
        policy |= {"features_extractor_class": Attention, "features_extractor_kwargs": {"args": args}}
    factories: Any = [functools.partial(GymnasiumCrafter, seed, args.image_size) for seed in range(args.num_envs)]
    # With the network on a GPU the cores are free, so each environment gets a process.
    envs = DummyVecEnv(factories) if args.device == "cpu" else SubprocVecEnv(factories, "fork")
    sizes = {"n_steps": args.num_steps, "batch_size": args.minibatch_size, "n_epochs": args.update_epochs}
    if agent.startswith("lstm"):
        policy["enable_critic_lstm"] = agent == "lstm"
        return RecurrentPPO("CnnLstmPolicy", envs, policy_kwargs=policy, device=args.device, **sizes)
    return PPO("CnnPolicy", envs, policy_kwargs=policy, device=args.device, **sizes)
