"""Atomic writes, JSON files, file locks and the names of a run directory's files."""

import json
import os
import secrets
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from crafter_engine.settings import InputError, require


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Write `data` to `path` atomically: write a temporary file, fsync it, then rename it."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def check_types(path: Path, value: Any, expected_types: Mapping[str, Any]) -> None:
    """Require that `value`, which was read from `path`, is a dict whose keys have `expected_types`."""
    require(isinstance(value, dict), f"{path} is damaged: expected a JSON object, got {value!r:.40}")
    for key, expected_type in expected_types.items():
        require(key in value, f"{path} is damaged: {key} is missing")
        require(isinstance(value[key], expected_type), f"{path} is damaged: {key} is {json.dumps(value[key]):.40}")


@contextmanager
def hold_lock(path: Path, timeout: float = 0) -> Iterator[None]:
    lock = filelock.FileLock(path, timeout=timeout)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{path.parent} is in use: another process holds {path}. "
            "On a file system without flock, a killed process leaves that file behind: delete it if none is running"
        ) from None
    except (OSError, NotImplementedError) as error:
        raise InputError(
            f"cannot lock {path} ({error}): use a writable directory on a file system that supports flock "
            "(Lustre needs the flock mount option, and NFS needs a lock service)"
        ) from None
    try:
        yield
    finally:
        lock.release()


def unique_name(prefix: str) -> str:
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def list_archived_budgets(run_dir: Path) -> list[int]:
    """Return the --total-timesteps values at which the run had finished before it was extended."""
    suffixes = [path.stem.removeprefix("summary-") for path in run_dir.glob("summary-*.json")]
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def whole_checkpoint(run_dir: Path, name: str = "checkpoint.pt") -> Path:
    """Return the checkpoint's path after verifying its checksums, which `torch.load` does not do."""
    path = run_dir / name
    require(path.exists(), f"{run_dir} has no {name}")
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, "a checksum is wrong")
    except Exception as error:  # a damaged header can raise almost any exception type
        raise InputError(f"{path} is damaged: {error}") from None
    return path
