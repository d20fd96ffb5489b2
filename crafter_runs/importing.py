"""Importing a script with its own local modules, even if the process has others of the same names."""

import itertools
import sys
import types
from collections.abc import Collection
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from crafter_runs.hashing import find_local_imports, hash_code
from crafter_runs.releases import find_release

MODULE_IDS = itertools.count()


class LocalImports:
    """While this context is entered, the modules of `paths` come from the directory of `script`. It is reusable."""

    def __init__(self, script: Path, paths: Collection[str] = ()) -> None:
        self.directory = str(script.parent)
        is_released = find_release(script.name, hash_code(script))  # if so, it must load no file of its run directory
        local_paths = [] if is_released else [*find_local_imports(script, script.parent), *map(Path, paths)]
        self.names = {path.parts[0].removesuffix(".py") for path in local_paths} - {script.stem}
        self.search_path = [] if is_released else [self.directory]
        self.inactive_modules: dict[str, types.ModuleType] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.directory]) if name in self.names else None

    def swap_modules(self) -> None:
        names = [name for name in sys.modules.copy() if name.partition(".")[0] in self.names] if self.names else []
        active_modules = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self.inactive_modules)
        self.inactive_modules = active_modules

    def __enter__(self) -> None:
        self.swap_modules()
        sys.meta_path.insert(0, self)
        sys.path[:0] = self.search_path

    def __exit__(self, *_: Any) -> None:
        for directory in self.search_path:
            sys.path.remove(directory)
        sys.meta_path.remove(self)
        self.swap_modules()


def import_script(path: Path, imports: LocalImports | None = None) -> Any:
    """Execute a script as a new module."""
    module = types.ModuleType(f"crafter_script_{next(MODULE_IDS)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and tyro look the module up by name
    with imports or LocalImports(path):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
