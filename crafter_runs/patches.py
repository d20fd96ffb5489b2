"""Changes that other code has made to an imported script, such as `ppo_cnn.NatureCNN.width = 16` in a notebook."""

import ast
import contextlib
import enum
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from crafter_runs.hashing import hash_value

LITERAL_TYPES = bool, int, float, complex, str, bytes, tuple, type(None)
ARGS_KEY = "type(args)"
MAX_DEPTH = 6


def describe_value(value: Any, depth: int = 0) -> Any:
    """Return nested lists that depend on the code and the literals in `value`, and not on memory addresses."""
    parts: list[Any]
    if isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, *value.co_consts]
    elif inspect.isfunction(value):
        parts = [value.__code__, value.__defaults__, *inspect.getclosurevars(value).nonlocals.values()]
    elif isinstance(value, type):
        members = [item for item in vars(value).items() if item[0] == "__init__" or not item[0].startswith("_")]
        parts = [value.__name__, *members]
    elif isinstance(value, list | tuple | dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    else:
        return value if isinstance(value, LITERAL_TYPES) else type(value).__name__
    return [describe_value(part, depth + 1) for part in parts] if depth < MAX_DEPTH else []


def is_foreign(value: Any, name: str, script_globals: Mapping[str, Any]) -> bool:
    """Return whether `value` is not the function or class that the script defines as `name`."""
    value = inspect.unwrap(getattr(value, "fget", value))
    return (getattr(value, "__module__", None), getattr(value, "__name__", None)) != (script_globals["__name__"], name)


def find_changes(body: list[ast.stmt], values: Mapping[str, Any], script_globals: Mapping[str, Any]) -> Iterator[tuple]:
    """Yield the name and the value of each definition or literal in `body` that `values` no longer holds."""
    nodes: dict[str, Any] = {}  # the last statement that binds each name
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            nodes[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            nodes |= {ast.unparse(target): node.value for target in targets}
    for name in sorted(nodes.keys() & values.keys()):
        node = nodes[name]
        value = values[name]
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            with contextlib.suppress(ValueError):  # raised for an expression that is not a literal
                literal = ast.literal_eval(node)
                if isinstance(literal, LITERAL_TYPES) and repr(literal) != repr(value):
                    yield name, value
        elif node.decorator_list and not (inspect.isfunction(value) or isinstance(value, type | property)):
            continue  # a decorator's own object, such as a compiled function
        elif is_foreign(value, name, script_globals):
            yield name, value
        elif isinstance(node, ast.ClassDef) and not issubclass(value, tuple | enum.Enum):
            yield from ((f"{name}.{key}", item) for key, item in find_changes(node.body, vars(value), script_globals))


def find_patches(source: bytes, script_globals: Mapping[str, Any], args_type: type | None = None) -> dict[str, str]:
    """Return a hash for each name whose value is not that of the script's `source`, and for a foreign `args_type`."""
    if script_globals["__name__"] == "__main__":
        return {}
    tree = ast.parse(source)
    variables = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    changes = dict(find_changes(tree.body, script_globals, script_globals))
    if args_type not in (None, script_globals.get("Args", args_type)):
        changes[ARGS_KEY] = args_type
    return {name: hash_value(describe_value(value)) for name, value in changes.items() if name not in variables}
