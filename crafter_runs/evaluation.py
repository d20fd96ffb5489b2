"""--evaluate: its flags and its output file."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from crafter_runs.config import get_policy_budget, read_config, require_same, saved_args
from crafter_runs.files import write_json
from crafter_runs.flags import encode_value

EVALUATION_FLAGS = "seed", "ood_eval", "abundance_eval", "inventory", "texture_dir", "final_episodes", "total_timesteps"


def parse_evaluation_args(run_dir: Path, script: Path, args_type: Any) -> Any:
    """Parse the command line with the run's flags as defaults. Only neutral flags and EVALUATION_FLAGS may differ."""
    saved = saved_args(run_dir, script, args_type)
    defaults = replace(
        saved,
        final_episodes=saved.final_episodes or args_type.final_episodes,
        total_timesteps=get_policy_budget(run_dir, read_config(run_dir)),
    )
    args = tyro.cli(args_type, default=defaults)
    require_same(run_dir, saved, args, ignore=EVALUATION_FLAGS)
    return args


def write_evaluation(path: Path, args: Any, step: int, summary: dict[str, Any]) -> None:
    """Write the scores with the flags that produced them. A read-only run can still be evaluated."""
    try:
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"steps": step, **summary, "flags": encode_value(args)})
        print(f"The scores of the policy at step {step:,} are in {path}", flush=True)
    except OSError as error:
        print(f"The scores of the policy at step {step:,} were not saved: {error}", file=sys.stderr)
