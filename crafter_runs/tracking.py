"""--track: logging to Weights & Biases."""

import importlib.util
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crafter_engine.settings import InputError, require
from crafter_runs.config import get_code_label, read_config
from crafter_runs.files import write_whole


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    is_installed = spec is not None and spec.origin is not None  # a wandb/ log directory has no origin
    require(is_installed, '--track needs the wandb package: pip install -e ".[track]"')


@contextmanager
def track_run(run_dir: Path, args: Any) -> Iterator[Any]:
    """Start or resume the W&B run that belongs to `run_dir`."""
    import wandb

    id_path = run_dir / "wandb_id.txt"
    if not id_path.exists():
        write_whole(id_path, secrets.token_hex(8).encode())
    config = read_config(run_dir)
    try:
        tracker = wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            id=id_path.read_text(encoding="utf-8").strip(),
            resume="allow",
            name=f"{config['script']} {config['experiment']} --seed {args.seed}".replace("  ", " "),
            config=config["flags"] | {"script": config["script"], "code": get_code_label(run_dir, config)},
            allow_val_change=True,  # an extension changes total_timesteps
            dir=run_dir,
        )
    except wandb.Error as error:
        raise InputError(f"--track could not start a W&B run: {error}") from None
    tracker.define_metric("*", step_metric="global_step")
    exit_code = 1
    try:  # the run's own context manager would print a traceback for Ctrl-C and for bad input
        yield tracker
        exit_code = 0
    finally:
        tracker.finish(exit_code)
