"""The code that identifies a run: every user's file that it executes, and any edit to the game or to this project."""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crafter_engine import data
from crafter_engine.settings import require
from crafter_runs.executions import (
    EXECUTIONS,
    INSTALLED_DIRECTORIES,
    PROJECT_MODULES,
    Execution,
    get_entry_point,
    get_module_path,
    is_user_file,
    list_frames,
)
from crafter_runs.hashing import analyze_file, analyze_source, combine_hashes, find_module_files, hash_value
from crafter_runs.patches import find_patches
from crafter_runs.releases import LIBRARY_HASH, find_release

LIBRARY_FILES = {  # those that can change a result
    "crafter_ood_env": ["crafter_ood_env.py"],
    "crafter_engine": ["*.py"],
    "crafter_kernels": ["*.py"],
    "crafter_runs": ["episodes.py", "evaluation.py"],
}


@functools.cache
def read_library() -> list[bytes]:
    """Return the text of LIBRARY_FILES. `crafter_ood_env` calls this on import, before they can be restored."""
    sources = []
    for name, patterns in LIBRARY_FILES.items():
        directory = Path(importlib.util.find_spec(name).origin).parent  # type: ignore[union-attr, arg-type]
        sources += [path.read_bytes() for pattern in patterns for path in sorted(directory.glob(pattern))]
    return sources


@functools.cache
def hash_library() -> str:
    """Hash this project's code and crafter's rules and textures."""
    textures = [path.read_bytes() for path in sorted(data.ASSET_DIRECTORY.glob("*.png"))]
    return hash_value([[analyze_source(source)[0] for source in read_library()], data.CRAFTER_RULES, textures])


def find_script_globals(script: Path) -> dict[str, Any] | None:
    """Return the globals of `script`, if one of its functions is running."""
    for frame in list_frames(sys._getframe()):
        file_name = frame.f_globals.get("__file__") or ""
        if file_name.endswith(script.name) and Path(file_name).resolve() == script.resolve():
            return frame.f_globals
    return None


def find_import_root(name: str, script: Path) -> list[Path]:
    """Return the directories in which `import name` finds, or would find, the top-level module `name`."""
    if path := get_module_path(sys.modules.get(name)):
        return [path.parents[path.stem == "__init__"]]
    if name not in sys.modules and (any(find_module_files(script.parent, name)) or (script.parent / name).is_dir()):
        return [script.parent]
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module without a file, such as an interactive __main__
        return []
    locations = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return [Path(location).absolute().parent for location in locations or []]


def find_imports(path: Path, execution: Execution, script: Path) -> Iterator[tuple[Path, str]]:
    """Yield the file and the name of each user's module that an import statement in `path` names."""
    package_parts = (execution.module_name or "").split(".")[: None if path.stem == "__init__" else -1]
    for level, name in analyze_file(path, execution.source)[1]:
        if level and not (execution.module_name and level <= len(package_parts)):
            continue
        parts = [*package_parts[: len(package_parts) + 1 - level], *name.split(".")] if level else name.split(".")
        if parts[0] in PROJECT_MODULES:
            continue
        for root in [path.parents[len(package_parts)]] if level else find_import_root(parts[0], script):
            is_installed = f"{root}{os.sep}".startswith(INSTALLED_DIRECTORIES)
            for module_path in filter(is_user_file, [] if is_installed else find_module_files(root, ".".join(parts))):
                module_name = ".".join(module_path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
                yield module_path.resolve(), module_name


def get_copy_name(path: Path, execution: Execution, script: Path) -> str:
    """Return the file's path in a run directory, where its import name finds it."""
    if execution.module_name:
        return execution.module_name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")
    if path.is_relative_to(script.parent):
        return path.relative_to(script.parent).as_posix()
    return path.name if path == get_entry_point() else f"external/{path.parent.name}/{path.name}"


def is_stored_release(path: Path) -> bool:
    """Return whether `path` is an unedited shipped script that was executed to open a run, and not imported."""
    execution = EXECUTIONS[path]
    if execution.module_name or execution.source is None:
        return False
    return bool(find_release(path.name, combine_hashes(path.name, hash_sources({path.name: execution.source}))))


def collect_sources(script: Path, entry_point: Path | None = None, only_executed: bool = False) -> dict[str, bytes]:
    """Return by copy name the text of `script`, and of the user's files that it or `entry_point` may load."""
    resolved_script = script.resolve()
    queue: list[tuple[Path, str | None]] = [(path, None) for path in (resolved_script, entry_point) if path]
    visited_paths = set()
    sources = {}
    for path, module_name in queue:  # grows during the loop
        if path in visited_paths or (only_executed and path not in EXECUTIONS):
            continue
        visited_paths.add(path)
        execution = EXECUTIONS.get(path) or Execution(module_name, path.read_bytes())
        message = f"{path} changed while Python was starting, so the code that is running is unknown: run it again"
        require(execution.source is not None, message)
        name = script.name if path == resolved_script else get_copy_name(path, execution, resolved_script)
        sources[name] = execution.source or b""
        queue += [(loaded_path, None) for loaded_path in execution.loaded_paths if not is_stored_release(loaded_path)]
        queue += find_imports(path, execution, resolved_script)
    return sources


def hash_sources(sources: dict[str, bytes]) -> dict[str, str]:
    return {name: analyze_source(source)[0] for name, source in sorted(sources.items())}


@dataclass
class Code:
    script_name: str
    sources: dict[str, bytes]
    entry_point: str | None  # the user's file that imported the script and started it
    patches: dict[str, str]
    library_hash: str | None  # None for that of a release

    def to_config(self) -> dict[str, Any]:
        hashes = hash_sources(self.sources)
        fields = {"entry_point": self.entry_point, "patches": self.patches, "library_hash": self.library_hash}
        return {"code_hash": combine_hashes(self.script_name, hashes), "sources": hashes, **fields}


def identify_code(script: Path, args_type: type | None = None, only_executed: bool = False) -> Code:
    """Return the code of `script`. If the script is running, this includes its caller's file and patches."""
    script_globals = find_script_globals(script)
    entry_point = get_entry_point() if script_globals else None
    entry_point = None if entry_point == script.resolve() else entry_point
    sources = collect_sources(script, entry_point, only_executed)
    has_source = script_globals is not None and script.name in sources
    return Code(
        script_name=script.name,
        sources=sources,
        entry_point=get_copy_name(entry_point, EXECUTIONS[entry_point], script.resolve()) if entry_point else None,
        patches=find_patches(sources[script.name], script_globals or {}, args_type) if has_source else {},
        library_hash=None if hash_library() == LIBRARY_HASH else hash_library(),
    )
