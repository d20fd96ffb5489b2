"""How numba code is compiled and cached, and two machine operations that numba lacks."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numba.extending
from numba import types
from numba.core import cgutils, event

# The type stubs omit the private options below, and that an intrinsic is called without its first argument.
njit: Any = numba.njit
intrinsic: Any = numba.extending.intrinsic

# Nothing below the entry point allocates, so reference counting is off. Fast math stays off: it would change pixels.
jit = njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def atomic_increment(_: Any, counter: types.Array) -> Any:
    """`counter[0] += 1` as one atomic instruction; returns the old value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def copy_array(_: Any, source: types.Array, target: types.Array) -> Any:
    """Copy a contiguous array to the start of another by `memcpy`. numba's slice assignment is many times slower."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source_array = context.make_array(source)(context, builder, arguments[0])
        target_array = context.make_array(target)(context, builder, arguments[1])
        cgutils.raw_memcpy(builder, target_array.data, source_array.data, source_array.nitems, source_array.itemsize)

    matching = source.dtype == target.dtype and source.layout == target.layout == "C"
    return (types.void(source, target), generate) if matching else None


class CompileListener(event.Listener):
    """Prints a notice when compilation starts. numba sends no event on a cache hit."""

    def __init__(self, notice: str) -> None:
        self.notice = notice
        self.has_printed = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_printed:
            print(f"{self.notice}, the first time only.", file=sys.stderr)
        self.has_printed = True

    def on_end(self, _: event.Event) -> None:
        pass


def read_sources(module_file: str) -> bytes:
    """Return the text of a module's package. Call this on import: the files may change before they are compiled."""
    return b"".join(path.read_bytes() for path in sorted(Path(module_file).parent.glob("*.py")))


def compile_cached(
    function: Callable[..., None], example_arguments: tuple, inputs: bytes, notice: str, parallel: bool = False
) -> Any:
    """Compile an entry point, or load it from numba's cache.

    numba watches only the entry point's own file, so the cache's name gets a digest of the `inputs` compiled into it.
    With the processor in the digest too, processes that share a cache file write the same thing to it, atomically.
    """
    host = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    toolchain = repr((host, numba.__version__, version("opensimplex"))).encode()
    digest = hashlib.sha256(toolchain + inputs).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:16]}"
    signature = tuple(numba.typeof(argument) for argument in example_arguments)
    try:
        dispatcher = njit(cache=True, nogil=True, parallel=parallel, error_model="numpy")(function)
    except RuntimeError as error:
        raise OSError(f"numba has no writable cache directory: set NUMBA_CACHE_DIR to one ({error})") from None
    try:
        with event.install_listener("numba:compile", CompileListener(notice)):
            dispatcher.compile(signature)
    except (EOFError, pickle.UnpicklingError, OSError) as error:
        raise OSError(
            f"numba's cache in {dispatcher.stats.cache_path} is damaged or unwritable ({error}): "
            "delete its .nbi and .nbc files, or set NUMBA_CACHE_DIR to another directory"
        ) from None
    return dispatcher.get_overload(signature)  # skips argument type dispatch, which takes longer than a step
