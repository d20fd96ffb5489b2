"""Run directories. Scripts use this package as `crafter_ood_env.runs`. See docs/runs.md.

files           atomic writes, JSON files and file locks
flags           validation, comparison and serialization of a script's `Args`
hashing         hashes of Python source
executions      the user's files that this process has executed
patches         changes that other code has made to an imported script
identity        the code that identifies a run
importing       importing a script with its own local modules
textures        a run's copy of its textures
releases        the hashes of the scripts that this project has released
config          config.json, and the checks that a script and its flags match a run
directory       creating, locking, resuming and extending a run directory
episodes        the episode log, the score and the learning curve
checkpoint      checkpoint.pt
completeness    the checks that a checkpoint holds all that training changes
wrappers        the state of Gymnasium wrappers
initialization  --init-from
limits          the memory and the cores of a container or a Slurm job
hardware        device selection, torch's settings and memory checks
progress        the progress bar
tracking        Weights & Biases
run             `Run`, the logger and checkpoint writer of a training loop
evaluation      `Evaluator`: scores and videos on held-out worlds
cli             a script's command line, and --evaluate
policy          loading a saved policy
recorder        `RecordStats`, the episode log as a Gymnasium wrapper
memory          the allocator setting for training
"""

import importlib
from typing import TYPE_CHECKING, Any

from crafter_runs.config import read_config, require_same, saved_args
from crafter_runs.directory import claim, migrate_args
from crafter_runs.files import read_json, unique_name, whole_checkpoint, write_json, write_whole
from crafter_runs.flags import Neutral, Steps, check_flags, check_range, resolve_path

if TYPE_CHECKING:
    from crafter_runs.checkpoint import load_weights
    from crafter_runs.cli import parse_evaluation_args, run_cli, write_evaluation
    from crafter_runs.evaluation import Evaluator
    from crafter_runs.hardware import configure_torch, require_memory, select_device
    from crafter_runs.run import Run, open_run

__all__ = [
    "Evaluator",
    "Neutral",
    "Run",
    "Steps",
    "check_flags",
    "check_range",
    "claim",
    "configure_torch",
    "load_weights",
    "migrate_args",
    "open_run",
    "parse_evaluation_args",
    "read_config",
    "read_json",
    "require_memory",
    "require_same",
    "resolve_path",
    "run_cli",
    "saved_args",
    "select_device",
    "unique_name",
    "whole_checkpoint",
    "write_evaluation",
    "write_json",
    "write_whole",
]


def __getattr__(name: str) -> Any:
    """Import the modules that need torch on first use, so that importing the environment does not load torch."""
    if name in __all__:
        for module_name in "checkpoint", "cli", "evaluation", "hardware", "run":
            module = importlib.import_module(f"crafter_runs.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
