"""The user's files that this process has executed, with the text that each had at the time.

An audit hook sees every way to load a file: `import`, `importlib`, `runpy` and `exec(compile(...))`.
"""

import contextlib
import functools
import os
import site
import sys
import sysconfig
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import psutil

PROJECT_MODULES = {"crafter_ood_env", "crafter_engine", "crafter_kernels", "crafter_runs"}
CODE_GENERATORS = {"torch", "triton"}  # these execute files that they wrote themselves
INSTALLED_DIRECTORIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "scripts")),
    *(
        directory + os.sep
        for directory in [*site.getsitepackages(), site.getusersitepackages()]
        if "-pack" in directory
    ),
)
CLOCK_TOLERANCE = 0.02  # seconds; the start time of a process has a resolution of 0.01


@dataclass
class Execution:
    module_name: str | None  # None if no import statement can name the file
    source: bytes | None  # None if the file changed before it could be read
    loaded_paths: set[Path] = field(default_factory=set)  # the files that were executed while this one was running


EXECUTIONS: dict[Path, Execution] = {}


@functools.cache
def has_distributions(directory: Path) -> bool:
    return any(directory.glob("*.dist-info"))


def is_user_file(path: Path) -> bool:
    """Return whether `path` is Python source that is neither in the standard library nor installed by pip."""
    if path.suffix != ".py" or str(path).startswith(INSTALLED_DIRECTORIES) or not path.is_file():
        return False
    roots = {Path(entry) for entry in sys.path if isinstance(entry, str)}.intersection(path.parents)
    return not any(map(has_distributions, roots))


def get_module_path(module: Any) -> Path | None:
    file_name = getattr(module, "__dict__", {}).get("__file__")  # not getattr: lazy modules would import themselves
    return Path(os.path.abspath(file_name)) if isinstance(file_name, str) else None


def list_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def record_file(path: Path, module_name: str | None, source: bytes | None) -> Path | None:
    """Record a user's file, and return its key in EXECUTIONS."""
    parts = (module_name or "").split(".")
    if parts[0] in PROJECT_MODULES:
        return None
    is_importable = parts[-1] == (path.parent.name if path.stem == "__init__" else path.stem)
    EXECUTIONS[path.resolve()] = Execution(module_name if is_importable else None, source)
    return path.resolve()


def handle_audit_event(event: str, arguments: tuple) -> None:
    if event != "exec" or getattr(arguments[0], "co_name", None) != "<module>":
        return
    file_name = arguments[0].co_filename
    if file_name.startswith(INSTALLED_DIRECTORIES) or not is_user_file(path := Path(os.path.abspath(file_name))):
        return
    frames = list_frames(sys._getframe(1))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    if next((name for name in packages if name not in sys.stdlib_module_names), None) in CODE_GENERATORS:
        return
    names = (name for name, module in reversed(sys.modules.copy().items()) if get_module_path(module) == path)
    if key := record_file(path, next(names, None), path.read_bytes()):
        for caller_name in {frame.f_code.co_filename for frame in frames}:
            if caller := EXECUTIONS.get(Path(caller_name).resolve()):
                caller.loaded_paths.add(key)


def get_process_start_time() -> float:
    """psutil's value is up to a second early on Linux, which rounds the boot time down."""
    create_time = psutil.Process().create_time()
    return max(create_time, time.time() - time.monotonic() + create_time - psutil.boot_time())


def get_entry_point() -> Path | None:
    """Return the user's file that Python was started with. A notebook, pytest and `python -c` have none."""
    path = get_module_path(sys.modules.get("__main__"))
    return path.resolve() if path and path.resolve() in EXECUTIONS else None


def read_unchanged_source(path: Path, start_time: float, running_code: CodeType | None) -> bytes | None:
    """Return the text of a file that was executed after `start_time`, or None if it may have changed since."""
    source = path.read_bytes()
    age = path.stat().st_ctime - start_time
    if running_code is not None and age > -CLOCK_TOLERANCE:
        with contextlib.suppress(SyntaxError, ValueError):
            return (
                source if compile(source, running_code.co_filename, "exec", dont_inherit=True) == running_code else None
            )
    is_clock_skew = start_time + age > time.time()  # of a file server
    return source if age < CLOCK_TOLERANCE or is_clock_skew else None


@functools.cache
def start_recording() -> None:
    """Install the hook, and read the files that were executed before. An interactive process is trusted."""
    main_path = get_module_path(sys.modules.get("__main__"))
    start_time = get_process_start_time() if main_path and is_user_file(main_path) else time.time()
    frames = [frame for frame in list_frames(sys._getframe()) if frame.f_code.co_name == "<module>"]
    running_code = {Path(os.path.abspath(frame.f_code.co_filename)): frame.f_code for frame in frames}
    for name, module in sys.modules.copy().items():
        if (path := get_module_path(module)) and is_user_file(path):
            record_file(path, name, read_unchanged_source(path, start_time, running_code.get(path)))
    if entry_point := get_entry_point():
        EXECUTIONS[entry_point].loaded_paths.update(EXECUTIONS)
    sys.addaudithook(handle_audit_event)
