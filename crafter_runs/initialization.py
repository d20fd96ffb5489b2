"""--init-from: starting a run from another run's weights."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from crafter_engine.settings import require
from crafter_runs import checkpoint
from crafter_runs.config import get_code_label, read_config
from crafter_runs.flags import RANGES, SETTING_FLAGS, decode_value, diff_flags, encode_value, flatten_flags
from crafter_runs.identity import find_script_globals
from crafter_runs.releases import describe_code

TRAINING_FLAGS = {*RANGES, *SETTING_FLAGS, "anneal_lr", "init_from"}
PROBE_STEP_COUNT = 16


def compute_outputs(script_globals: Mapping[str, Any], args: Any, weights: dict[str, Any]) -> list[torch.Tensor]:
    """Return the outputs of the agent that `args` builds, with `weights`, over the first steps of fixed episodes."""
    outputs: list[torch.Tensor] = []
    with torch.random.fork_rng(devices=[]):
        agent = script_globals["Agent"](args).to(args.device).eval()
        own_shapes = {key: value.shape for key, value in agent.state_dict().items()}
        if own_shapes != {key: value.shape for key, value in weights.items()}:
            return outputs
        agent.load_state_dict(weights)
        agent.register_forward_hook(lambda _, __, output: outputs.extend(filter(torch.is_tensor, tree_leaves(output))))
        torch.default_generator.manual_seed(0)
        envs = script_globals["make_envs"](args, 2)
        steps = script_globals["play"](agent, envs, 0, torch.ones(2, dtype=torch.bool), args.device)
        list(itertools.islice(steps, PROBE_STEP_COUNT))
    return outputs


def require_same_network(source_dir: Path, script: Path, args: Any, weights: dict[str, Any]) -> None:
    """Refuse a flag whose value in the source run would make `weights` compute something else."""
    saved_flags = read_config(source_dir)["flags"]
    keys = sorted({key.partition(".")[0] for key, _ in flatten_flags(args)} & saved_flags.keys() - TRAINING_FLAGS)
    source_args = decode_value(encode_value(args) | {key: saved_flags[key] for key in keys}, type(args))
    variants = [replace(args, **{key: getattr(source_args, key)}) for key in keys]
    variants = [variant for variant in variants if diff_flags(variant, args)]
    script_globals = find_script_globals(script) or {}
    if not variants or not {"Agent", "make_envs", "play"} <= script_globals.keys():
        return
    expected = compute_outputs(script_globals, args, weights)
    for variant in variants:
        actual = compute_outputs(script_globals, variant, weights)
        is_same = len(actual) == len(expected) and all(map(torch.equal, actual, expected))
        differences = "; ".join(f"{saved}, not {given}" for saved, given in diff_flags(variant, args).items())
        require(is_same, f"{source_dir} was made with {differences}, so its weights would compute another policy")


def initialize_from_run(source_dir: Path, script: Path, args: Any, checkpoint_objects: Mapping[str, Any]) -> str:
    """Load the modules that the source run saved, and return a description of it that omits its seed."""
    config = read_config(source_dir)
    data = checkpoint.read_policy_checkpoint(source_dir)
    for key, value in checkpoint_objects.items():
        if isinstance(value, torch.nn.Module) and key in data:
            checkpoint.load_module(value, data[key], source_dir)
    require_same_network(source_dir, script, args, data["agent"])
    details = [
        f"{data['state']['step']:,} steps",
        describe_code(config["script"], get_code_label(source_dir, config)),
        config.get("texture_hash") and f"textures {config['texture_hash']}",
    ]
    return f"{config['script']} {config['experiment']}".strip() + f" ({', '.join(filter(None, details))})"
