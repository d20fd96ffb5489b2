"""Validation, comparison and serialization of a script's flags. `args` is an instance of the script's `Args`."""

import dataclasses
import enum
import math
import os
import shlex
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from crafter_engine.settings import ABUNDANCE, require, variant_shares

T = TypeVar("T")
NEUTRAL_MARKER = "neutral"
Neutral = Annotated[T, NEUTRAL_MARKER]
"""Marks a flag that does not change the experiment, as in `log_every: runs.Neutral[int] = 10`."""

NEUTRAL_FLAGS = {  # the shipped flags that do not change the experiment, and so may change when a run resumes
    "capture_video",
    "device",
    "precision",
    "compile",
    "cuda_graphs",
    "threads",
    "run_dir",
    "checkpoint_every",
    "evaluate",
    "track",
    "wandb_project_name",
    "wandb_entity",
}
SETTING_FLAGS = {  # the environment settings, with their values in plain Crafter and in the default evaluation
    "ood_train": [1.0],
    "ood_eval": [0.0],
    "abundance_train": "default",
    "abundance_eval": "default",
    "inventory": True,
    "image_size": 64,
    "texture_dir": None,
}
RANGES = {  # of the flags that all shipped scripts have; a script checks its other flags itself
    "seed": (0, 2**32),
    "total_timesteps": (1, 10**12),
    "num_envs": (1, 65_536),
    "num_steps": (1, 10**12),
    "minibatch_size": (2, 10**12),
    "update_epochs": (1, 10**4),
    "learning_rate": (0, 10**12),
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "clip_coef": (0, math.inf),
    "ent_coef": (0, 10**12),
    "vf_coef": (0, 10**12),
    "max_grad_norm": (0, math.inf),
    "image_size": (18, 1024),
    "eval_every": (0, 10**12),
    "eval_episodes": (0, 10**6),
    "final_episodes": (0, 10**6),
    "threads": (0, 1024),
    "checkpoint_every": (0, 10**12),
}


def parse_steps(tokens: list[str]) -> int:
    """Parse an integer, also in the forms 1e6 and 1_000_000."""
    require(float(tokens[0]).is_integer(), f"{tokens[0]} is not an integer")
    return int(float(tokens[0]))


STEPS_SPEC = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=parse_steps,
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)
Steps = Annotated[int, STEPS_SPEC]


def resolve_path(path: str | None) -> str | None:
    return str(Path(path).expanduser().resolve()) if path else None


def format_flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def check_range(args: Any, key: str, minimum: float, maximum: float) -> None:
    value = getattr(args, key)
    message = f"{format_flag_name(key)} must be between {minimum:,} and {maximum:,}, not {value}"
    require(minimum <= value <= maximum, message)


def check_flags(args: Any) -> None:
    """Refuse shipped flags that are out of range, and sizes that are inconsistent."""
    for key, value in vars(args).items():
        if key in RANGES and isinstance(value, int | float):
            check_range(args, key, *RANGES[key])
        elif key in ("abundance_train", "abundance_eval"):
            require(value in ABUNDANCE, f"{format_flag_name(key)} must be one of {', '.join(ABUNDANCE)}, not {value}")
        elif key in ("ood_train", "ood_eval"):
            variant_shares(value, format_flag_name(key))
        if key in ("learning_rate", "max_grad_norm") and not args.evaluate:
            hint = "; inf turns clipping off" if key == "max_grad_norm" else ""
            require(value != 0, f"{format_flag_name(key)} must be greater than 0, or no weight would change{hint}")
    rollout = f"one rollout (--num-envs {args.num_envs} x --num-steps {args.num_steps} = {args.batch_size:,} steps)"
    require(args.batch_size % args.minibatch_size == 0, f"--minibatch-size {args.minibatch_size} must divide {rollout}")
    require(args.total_timesteps >= args.batch_size, f"--total-timesteps {args.total_timesteps} is less than {rollout}")


def encode_value(value: Any, key: str = "") -> Any:
    """Convert `args`, or the value of the flag `key`, to JSON types."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {name: encode_value(getattr(value, name), name) for name in names}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(encode_value(name, key)): encode_value(item, key) for name, item in value.items()}
    if isinstance(value, tuple | list | set | frozenset):
        items = [encode_value(item, key) for item in value]
        return items if isinstance(value, tuple | list) else sorted(items)
    message = f"{format_flag_name(key)} has type {type(value).__name__}, which config.json cannot store"
    require(value is None or isinstance(value, int | float | str), message)
    return value


def list_experiment_fields(args_type: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass that is not declared `Neutral`."""
    annotated_types = typing.get_type_hints(args_type, include_extras=True)
    plain_types = typing.get_type_hints(args_type)
    return {
        field.name: plain_types[field.name]
        for field in dataclasses.fields(args_type)
        if field.init and NEUTRAL_MARKER not in getattr(annotated_types[field.name], "__metadata__", ())
    }


def list_neutral_flags(args_type: Any) -> set[str]:
    names = {field.name for field in dataclasses.fields(args_type)}
    return names - (list_experiment_fields(args_type).keys() - NEUTRAL_FLAGS)


def decode_value(value: Any, annotation: Any) -> Any:
    """Invert `encode_value`. Fields of a dataclass that are neutral, or absent from `value`, get their defaults."""
    origin = typing.get_origin(annotation) or annotation
    parameters = typing.get_args(annotation)
    if value is None:
        return None
    if origin in (typing.Union, types.UnionType):
        options = [option for option in parameters if option is not types.NoneType]
        return value if type(value) in options else decode_value(value, options[0])
    if dataclasses.is_dataclass(origin):
        fields = list_experiment_fields(origin)
        return annotation(**{key: decode_value(value[key], fields[key]) for key in fields if key in value})
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return origin[value]
    if origin is Path:
        return Path(value)
    if isinstance(value, dict):
        key_type, item_type = parameters or (str, Any)
        parse_key = key_type if key_type in (int, float) else lambda key: decode_value(key, key_type)
        return {parse_key(key): decode_value(item, item_type) for key, item in value.items()}
    if isinstance(value, list):
        is_fixed_length = origin is tuple and len(parameters) == len(value) and ... not in parameters
        item_types = parameters if is_fixed_length else (parameters or (Any,))[:1] * len(value)
        container = origin if origin in (list, set, frozenset) else tuple
        return container(map(decode_value, value, item_types))
    return value


def flatten_flags(args: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the key and the encoded value of each flag that defines the experiment. Nested keys have dots."""
    for name in list_experiment_fields(type(args)):
        key = prefix + name
        value = getattr(args, name)
        if dataclasses.is_dataclass(value):
            yield from flatten_flags(value, key + ".")
        elif key not in NEUTRAL_FLAGS:
            yield key, encode_value(value, key)


def format_flag(key: str, value: Any) -> str:
    """Return a flag and its encoded value as command-line text, with one canonical spelling for each value."""
    if isinstance(value, bool):
        prefix, dot, name = key.rpartition(".")
        return format_flag_name(key if value else f"{prefix}{dot}no_{name}")
    if key in ("ood_train", "ood_eval"):
        probs = variant_shares(value)
        value = probs[:1] if max(probs[1:]) - min(probs[1:]) < 1e-9 else probs
    if isinstance(value, dict):
        value = [token for pair in value.items() for token in pair]
    tokens = value if isinstance(value, tuple | list) else [value]
    return shlex.join([format_flag_name(key), *(f"{x:.10g}" if isinstance(x, float) else str(x) for x in tokens)])


def diff_flags(args: Any, other: Any, ignore: Collection[str] = ()) -> dict[str, str]:
    """Map each experiment flag of `args` that differs in `other` to that of `other`, as command-line text."""
    other_flags = dict(flatten_flags(other))
    texts = {
        format_flag(key, value): format_flag(key, other_flags.get(key))
        for key, value in flatten_flags(args)
        if key not in ignore
    }
    return {text: other_text for text, other_text in texts.items() if text != other_text}


def format_experiment(args: Any) -> str:
    """Return the flags in which `args` differs from the script's defaults, apart from the seed and the budget."""
    return " ".join(diff_flags(args, type(args)(), ignore={"seed", "total_timesteps"}))
