"""PPO with DQN's convolutional network: the paper's PPO-CNN (section 3.1, Tables 3 and 6).

    python ppo_cnn.py --ood-train 0.88 --run-dir runs/mine   # train; the same command resumes
    python ppo_cnn.py --evaluate runs/mine --capture-video   # score the policy and record videos
    tensorboard --logdir runs

The paper is "An Investigation into the Open World Survival Game Crafter" (Stanić, Tang, Ha and Schmidhuber, 2022).
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import tyro
from torch import Tensor, nn

import crafter_ood_env as ood
from crafter_ood_env import kernels, require, runs

SCRIPT = Path(__file__)
METRIC_NAMES = "policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "grad_norm"


@dataclass
class Args:
    """Train an agent on Crafter or CrafterOOD, or evaluate a saved one."""

    seed: int = 1
    """seed of the initial weights, the sampled actions and the worlds"""
    total_timesteps: runs.Steps = 1_000_000
    """budget of environment steps; training stops at the last complete rollout within it"""
    num_envs: int = 16
    """number of parallel environments"""
    num_steps: int = 128
    """steps per environment in each rollout"""
    minibatch_size: int = 64
    """steps per gradient update"""
    update_epochs: int = 4
    """epochs over each rollout"""
    learning_rate: float = 3e-4
    """learning rate of Adam"""
    anneal_lr: bool = False
    """decay the learning rate linearly to zero over the budget"""
    gamma: float = 0.95
    """discount factor"""
    gae_lambda: float = 0.65
    """lambda of generalized advantage estimation"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio"""
    ent_coef: float = 0.0
    """coefficient of the entropy bonus"""
    vf_coef: float = 0.5
    """coefficient of the mean squared value error"""
    max_grad_norm: float = 0.5
    """maximum gradient norm; inf turns clipping off"""

    ood_train: tuple[float, ...] = (1.0,)
    """probability of variant 1 in training, with the rest split evenly; or four probabilities"""
    ood_eval: tuple[float, ...] = (0.0,)
    """as --ood-train, for evaluation; 0 shows only variants 2-4"""
    abundance_train: str = "default"
    """object counts in training: default, easy2, easy4, hard2, hard4 or mix4"""
    abundance_eval: str = "default"
    """as --abundance-train, for evaluation"""
    inventory: bool = True
    """show the inventory and the player's needs"""
    image_size: int = 64
    """height and width of a frame in pixels"""
    texture_dir: str | None = None
    """directory of tree1.png ... skeleton3.png to use as variants 2-4"""
    eval_every: runs.Steps = 50_000
    """steps between evaluations; 0 turns them off"""
    eval_episodes: int = 25
    """episodes per periodic evaluation; 0 turns them off"""
    final_episodes: int = 200
    """episodes of the final policy in each setting; 0 turns them off"""
    init_from: str | None = None
    """start a new run from the weights in this run directory"""

    capture_video: bool = False
    """record a video of one episode at each evaluation, in the run's videos/"""
    device: str = "auto"
    """cpu, cuda, cuda:1 ...; auto selects a CUDA GPU if there is one"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """precision of the encoder; auto is bfloat16 on a GPU and float32 on a CPU"""
    compile: tyro.conf.DisallowNone[bool | None] = None
    """use torch.compile; by default on for a GPU and off for a CPU"""
    cuda_graphs: bool = False
    """on a GPU, replay the policy and train steps as CUDA graphs, which freeze their Python scalars and branches"""
    threads: int = 0
    """number of CPU threads; 0 keeps torch's default"""
    run_dir: str | None = None
    """run directory to create or resume; by default a new one under runs/"""
    checkpoint_every: runs.Steps = 0
    """steps between checkpoints; 0 spends 1 % of the time on them, with at least 10 seconds between two"""
    track: bool = False
    """log to Weights & Biases too"""
    wandb_project_name: str = "crafter"
    """W&B project for --track"""
    wandb_entity: str | None = None
    """W&B team for --track"""
    evaluate: str | None = None
    """score the policy in this run directory instead of training"""

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


def init_layer(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class NatureCNN(nn.Module):
    """The encoder of DQN (Mnih et al., 2015)."""

    width = 512

    def __init__(self, args: Args) -> None:
        super().__init__()
        require(args.image_size >= 36, f"this network needs an --image-size of at least 36, not {args.image_size}")
        output_size = (args.image_size - 28) // 8
        self.crop_size = 8 * output_size + 28  # pixels beyond this are outside every output's receptive field
        self.convolutions = nn.Sequential(
            init_layer(nn.Conv2d(3, 32, 8, stride=4)),  # [B, 32, 14, 14]
            nn.ReLU(inplace=True),
            init_layer(nn.Conv2d(32, 64, 4, stride=2)),  # [B, 64, 6, 6]
            nn.ReLU(inplace=True),
            init_layer(nn.Conv2d(64, 64, 3, stride=1)),  # [B, 64, 4, 4]
            nn.ReLU(inplace=True),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dense = init_layer(nn.Linear(output_size**2 * 64, self.width))
        is_eager_cpu = args.device == "cpu" and args.precision == "float32" and not args.compile
        self.use_onednn = is_eager_cpu and torch.backends.mkldnn.is_available()  # twice as fast as MKL on AMD CPUs

    def forward(self, obs: Tensor) -> Tensor:  # uint8 [B, 64, 64, 3]
        pixels = obs[:, : self.crop_size, : self.crop_size].float().div_(255).permute(0, 3, 1, 2)  # channels-last
        features = self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)
        if self.use_onednn:  # keep to_dense() out of compiled code: torch 2.11 drops its gradient there
            return self.dense(features.to_mkldnn()).to_dense().relu()
        return self.dense(features).relu()  # [B, 512]


class Agent(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.use_bfloat16 = args.precision == "bfloat16"
        self.encoder = NatureCNN(args)
        self.actor = init_layer(nn.Linear(self.encoder.width, len(ood.ACTIONS)), gain=0.01)
        self.critic = init_layer(nn.Linear(self.encoder.width, 1), gain=1.0)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions' log-probabilities [B, 17] and the values [B]."""
        with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            features = self.encoder(obs).float()
        return self.actor(features).log_softmax(-1), self.critic(features).squeeze(-1)


@dataclass
class State:
    """The loop's state between rollouts. Every field is checkpointed."""

    obs: Tensor
    step: int = 0


class Rollout(NamedTuple):
    """Tensors of shape [num_steps, num_envs, ...], or a minibatch of them."""

    obs: Tensor
    actions: Tensor
    logprobs: Tensor  # of the sampled actions
    advantages: Tensor
    returns: Tensor


def sample_actions(logprobs: Tensor) -> Tensor:
    """Sample one action per row as argmax(p / Exp(1)), which is equivalent to Gumbel-max.

    `logprobs` is on the CPU, so that every device uses the same random stream.
    """
    return (logprobs.exp() / torch.empty_like(logprobs).exponential_()).argmax(-1)


@torch.no_grad()
def collect_rollout(
    agent: Agent, policy: Callable[..., Any], envs: ood.CrafterVectorEnv, state: State, args: Args
) -> tuple[Rollout, list[ood.Episode]]:
    """Return the next rollout and the episodes that ended in it. `policy` is `agent` for batches of num_envs."""
    shape = args.num_steps, args.num_envs
    obs = torch.empty(*shape, *state.obs.shape[1:], dtype=torch.uint8, device=args.device)
    values = torch.empty(args.num_steps + 1, args.num_envs, device=args.device)
    logprobs = torch.empty(*shape, len(ood.ACTIONS))
    actions = torch.empty(shape, dtype=torch.long)
    rewards = torch.empty(shape)
    dones = torch.empty(shape, dtype=torch.bool)
    episodes: list[ood.Episode] = []
    for t in range(args.num_steps):
        obs[t] = state.obs
        logprobs[t], values[t] = policy(obs[t])
        actions[t] = sample_actions(logprobs[t])
        # An environment whose episode ends is reset within this call, so no stored step spans a reset.
        frames, reward, terminated, truncated, info = envs.step(actions[t].numpy())
        for i in (truncated & ~terminated).nonzero()[0]:  # at a time limit, bootstrap from the final frame
            _, final_value = agent(torch.tensor(info["final_obs"][i][None], device=args.device))
            reward[i] += args.gamma * final_value.item()
        state.obs = torch.from_numpy(frames)
        rewards[t] = torch.from_numpy(reward)
        dones[t] = torch.from_numpy(terminated | truncated)
        episodes += envs.unwrapped.finished.values()
    _, values[-1] = policy(state.obs.to(args.device))
    advantages = compute_gae(rewards, values.cpu(), dones, args.gamma, args.gae_lambda).to(args.device)
    action_logprobs = logprobs.gather(-1, actions[..., None]).squeeze(-1).to(args.device)
    return Rollout(obs, actions.to(args.device), action_logprobs, advantages, advantages + values[:-1]), episodes


def compute_gae(rewards: Tensor, values: Tensor, dones: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return the advantages. `values` has one more step than `rewards`; `dones[t]` marks an episode's last step."""
    discounts = gamma * ~dones
    advantages = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += discounts[t] * gae_lambda * advantages[t + 1]
    return advantages


def compute_explained_variance(rollout: Rollout) -> float:
    return 1 - float(rollout.advantages.var() / (rollout.returns.var() + 1e-8))


def compute_ppo_loss(logprobs: Tensor, values: Tensor, batch: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Return the loss, and the metrics in METRIC_NAMES apart from grad_norm."""
    log_ratio = logprobs.gather(-1, batch.actions[..., None]).squeeze(-1) - batch.logprobs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
    policy_loss = -torch.min(advantages * ratio, advantages * clipped_ratio).mean()
    value_loss = nn.functional.mse_loss(values, batch.returns)
    entropy = -(logprobs.exp() * logprobs).sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    approx_kl = (ratio - 1 - log_ratio).mean()
    clip_fraction = (ratio != clipped_ratio).float().mean()
    return loss, torch.stack([policy_loss, value_loss, entropy, approx_kl, clip_fraction]).detach()


def compute_minibatch_loss(agent: Agent, batch: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Return the loss to minimize and its metrics. Auxiliary losses go here."""
    logprobs, values = agent(batch.obs)
    return compute_ppo_loss(logprobs, values, batch, args)


def sample_minibatches(rollout: Rollout, args: Args) -> Iterator[Rollout]:
    for _ in range(args.update_epochs):
        permutation = torch.randperm(args.batch_size).to(args.device, non_blocking=True)
        for indices in permutation.split(args.minibatch_size):
            yield Rollout._make(tensor.flatten(0, 1).index_select(0, indices) for tensor in rollout)


def make_optimizer(agent: nn.Module, args: Args) -> torch.optim.Optimizer:
    # A CUDA graph would freeze a float learning rate, so it reads a tensor instead.
    learning_rate = torch.tensor(args.learning_rate, device=args.device) if args.cuda_graphs else args.learning_rate
    return torch.optim.Adam(agent.parameters(), learning_rate, eps=1e-5, fused=True, capturable=args.cuda_graphs)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(learning_rate) if isinstance(group["lr"], Tensor) else learning_rate


def make_policy(agent: Agent, args: Args) -> Callable[..., Any]:
    return kernels.wrap_cuda_graph(kernels.compile_function(agent, args), args)


def make_train_step(agent: Agent, optimizer: torch.optim.Optimizer, args: Args) -> Callable[..., Tensor]:
    compute_loss = kernels.compile_function(compute_minibatch_loss, args)

    def train_step(*batch: Tensor) -> Tensor:
        """Take one gradient step and return the metrics. Nothing here synchronizes with a GPU."""
        optimizer.zero_grad()
        loss, metrics = compute_loss(agent, Rollout(*batch), args)
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
        optimizer.step()
        return torch.cat([metrics, grad_norm[None]])

    return kernels.wrap_cuda_graph(train_step, args)


def update_agent(train_step: Callable[..., Tensor], minibatches: Iterable[Rollout]) -> dict[str, float]:
    """Train on each minibatch, and return the mean of each metric."""
    metrics = torch.stack([train_step(*batch).clone() for batch in minibatches])
    return dict(zip(METRIC_NAMES, metrics.mean(0).tolist(), strict=True))


def make_envs(args: Args, env_count: int, setting: str = "train", held_out: bool = False) -> ood.CrafterVectorEnv:
    """Make `env_count` environments in the "train" or the "eval" setting. No seed trains on a held-out world."""
    return ood.CrafterVectorEnv(
        num_envs=env_count,
        autoreset_mode="SameStep",
        threads=torch.get_num_threads(),
        variant_probs=getattr(args, f"ood_{setting}"),
        abundance=getattr(args, f"abundance_{setting}"),
        inventory=args.inventory,
        image_size=args.image_size,
        texture_dir=args.texture_dir,
        held_out=held_out,
    )


@torch.no_grad()
def play(agent: Agent, envs: ood.CrafterVectorEnv, seed: int, active_mask: Tensor, device: str) -> Iterator[Any]:
    """Yield the frames after the reset and after each step. `active_mask` marks the environments that count."""
    frames, _ = envs.reset(seed=seed)
    actions = torch.zeros(envs.num_envs, dtype=torch.long)
    while True:
        yield frames
        mask = active_mask if device == "cpu" else torch.ones_like(active_mask)  # cuDNN retunes for each batch size
        logprobs, _ = agent(torch.from_numpy(frames)[mask].to(device))
        actions[mask] = sample_actions(logprobs.cpu())
        frames, *_ = envs.step(actions.numpy())


def prepare(args: Args) -> Args:
    """Validate the flags, resolve those that depend on the device, and set torch's threads and seed."""
    runs.check_flags(args)
    args = runs.configure_torch(args)
    runs.require_memory(args, args.batch_size * (3 * args.image_size**2 + 200), "a rollout of --num-envs x --num-steps")
    return args


def train_agent(args: Args) -> dict[str, Any]:
    """Start, resume or extend the run that `args` describes, and return its summary."""
    args = prepare(args)
    envs = make_envs(args, args.num_envs)
    agent = Agent(args).to(args.device)
    optimizer = make_optimizer(agent, args)
    obs, _ = envs.reset(seed=args.seed * ood.MAX_ENVS)  # environment i gets this seed + i
    state = State(torch.from_numpy(obs))
    checkpoint_objects = {  # add any object that has state_dict() and load_state_dict()
        "agent": agent,
        "optimizer": optimizer,
    }
    with runs.open_run(SCRIPT, args, envs, state, checkpoint_objects) as run:  # restores the last checkpoint
        if run.is_finished:
            return run.read_summary()
        policy = make_policy(agent, args)
        train_step = make_train_step(agent, optimizer, args)
        evaluator = runs.Evaluator(agent, args, make_envs, play)
        final_step = args.total_timesteps // args.batch_size * args.batch_size
        while state.step < final_step:
            if args.anneal_lr:
                set_learning_rate(optimizer, args.learning_rate * (1 - state.step / final_step))
            agent.eval()  # for layers such as BatchNorm2d and Dropout, as in Stable-Baselines3
            rollout, episodes = collect_rollout(agent, policy, envs, state, args)
            agent.train()
            metrics = update_agent(train_step, run.track_progress(sample_minibatches(rollout, args)))
            metrics["explained_variance"] = compute_explained_variance(rollout)
            del rollout  # free it before collect_rollout allocates the next one
            state.step += args.batch_size
            run.log_iteration(episodes, metrics)  # raises if a metric is not finite
            run.log_scalars({"charts/learning_rate": float(optimizer.param_groups[0]["lr"])})
            if run.is_evaluation_due():
                run.log_evaluation(evaluator.evaluate("eval", args.eval_episodes, state.step))
                evaluator.record_video("eval", state.step, run.directory / "videos")
            run.save_checkpoint_if_due()
        return run.write_summary(evaluator.score_final_policy(state.step, run.directory / "videos"))


def main() -> None:
    runs.run_cli(SCRIPT, Args, Agent, prepare, make_envs, play, train_agent)


if __name__ == "__main__":
    main()
