"""Loading a saved policy. This executes the run's script, as `import` would."""

import collections
import os
import queue
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crafter_engine.settings import InputError, require
from crafter_runs.config import decode_args, get_script_copy, read_config, require_same_code, require_same_sources
from crafter_runs.executions import get_module_path
from crafter_runs.hashing import analyze_source, hash_code
from crafter_runs.identity import collect_sources
from crafter_runs.importing import LocalImports, import_script
from crafter_runs.patches import ARGS_KEY, find_patches
from crafter_runs.releases import SCRIPT_HASHES
from crafter_runs.textures import get_texture_dir


class SavedAgent(NamedTuple):
    script: Any
    args: Any
    agent: Any
    step: int


def find_patched_script(run_dir: Path, config: dict[str, Any], script: Any) -> Any:
    """Return `script`, or if the run's was patched, the imported module that has the same source and patches."""
    patches = {name: value for name, value in config.get("patches", {}).items() if name != ARGS_KEY}
    if not patches:
        return script
    for module in sys.modules.copy().values():
        if (path := get_module_path(module)) and path.name == config["script"]:
            source = collect_sources(path)[path.name]
            is_same_source = analyze_source(source)[0] == config["sources"][path.name]
            if is_same_source and find_patches(source, vars(module)) == patches:
                return module
    raise InputError(
        f"{config['entry_point'] or 'other code'} changed {', '.join(patches)} of {config['script']} for {run_dir}: "
        "import the script and make the same changes before loading the policy"
    )


def load_agent(
    run_dir: Path, script_path: Path, device: str = "auto", total_timesteps: int | None = None
) -> tuple[SavedAgent, LocalImports]:
    """Build the run's agent with the script at `script_path`, in float32 and in evaluation mode.

    Enter the returned context to play, so that imports inside functions find the run's modules.
    """
    import torch

    from crafter_runs.checkpoint import load_weights

    config = read_config(run_dir)
    is_own_copy = script_path.resolve() == get_script_copy(run_dir, config).resolve()
    imports = LocalImports(script_path, config.get("sources", []) if is_own_copy else [])
    if not is_own_copy:
        with imports:
            require_same_code(run_dir, script_path)
    script = find_patched_script(run_dir, config, import_script(script_path, imports))
    flags = {"device": device, "precision": "float32", "evaluate": str(run_dir)}
    args = replace(decode_args(run_dir, script.Args), texture_dir=get_texture_dir(run_dir, config), **flags)
    gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with imports, torch.random.fork_rng(devices=range(gpu_count)):
        args = script.prepare(args)
        agent = script.Agent(args).to(args.device).eval()
        require_same_sources(run_dir, config, collect_sources(script_path, only_executed=True), "Restore it")
    return SavedAgent(script, args, agent, load_weights(run_dir, agent, total_timesteps)), imports


class EnvProxy:
    """Substitutes for the environments in a script's `play`, which runs on a thread of its own.

    `step` sends the actions to `Policy.select_actions`, and blocks until the next call supplies their result.
    """

    def __init__(self, saved: SavedAgent, frames: np.ndarray) -> None:
        self.num_envs = len(frames)
        self.unwrapped = self
        self.first_frames = frames
        self.finished: dict[int, dict] = {}
        self.transitions: queue.SimpleQueue = queue.SimpleQueue()
        self.replies: queue.SimpleQueue = queue.SimpleQueue()
        self.thread = threading.Thread(target=self.run_script, args=[saved], daemon=True)
        self.thread.start()

    def run_script(self, saved: SavedAgent) -> None:
        import torch

        try:
            active_mask = torch.ones(self.num_envs, dtype=torch.bool)
            for _ in saved.script.play(saved.agent, self, 0, active_mask, saved.args.device):
                pass
            raise RuntimeError("the script's play() returned")
        except BaseException as error:
            self.replies.put(error)

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict]:
        return self.first_frames, {}

    def step(self, actions: np.ndarray) -> tuple:
        self.replies.put(np.array(actions, np.int64))
        transition = self.transitions.get()
        if transition is None:
            raise SystemExit
        frames, rewards, episode_starts = transition
        self.finished = {index: {} for index in episode_starts.nonzero()[0].tolist()}
        return frames, rewards, episode_starts, np.zeros_like(episode_starts), {}

    def close(self) -> None:
        self.transitions.put(None)
        if self.thread is not threading.current_thread():
            self.thread.join()


class Policy:
    """A trained agent that acts exactly as it does in its script's evaluation. It holds any recurrent state."""

    def __init__(self, saved: SavedAgent, imports: LocalImports) -> None:
        self.saved = saved
        self.imports = imports
        self.args = saved.args
        self.agent = saved.agent
        self.step = saved.step
        self.proxy: EnvProxy | None = None
        self.last_actions = np.empty(0)
        self.outputs: collections.deque = collections.deque(maxlen=1)
        if hash_code(saved.script.SCRIPT) == SCRIPT_HASHES["0.1.0"]["ppo_tile.py"]:  # its `play` needs rewards
            outputs = self.outputs
            saved.agent.register_forward_hook(lambda _, __, output: outputs.append(output))

    def predict_rewards(self) -> np.ndarray:
        """Return the events that a tile agent predicted for its last actions, as its later releases do in `play`."""
        event_logits = self.outputs[0][2][..., -1].cpu().numpy()
        return (event_logits[np.arange(len(event_logits)), self.last_actions] > 0).astype(np.float64)

    def select_actions(self, frames: Any, episode_starts: Any, rewards: Any = None) -> np.ndarray:
        """Sample an action for each of N environments. Call this once per step, and execute the actions it returns.

        Args:
            frames: uint8 [N, H, W, 3]
            episode_starts: bool [N]; True where the frame is the first of an episode
            rewards: float [N], the rewards of the previous actions; only the tile agent reads them
        """
        frames = np.array(frames)
        episode_starts = np.array(episode_starts, bool)
        rewards = None if rewards is None else np.array(rewards, np.float64)
        size = self.args.image_size
        is_valid = frames.dtype == np.uint8 and frames.shape[1:] == (size, size, 3) and len(frames)
        require(is_valid, f"frames must be uint8 with shape (N, {size}, {size}, 3), not {frames.dtype} {frames.shape}")
        for name, array in ("episode_starts", episode_starts), ("rewards", rewards):
            if array is not None and array.shape != (len(frames),):
                raise InputError(f"{name} must have shape ({len(frames)},), not {array.shape}")
        if self.proxy is not None and self.proxy.num_envs != len(frames):
            message = f"the batch size changed from {self.proxy.num_envs} to {len(frames)} during an episode"
            require(episode_starts.all(), f"{message}: set all episode_starts, or load a second policy")
            self.close()
        with self.imports:
            return self.exchange_step(frames, episode_starts, rewards)

    def exchange_step(self, frames: np.ndarray, episode_starts: np.ndarray, rewards: np.ndarray | None) -> np.ndarray:
        """Pass a step's results to the script's `play`, and return its next actions."""
        if self.proxy is None:
            self.proxy = EnvProxy(self.saved, frames)
            self.finalizer = weakref.finalize(self, self.proxy.close)
        else:
            rewards = self.predict_rewards() if rewards is None and self.outputs else rewards
            self.proxy.transitions.put((frames, rewards, episode_starts))
        try:
            reply = self.proxy.replies.get()
            if isinstance(reply, TypeError) and rewards is None:
                raise InputError(
                    f"if this script's play() reads rewards, pass them to select_actions: {reply}"
                ) from reply
            if isinstance(reply, BaseException):
                raise reply
        except BaseException:  # also on Ctrl-C, after which the queues would be out of step
            self.close()
            raise
        self.last_actions = reply.copy()
        return reply

    def close(self) -> None:
        """Discard the recurrent state. The next call starts new episodes."""
        if self.proxy is not None:
            self.finalizer()
            self.proxy = None


def load_policy(
    run_directory: str | os.PathLike[str], device: str = "auto", total_timesteps: int | None = None
) -> Policy:
    """Load the policy of any script's run. This executes the script in the directory, so load only runs you trust.

    Args:
        run_directory: a run of a shipped script or of a user's copy
        device: as --device
        total_timesteps: for an extended run, the earlier budget whose policy to load
    """
    run_dir = Path(run_directory).expanduser().resolve()
    return Policy(*load_agent(run_dir, get_script_copy(run_dir, read_config(run_dir)), device, total_timesteps))
