"""`Run`: the logger and checkpoint writer that a script's training loop calls."""

import math
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.tensorboard import SummaryWriter

from crafter_engine.data import Episode
from crafter_engine.settings import require
from crafter_runs import checkpoint, tracking
from crafter_runs.completeness import ModuleWatcher, require_complete
from crafter_runs.config import read_config
from crafter_runs.directory import (
    CHECKPOINT_MARKER,
    claim,
    has_saved_progress,
    record_late_imports,
    require_same_experiment,
)
from crafter_runs.episodes import EpisodeLog, Tally, compute_curve, read_episodes, read_summary, scalars, summarize
from crafter_runs.executions import list_frames
from crafter_runs.files import write_json
from crafter_runs.flags import format_experiment
from crafter_runs.identity import find_script_globals
from crafter_runs.initialization import initialize_from_run
from crafter_runs.memory import reuse_freed_memory
from crafter_runs.progress import Progress
from crafter_runs.textures import get_texture_dir
from crafter_runs.wrappers import decode_state, encode_state, list_wrappers

T = TypeVar("T")
RESERVED_KEYS = {"rng", "cuda_rng", "envs", "env_wrappers", "state", "eval_curve"}
RESERVED_FIELDS = {"seconds", "log_size", "evaluations"}  # stored with the fields of `State`


class Run:
    """Reads `state.step` and `args`, and writes the run directory. It never calls into the script."""

    def __init__(
        self, summary_path: Path, script: Path, args: Any, envs: Any, state: Any, objects: Mapping[str, Any]
    ) -> None:
        self.directory = summary_path.parent
        self.summary_path = summary_path
        self.is_finished = summary_path.exists()
        self.script = script
        self.args = args
        self.envs = getattr(envs, "unwrapped", envs)
        self.wrappers = list(list_wrappers(envs))
        self.watcher = ModuleWatcher()
        self.state = state
        self.checkpoint_objects = objects
        self.final_step = args.total_timesteps // args.batch_size * args.batch_size
        self.evaluations = Tally()
        self.eval_curve: list[list[float]] = []
        self.stepped_optimizers: set[torch.optim.Optimizer] = set()
        self.next_save_time = 0.0

    def start_logging(self, stack: ExitStack) -> None:
        """Restore the last checkpoint, if there is one, and open the logs. `stack` closes them."""
        self.tracker = stack.enter_context(tracking.track_run(self.directory, self.args)) if self.args.track else None
        saved_fields = self.restore_checkpoint() if (self.directory / "checkpoint.pt").exists() else {}
        self.start_time = time.monotonic() - saved_fields.get("seconds", 0.0)
        self.evaluations = Tally(**saved_fields.get("evaluations", {}))
        self.episode_log = EpisodeLog(self.directory / "stats.jsonl", saved_fields.get("log_size", 0))
        # purge_step hides the events that a killed process logged after its last checkpoint.
        self.writer = stack.enter_context(SummaryWriter(str(self.directory), purge_step=self.state.step + 1))
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: self.stepped_optimizers.add(optimizer))
        stack.callback(hook.remove)
        if self.args.compile:
            print("Compiling with torch.compile: the first iteration takes about half a minute.", file=sys.stderr)
        self.progress = Progress(self.state.step, self.final_step)
        stack.callback(self.progress.close)
        self.require_saved_modules()

    def require_saved_modules(self) -> None:
        """Refuse a module of the script that has changed since it was first seen here, if a resume would reset it."""
        script_globals = find_script_globals(self.script) or {}
        variables = dict(script_globals)
        for frame in reversed(list_frames(sys._getframe())):
            variables |= frame.f_locals if frame.f_globals is script_globals else {}
        variables = {name: value for name, value in variables.items() if value is not self}
        saved_values = [vars(self.state), *(value.state_dict() for value in self.checkpoint_objects.values())]
        if name := self.watcher.find_changed_tensor(variables, saved_values):
            message = f"{name} changes in training but is not in checkpoint_objects, so a resume would reset it"
            # A run that began without this check cannot change its code, and must still be able to finish.
            require("sources" not in read_config(self.directory), f"{message}: add the nn.Module that holds it")
            warnings.warn(message, stacklevel=1)

    def track_progress(self, minibatches: Iterable[T]) -> Iterator[T]:
        """Yield `minibatches`, and advance the progress bar after each one."""
        if not self.progress.rate:  # in the first iteration, see the modules that the script built after `open_run`
            self.require_saved_modules()
        count = self.args.update_epochs * self.args.batch_size // self.args.minibatch_size
        return self.progress.track_update(minibatches, self.state.step, self.args.batch_size, count)

    def log_scalars(self, values: Mapping[str, float]) -> None:
        """Log `values` by tag at the current step, to TensorBoard and, with --track, to W&B."""
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, self.state.step)
        if self.tracker is not None:
            self.tracker.log({**values, "global_step": self.state.step})

    def log_iteration(self, episodes: Sequence[Episode], metrics: Mapping[str, float]) -> None:
        """Log a rollout's finished episodes and its update's metrics. Raise if a metric is not finite."""
        for name, value in metrics.items():
            message = f"the loss is not finite at step {self.state.step:,} ({name} is {value})"
            require(math.isfinite(value), f"{message}; any earlier checkpoint is kept")
        self.episode_log.add(episodes)
        values = {f"losses/{name}": value for name, value in metrics.items()}
        values["charts/SPS"] = self.state.step / self.get_elapsed_seconds()
        self.log_scalars(values | scalars(episodes, self.episode_log.tally))
        self.progress.postfix = f"score {self.episode_log.tally.score or 0:.2f}"

    def is_evaluation_due(self) -> bool:
        """Return whether the steps that the current policy will collect include a multiple of --eval-every."""
        return bool(self.args.eval_every) and -self.state.step % self.args.eval_every < self.args.batch_size

    def log_evaluation(self, episodes: Sequence[Episode]) -> None:
        if episodes:
            self.log_scalars(scalars(episodes, self.evaluations.add(episodes), prefix="eval_"))
            mean_return = sum(episode["reward"] for episode in episodes) / len(episodes)
            self.eval_curve.append([self.state.step, round(Tally().add(episodes).score or 0, 3), round(mean_return, 3)])

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def save_checkpoint_if_due(self) -> bool:
        """Return whether a checkpoint was saved."""
        start_time = time.monotonic()
        interval = self.args.checkpoint_every
        is_due = self.state.step % interval < self.args.batch_size if interval else start_time >= self.next_save_time
        is_due = is_due or self.state.step >= self.final_step
        if is_due:
            self.save_checkpoint()
            self.next_save_time = start_time + max(10, 100 * (time.monotonic() - start_time))
        return is_due

    def save_checkpoint(self) -> None:
        require_complete(self.checkpoint_objects, self.stepped_optimizers)
        self.require_saved_modules()
        record_late_imports(self.directory, self.script)
        self.writer.flush()
        data: dict[str, Any] = {key: checkpoint.get_state_dict(value) for key, value in self.checkpoint_objects.items()}
        data["rng"] = torch.get_rng_state()
        if self.args.device != "cpu":
            data["cuda_rng"] = torch.cuda.get_rng_state(self.args.device)
        data["envs"] = torch.from_numpy(self.envs.get_state())
        if self.wrappers:
            data["env_wrappers"] = [encode_state(wrapper) for wrapper in self.wrappers]
        data["eval_curve"] = self.eval_curve
        data["state"] = vars(self.state) | {
            "seconds": self.get_elapsed_seconds(),
            "log_size": self.episode_log.sync(),
            "evaluations": asdict(self.evaluations),
        }
        checkpoint.write_checkpoint(self.directory, data)
        (self.directory / CHECKPOINT_MARKER).touch()

    def restore_checkpoint(self) -> dict[str, Any]:
        """Restore the script's objects, and return the checkpoint's RESERVED_FIELDS."""
        data = checkpoint.read_checkpoint(self.directory)
        for key, value in self.checkpoint_objects.items():
            require(key in data, f"{self.directory / 'checkpoint.pt'} has no entry for checkpoint_objects[{key!r}]")
            checkpoint.load_state_dict(value, data[key])
        self.envs.set_state(data["envs"].numpy())
        for wrapper, wrapper_state in zip(self.wrappers, data.get("env_wrappers", []), strict=False):
            decode_state(wrapper_state, wrapper)
        self.eval_curve = data.get("eval_curve", [])
        for key, value in data["state"].items():
            live_value = getattr(self.state, key, None)
            if torch.is_tensor(live_value) and torch.is_tensor(value):
                value = value.to(live_value.device)
            if key not in RESERVED_FIELDS:
                setattr(self.state, key, value)
        torch.set_rng_state(data["rng"])
        if self.args.device != "cpu" and "cuda_rng" in data:
            torch.cuda.set_rng_state(data["cuda_rng"], self.args.device)
        return {key: data["state"][key] for key in RESERVED_FIELDS}

    def write_summary(self, final_tallies: Mapping[str, Tally]) -> dict[str, Any]:
        """Write summary.json, which marks the run as finished, and return its contents."""
        summary = {
            "steps": self.state.step,
            "seconds": round(self.get_elapsed_seconds(), 1),
            **summarize(score=self.episode_log.tally, eval_score=self.evaluations, **final_tallies),
            "curve": compute_curve(read_episodes(self.episode_log.path), self.args.total_timesteps),
            "eval_curve": self.eval_curve,
        }
        record_late_imports(self.directory, self.script)
        write_json(self.summary_path, summary)
        if self.tracker is not None:
            self.tracker.summary.update({key: value for key, value in summary.items() if key.endswith("score")})
        return summary

    def read_summary(self) -> dict[str, Any]:
        return read_summary(self.summary_path)


@contextmanager
def open_run(script: Path, args: Any, envs: Any, state: Any, checkpoint_objects: Mapping[str, Any]) -> Iterator[Run]:
    """Lock the run directory and restore `envs`, `state`, `checkpoint_objects` and torch's random state from it."""
    reserved = sorted(RESERVED_KEYS & checkpoint_objects.keys() | RESERVED_FIELDS & vars(state).keys())
    require(not reserved, f"checkpoints reserve the name(s) {', '.join(reserved)}: rename the State field or the key")
    if args.track:
        tracking.require_wandb()
    run_dir = Path(args.run_dir).expanduser() if args.run_dir else None
    if run_dir and (archived_summary := run_dir / f"summary-{args.total_timesteps}.json").exists():
        require_same_experiment(run_dir, script, args)
        yield Run(archived_summary, script, args, envs, state, checkpoint_objects)
        return
    experiment = format_experiment(args)
    if args.init_from and not (run_dir and has_saved_progress(run_dir)):
        source = initialize_from_run(Path(args.init_from), script, args, checkpoint_objects)
        experiment = format_experiment(replace(args, init_from=source))
    reuse_freed_memory()
    with claim(script, args, experiment) as directory, ExitStack() as stack:
        run = Run(directory / "summary.json", script, args, envs, state, checkpoint_objects)
        if args.texture_dir:  # evaluations load the textures again, and the user's files may have changed by then
            vars(args)["texture_dir"] = get_texture_dir(directory, read_config(directory))
        if not run.is_finished:
            run.start_logging(stack)
        yield run
