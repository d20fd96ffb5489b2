"""A script's command line: training, --evaluate, and opening a run of another release with that run's script."""

import argparse
import runpy
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import tyro

from crafter_engine.settings import InputError
from crafter_runs.checkpoint import load_weights
from crafter_runs.config import (
    find_released_copy,
    get_policy_budget,
    read_config,
    require_same,
    require_same_sources,
    saved_args,
)
from crafter_runs.directory import has_saved_progress
from crafter_runs.episodes import score_table, summarize
from crafter_runs.evaluation import Evaluator, Play
from crafter_runs.files import unique_name, write_json
from crafter_runs.flags import encode_value
from crafter_runs.identity import identify_code
from crafter_runs.textures import get_texture_dir, hash_textures, require_same_textures

EVALUATION_FLAGS = "seed", "ood_eval", "abundance_eval", "inventory", "texture_dir", "final_episodes", "total_timesteps"


def parse_evaluation_args(run_dir: Path, script: Path, args_type: Any) -> Any:
    """Parse the command line with the run's flags as defaults. Only neutral flags and EVALUATION_FLAGS may differ."""
    saved = saved_args(run_dir, script, args_type)
    config = read_config(run_dir)
    defaults = replace(
        saved,
        texture_dir=get_texture_dir(run_dir, config),
        final_episodes=saved.final_episodes or args_type.final_episodes,
        total_timesteps=get_policy_budget(run_dir, config),
    )
    args = tyro.cli(args_type, default=defaults)
    require_same(run_dir, saved, args, ignore=EVALUATION_FLAGS)
    if args.texture_dir == defaults.texture_dir:
        require_same_textures(run_dir, config, args.texture_dir)
    return args


def write_evaluation(path: Path, args: Any, step: int, summary: dict[str, Any]) -> None:
    """Write the scores with the flags that produced them. A read-only run can still be evaluated."""
    try:
        path.parent.mkdir(exist_ok=True)
        write_json(
            path,
            {"steps": step, **summary, "flags": encode_value(args), "texture_hash": hash_textures(args.texture_dir)},
        )
        print(f"The scores of the policy at step {step:,} are in {path}", flush=True)
    except OSError as error:
        print(f"The scores of the policy at step {step:,} were not saved: {error}", file=sys.stderr)


def find_script_for_argv(script: Path) -> Path | None:
    """Return the script of the run that the command line names, if that is another release of `script`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--run-dir", "--run_dir", nargs="?")
    parser.add_argument("--evaluate", nargs="?")
    options, _ = parser.parse_known_args()
    run_dir = Path(options.evaluate or options.run_dir or "runs").expanduser()
    is_saved = (run_dir / "config.json").exists() and has_saved_progress(run_dir)
    if not is_saved:
        return None
    code = identify_code(script)
    return None if code.entry_point or code.patches else find_released_copy(run_dir, script)


def run_cli(
    script: Path,
    args_type: type,
    agent_type: Callable[[Any], torch.nn.Module],
    prepare: Callable[[Any], Any],
    make_envs: Callable[..., Any],
    play: Play,
    train_agent: Callable[[Any], dict[str, Any]],
) -> None:
    """Parse the command line, train or evaluate, and print the scores. Bad input exits with a one-line error."""

    def evaluate_run(run_dir: Path) -> dict[str, Any]:
        args = prepare(parse_evaluation_args(run_dir, script, args_type))
        agent = agent_type(args).to(args.device)
        step = load_weights(run_dir, agent, args.total_timesteps)
        name = unique_name("evaluate")
        tallies = Evaluator(agent, args, make_envs, play).score_final_policy(step, run_dir / "videos" / name)
        require_same_sources(
            run_dir, read_config(run_dir), identify_code(script, only_executed=True).sources, "Restore it"
        )
        summary = summarize(**tallies)
        write_evaluation(run_dir / "evaluations" / f"{name}.json", args, step, summary)
        return summary

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_flush_denormal(True)  # before torch starts its threads; subnormals slow Adam down eightfold on Intel
    try:
        if copy := find_script_for_argv(script):
            runpy.run_path(str(copy.resolve()), run_name="__main__")
            return
        args: Any = tyro.cli(args_type)
        summary = train_agent(args) if args.evaluate is None else evaluate_run(Path(args.evaluate).expanduser())
        print(score_table(summary))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
