"""The checks that a checkpoint holds everything that training changes."""

import functools
import types
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from crafter_engine.settings import InputError
from crafter_runs.executions import get_module_path, is_user_file

MODULE_INTERNALS = set(vars(nn.Module()))
MAX_DEPTH = 4  # of references from a variable of the script to a module
MAX_CONTAINER_SIZE = 256  # a larger one holds data


def require_complete(checkpoint_objects: Mapping[str, Any], stepped_optimizers: Collection[Optimizer]) -> None:
    """Refuse an optimizer that has stepped, or a parameter that one trains, if a resume would reset it."""
    values = list(checkpoint_objects.values())
    saved_ids = {id(parameter) for value in values if isinstance(value, nn.Module) for parameter in value.parameters()}
    for optimizer in stepped_optimizers:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        shapes = [tuple(parameter.shape) for parameter in parameters if id(parameter) not in saved_ids]
        name = f"an optimizer ({type(optimizer).__name__})"
        if not any(value is optimizer for value in values):
            advice = "add it and the module that it trains" if shapes else "add it"
            raise InputError(
                f"{name} has stepped but is not in checkpoint_objects, so a resume would reset it: {advice}"
            )
        if shapes:
            raise InputError(
                f"{name} trains {len(shapes)} parameter(s) outside checkpoint_objects, the first with shape "
                f"{shapes[0]}, so a resume would reset them: add the nn.Module that holds them"
            )


def list_references(value: Any) -> list[tuple[str, Any]]:
    """Return the objects that `value` holds, each with the text that selects it."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items] if len(value) <= MAX_CONTAINER_SIZE else []
    if isinstance(value, functools.partial | types.MethodType):
        return [("", getattr(value, name, None)) for name in ("args", "keywords", "func", "__self__")]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(f".{name}", cell.cell_contents) for name, cell in cells if cell != types.CellType()]
    if isinstance(value, types.ModuleType) and not ((path := get_module_path(value)) and is_user_file(path)):
        return []
    attributes = {} if isinstance(value, type | Tensor | Optimizer) else getattr(value, "__dict__", {})
    return [
        (f".{name}", item)
        for name, item in attributes.items()
        if not name.startswith("__") and name not in MODULE_INTERNALS
    ]


def find_modules(variables: Mapping[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that `variables` refer to, with its shortest name."""
    queue = [(name, value, 0) for name, value in variables.items() if not name.startswith("__")]
    visited_ids = set()
    for name, value, depth in queue:  # grows during the loop
        if isinstance(value, int | float | str | None) or id(value) in visited_ids or depth > MAX_DEPTH:
            continue
        visited_ids.add(id(value))
        if isinstance(value, nn.Module):
            yield name, value
            queue += [(f"{name}.{key}", child, depth) for key, child in value.named_children()]
        queue += [(name + suffix, item, depth + 1) for suffix, item in list_references(value)]


def compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().to_dense().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)


class ModuleWatcher:
    """Finds modules that change outside the checkpoint, such as a moving-average target network."""

    def __init__(self) -> None:
        self.checksums: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()

    def find_changed_tensor(self, variables: Mapping[str, Any], saved_values: Any) -> str | None:
        """Return the name of a parameter or buffer that is not in `saved_values`, and differs from the first call's."""
        saved_pointers = {leaf.data_ptr() for leaf in tree_leaves(saved_values) if isinstance(leaf, Tensor)}
        for name, module in find_modules(variables):
            first_checksums = self.checksums.setdefault(module, {})
            for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if not nn.parameter.is_lazy(tensor) and tensor.data_ptr() not in saved_pointers:
                    checksum = compute_checksum(tensor)
                    if first_checksums.setdefault(key, checksum) != checksum:
                        return f"{name}.{key}"
        return None
