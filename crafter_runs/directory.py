"""Creating, locking, resuming and extending a run directory."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crafter_engine.settings import require
from crafter_runs.config import (
    FORMAT,
    decode_args,
    describe_origin,
    read_config,
    require_same,
    require_same_code,
    require_same_sources,
)
from crafter_runs.episodes import read_episodes
from crafter_runs.files import hold_lock, list_archived_budgets, unique_name, whole_checkpoint, write_json, write_whole
from crafter_runs.flags import encode_value, format_experiment
from crafter_runs.hashing import combine_hashes
from crafter_runs.identity import hash_sources, identify_code
from crafter_runs.textures import copy_textures, hash_textures, require_same_textures

CHECKPOINT_MARKER = ".checkpointed"  # created after the first checkpoint, to detect that it has been deleted


def has_saved_progress(run_dir: Path) -> bool:
    """Return whether the run has ever saved a checkpoint, even if that file no longer exists."""
    if any(run_dir.glob("summary*.json")) or any(run_dir.glob("checkpoint*.pt")):
        return True
    if (run_dir / CHECKPOINT_MARKER).exists():
        return True
    if not (run_dir / "stats.jsonl").exists():
        return False
    # Scripts of 0.1.0 write no marker, but they save within one rollout of --checkpoint-every.
    flags = read_config(run_dir)["flags"]
    first_save = flags.get("checkpoint_every", 0) + flags.get("num_envs", 0) * flags.get("num_steps", 0)
    return sum(episode["length"] for episode in read_episodes(run_dir / "stats.jsonl", skip_partial=True)) > first_save


def migrate_args(script: Path, args: Any) -> Any:
    """Return `args`. The scripts stored in runs of 0.2.0 to 0.5.0 call this."""
    return args


def start_run(run_dir: Path, script: Path, args: Any, experiment: str) -> None:
    """Write config.json, and copy the code and the textures."""
    if (run_dir / "config.json").exists():  # killed before its first checkpoint, so there is no result to protect
        saved_name = read_config(run_dir)["script"]
        require(saved_name == script.name, f"{run_dir} was made by {saved_name}, not {script.name}")
        require_same(run_dir, decode_args(run_dir, type(args)), args, ignore={"total_timesteps", "texture_dir"})
    code = identify_code(script, type(args))
    config = {
        "format": FORMAT,
        "script": script.name,
        "experiment": experiment,
        "flags": encode_value(args),
        **code.to_config(),
        "texture_hash": hash_textures(args.texture_dir),
        **describe_origin(script, args),
    }
    write_json(run_dir / "config.json", config)
    write_sources(run_dir, code.sources)
    if args.texture_dir:
        copy_textures(args.texture_dir, run_dir)


def write_sources(run_dir: Path, sources: dict[str, bytes]) -> None:
    for name, source in sources.items():
        (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(run_dir / name, source)


def record_late_imports(run_dir: Path, script: Path) -> None:
    """Add to the run the user's files that it has executed since it began. Refuse one that has been edited."""
    config = read_config(run_dir)
    if "sources" not in config:
        return
    sources = identify_code(script, only_executed=True).sources
    advice = f"The last checkpoint is kept, and {run_dir / script.name} resumes it"
    require_same_sources(run_dir, config, sources, advice)
    if new_sources := {name: source for name, source in sources.items() if name not in config["sources"]}:
        write_sources(run_dir, new_sources)
        hashes = config["sources"] | hash_sources(new_sources)
        write_json(
            run_dir / "config.json", config | {"code_hash": combine_hashes(script.name, hashes), "sources": hashes}
        )


def archive_result(run_dir: Path, budget: int) -> None:
    """Keep a finished run's policy and summary under names that contain its `budget`."""
    write_whole(run_dir / f"checkpoint-{budget}.pt", whole_checkpoint(run_dir).read_bytes())
    (run_dir / "summary.json").replace(run_dir / f"summary-{budget}.json")
    print(f"The finished result stays in summary-{budget}.json and checkpoint-{budget}.pt", flush=True)


def require_same_experiment(run_dir: Path, script: Path, args: Any) -> None:
    """Require the run's code, textures and flags. The budget and the textures' location may differ."""
    require_same_code(run_dir, script, type(args))
    config = read_config(run_dir)
    ignore = (
        {"total_timesteps", "texture_dir"} if config.get("texture_hash") and args.texture_dir else {"total_timesteps"}
    )
    require_same(run_dir, decode_args(run_dir, type(args)), args, ignore)
    require_same_textures(run_dir, config, args.texture_dir)


def resume_run(run_dir: Path, script: Path, args: Any) -> None:
    """Check that the directory holds this experiment, then record an extension or a change of origin."""
    require_same_experiment(run_dir, script, args)
    saved_config = read_config(run_dir)
    saved_budget = saved_config["flags"]["total_timesteps"]
    budget = args.total_timesteps
    require(
        budget >= saved_budget,
        f"{run_dir} was made with --total-timesteps {saved_budget}, not --total-timesteps {budget}",
    )
    is_finished = (run_dir / "summary.json").exists()
    if is_finished and budget == saved_budget:
        return
    message = f"{run_dir / 'checkpoint.pt'} is missing, and a restart would erase stats.jsonl"
    require((run_dir / "checkpoint.pt").exists(), f"{message}: restore the checkpoint, or use a new directory")
    config = saved_config | {"flags": saved_config["flags"] | {"total_timesteps": budget}}
    if budget > saved_budget:
        print(f"Extending {run_dir} from {saved_budget:,} to {budget:,} steps", flush=True)
        if is_finished:
            archive_result(run_dir, saved_budget)
        earlier_budgets = {*saved_config.get("extended_from", []), *list_archived_budgets(run_dir), saved_budget}
        config["extended_from"] = sorted(earlier_budgets)
    origin = describe_origin(script, args)
    latest_origin = [saved_config, *saved_config.get("resumed_with", [])][-1]
    if origin != {key: latest_origin[key] for key in origin}:
        config["resumed_with"] = [*saved_config.get("resumed_with", []), origin]
    if config != saved_config:
        write_json(run_dir / "config.json", config)


@contextmanager
def claim(script: Path, args: Any, experiment: str | None = None) -> Iterator[Path]:
    """Lock and yield a run directory that is new or holds this experiment. Any other is refused unmodified."""
    experiment = format_experiment(args) if experiment is None else experiment
    run_dir = Path(args.run_dir or "runs/" + unique_name(f"{script.stem}-seed{args.seed}")).expanduser()
    if any(run_dir.glob("[!.]*")):  # a run killed before it wrote config.json leaves only hidden files
        read_config(run_dir)
    run_dir.mkdir(parents=True, exist_ok=True)
    try:
        with hold_lock(run_dir / ".lock"):
            if has_saved_progress(run_dir):
                resume_run(run_dir, script, args)
            else:
                start_run(run_dir, script, args, experiment)
            print(f"Run directory: {run_dir}", flush=True)
            yield run_dir
    except KeyboardInterrupt:
        command = [*sys.orig_argv, *([] if args.run_dir else ["--run-dir", str(run_dir)])]
        print(f"Stopped. To resume from the last checkpoint: {shlex.join(command)}", file=sys.stderr)
        raise
