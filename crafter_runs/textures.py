"""A run's copy of its --texture-dir files."""

import hashlib
import re
from pathlib import Path
from typing import Any

from crafter_engine.settings import require
from crafter_runs.config import read_config
from crafter_runs.files import write_whole
from crafter_runs.flags import resolve_path
from crafter_runs.hashing import hash_value

TEXTURE_NAME = re.compile(r"(tree|cow|zombie|stone|coal|skeleton)[123]\.png", re.IGNORECASE)
COPY_NAME = "textures"


def list_textures(texture_dir: Any) -> list[Path]:
    return [path for path in Path(texture_dir).expanduser().glob("*") if TEXTURE_NAME.fullmatch(path.name)]


def hash_textures(texture_dir: Any) -> str | None:
    if texture_dir is None:
        return None
    paths = list_textures(texture_dir)
    return hash_value(sorted((path.name.lower(), hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths))


def copy_textures(texture_dir: str, run_dir: Path) -> None:
    contents = {path.name.lower(): path.read_bytes() for path in list_textures(texture_dir)}
    (run_dir / COPY_NAME).mkdir(exist_ok=True)
    for name, content in contents.items():
        write_whole(run_dir / COPY_NAME / name, content)


def get_texture_dir(run_dir: Path, config: dict[str, Any]) -> str | None:
    """Return the run's copy of its textures. Runs before 0.6.0 have none, and get their --texture-dir."""
    copy = run_dir / COPY_NAME
    return str(copy.resolve()) if config.get("texture_hash") and copy.is_dir() else config["flags"].get("texture_dir")


def require_same_textures(run_dir: Path, config: dict[str, Any], texture_dir: str | None) -> None:
    is_unchanged = config.get("texture_hash") in (None, hash_textures(texture_dir))
    message = f"the files in --texture-dir {texture_dir} have changed since {run_dir} began"
    advice = f": use --texture-dir {run_dir / COPY_NAME}" if (run_dir / COPY_NAME).is_dir() else ""
    require(is_unchanged, message + advice)


def locate_textures(args: Any) -> str | None:
    """Return the absolute --texture-dir. If that is where the run's textures were and it is gone, return their copy."""
    texture_dir = resolve_path(args.texture_dir)
    run_dir = Path(args.run_dir or "runs").expanduser()
    if texture_dir is None or Path(texture_dir).exists() or not (run_dir / "config.json").exists():
        return texture_dir
    config = read_config(run_dir)
    return get_texture_dir(run_dir, config) if config["flags"].get("texture_dir") == texture_dir else texture_dir
