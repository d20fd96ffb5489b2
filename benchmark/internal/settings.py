"""An experiment's setting, which is its environments and its budget, as opposed to its method."""

import re
from collections.abc import Mapping
from typing import Any

from internal.experiments import Experiment

from crafter_runs.flags import SETTING_FLAGS, format_flag

SETTING_NOTE = re.compile(r"textures |length |no reward|held out|[\d,]+ steps")
EVALUATION_FLAGS = "--ood-eval", "--abundance-eval"
DEFAULT_FLAGS = {key: format_flag(key, value) for key, value in SETTING_FLAGS.items()}


def split_flags(flags: str) -> list[str]:
    """Split text into one string per flag, with its values."""
    return re.split(r"\s+(?=--[a-z](?:[^']*'[^']*')*[^']*$)", flags) if flags else []  # not inside quotes


def get_flag_key(flag: str) -> str:
    return flag.split()[0].removeprefix("--").removeprefix("no-").replace("-", "_")


def is_setting(detail: str) -> bool:
    """Return whether a flag or a note belongs to the setting."""
    return get_flag_key(detail) in SETTING_FLAGS if detail.startswith("--") else bool(SETTING_NOTE.match(detail))


def get_method(experiment: Experiment) -> Experiment:
    """Return `experiment` without its setting."""
    flags = " ".join(flag for flag in split_flags(experiment.flags) if not is_setting(flag))
    return Experiment(experiment.script, flags, tuple(note for note in experiment.notes if not is_setting(note)))


def list_setting(experiment: Experiment, score: str = "eval_score") -> list[str]:
    """Return the flags and the notes of the setting that can affect `score`. Textures count by their contents."""
    ignored_prefixes: tuple[str, ...] = () if "eval" in score else EVALUATION_FLAGS
    if any(note.startswith("textures ") for note in experiment.notes):
        ignored_prefixes += ("--texture-dir",)
    return [
        detail
        for detail in [*sorted(split_flags(experiment.flags)), *experiment.notes]
        if is_setting(detail) and detail not in DEFAULT_FLAGS.values() and not detail.startswith(ignored_prefixes)
    ]


def add_setting_flags(flags: str, values: Mapping[str, Any]) -> str:
    """Append each of `values` that is not the usual setting: a user's script may have it as its default."""
    given_keys = set(map(get_flag_key, split_flags(flags)))
    keys = [key for key in SETTING_FLAGS if key in values and key not in given_keys]
    new_flags = [flag for key in keys if (flag := format_flag(key, values[key])) != DEFAULT_FLAGS[key]]
    return " ".join(filter(None, [flags, *(flag for flag in new_flags if flag != "--image-size 72")]))  # SA's and CA's
