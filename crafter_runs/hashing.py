"""Hashes of Python source that ignore comments, docstrings and formatting."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crafter_engine.settings import InputError
from crafter_runs.executions import PROJECT_MODULES


def hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def is_ignored(node: Any) -> bool:
    """Match docstrings, and the empty strings that Python 3.12 inserts into f-strings."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Constant) and node.value == ""


def serialize_node(node: Any) -> Any:
    """Convert a syntax tree to nested lists. Unlike `ast.dump`, this gives the same result in every Python version."""
    if isinstance(node, list):
        return [serialize_node(item) for item in node if not (isinstance(item, ast.Expr) and is_ignored(item))]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", [serialize_node(part) for part in node.values if not is_ignored(part)]]
    if isinstance(node, ast.AST):
        fields = [(name, serialize_node(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return [type(node).__name__, *fields]
    return node


@functools.lru_cache(maxsize=256)
def analyze_source(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """Return a module's hash, and the relative level and dotted name of each module that it may import."""
    tree = ast.parse(source)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return hash_value(serialize_node(tree)), imports


def analyze_file(path: Path, source: bytes | None = None) -> tuple[str, list[tuple[int, str]]]:
    try:
        return analyze_source(path.read_bytes() if source is None else source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def find_module_files(directory: Path, dotted_name: str) -> Iterator[Path]:
    path = directory
    for part in dotted_name.split("."):
        path = path / part
        yield from filter(Path.is_file, [path / "__init__.py", path.with_name(f"{part}.py")])


def find_local_imports(script: Path, directory: Path) -> list[Path]:
    """Return the modules in `directory` that `script` imports, directly or not, as relative paths."""
    if any(directory.glob("*.dist-info")):  # an installed script's neighbours are third-party packages
        return []
    paths = [script]
    for path in paths:  # grows during the loop
        for level, name in analyze_file(path)[1]:
            if level and path != script:
                paths += [new for new in find_module_files(path.parents[level - 1], name) if new not in paths]
            elif name.partition(".")[0] not in PROJECT_MODULES:
                paths += [new for new in find_module_files(directory, name) if new not in paths]
    return sorted(path.relative_to(directory) for path in paths[1:])


def combine_hashes(script_name: str, hashes: dict[str, str]) -> str:
    """Return the code hash for the hashes of a script and its modules, by relative path."""
    names = sorted(hashes.keys() - {script_name}, key=Path)
    return hash_value([hashes[script_name], [(name, hashes[name]) for name in names]])


def hash_code(script: Path, import_directory: Path | None = None) -> str:
    """Hash `script` and the modules beside it that it imports, ignoring comments, docstrings and formatting."""
    directory = import_directory or script.parent
    hashes = {path.as_posix(): analyze_file(directory / path)[0] for path in find_local_imports(script, directory)}
    return combine_hashes(script.name, hashes | {script.name: analyze_file(script)[0]})
