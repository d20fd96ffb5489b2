"""PPO on the screen's tiles, with intrinsic rewards and learned rules: this project's agent. See docs/tile.md.

    python ppo_tile.py --ood-train 0.88 --run-dir runs/mine   # train; the same command resumes
    python ppo_tile.py --evaluate runs/mine --capture-video   # score the policy and record videos
    tensorboard --logdir runs

Its inputs are pixels, rewards, episode ends and its own actions. Its priors include the screen's layout and that a
reward above 0.5 marks an event; docs/tile.md lists them all. It has no digit templates, and learns its recipes.

After the flags, the sections are: geometry, records, learned tables, network, encoder, rewards, replay, rollout,
losses and PPO.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import tyro
from torch import Tensor, nn

import crafter_ood_env as ood
from crafter_ood_env import kernels, runs

SCRIPT = Path(__file__)
METRIC_NAMES = "policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "grad_norm"


@dataclass
class Args:
    """Train an agent on Crafter or CrafterOOD, or evaluate a saved one."""

    seed: int = 1
    """seed of the initial weights, the sampled actions and the worlds"""
    total_timesteps: runs.Steps = 1_000_000
    """budget of environment steps; training stops at the last complete rollout within it"""
    num_envs: int = 32
    """number of parallel environments"""
    num_steps: int = 32
    """steps per environment in each rollout"""
    minibatch_size: int = 256
    """steps per gradient update"""
    update_epochs: int = 3
    """epochs over each rollout"""
    learning_rate: float = 1e-3
    """learning rate of Adam"""
    anneal_lr: bool = True
    """decay the learning rate linearly to zero over the budget"""
    gamma: float = 0.95
    """discount factor"""
    gae_lambda: float = 0.65
    """lambda of generalized advantage estimation"""
    clip_coef: float = 0.2
    """clipping range of the probability ratio"""
    ent_coef: float = 0.005
    """coefficient of the entropy bonus"""
    vf_coef: float = 1.0
    """coefficient of the mean squared value error"""
    max_grad_norm: float = 0.5
    """maximum gradient norm; inf turns clipping off"""

    egocentric: bool = True
    """rotate the tile grid and the moves so that the player always faces up"""
    memory: bool = True
    """give the network a summary of the episode so far"""
    event_bonus: float = 4.0
    """intrinsic reward for an event, scaled by its rarity in recent episodes"""
    station_bonus: float = 1.5
    """as --event-bonus, for holding an item next to one or two stations, which are tiles that the agent has placed"""
    long_coef: float = 0.5
    """coefficient of the advantage from a second critic, with gamma 0.99 and lambda 0.8"""
    effect_coef: float = 1.0
    """coefficient of the loss for predicting which item tiles an action changes, and whether an event follows"""
    replay_size: int = 48
    """replayed steps per minibatch, from the segments that led to events"""
    max_segment_steps: int = 8
    """maximum number of steps stored before an event"""
    imitation_coef: float = 0.1
    """coefficient of the imitation loss on replayed steps"""
    barrier_coef: float = 0.0006
    """coefficient of the log barrier on the probabilities of rarely rewarded actions"""
    barrier_boost: float = 8.0
    """relative increase of that coefficient per unit of intrinsic reward on the previous step"""
    recolour_coef: float = 1.0
    """coefficient of the consistency loss on randomly recoloured tiles; 0 turns all recolouring off"""
    flat_colour_prob: float = 0.5
    """probability that recolouring gives one colour to several of a tile's colours, instead of to similar pixels"""
    keep_coef: float = 0.7
    """shaping reward per unit change of log(1 + level), for items that several actions consume"""
    need_coef: float = 0.5
    """shaping reward per level of a need that is restored, scaled by its deficit"""
    landmarks: bool = True
    """learn which tiles matter, and track the offset to the nearest of each class after it leaves the view"""
    landmark_coef: float = 0.5
    """coefficient of the landmark classifier's loss"""
    landmark_margin: float = 3.5
    """added to a landmark class's detection threshold, and decaying as the class gains examples"""
    move_barrier: float = 3.0
    """weight of the four moves in the log barrier"""
    warmup_steps: int = 8192
    """steps over which the learning rate rises linearly from zero"""
    rules: bool = True
    """learn each action's costs and preconditions, and derive goals and logit shifts from them"""
    optimism_shift: float = 5.0
    """logit added to an action unless it has failed with at least the current items and stations"""
    plan_shift: float = 4.0
    """logit added to the next action toward a rare product whose ingredients are all held"""
    mask_shift: float = 3.0
    """logit subtracted from an action whose learned costs or stations are missing"""
    plan_coef: float = 3.0
    """shaping reward for progress toward rare products"""
    frontier: bool = True
    """map the area that the episode has seen, and give the network the unseen fraction in each direction"""
    frontier_coef: float = 0.015
    """shaping reward per newly seen cell of 2 x 2 tiles"""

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


ACTION_COUNT = len(ood.ACTIONS)
ITEM_COUNT = 16
NEED_COUNT = 4  # the first four item tiles show the player's needs, which also change without an action
EMBEDDING_SIZE = 32
MIN_IMAGE_SIZE = 63  # below this, different counts of an item have the same image
PIXEL_TOLERANCE = 12  # of 255; the images of two counts differ by at least 113
MAX_LEVEL_COUNT = 16  # per item tile
LANDMARK_COUNT = ITEM_COUNT + ACTION_COUNT  # tiles that raise item j, then tiles that appear when action a spends items
EXAMPLE_COUNT = 128  # stored tiles per landmark class
FAILURE_COUNT = 128  # stored failures per action
FAILURE_LIMIT = 3  # an action gets no optimism after this many failures under conditions that include the current ones
SHIFT_SCALE = 5  # logit shifts are divided by this in the network's input
MAP_SIZE = 32  # cells of 2 x 2 tiles along each side of the seen map, which wraps around
LONG_GAMMA = 0.99  # of the second critic
LONG_GAE_LAMBDA = 0.8

# --- Geometry ---

# An offset is the complex number x + yj, in tiles from the player, with y pointing down the screen.
TILE_OFFSETS = (torch.arange(-4, 5) + 1j * torch.arange(-3, 4)[:, None]).flatten()  # [63]
NEAR_OFFSETS = torch.tensor([-1, 1, -1j, 1j, -1 - 1j, 1 - 1j, -1 + 1j, 1 + 1j, 0])
MOVE_OFFSETS = NEAR_OFFSETS[:4]  # directions 0 to 3 are left, right, up and down, as are actions 1 to 4
UP = 2
DOWN = 3


def find_nearest_index(offsets: Tensor, candidates: Tensor) -> Tensor:
    return (offsets[..., None] - candidates).abs().argmin(-1)


def rotate_offsets(offsets: Tensor) -> Tensor:
    """Convert egocentric `offsets` [N] to screen offsets for each heading: [4, N]."""
    return offsets * MOVE_OFFSETS[:, None] / MOVE_OFFSETS[UP]


def make_pooling_weights() -> Tensor:
    """Return weights [heading, 24, 63] that pool distant tiles: sums over 8 cones, then the 16 tiles at distance 2."""
    ring_indices = torch.maximum(TILE_OFFSETS.real.abs(), TILE_OFFSETS.imag.abs())
    alignment = (TILE_OFFSETS / rotate_offsets(NEAR_OFFSETS[:8])[..., None]).angle().cos().relu()
    cones = alignment**4 * 0.8 ** (TILE_OFFSETS.real.abs() + TILE_OFFSETS.imag.abs())
    second_ring = torch.eye(63)[find_nearest_index(rotate_offsets(TILE_OFFSETS[ring_indices == 2]), TILE_OFFSETS)]
    return torch.cat([0.7 * cones * (ring_indices > 1), 0.5 * second_ring], dim=1)


NEAR_TILE_INDICES = find_nearest_index(rotate_offsets(NEAR_OFFSETS), TILE_OFFSETS)  # [heading, 9]
MOVE_DIRECTIONS = find_nearest_index(rotate_offsets(MOVE_OFFSETS), MOVE_OFFSETS)  # [heading, 4]
POOLING_WEIGHTS = make_pooling_weights()
TILE_VECTORS = torch.view_as_real(TILE_OFFSETS)  # [63, 2]
MOVE_VECTORS = torch.view_as_real(MOVE_OFFSETS)  # [4, 2]
TILE_DISTANCES = TILE_VECTORS.abs().sum(1)
PLAYER_INDEX = 31
# For each direction: each tile's index before a move, and whether it is visible and not the player in both frames.
PREVIOUS_INDICES = find_nearest_index(TILE_OFFSETS + MOVE_OFFSETS[:, None], TILE_OFFSETS)  # [4, 63]
OVERLAP_MASKS = (PREVIOUS_INDICES != PLAYER_INDEX) & (TILE_DISTANCES > 0)
OVERLAP_MASKS &= TILE_OFFSETS[PREVIOUS_INDICES] == TILE_OFFSETS + MOVE_OFFSETS[:, None]
VIEW_VECTORS = torch.cartesian_prod(torch.arange(-3.0, 4, 2), torch.arange(-2.0, 3, 2))  # one per map cell in view
FRONTIER_VECTORS = torch.cartesian_prod(torch.arange(-8.0, 9, 2), torch.arange(-8.0, 9, 2))
FRONTIER_WEIGHTS = (nn.functional.normalize(FRONTIER_VECTORS) @ MOVE_VECTORS.T).relu() ** 4  # [81, 4]: a cone per move
FRONTIER_WEIGHTS /= FRONTIER_WEIGHTS.sum(0)


def extract_tiles(frames: Tensor, first_row: int = 0) -> Tensor:
    """Return the screen's 9 x 9 tiles, each flattened: [B, 81, 147]. Seven rows show the world and two the items."""
    size = frames.shape[1] // 9
    border = frames.shape[1] % 9 // 2
    screen = frames[:, border + first_row * size : border + 9 * size, border : border + 9 * size]
    return screen.reshape(len(frames), -1, size, 9, 3 * size).transpose(2, 3).reshape(len(frames), -1, 3 * size**2)


def extract_item_tiles(frames: Tensor) -> Tensor:
    """Return the item tiles [B, 16, 147], with those that are nearly black set to 0."""
    item_tiles = extract_tiles(frames, first_row=7)[:, :ITEM_COUNT]
    return item_tiles * (item_tiles.amax(-1, keepdim=True) > PIXEL_TOLERANCE)


def is_same_image(first: Tensor, second: Tensor) -> Tensor:
    """Compare uint8 tensors along their last dimension, within PIXEL_TOLERANCE."""
    return (torch.maximum(first, second) - torch.minimum(first, second)).amax(-1) <= PIXEL_TOLERANCE


def is_monochrome(frames: Tensor) -> Tensor:
    """Return whether red equals green on and beside the player, as it does only during sleep: [B]."""
    size = frames.shape[1] // 9
    pixels = frames[:, 3 * size : 4 * size + 1, 3 * size : 6 * size]
    return is_same_image(pixels[..., 0].flatten(1), pixels[..., 1].flatten(1))


# --- Records ---


class Memory(NamedTuple):
    """A summary of each environment's episode so far, as views [num_envs, size] of one tensor."""

    action: Any  # the last action, one-hot; all four moves count as action 1
    event_actions: Any  # the actions that have caused an event that changed an item
    changed_items: Any  # the item tiles that have changed
    event_items: Any  # the item tiles that have changed at an event
    event_tiles: Any  # the summed embeddings of the tiles faced at the other events
    filled_items: Any  # the item tiles that are not black in the current frame
    light: Any  # the mean colour next to the player in the current frame
    reward: Any
    repeat_count: Any  # of the last action
    time: Any
    event_count: Any
    move_averages: Any  # a fast and a slow moving average of each direction
    heading: Any
    landmark_offsets: Any  # (x, y) of the nearest known tile of each class; (0, 0) if there is none
    previous_embeddings: Any  # of the 63 world tiles in the previous frame
    position: Any  # (x, y) from the episode's start, counted from the moves that scrolled the view
    seen_map: Any


MEMORY_FIELD_SIZES = Memory(
    action=ACTION_COUNT,
    event_actions=ACTION_COUNT,
    changed_items=ITEM_COUNT,
    event_items=ITEM_COUNT,
    event_tiles=EMBEDDING_SIZE,
    filled_items=ITEM_COUNT,
    light=3,
    reward=1,
    repeat_count=1,
    time=1,
    event_count=1,
    move_averages=8,
    heading=1,
    landmark_offsets=2 * LANDMARK_COUNT,
    previous_embeddings=63 * EMBEDDING_SIZE,
    position=2,
    seen_map=MAP_SIZE**2,
)
MEMORY_INPUTS = Memory._fields[: Memory._fields.index("move_averages")]  # the fields that the network gets unchanged
FRAME_INPUTS = "filled_items", "light"  # those of them that come from the current frame, which --no-memory keeps
POOLED_INPUT_SIZE = 24 * EMBEDDING_SIZE + MEMORY_FIELD_SIZES.move_averages


class Features(NamedTuple):
    """The last part of the network's input. The fields of a disabled ingredient have size 0."""

    memory: Any
    landmark_directions: Any  # [move, class]
    landmark_proximities: Any
    frontier_directions: Any  # [move]
    goal_directions: Any  # [move]
    goal_proximity: Any
    action_shifts: Any
    heading: Any  # one-hot, with --no-egocentric


def get_feature_sizes(args: Args) -> Features:
    return Features(
        memory=sum(getattr(MEMORY_FIELD_SIZES, name) for name in MEMORY_INPUTS),
        landmark_directions=4 * LANDMARK_COUNT * args.landmarks,
        landmark_proximities=LANDMARK_COUNT * args.landmarks,
        frontier_directions=4 * args.frontier,
        goal_directions=4 * args.rules,
        goal_proximity=1 * args.rules,
        action_shifts=ACTION_COUNT * args.rules,
        heading=4 * (not args.egocentric),
    )


def split_observation(obs: Tensor, args: Args) -> list[Tensor]:
    """Return the pixels of near tiles [B, 9, 147] and items [B, 16, 147], the pooled input and the `Features`."""
    tile_size = 3 * (args.image_size // 9) ** 2
    sizes = [9 * tile_size, ITEM_COUNT * tile_size, POOLED_INPUT_SIZE]
    near_tiles, item_tiles, pooled, features = obs.split([*sizes, obs.shape[1] - sum(sizes)], dim=1)
    return [near_tiles.unflatten(1, (9, -1)), item_tiles.unflatten(1, (ITEM_COUNT, -1)), pooled, features]


def select_faced_tiles(near_tiles: Tensor, obs: Tensor, args: Args) -> Tensor:
    """Return the faced one of `near_tiles` [B, 9, ...]. With --no-egocentric, `obs` ends with the one-hot heading."""
    if args.egocentric:
        return near_tiles[:, UP]
    return near_tiles.take_along_dim(obs[:, -4:].argmax(1)[:, None, None], dim=1)[:, 0]


class Plan(NamedTuple):
    """What the `RuleModel` infers from each environment's items and stations."""

    stations: Tensor  # bool [B, 17]: whether a tile that action a places is next to the player
    conditions: Tensor  # [B]: a bit per held item and per adjacent station
    failure_counts: Tensor  # [B, 17]: stored failures whose conditions include these
    action_shifts: Tensor  # [B, 17]
    rare_item_weights: Tensor  # [B, 16]: of rare items that the episode can still collect for the first time
    goal_weights: Tensor  # [B, 16]: those, plus missing ingredients and low needs
    progress: Tensor  # [B]: toward the products that the episode has not made


class Observation(NamedTuple):
    inputs: Tensor  # float16 [B, 4763] on the agent's device; `split_observation` splits it
    frames: Tensor
    item_tiles: Tensor
    filled_items: Tensor  # bool [B, 16]: the item tiles that are not black
    faced_tiles: Tensor
    faced_embeddings: Tensor
    move_directions: Tensor  # [B, 4]: the screen direction of each of the network's moves
    potentials: Tensor  # [B]: an increase within an episode is a shaping reward
    plan: Any  # a `Plan`, or None with --no-rules


class Outcome(NamedTuple):
    item_tiles: Tensor  # after the step
    effects: Tensor  # bool [B, 17]: which item tiles changed, and whether there was an event
    rewards: Tensor
    dones: Tensor


@dataclass
class State:
    """The loop's state between rollouts. Every field is checkpointed.

    An occurrence is an event, or an item held next to stations. A tuple identifies it.
    """

    obs: Tensor
    memory: Tensor | None = None  # ObservationEncoder.storage
    return_moments: Tensor = field(default_factory=lambda: torch.tensor([[0.0, 0.0], [1.0, 1.0]]))  # first, second
    occurrence_rates: dict[tuple, float] = field(default_factory=dict)  # over about the last 100 episodes
    episode_occurrences: dict[int, dict[tuple, bool]] = field(default_factory=dict)  # by environment
    centroids: Tensor = field(default_factory=lambda: torch.zeros(1, EMBEDDING_SIZE))  # of the tiles faced at events
    replay: dict[tuple, list[Tensor]] = field(default_factory=dict)  # for each event, the latest segments before it
    step: int = 0


def get_rarity(state: State, key: tuple) -> float:
    return max(0.0, 1 - state.occurrence_rates.get(key, 0.0))


def has_items(event_key: tuple) -> bool:
    return len(event_key) == 3  # ("event", action, items), as opposed to ("event", cluster)


# --- Learned tables ---


class ItemLevels(nn.Module):
    """Orders each item tile's images by first appearance. An item's level is its count, and a need's its deficit."""

    def __init__(self, tile_size: int) -> None:
        super().__init__()
        self.images = nn.Buffer(torch.zeros(ITEM_COUNT, MAX_LEVEL_COUNT, tile_size, dtype=torch.uint8))
        self.level_counts = nn.Buffer(torch.ones(ITEM_COUNT, dtype=torch.long))
        self.consumers = nn.Buffer(torch.zeros(ITEM_COUNT, ACTION_COUNT, dtype=torch.bool))  # actions that lower it

    def _apply(self, *_: Any, **__: Any) -> "ItemLevels":
        return self  # ignores agent.to(device), as `RuleModel` does

    def get_levels(self, item_tiles: Tensor, items: int | slice = slice(None)) -> Tensor:
        """Return the level of each of `item_tiles` [..., 147], which show `items`, or -1 if it is not in the table."""
        matches = is_same_image(item_tiles[..., None, :], self.images[items])
        is_known, levels = (matches & (torch.arange(MAX_LEVEL_COUNT) < self.level_counts[items, None])).max(-1)
        return torch.where(is_known, levels, -1)

    def record_step(self, old_tiles: Tensor, outcome: Outcome, actions: Tensor) -> list[tuple[int, int, int, int]]:
        """Extend the table, and return (environment, item, old level, new level) for each change of known levels."""
        if not self.images[0, 0].any():
            self.images[:, 0] = old_tiles[0]  # the first frame that shows the needs defines level 0
        changes: list[tuple[int, int, int, int]] = []
        for i, j in outcome.effects[:, :ITEM_COUNT].nonzero().tolist():
            tiles = torch.stack([old_tiles[i, j], outcome.item_tiles[i, j]])
            old_level, new_level = self.get_levels(tiles, j).tolist()
            if old_level < 0:
                continue
            # A need that changes on a rewarded step may have skipped levels.
            is_unit_change = j >= NEED_COUNT or outcome.rewards[i] == 0
            if new_level < 0 and is_unit_change and old_level + 1 == self.level_counts[j] < MAX_LEVEL_COUNT:
                new_level = old_level + 1
                self.images[j, new_level] = tiles[1]
                self.level_counts[j] += 1
            if new_level >= 0:
                changes.append((i, j, old_level, new_level))
                if j >= NEED_COUNT and new_level < old_level:
                    self.consumers[j, int(actions[i])] = True
        return changes


class LandmarkClassifier(nn.Module):
    """A linear classifier on tile embeddings, with a ring buffer of example tiles for each class."""

    def __init__(self, tile_size: int) -> None:
        super().__init__()
        self.linear = init_layer(nn.Linear(EMBEDDING_SIZE, LANDMARK_COUNT), gain=0.01)
        self.examples = nn.Buffer(torch.zeros(LANDMARK_COUNT, EXAMPLE_COUNT, tile_size, dtype=torch.uint8))
        self.example_counts = nn.Buffer(torch.zeros(LANDMARK_COUNT, dtype=torch.long))

    def add_example(self, label: int, tile: Tensor) -> None:
        self.examples[label, int(self.example_counts[label]) % EXAMPLE_COUNT] = tile
        self.example_counts[label] += 1

    def compute_thresholds(self, margin: float) -> Tensor:
        """Return the logit above which each class is detected. A class with few examples has more false positives."""
        return 1 + margin / (1 + self.example_counts.cpu() / 64)


class RuleModel(nn.Module):
    """Each action's costs and preconditions, learned from the steps on which it did or did not change an item."""

    def __init__(self) -> None:
        super().__init__()
        self.costs = nn.Buffer(torch.zeros(ACTION_COUNT, ITEM_COUNT))
        self.success_counts = nn.Buffer(torch.zeros(ACTION_COUNT))
        self.station_rates = nn.Buffer(torch.zeros(ACTION_COUNT, ACTION_COUNT))  # adjacency over recent successes
        self.tools = nn.Buffer(torch.ones(ITEM_COUNT, ITEM_COUNT))  # [j, k]: whether k was held at every rise of j
        self.failures = nn.Buffer(torch.zeros(ACTION_COUNT, FAILURE_COUNT, dtype=torch.long))  # ring of conditions
        self.failure_indices = nn.Buffer(torch.zeros(ACTION_COUNT, dtype=torch.long))
        self.item_weights = nn.Buffer(torch.zeros(ITEM_COUNT))  # high for collectable items that are rare
        self.action_weights = nn.Buffer(torch.zeros(ACTION_COUNT))  # high for actions whose products are rare

    def _apply(self, *_: Any, **__: Any) -> "RuleModel":
        return self  # ignores agent.to(device): only the rollout uses these buffers, on the CPU

    def make_plan(self, levels: Tensor, stations: Tensor, memory: Memory, args: Args) -> Plan:
        bits = torch.cat([memory.filled_items.bool(), stations], dim=1)
        bits[:, :NEED_COUNT] = True  # so that an empty slot of `failures`, which is 0, includes no conditions
        conditions = (bits << torch.arange(bits.shape[1])).sum(1)
        failure_counts = ((conditions[:, None, None] & ~self.failures) == 0).sum(-1)
        is_pending = 1 - memory.event_actions
        optimism = is_pending * (failure_counts < FAILURE_LIMIT) / (1 + failure_counts)
        optimism *= 1 + (self.success_counts == 0)
        # One step of backward chaining: an action needs its own costs and those of its missing stations.
        missing_stations = (self.station_rates > 0.7) & ~stations[:, None]  # [B, action, station]
        missing_counts = missing_stations.sum(-1)
        deficits = (self.costs + missing_stations.float() @ self.costs - levels[:, None]).relu()  # [B, action, item]
        weights = self.action_weights * is_pending
        progress = weights * (-(deficits @ self.item_weights) - 0.4 * missing_counts).exp()
        affordable_weights = weights * (deficits.sum(-1) == 0)
        next_actions = (affordable_weights[..., None] * missing_stations).amax(1)
        next_actions += affordable_weights * (missing_counts == 0)
        is_infeasible = ((levels[:, None] < self.costs).any(-1) | (missing_counts > 0)) & (self.success_counts > 5)
        shifts = args.optimism_shift * optimism + args.plan_shift * next_actions - args.mask_shift * is_infeasible
        missing_tool_counts = ((1 - memory.filled_items) * ~self.costs.any(0)) @ self.tools.T  # tools are never spent
        rare_item_weights = self.item_weights * (1 - memory.event_items) * 0.4**missing_tool_counts
        goal_weights = rare_item_weights + 2 * (progress[..., None] * (deficits > 0)).amax(1)
        goal_weights[:, 1:3] += 1.5 * (levels[:, 1:3] / 9) ** 2  # the two needs that are restored at landmarks
        return Plan(stations, conditions, failure_counts, shifts, rare_item_weights, goal_weights, progress.sum(1))

    def record_step(
        self, observation: Observation, actions: Tensor, outcome: Outcome, level_changes: list[tuple]
    ) -> None:
        plan = observation.plan
        is_success = outcome.effects[:, NEED_COUNT:ITEM_COUNT].any(1)
        for i in is_success.nonzero()[:, 0].tolist():
            action = int(actions[i])
            self.success_counts[action] += 1
            self.station_rates[action].lerp_(
                plan.stations[i].float(), max(0.02, 1 / self.success_counts[action].item())
            )
            self.failures[action] *= (plan.conditions[i] & ~self.failures[action]) != 0  # drops contradicted failures
        is_new = plan.failure_counts.gather(1, actions[:, None])[:, 0] < FAILURE_LIMIT
        for i in (is_new & ~is_success & ~outcome.dones & ~is_monochrome(observation.frames)).nonzero()[:, 0].tolist():
            action = int(actions[i])
            self.failures[action, self.failure_indices[action] % FAILURE_COUNT] = plan.conditions[i]
            self.failure_indices[action] += 1
        for i, j, old_level, new_level in level_changes:
            if j >= NEED_COUNT and new_level < old_level:
                self.costs[int(actions[i]), j] = old_level - new_level
            elif j >= NEED_COUNT:
                self.tools[j] *= observation.filled_items[i]

    def update_weights(self, state: State) -> None:
        action_rates = torch.zeros(ACTION_COUNT)
        for key in filter(has_items, state.replay):
            _, action, items = key
            action_rates[action] += 1 - get_rarity(state, key)
            if not self.costs[action].any() and len(items) == 1:
                self.item_weights[items[0]] = 0.2 + get_rarity(state, key)
        self.action_weights[:] = (0.1 + (1 - action_rates).relu() ** 2) * self.costs.any(1)


# --- Network ---


def make_dense_block(input_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(init_layer(nn.Linear(input_size, output_size), gain=1.0), nn.LayerNorm(output_size), nn.ReLU())


class Agent(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        runs.check_range(args, "replay_size", 0, 4096)
        runs.check_range(args, "max_segment_steps", 0, 10_000)
        runs.check_range(args, "warmup_steps", 0, 10**12)
        runs.check_range(args, "flat_colour_prob", 0, 1)
        message = f"--image-size must be at least {MIN_IMAGE_SIZE} to tell item counts apart, not {args.image_size}"
        ood.require(args.image_size >= MIN_IMAGE_SIZE or not args.inventory, message)
        self.args = args
        self.feature_sizes = list(get_feature_sizes(args))
        tile_size = 3 * (args.image_size // 9) ** 2
        input_size = (9 + ITEM_COUNT) * tile_size + POOLED_INPUT_SIZE + sum(self.feature_sizes)
        # `collect_rollout` holds three float16 copies of each step's inputs.
        runs.require_memory(args, args.batch_size * (6 * input_size + 2000), "a rollout of --num-envs x --num-steps")
        self.tile = nn.Sequential(
            nn.LayerNorm(tile_size, eps=25.0, elementwise_affine=False),  # removes most of the lighting
            init_layer(nn.Linear(tile_size, 64), gain=1.0),
            nn.ReLU(),
            make_dense_block(64, EMBEDDING_SIZE),
        )
        self.item = make_dense_block(tile_size, 12)
        self.context = make_dense_block(ITEM_COUNT * 12 + sum(self.feature_sizes) + 3 * EMBEDDING_SIZE, 192)
        self.grid = make_dense_block(9 * EMBEDDING_SIZE + POOLED_INPUT_SIZE, 256)
        self.join = make_dense_block(256 + 192, 256)
        self.residual = make_dense_block(256, 256)
        self.effects = init_layer(nn.Linear(192, ACTION_COUNT * (ITEM_COUNT + 1)), gain=0.1)
        self.actor = init_layer(nn.Linear(256, ACTION_COUNT), gain=0.01)
        direction_size = 2 * EMBEDDING_SIZE + LANDMARK_COUNT * args.landmarks + args.rules + args.frontier
        self.move_query = init_layer(nn.Linear(256, direction_size), gain=0.01)
        self.critic = init_layer(nn.Linear(256, 2), gain=0.1)
        self.barrier_weights = nn.Buffer(torch.ones(ACTION_COUNT))
        uses_levels = args.keep_coef or args.need_coef or args.landmarks or args.rules
        self.levels: Any = ItemLevels(tile_size) if uses_levels else None
        self.landmarks: Any = LandmarkClassifier(tile_size) if args.landmarks else None
        self.rules: Any = RuleModel() if args.rules else None

    def enter_autocast(self) -> torch.autocast:
        return torch.autocast(
            self.barrier_weights.device.type, torch.bfloat16, enabled=self.args.precision == "bfloat16"
        )

    def embed_tiles(self, tiles: Tensor) -> Tensor:
        with self.enter_autocast():
            return self.tile(tiles.float()).float()

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return log-probabilities [B, 17], two normalized values [B, 2] and the effect logits [B, 17, 17]."""
        near_tiles, item_tiles, pooled, flat_features = split_observation(obs.float(), self.args)
        features = Features(*flat_features.split(self.feature_sizes, dim=1))
        near = self.embed_tiles(near_tiles)  # only these 9 of the 63 tiles get gradients, at a seventh of the cost
        with self.enter_autocast():
            items = self.item(item_tiles).flatten(1)
            # The faced tile, the player, and any neighbour.
            local_features = select_faced_tiles(near, obs, self.args), near[:, 8], near[:, :8].amax(1)
            context = self.context(torch.cat([items, flat_features, *local_features], dim=1))
            grid = self.grid(torch.cat([near.flatten(1), pooled], dim=1))
            hidden = self.join(torch.cat([context, grid], dim=1))
            hidden = (hidden + self.residual(hidden)).float()
            effect_logits = self.effects(context).float()
        effect_logits = effect_logits.unflatten(1, (-1, ITEM_COUNT + 1)) - 4  # a prior: most actions have no effect
        # Add dot(query, direction_features[d]) to move d's logit, so the four moves share weights.
        parts = [pooled[:, : 4 * EMBEDDING_SIZE], 5 * features.landmark_directions]
        parts += [10 * features.goal_directions, 10 * features.frontier_directions]
        direction_features = torch.cat([near[:, :4], *(part.unflatten(1, (4, -1)) for part in parts)], dim=2)
        move_logits = 0.2 * (direction_features * self.move_query(hidden)[:, None]).sum(-1)
        logits = self.actor(hidden)
        if self.args.rules:
            logits = logits + SHIFT_SCALE * features.action_shifts
        logits = logits + nn.functional.pad(move_logits, (1, ACTION_COUNT - 5))
        return logits.log_softmax(-1), self.critic(hidden), effect_logits


# --- Encoder ---


def detect_stations(landmark_logits: Tensor) -> Tensor:
    """Return whether a tile that each action places is next to the player, unless it can be collected: [B, 17]."""
    logits = landmark_logits[:, NEAR_TILE_INDICES[UP, :8]]
    item_logits = logits[..., NEED_COUNT:ITEM_COUNT].amax(-1, keepdim=True)
    return (logits[..., ITEM_COUNT:] > 1 + item_logits.relu()).any(1)


class ObservationEncoder:
    """Converts frames to the network's inputs, and maintains each environment's `Memory`, on the CPU."""

    def __init__(self, agent: Agent, env_count: int, storage: Tensor | None = None) -> None:
        self.agent = agent
        self.env_indices = torch.arange(env_count)
        sizes = MEMORY_FIELD_SIZES
        if not agent.args.landmarks:
            sizes = sizes._replace(landmark_offsets=0)
        if not agent.args.frontier:
            sizes = sizes._replace(position=0, seen_map=0)
        if not (agent.args.landmarks or agent.args.frontier):
            sizes = sizes._replace(previous_embeddings=0)
        self.storage = torch.empty(env_count, sum(sizes)) if storage is None else storage
        self.memory = Memory(*self.storage.split(list(sizes), dim=1))
        if storage is None:
            self.reset_memory(self.env_indices)

    def reset_memory(self, indices: Tensor) -> None:
        self.storage[indices] = 0
        self.memory.heading[indices] = DOWN  # an episode starts facing down

    def encode_frames(self, frames: Tensor) -> Observation:
        args = self.agent.args
        memory = self.memory
        rows = self.env_indices[:, None]
        tiles = extract_tiles(frames)
        item_tiles = extract_item_tiles(frames)
        filled_items = item_tiles.amax(-1) > 0
        device_embeddings = self.agent.embed_tiles(tiles[:, :63].to(args.device))
        embeddings = device_embeddings.cpu()
        heading = memory.heading[:, 0].long()
        view_direction = heading if args.egocentric else torch.full_like(heading, UP)
        move_directions = MOVE_DIRECTIONS[view_direction]
        near_tiles = tiles[rows, NEAR_TILE_INDICES[view_direction]]
        memory.filled_items[:] = filled_items
        memory.light[:] = near_tiles[:, :4].reshape(len(frames), -1, 3).float().mean(1) / 64 - 1
        displacements = self.measure_displacements(embeddings) if args.landmarks or args.frontier else torch.empty(0)
        offsets = torch.zeros(len(frames), LANDMARK_COUNT, 2)
        logits = torch.zeros(len(frames), 1, LANDMARK_COUNT).expand(-1, 63, -1)
        if args.landmarks:
            logits = self.agent.landmarks.linear(device_embeddings).cpu()
            offsets = self.track_landmarks(displacements, logits)
        distances = offsets.abs().sum(-1)
        scales = (0.6 + 0.8 * 0.9**distances) / distances.clamp(min=1)
        directions = (MOVE_VECTORS[move_directions] @ offsets.mT).relu() * scales[:, None]  # [B, move, class]
        memory_inputs = [getattr(memory, name) * (args.memory or name in FRAME_INPUTS) for name in MEMORY_INPUTS]
        features = {"memory": torch.cat(memory_inputs, dim=1)}  # by the field names of `Features`
        potentials = torch.zeros(len(frames))
        plan = None
        if args.landmarks:
            features["landmark_directions"] = directions
            features["landmark_proximities"] = 2 * 0.85**distances * (distances > 0)
        if args.frontier:
            features["frontier_directions"] = self.update_seen_map(displacements).gather(1, move_directions)
            potentials += args.frontier_coef * memory.seen_map.sum(1)
        if args.rules:
            levels = self.agent.levels.get_levels(item_tiles).clamp(min=0)
            plan = self.agent.rules.make_plan(levels, detect_stations(logits), memory, args)
            proximities = (0.92**distances * (distances > 0))[:, :ITEM_COUNT]
            features["goal_directions"] = (directions[..., :ITEM_COUNT] * plan.goal_weights[:, None]).sum(-1)
            features["goal_proximity"] = 2 * (plan.rare_item_weights * proximities).sum(1, keepdim=True)
            features["action_shifts"] = plan.action_shifts / SHIFT_SCALE
            potentials += args.plan_coef * plan.progress
        if not args.egocentric:
            features["heading"] = torch.eye(4)[heading]
        parts = [  # in the order of `split_observation`
            near_tiles,
            item_tiles / 64,
            POOLING_WEIGHTS[view_direction] @ embeddings,
            memory.move_averages.view(-1, 4, 2)[rows, move_directions] * args.memory,
            *Features(**dict.fromkeys(Features._fields, torch.empty(len(frames), 0)) | features),
        ]
        inputs = torch.cat([part.half().flatten(1) for part in parts], dim=1).to(args.device)
        faced = self.env_indices, NEAR_TILE_INDICES[heading, UP]
        return Observation(
            inputs, frames, item_tiles, filled_items, tiles[faced], embeddings[faced], move_directions, potentials, plan
        )

    def measure_displacements(self, embeddings: Tensor) -> Tensor:
        """Return how far each player has moved since the previous frame: [B, 2]."""
        memory = self.memory
        heading = memory.heading[:, 0].long()
        previous = memory.previous_embeddings.view(-1, 63, EMBEDDING_SIZE)
        shifted = previous[self.env_indices[:, None], PREVIOUS_INDICES[heading]]
        static_error = ((embeddings - previous).square().sum(-1) * OVERLAP_MASKS[heading]).sum(1)
        shifted_error = ((embeddings - shifted).square().sum(-1) * OVERLAP_MASKS[heading]).sum(1)
        # A move can be blocked. On uniform ground the two errors are equal, and it counts as made.
        has_moved = (memory.action[:, 1] > 0) & (shifted_error < 1.1 * static_error + 0.5)
        previous[:] = embeddings
        return has_moved[:, None] * MOVE_VECTORS[heading]

    def update_seen_map(self, displacements: Tensor) -> Tensor:
        """Mark the view as seen, and return how much less of the map is seen in each screen direction: [B, 4]."""
        memory = self.memory
        memory.position.add_(displacements)
        vectors = memory.position[:, None] + torch.cat([VIEW_VECTORS, FRONTIER_VECTORS])
        cells = (vectors / 2).floor().long() % MAP_SIZE
        indices = cells[..., 0] * MAP_SIZE + cells[..., 1]
        memory.seen_map.scatter_(1, indices[:, : len(VIEW_VECTORS)], 1.0)
        seen_fractions = memory.seen_map.gather(1, indices[:, len(VIEW_VECTORS) :]) @ FRONTIER_WEIGHTS
        return 2 * (seen_fractions.mean(1, keepdim=True) - seen_fractions)

    def track_landmarks(self, displacements: Tensor, logits: Tensor) -> Tensor:
        """Update and return the offsets [B, class, 2], given the classifier's `logits` [B, 63, class]."""
        offsets = self.memory.landmark_offsets.view(-1, LANDMARK_COUNT, 2)
        offsets -= displacements[:, None] * offsets.any(-1, keepdim=True)
        # A landmark in view is detected again, or is gone.
        offsets *= (offsets.abs() > torch.tensor([3, 2])).any(-1, keepdim=True)
        thresholds = self.agent.landmarks.compute_thresholds(self.agent.args.landmark_margin)
        is_detected = (logits > thresholds) & (TILE_DISTANCES > 0)[:, None]
        distances, indices = torch.where(is_detected, TILE_DISTANCES[:, None], math.inf).min(1)
        offsets[:] = torch.where(distances.isfinite()[..., None], TILE_VECTORS[indices], offsets)
        return offsets

    def to_env_actions(self, observation: Observation, actions: Tensor) -> Tensor:
        """Convert the network's moves, which are relative to its view, to the environment's."""
        directions = observation.move_directions[self.env_indices, (actions - 1).clamp(0, 3)]
        return torch.where((actions >= 1) & (actions <= 4), 1 + directions, actions)

    def update_memory(
        self, observation: Observation, env_actions: Tensor, next_frames: Tensor, rewards: Tensor, dones: Tensor
    ) -> Outcome:
        """Record a step. The caller then resets the memory of the environments in `dones`."""
        memory = self.memory
        item_tiles = extract_item_tiles(next_frames)
        changed_items = ~is_same_image(item_tiles, observation.item_tiles) & ~dones[:, None]
        has_item_change = changed_items[:, NEED_COUNT:].any(1, keepdim=True)
        is_event = rewards[:, None] > 0.5
        is_move = (env_actions >= 1) & (env_actions <= 4)
        # A sleeping player ignores its action, also on the step on which damage wakes it.
        is_hurt = (memory.reward[:, 0] < 0) | (rewards < 0)
        is_ignored = is_monochrome(observation.frames) & (is_monochrome(next_frames) | is_hurt)
        env_actions = env_actions * ~is_ignored
        is_move &= ~is_ignored
        directions = (env_actions - 1).clamp(0, 3)
        action = torch.eye(ACTION_COUNT)[torch.where(is_move, 1, env_actions)]
        is_repeat = (memory.action * action).sum(1, keepdim=True)
        memory.repeat_count[:] = (memory.repeat_count + 0.25).clamp(max=2) * is_repeat
        memory.action[:] = action
        memory.reward[:, 0] = (3 * rewards).clamp(-1, 1)
        memory.changed_items.clamp_(min=changed_items.float())
        memory.event_items.clamp_(min=(is_event & changed_items).float())
        memory.event_actions.clamp_(min=(is_event & has_item_change) * action)
        memory.event_tiles.add_(0.5 * (is_event & ~has_item_change) * observation.faced_embeddings)
        memory.event_count.add_(0.1 * is_event)
        memory.time.add_((2 - memory.time) / 300)
        memory.heading[is_move, 0] = directions[is_move].float()
        update_rates = is_move[:, None, None] * torch.tensor([0.25, 0.04])
        memory.move_averages.view(-1, 4, 2).lerp_(3 * torch.eye(4)[directions, :, None], update_rates)
        return Outcome(item_tiles, torch.cat([changed_items, is_event], dim=1), rewards, dones)


# --- Rewards ---


def record_occurrence(state: State, env_index: int, key: tuple) -> float:
    """Count an occurrence and return its rarity, or 0 if the environment's episode has already had it."""
    occurrences = state.episode_occurrences.setdefault(env_index, {})
    if key in occurrences:
        return 0.0
    rarity = get_rarity(state, key)
    occurrences[key] = True
    state.occurrence_rates[key] = state.occurrence_rates.get(key, 0.0) + 0.01
    return rarity


def assign_cluster(state: State, embedding: Tensor) -> int:
    """Return the index of the nearest centroid by cosine similarity, or of a new one if none is similar."""
    embedding = nn.functional.normalize(embedding - embedding.mean(), dim=0)
    similarity, index = (state.centroids @ embedding).max(0)
    if similarity < 0.7:
        state.centroids = torch.cat([state.centroids, embedding[None]])
        return len(state.centroids) - 1
    state.centroids[index] = nn.functional.normalize(state.centroids[index].lerp(embedding, 0.1), dim=0)
    return int(index)


def compute_event_bonuses(
    state: State, observation: Observation, actions: Tensor, outcome: Outcome, args: Args
) -> tuple[Tensor, dict[int, tuple]]:
    """Return each environment's bonus for a rare event, and the keys of this step's events by environment."""
    bonuses = [0.0] * len(actions)
    event_keys: dict[int, tuple] = {}
    rows = zip(actions.tolist(), outcome.effects.tolist(), outcome.dones.tolist(), strict=True)
    for i, (action, effects, done) in enumerate(rows):
        if done:
            state.episode_occurrences[i] = {}
            state.occurrence_rates = {key: 0.99 * rate for key, rate in state.occurrence_rates.items()}
        elif effects[-1]:  # an event is identified by its action and items, or else by the faced tile
            items = tuple(j for j in range(NEED_COUNT, ITEM_COUNT) if effects[j])
            details = (action, items) if items else (assign_cluster(state, observation.faced_embeddings[i]),)
            event_keys[i] = ("event", *details)
            bonuses[i] = args.event_bonus * record_occurrence(state, i, event_keys[i]) ** 2
    return torch.tensor(bonuses), event_keys


def compute_station_bonuses(state: State, observation: Observation, args: Args) -> Tensor:
    """Return each environment's bonus for holding an item next to more stations than it usually does."""
    bonuses = [0.0] * args.num_envs
    if args.rules and args.station_bonus:
        rows = zip(observation.plan.stations.sum(1).tolist(), observation.filled_items.tolist(), strict=True)
        for i, (station_count, filled_items) in enumerate(rows):
            for count in range(1, min(station_count, 2) + 1):
                keys = [("station", count, j) for j in range(NEED_COUNT, ITEM_COUNT) if filled_items[j]]
                bonuses[i] += max([record_occurrence(state, i, key) for key in keys], default=0) ** 4
    return args.station_bonus * torch.tensor(bonuses)


def compute_shaping_rewards(agent: Agent, level_changes: list[tuple], args: Args) -> Tensor:
    """Reward restoring a need in proportion to its deficit, and holding items that at least two actions consume."""
    rewards = [0.0] * args.num_envs
    consumer_counts = agent.levels.consumers.sum(1).tolist()
    for i, j, old_level, new_level in level_changes:
        if j < NEED_COUNT:
            rewards[i] += args.need_coef * max(0, old_level - new_level) * old_level / 9
        elif consumer_counts[j] >= 2:
            rewards[i] += args.keep_coef * (math.log1p(new_level) - math.log1p(old_level))
    return torch.tensor(rewards)


def store_landmark_examples(
    encoder: ObservationEncoder,
    observation: Observation,
    actions: Tensor,
    next_frames: Tensor,
    level_changes: list[tuple],
) -> None:
    """Label the faced tile by the item that it raised, or the new faced tile by the action that spent items on it."""
    raised_items = {i: j for i, j, old, new in level_changes if (new < old if j < NEED_COUNT else new > old)}
    spending_envs = {i for i, j, old, new in level_changes if j >= NEED_COUNT and new < old}
    for i in sorted(raised_items.keys() ^ spending_envs):  # crafting does both, and involves no faced tile
        if i in raised_items:
            encoder.agent.landmarks.add_example(raised_items[i], observation.faced_tiles[i])
        else:
            faced_index = NEAR_TILE_INDICES[int(encoder.memory.heading[i]), UP]
            encoder.agent.landmarks.add_example(
                ITEM_COUNT + int(actions[i]), extract_tiles(next_frames[i, None])[0, faced_index]
            )


def update_tables(
    encoder: ObservationEncoder, observation: Observation, actions: Tensor, outcome: Outcome, next_frames: Tensor
) -> list[tuple]:
    """Learn levels, landmark examples and rules from a step, and return its level changes."""
    agent = encoder.agent
    if agent.levels is None:
        return []
    level_changes = agent.levels.record_step(observation.item_tiles, outcome, actions)
    if agent.args.landmarks:
        store_landmark_examples(encoder, observation, actions, next_frames, level_changes)
    if agent.args.rules:
        agent.rules.record_step(observation, actions, outcome, level_changes)
    return level_changes


def compute_rewards(agent: Agent, outcome: Outcome, bonuses: Tensor, level_changes: list[tuple], args: Args) -> Tensor:
    """Return a step's rewards, apart from those that depend on the next observation: [num_envs, critic]."""
    rewards = outcome.rewards.float() + bonuses
    if level_changes:
        rewards += compute_shaping_rewards(agent, level_changes, args)
    return rewards[:, None].repeat(1, 2)


# --- Replay ---


def store_replay_segments(state: State, rows: Tensor, dones: Tensor, events: list[tuple], args: Args) -> None:
    """Store the steps up to each event, more for rarer events. `rows` is [num_steps, num_envs, row size]."""
    for t, i, key in events:
        episode_starts = (dones[:t, i].nonzero()[:, 0] + 1).tolist()
        first_step = max(0, t - round(args.max_segment_steps * get_rarity(state, key) ** 2), *episode_starts)
        state.replay[key] = [*state.replay.get(key, [])[-31:], rows[first_step : t + 1, i].clone()]


def update_barrier_weights(agent: Agent, state: State, args: Args) -> None:
    """Lower an action's barrier weight from 1 to 0 as the rate of an event that it causes rises to a third."""
    weights = [1.0] * ACTION_COUNT
    weights[1:5] = [args.move_barrier] * 4
    for key in filter(has_items, state.replay):
        rate = 1 - get_rarity(state, key)
        weights[key[1]] = min(weights[key[1]], max(0, 1 - 3 * rate))
    agent.barrier_weights.copy_(torch.tensor(weights))


def sample_replay(state: State, args: Args) -> list[Tensor]:
    """Sample stored steps for the next update, with higher probability for rarer events."""
    if not state.replay or not args.replay_size:
        return []
    weights = []
    for key, segments in state.replay.items():
        rate = 1 - get_rarity(state, key)
        cluster_weight = 1 if has_items(key) else min(1, 20 * rate)  # a rare cluster is probably noise
        weights.append((0.2 + (1 - rate) ** 2) * min(len(segments) + 1, 5) * cluster_weight + 1e-6)
    sample_count = 64 + 4 * args.replay_size
    segment_lists = list(state.replay.values())
    event_indices = torch.multinomial(torch.tensor(weights), sample_count, replacement=True).tolist()
    rows = []
    for event_index, (segment_draw, step_draw) in zip(event_indices, torch.rand(sample_count, 2).tolist(), strict=True):
        segments = segment_lists[event_index]
        segment = segments[int(segment_draw * len(segments))]
        rows.append(segment[min(int(2 * step_draw * len(segment)), len(segment) - 1)])  # half are the event's own step
    return rows


# --- Rollout ---


def compute_std(moments: Tensor) -> Tensor:
    return (moments[1] - moments[0] ** 2).clamp(min=0.01).sqrt()


def denormalize_values(values: Tensor, state: State) -> Tensor:
    return state.return_moments[0] + values.cpu() * compute_std(state.return_moments)


def normalize_values(values: Tensor, state: State) -> Tensor:
    return (values - state.return_moments[0]) / compute_std(state.return_moments)


def update_return_moments(state: State, returns: Tensor, args: Args) -> None:
    update_rate = max(0.05, 1 / (1 + state.step / args.batch_size))
    state.return_moments.lerp_(torch.stack([returns, returns**2]).mean((1, 2)), update_rate)


class Rollout(NamedTuple):
    """Tensors with one row per step, or a minibatch of them."""

    obs: Tensor
    actions: Tensor
    logprobs: Tensor  # of the sampled actions
    advantages: Tensor
    returns: Tensor  # normalized, for each of the two critics
    values: Tensor  # likewise
    effects: Tensor
    previous_bonuses: Tensor  # the intrinsic reward of the previous step
    replay: Tensor  # replayed steps, each the concatenation of obs, action and effects
    # Uniform random numbers, only in a minibatch. They are inputs so that each replay of a CUDA graph gets new ones.
    recolour_noise: Tensor = torch.empty(0)
    landmark_noise: Tensor = torch.empty(0)


def sample_actions(logprobs: Tensor) -> Tensor:
    """Sample one action per row as argmax(p / Exp(1)), which is equivalent to Gumbel-max.

    `logprobs` is on the CPU, so that every device uses the same random stream.
    """
    return (logprobs.exp() / torch.empty_like(logprobs).exponential_()).argmax(-1)


def compute_advantages(rewards: Tensor, values: Tensor, dones: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """Return the combined advantages [num_steps, num_envs], and each critic's returns [num_steps, num_envs, 2]."""
    short_advantages = compute_gae(rewards[..., 0], values[..., 0], dones, args.gamma, args.gae_lambda)
    long_advantages = compute_gae(rewards[..., 1], values[..., 1], dones, LONG_GAMMA, LONG_GAE_LAMBDA)
    returns = values[:-1] + torch.stack([short_advantages, long_advantages], dim=-1)
    return short_advantages + args.long_coef * long_advantages, returns


@torch.no_grad()
def collect_rollout(
    agent: Agent, policy: Callable[..., Any], envs: ood.CrafterVectorEnv, state: State, args: Args
) -> tuple[Rollout, list[ood.Episode]]:
    """Return the next rollout and the episodes that ended in it. `policy` is `agent` for batches of num_envs."""
    encoder = ObservationEncoder(agent, args.num_envs, state.memory)
    gammas = torch.tensor([args.gamma, LONG_GAMMA])
    steps = []
    potentials = []
    station_bonuses = []
    events: list[tuple[int, int, tuple]] = []
    episodes: list[ood.Episode] = []
    for t in range(args.num_steps):
        observation = encoder.encode_frames(state.obs)
        potentials.append(observation.potentials)
        station_bonuses.append(compute_station_bonuses(state, observation, args))
        logprobs, values, _ = policy(observation.inputs)
        logprobs = logprobs.cpu()
        values = denormalize_values(values, state)
        actions = sample_actions(logprobs)
        env_actions = encoder.to_env_actions(observation, actions)
        frames, reward, terminated, truncated, info = envs.step(env_actions.numpy())
        state.obs = torch.from_numpy(frames)
        dones = torch.from_numpy(terminated | truncated)
        outcome = encoder.update_memory(observation, env_actions, state.obs, torch.from_numpy(reward), dones)
        bonuses, event_keys = compute_event_bonuses(state, observation, actions, outcome, args)
        level_changes = update_tables(encoder, observation, actions, outcome, state.obs)
        rewards = compute_rewards(agent, outcome, bonuses, level_changes, args)
        for i in (truncated & ~terminated).nonzero()[0].tolist():  # at a time limit, bootstrap from the final frame
            final_encoder = ObservationEncoder(agent, 1, encoder.storage[[i]])
            _, final_values, _ = agent(final_encoder.encode_frames(torch.tensor(info["final_obs"][i][None])).inputs)
            rewards[i] += gammas * denormalize_values(final_values[0], state)
        encoder.reset_memory(dones)
        action_logprobs = logprobs[encoder.env_indices, actions]
        steps.append(
            (observation.inputs.cpu(), actions, action_logprobs, values, rewards, dones, outcome.effects, bonuses)
        )
        events += [(t, i, key) for i, key in event_keys.items()]
        episodes += envs.unwrapped.finished.values()
    state.memory = encoder.storage
    obs, actions, logprobs, values, rewards, dones, effects, bonuses = map(torch.stack, zip(*steps, strict=True))
    # The next rollout encodes this frame again, so it is encoded on a copy of the memory here.
    next_observation = ObservationEncoder(agent, args.num_envs, state.memory.clone()).encode_frames(state.obs)
    _, next_values, _ = policy(next_observation.inputs)
    potentials.append(next_observation.potentials)
    station_bonuses.append(compute_station_bonuses(state, next_observation, args))
    # These two rewards for a step depend on the observation that follows it.
    rewards += ((torch.stack(potentials).diff(dim=0) + torch.stack(station_bonuses[1:])) * ~dones)[..., None]
    values = torch.cat([values, denormalize_values(next_values, state)[None]])
    advantages, returns = compute_advantages(rewards, values, dones, args)
    update_return_moments(state, returns, args)
    returns = normalize_values(returns, state)
    values = normalize_values(values[:-1], state)
    rows = torch.cat([obs, actions[..., None].half(), effects.half()], dim=-1)
    store_replay_segments(state, rows, dones, events, args)
    update_barrier_weights(agent, state, args)
    if args.rules:
        agent.rules.update_weights(state)
    replay_rows = sample_replay(state, args)
    replay = (torch.stack(replay_rows) if replay_rows else rows[0, :0]).to(args.device)
    previous_bonuses = torch.cat([torch.zeros_like(bonuses[:1]), bonuses[:-1]])
    columns = obs, actions, logprobs, advantages, returns, values, effects, previous_bonuses
    return Rollout(*[*(column.flatten(0, 1).to(args.device) for column in columns), replay]), episodes


def compute_gae(rewards: Tensor, values: Tensor, dones: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return the advantages. `values` has one more step than `rewards`; `dones[t]` marks an episode's last step."""
    discounts = gamma * ~dones
    advantages = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += discounts[t] * gae_lambda * advantages[t + 1]
    return advantages


def compute_explained_variance(rollout: Rollout) -> float:
    return 1 - float((rollout.returns - rollout.values).var() / (rollout.returns.var() + 1e-8))


# --- Losses ---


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


def compute_effect_error(effect_logits: Tensor, actions: Tensor, effects: Tensor) -> Tensor:
    """Return the mean cross-entropy of the effects predicted for the actions that were taken."""
    logits = effect_logits.take_along_dim(actions[:, None, None], dim=1)[:, 0]
    return nn.functional.binary_cross_entropy_with_logits(logits, effects.float())


def compute_barrier_loss(agent: Agent, logprobs: Tensor, previous_bonuses: Tensor, args: Args) -> Tensor:
    return -((1 + args.barrier_boost * previous_bonuses) * (logprobs @ agent.barrier_weights)).mean()


def recolour_similar_pixels(pixels: Tensor, noise: Tensor) -> Tensor:
    """For each row of uniform `noise` [2, B, 1, 7], give the pixels that resemble a random one a random colour."""
    rows = torch.arange(len(pixels), device=pixels.device)
    for draws in noise:
        position, radius, gate, brightness, colour = draws.split([1, 1, 1, 1, 3], dim=2)
        reference = pixels[rows, (position.flatten() * pixels.shape[1]).long(), None]
        mask = ((pixels - reference) ** 2).sum(-1, keepdim=True) < (70 * radius) ** 2
        mask = mask & (mask.float().mean(1, keepdim=True) < 0.9) & (gate < 0.75)  # never almost the whole tile
        pixels = torch.where(mask, 255 * colour * (0.4 + 0.6 * brightness), pixels)
    return pixels


def apply_flat_colour(pixels: Tensor, noise: Tensor) -> Tensor:
    """Give one random colour to 20-80 % of `pixels` [B, 49, 3], selected by colour. `noise` [B, 1, 8] is uniform."""
    frequencies, phase, fraction, colour = noise.split([3, 1, 1, 3], dim=2)
    keys = (0.3 * (pixels * (frequencies - 0.5)).sum(-1, keepdim=True) + math.tau * phase).sin()  # a hash of the colour
    thresholds = keys.sort(1).values.gather(1, ((0.2 + 0.6 * fraction) * pixels.shape[1]).long())
    return torch.where(keys <= thresholds, 255 * (1.5 * colour - 0.25).clamp(0, 1), pixels)


def recolour_tiles(tiles: Tensor, noise: Tensor, args: Args) -> Tensor:
    """Recolour each tile by one of two methods. `noise` [rows, B, 1, 7] has two rows for each enabled method."""
    pixels = tiles.float().unflatten(1, (-1, 3))
    recoloured = recolour_similar_pixels(pixels, noise[:2])
    if args.flat_colour_prob:
        draws = torch.cat([noise[2], noise[3]], dim=2)
        is_flat = draws[..., 8:9] < args.flat_colour_prob
        recoloured = torch.where(is_flat, apply_flat_colour(pixels, draws[..., :8]), recoloured)
    return recoloured.flatten(1)


def compute_consistency_loss(agent: Agent, obs: Tensor, batch: Rollout) -> Tensor:
    """Pull recoloured faced tiles toward their originals' embeddings. Those faced at events count three times."""
    faced_tiles = select_faced_tiles(split_observation(obs, agent.args)[0], obs, agent.args)
    size = len(batch.obs)
    tiles = torch.cat([faced_tiles[: size // 2], *[faced_tiles[size:]] * 3])
    recoloured_embeddings = agent.embed_tiles(recolour_tiles(tiles, batch.recolour_noise, agent.args))
    return nn.functional.mse_loss(recoloured_embeddings, agent.embed_tiles(tiles).detach())


def compute_landmark_loss(agent: Agent, batch: Rollout, args: Args) -> Tensor:
    """Contrast 4 examples per class with tiles next to the player, so that a logit estimates a log density ratio."""
    classifier = agent.landmarks
    noise = batch.landmark_noise  # [rows, class * 4, 1, 7]: the last row selects the examples; the others recolour
    labels = torch.arange(LANDMARK_COUNT, device=noise.device).repeat_interleave(4)
    counts = classifier.example_counts[labels].clamp(max=EXAMPLE_COUNT)
    examples = classifier.examples[labels, (noise[-1, :, 0, 0] * counts).long()].float()
    background = split_observation(batch.obs, args)[0][:48, :8].flatten(0, 1).float()
    if args.recolour_coef:  # a third of each, so that the classes generalize to other colours
        examples = torch.where(noise[-1, :, :, 1] < 1 / 3, recolour_tiles(examples, noise[:-1], args), examples)
        count = len(background) // 3
        background = torch.cat([background[count:], recolour_tiles(background[:count], noise[:-1, :count], args)])
    logits = classifier.linear(agent.embed_tiles(torch.cat([examples, background])))
    example_logits = logits[: len(labels)].take_along_dim(labels[:, None], dim=1)[:, 0]
    example_loss = (nn.functional.softplus(-example_logits) * (counts > 0)).sum() / 4
    return (example_loss + nn.functional.softplus(logits[len(labels) :]).mean(0).sum()) / 12


def compute_minibatch_loss(agent: Agent, batch: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """Return the loss to minimize and its metrics. Rows from index `size` on are the replayed steps."""
    size = len(batch.obs)
    replay_obs, replay_actions, replay_effects = batch.replay.split([batch.obs.shape[1], 1, ITEM_COUNT + 1], dim=1)
    obs = torch.cat([batch.obs, replay_obs])
    actions = torch.cat([batch.actions, replay_actions[:, 0].long()])
    logprobs, values, effect_logits = agent(obs)
    loss, metrics = compute_ppo_loss(logprobs[:size], values[:size], batch, args)
    effect_error = compute_effect_error(effect_logits, actions, torch.cat([batch.effects, replay_effects]))
    barrier_loss = compute_barrier_loss(agent, logprobs[:size], batch.previous_bonuses, args)
    loss = loss + args.effect_coef * (ITEM_COUNT + 1) * effect_error + args.barrier_coef * barrier_loss
    if len(batch.replay):
        loss = loss + args.imitation_coef * nn.functional.nll_loss(logprobs[size:], actions[size:])
    if args.landmarks:
        loss = loss + args.landmark_coef * compute_landmark_loss(agent, batch, args)
    if args.recolour_coef:
        loss = loss + args.recolour_coef * compute_consistency_loss(agent, obs, batch)
    return loss, metrics


# --- PPO ---


def sample_minibatches(rollout: Rollout, args: Args) -> Iterator[Rollout]:
    for _ in range(args.update_epochs):
        permutation = torch.randperm(args.batch_size).to(args.device, non_blocking=True)
        for indices in permutation.split(args.minibatch_size):
            replay_indices = torch.randperm(len(rollout.replay))[: args.replay_size].to(args.device, non_blocking=True)
            tile_count = args.minibatch_size // 2 + 3 * len(replay_indices) if args.recolour_coef else 0
            row_count = 4 if args.flat_colour_prob else 2
            example_count = 4 * LANDMARK_COUNT * args.landmarks
            recolour_noise = torch.rand(row_count, tile_count, 1, 7).to(args.device, non_blocking=True)
            landmark_noise = torch.rand(row_count + 1, example_count, 1, 7).to(args.device, non_blocking=True)
            columns = [tensor.index_select(0, indices) for tensor in rollout[: Rollout._fields.index("replay")]]
            yield Rollout._make([*columns, rollout.replay[replay_indices], recolour_noise, landmark_noise])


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
    encoder = ObservationEncoder(agent, envs.num_envs)
    while True:
        yield frames
        observation = encoder.encode_frames(torch.from_numpy(frames))
        logprobs, _, effect_logits = agent(observation.inputs)
        actions = sample_actions(logprobs.cpu()) * active_mask
        env_actions = encoder.to_env_actions(observation, actions)
        frames, reward, terminated, truncated, _ = envs.step(env_actions.numpy())
        dones = torch.from_numpy(terminated | truncated)
        if reward is None:  # Policy.select_actions was given no rewards, so the predicted events stand in for them
            reward = (effect_logits.cpu()[encoder.env_indices, actions, -1] > 0).double().numpy()
        encoder.update_memory(observation, env_actions, torch.from_numpy(frames), torch.from_numpy(reward), dones)
        encoder.reset_memory(dones)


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
            warmup_factor = min(1, (state.step + args.batch_size) / max(1, args.warmup_steps))
            decay_factor = 1 - state.step / final_step if args.anneal_lr else 1
            set_learning_rate(optimizer, args.learning_rate * warmup_factor * decay_factor)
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
