"""Submission of commands as Slurm job arrays."""

import itertools
import math
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from internal import BENCHMARK_DIR

from crafter_ood_env import require, runs

# Each default applies unless an option or an SBATCH_ variable matches. sbatch accepts abbreviated long options.
DEFAULT_REQUESTS = {
    "--cpus-per-task=2": r"-c|--cpus-per-|SBATCH_CPUS_PER_|(--tres-p[\w-]*|SBATCH_TRES_PER_TASK)[= ](\S*,)?cpu[=:]",
    "--mem=8G": r"--mem(=|$|-p)|SBATCH_MEM_PER_",
}
RESERVED_OPTIONS = r"-a|-D|--ar|--chd|--wr"  # --array, --chdir and --wrap would change which commands run, or where


def build_sbatch_options(user_options: str) -> list[str]:
    options = shlex.split(user_options)
    reserved = [option for option in options if re.match(RESERVED_OPTIONS, option)]
    require(
        not reserved, f"--sbatch cannot take {' '.join(reserved)}: the launcher sets the array, directory and script"
    )
    requests = [*options, *map(" ".join, itertools.pairwise(options)), *map("=".join, os.environ.items())]
    defaults = [
        default
        for default, pattern in DEFAULT_REQUESTS.items()
        if not any(re.match(pattern, text) for text in requests)
    ]
    return [*defaults, *options]


def submit_commands(
    commands: Sequence[str], directory: Path, user_options: str, worker_count: int, array_size: int, dry_run: bool
) -> None:
    """Submit arrays of at most `array_size` tasks, which share `worker_count` unless it is 0."""
    require(not any("\n" in command for command in commands), "a flag or a path contains a line break")
    require("\\" not in str(directory), f"Slurm cannot write logs under {directory}, which contains a backslash")
    options = build_sbatch_options(user_options)
    array_count = math.ceil(len(commands) / array_size)
    for start in range(0, len(commands), array_size):
        tasks = commands[start : start + array_size]
        array_directory = directory / runs.unique_name("array")
        throttle = f"%{max(1, worker_count // array_count)}" if worker_count else ""
        argv = [
            "sbatch",
            f"--array=1-{len(tasks)}{throttle}",
            f"--output={str(array_directory).replace('%', '%%')}/%a.log",
            *options,
            str(BENCHMARK_DIR / "internal" / "job.sbatch"),
            str(array_directory / "commands"),
        ]
        if dry_run:
            print(*tasks, f"# {shlex.join(argv)}", sep="\n")
            continue
        array_directory.mkdir(parents=True)
        (array_directory / "commands").write_text("\n".join(tasks) + "\n", encoding="utf-8")
        is_submitted = subprocess.run(argv).returncode == 0
        require(is_submitted, f"sbatch refused an array of {len(tasks)} tasks, after {start} had been submitted")
        print(f"The commands and their logs are in {array_directory}")
