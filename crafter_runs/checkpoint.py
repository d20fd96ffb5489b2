"""checkpoint.pt: writing it, checking that it is complete and loadable, and restoring from it."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from crafter_engine.settings import InputError
from crafter_runs.config import get_policy_budget, read_config
from crafter_runs.files import whole_checkpoint, write_whole


def get_state_dict(value: Any) -> dict[str, Any]:
    """Return `value.state_dict()`. An optimizer's is stored without the settings that CUDA graphs need."""
    state_dict = value.state_dict()
    if isinstance(value, Optimizer):
        for group in state_dict["param_groups"]:
            if isinstance(group.get("lr"), Tensor):
                group["lr"] = group["lr"].item()
            if "capturable" in group:
                group["capturable"] = False
    return state_dict


def load_state_dict(value: Any, state_dict: dict[str, Any]) -> None:
    """Restore `value`. An optimizer keeps its live `lr` tensor and its `capturable` setting."""
    if not isinstance(value, Optimizer):
        value.load_state_dict(state_dict)
        return
    live_groups = list(value.param_groups)
    for live_group, saved_group in zip(live_groups, state_dict["param_groups"], strict=True):
        if "capturable" in live_group:
            saved_group["capturable"] = live_group["capturable"]
    value.load_state_dict(state_dict)
    for live_group, group in zip(live_groups, value.param_groups, strict=True):
        if isinstance(live_group.get("lr"), Tensor):
            group["lr"] = live_group["lr"].fill_(group["lr"])


def serialize_value(value: Any) -> io.BytesIO:
    """Return `value` in torch's format. Raise PicklingError if `torch.load(weights_only=True)` would refuse it."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except (TypeError, AttributeError) as error:
        raise pickle.PicklingError(error) from None
    buffer.seek(0)
    if unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise pickle.PicklingError(f"it contains {', '.join(sorted(unsafe_globals))}")
    return buffer


def write_checkpoint(run_dir: Path, checkpoint: dict[str, Any]) -> None:
    try:
        buffer = serialize_value(checkpoint)
    except pickle.PicklingError:
        entries = {f"State.{key}": value for key, value in checkpoint["state"].items()}
        entries |= {f"checkpoint_objects[{key!r}]": value for key, value in checkpoint.items() if key != "state"}
        for name, value in entries.items():
            try:
                serialize_value(value)
            except pickle.PicklingError as error:
                advice = "use tensors, Python numbers, strings, lists, tuples and dicts"
                raise InputError(f"{name} could not be loaded from a checkpoint ({error}): {advice}") from None
        raise
    write_whole(run_dir / "checkpoint.pt", buffer.getbuffer())


def read_checkpoint(run_dir: Path, name: str = "checkpoint.pt") -> dict[str, Any]:
    return torch.load(whole_checkpoint(run_dir, name), map_location="cpu", weights_only=True)


def read_policy_checkpoint(run_dir: Path, total_timesteps: int | None = None) -> dict[str, Any]:
    """Return the checkpoint for one of the run's budgets; by default, for that of `get_policy_budget`."""
    config = read_config(run_dir)
    budget = total_timesteps or get_policy_budget(run_dir, config)
    is_current = budget == config["flags"]["total_timesteps"]
    return read_checkpoint(run_dir, "checkpoint.pt" if is_current else f"checkpoint-{budget}.pt")


def load_module(module: nn.Module, state_dict: dict[str, Any], run_dir: Path) -> None:
    try:
        module.load_state_dict(state_dict)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise InputError(f"the weights in {run_dir} do not fit this network: {reason:.300}") from None


def load_weights(run_dir: Path, agent: nn.Module, total_timesteps: int | None = None) -> int:
    """Load the run's policy into `agent`, and return the step at which it was saved."""
    checkpoint = read_policy_checkpoint(run_dir, total_timesteps)
    load_module(agent, checkpoint["agent"], run_dir)
    return checkpoint["state"]["step"]
