"""Agents and experiments by name."""

import contextlib
import functools
import io
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from internal import BENCHMARK_DIR

from crafter_ood_env import InputError, require, runs
from crafter_runs.config import get_script_copy
from crafter_runs.flags import format_experiment
from crafter_runs.hashing import hash_code
from crafter_runs.importing import import_script
from crafter_runs.policy import SavedAgent, load_agent
from crafter_runs.releases import find_release

BUDGET = 1_000_000


class AgentSpec(NamedTuple):
    title: str  # the paper's name
    script: str
    flags: tuple[str, ...] = ()


AGENTS = {
    "cnn": AgentSpec("PPO-CNN", "ppo_cnn.py"),
    "spcnn": AgentSpec("PPO-SPCNN", "ppo_spcnn.py"),
    "lstm": AgentSpec("RecPPO-CNN", "ppo_lstm.py"),
    "lstm-spcnn": AgentSpec("RecPPO-SPCNN", "ppo_lstm.py", ("--encoder", "spcnn")),
    "sa": AgentSpec("PPO-SA", "ppo_sa.py"),
    "ca": AgentSpec("PPO-CA", "ppo_ca.py"),
    "tile": AgentSpec("PPO-Tile", "ppo_tile.py"),
}


class Experiment(NamedTuple):
    """Runs are averaged only if all three fields are equal."""

    script: str
    flags: str
    notes: tuple[str, ...] = ()  # what else sets it apart: edited code, textures, an extension or another budget


@functools.cache
def load_script(path: Path) -> Any:
    require(
        path.is_file() and path.suffix == ".py", f"{path} is neither a script nor one of the agents {', '.join(AGENTS)}"
    )
    return import_script(path)


def load_saved_agent(run_dir: Path, script_path: Path | None = None) -> SavedAgent:
    """Load a run with `script_path`, or else with its own copy of its script, if that is a release's."""
    config = runs.read_config(run_dir)
    if script_path is None:
        script_path = get_script_copy(run_dir, config)
        is_released = find_release(script_path.name, hash_code(script_path))
        require(is_released, f"{run_dir} was made by a user's {script_path.name}: give its path with --script")
    saved, imports = load_agent(run_dir, script_path.resolve())
    imports.__enter__()  # for the rest of the tool's process
    return saved


def split_entry(entry: str) -> list[str]:
    """Split an --agents entry into a short name or a path, and its flags."""
    name, separator, flags = entry.strip().partition(" --")
    if entry in AGENTS or Path(entry).is_file():
        return [entry]
    try:
        return [name.strip().strip("'\""), *shlex.split(separator + flags)]
    except ValueError as error:
        raise InputError(f"cannot split {entry!r} into flags: {error}") from None


def resolve_agent(entry: str, flags: Sequence[str] = ()) -> tuple[Path, list[str]]:
    """Return the script and the arguments for an --agents entry with further `flags`."""
    name, *entry_flags = split_entry(entry)
    if name in AGENTS:
        return BENCHMARK_DIR.parent / AGENTS[name].script, [*AGENTS[name].flags, *entry_flags, *flags]
    return Path(name).expanduser().resolve(), [*entry_flags, *flags]


def parse_args(script: Path, argv: Sequence[str]) -> Any:
    """Return the script's `Args` for `argv`."""
    args_type = load_script(script).Args
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
        return tyro.cli(args_type, args=list(argv))
    raise InputError(f"{script.name} does not accept: {shlex.join(argv)}")


@functools.cache
def parse_shipped_args(script_name: str, flags: str) -> Any:
    return parse_args(BENCHMARK_DIR.parent / script_name, shlex.split(flags))


def make_experiment(agent: str, flags: str = "") -> Experiment:
    spec = AGENTS[agent]
    return Experiment(spec.script, format_experiment(parse_shipped_args(spec.script, " ".join([*spec.flags, flags]))))


def expand_definition(definition: str, agents: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Return the (agent, flags) pairs of a table's definition. common.sh describes the format."""
    default_agents, *lines = definition.splitlines()
    return [
        (agent, flags)
        for row_agent, _, flags in (line.partition(" ") for line in lines)
        for agent in agents or default_agents.split()
        if row_agent in ("any", split_entry(agent)[0])
    ]


def has_summary(run_dir: Path, budget: int) -> bool:
    return any((run_dir / name).exists() for name in ("summary.json", f"summary-{budget}.json"))


def read_definition(table: str) -> str:
    return subprocess.check_output(["bash", BENCHMARK_DIR / f"{table}.sh", "--list"], text=True)


def run_tool(main: Callable[[], None]) -> None:
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
