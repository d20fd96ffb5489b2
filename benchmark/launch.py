"""Expands a table's definition, read from standard input, into jobs, and runs them locally or on Slurm."""

import contextlib
import hashlib
import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from internal import slurm
from internal.experiments import (
    BUDGET,
    expand_definition,
    has_summary,
    load_script,
    parse_args,
    resolve_agent,
    run_tool,
)

from crafter_ood_env import InputError, require, runs
from crafter_runs.config import find_released_copy, get_code_label, require_same_code
from crafter_runs.directory import has_saved_progress
from crafter_runs.flags import format_experiment, format_flag_name, list_neutral_flags
from crafter_runs.hashing import hash_code
from crafter_runs.limits import get_available_memory, limit_core_count
from crafter_runs.releases import VERSIONS, describe_code, find_release, is_shipped_name
from crafter_runs.textures import require_same_textures

CORE_COUNT = limit_core_count(torch.get_num_threads())  # the physical cores that this process may use


@dataclass
class Options:
    """Train every unfinished run of a table. Flags after -- go to each run, with {seed} replaced by its seed."""

    seeds: tuple[int, ...] = tuple(range(1, 11))
    """seeds of each experiment"""
    agents: tuple[str, ...] = ()
    """cnn, spcnn, lstm, lstm-spcnn, sa, ca, tile or paths of scripts, each with optional flags in the same quoted
    argument; by default the table's agents"""
    workers: int = 0
    """number of concurrent runs; 0 is one per GPU, or else one per core, and no limit on Slurm"""
    runs: Path = Path("runs")
    """parent directory of the run directories"""
    dry_run: bool = False
    """print the commands and run nothing"""
    slurm: bool = False
    """submit job arrays"""
    sbatch: str = ""
    """options for sbatch, as in --sbatch='--gpus=1 --time=60'"""
    array_size: int = 1000
    """maximum tasks per job array; must be less than the cluster's MaxArraySize, which is 1001 by default"""


class Job(NamedTuple):
    run_dir: Path
    script: Path
    argv: list[str]
    budget: int
    memory_gb: float

    @property
    def log_path(self) -> Path:
        return self.run_dir.with_suffix(".log")

    @property
    def is_finished(self) -> bool:
        return has_summary(self.run_dir, self.budget)

    def build_command(self, thread_count: int) -> list[str]:
        """A --threads in `argv` comes later, and so takes precedence."""
        return [sys.executable, str(self.script), "--threads", str(thread_count), *self.argv]


def make_directory_name(script: Path, args: Any) -> str:
    """Return a readable name that differs between experiments."""
    flags = format_experiment(args)
    if args.total_timesteps != BUDGET:
        flags = f"{flags} --total-timesteps {args.total_timesteps}".strip()
    code_hash = hash_code(script)
    is_edited = is_shipped_name(script.name) and not find_release(script.name, code_hash)
    stem = f"{script.stem}-{code_hash}" if is_edited else script.stem  # an edit never takes a baseline's directory
    name = re.sub(r"[^\w.-]+", "_", f"{stem} {flags.replace('--', '')}".strip())
    is_unambiguous = re.fullmatch(r"[\w .-]*", flags, re.ASCII) and len(name) < 150
    return name if is_unambiguous else f"{name[:100]}_{hashlib.sha256(flags.encode()).hexdigest()[:8]}"


def validate_args(script: Path, argv: list[str], options: Options) -> Any:
    """Return the prepared flags, after the checks that the script would make at its start."""
    module = load_script(script)
    args = parse_args(script, argv)
    require(args.seed == type(args).seed and not args.run_dir, "use --seeds and --runs, before the --")
    args = module.prepare(replace(args, device="cpu") if options.slurm or options.dry_run else args)
    # A user's constructor may need real tensors. Its flags are then checked when the run starts.
    with torch.device("meta"), contextlib.suppress(RuntimeError, TypeError):
        module.Agent(args)
    return args


def is_current_release(script: Path) -> bool:
    return find_release(script.name, hash_code(script)) == VERSIONS[-1]


def can_use_cuda_graphs(script: Path, argv: list[str], options: Options) -> bool:
    """Graphs freeze Python scalars, so only unedited scripts get them. A Slurm node without a GPU ignores them."""
    has_gpu = (options.slurm or torch.cuda.is_available()) and parse_args(script, argv).device != "cpu"
    return has_gpu and is_current_release(script)


def plan_jobs(definition: str, options: Options, extra_flags: list[str]) -> list[Job]:
    """Return one job per experiment and seed, even if several rows of the table contain the experiment."""
    templates: dict[Path, tuple[Job, Any]] = {}
    for agent, flags in expand_definition(definition, options.agents):
        script, argv = resolve_agent(agent, [*shlex.split(flags), *extra_flags])
        args = validate_args(script, argv, options)
        directory = options.runs / make_directory_name(script, args)
        if directory in templates and hash_code(other := templates[directory][0].script) != hash_code(script):
            raise InputError(f"{other} and {script} would share the directory {directory}: rename one")
        if directory in templates:
            other_args = templates[directory][1]
            keys = {key for key in vars(args) if getattr(args, key) != getattr(other_args, key, None)}
            names = ", ".join(map(format_flag_name, sorted(keys & list_neutral_flags(type(args)))))
            message = f"two entries for {directory} differ only in {names}, which does not make a separate experiment"
            require(not names, f"{message}: run each with its own --runs, and report them separately")
        has_trunk = getattr(args, "conv_layers", 0) and getattr(args, "encoder", None) != "cnn"
        memory_gb = 6.0 if has_trunk else 1.5
        job = Job(directory, script, argv, args.total_timesteps, memory_gb)
        templates[directory] = job, args
    graph_directories = {
        key for key, (job, _) in templates.items() if can_use_cuda_graphs(job.script, job.argv, options)
    }
    jobs = []
    for seed in dict.fromkeys(options.seeds):  # seed by seed, so that every row gets a result early
        for directory, (template, args) in templates.items():
            run_dir = directory / f"seed{seed}"
            argv = [argument.replace("{seed}", str(seed)) for argument in template.argv]
            is_saved = (run_dir / "config.json").exists() and has_saved_progress(run_dir)
            if is_saved:
                require_reusable(run_dir, template.script, args)
            elif getattr(args, "init_from", None):
                runs.read_config(Path(args.init_from.replace("{seed}", str(seed))))
            has_graph_flag = not is_saved or "cuda_graphs" in runs.read_config(run_dir)["flags"]
            if has_graph_flag and directory in graph_directories:
                argv.insert(0, "--cuda-graphs")
            argv += ["--seed", str(seed), "--run-dir", str(run_dir)]
            jobs.append(template._replace(run_dir=run_dir, argv=argv))
    return jobs


def require_reusable(run_dir: Path, script: Path, args: Any) -> None:
    """Refuse a run that the table would otherwise take for the result of different code or textures."""
    require_same_code(run_dir, find_released_copy(run_dir, script) or script)
    require_same_textures(run_dir, runs.read_config(run_dir), args.texture_dir)
    note = describe_code(script.name, get_code_label(run_dir, runs.read_config(run_dir)))
    is_outdated = note.startswith("version") and is_current_release(script)
    require(not is_outdated, f"{run_dir} holds the algorithm of {note}: move it, or use another --runs")


def run_locally(jobs: list[Job], options: Options) -> None:
    gpu_ids = [str(index) for index in range(torch.cuda.device_count())]
    if gpu_ids and "CUDA_VISIBLE_DEVICES" in os.environ:
        gpu_ids = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    memory_limit = int(get_available_memory() / 1e9 / max(job.memory_gb for job in jobs))
    worker_count = min(options.workers or len(gpu_ids) or max(1, min(CORE_COUNT, memory_limit)), len(jobs))
    thread_count = max(1, CORE_COUNT // worker_count)
    if options.dry_run:
        print(*(shlex.join(job.build_command(thread_count)) for job in jobs), sep="\n")
        return
    free_environments: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    for index in range(worker_count):
        free_environments.put({"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]} if gpu_ids else {})
    processes: list[subprocess.Popen] = []
    start_lock = threading.Lock()
    stop_event = threading.Event()

    def run_job(job: Job) -> None:
        environment = free_environments.get()
        try:
            job.log_path.parent.mkdir(parents=True, exist_ok=True)
            with start_lock, job.log_path.open("ab") as log:
                if stop_event.is_set():
                    return
                command = job.build_command(thread_count)
                process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
                processes.append(process)
            status = "finished" if process.wait() == 0 else "stopped" if stop_event.is_set() else "FAILED"
            print(status, job.run_dir, flush=True)
        finally:
            free_environments.put(environment)

    with ThreadPoolExecutor(worker_count) as executor:
        try:
            list(executor.map(run_job, jobs))
        finally:  # on Ctrl-C or SIGTERM, start no more jobs and stop the running ones
            with start_lock:
                stop_event.set()
            for process in processes:
                process.terminate()
    failures = [f"  {job.run_dir}: see {job.log_path}" for job in jobs if not job.is_finished]
    require(not failures, f"{len(failures)} of {len(jobs)} runs failed:\n" + "\n".join(failures))


def submit_jobs(jobs: list[Job], options: Options) -> None:
    commands = [
        f'{shlex.join([sys.executable, str(job.script)])} --threads "$THREAD_COUNT" {shlex.join(job.argv)}'
        for job in jobs
    ]
    directory = options.runs / "slurm"
    slurm.submit_commands(commands, directory, options.sbatch, options.workers, options.array_size, options.dry_run)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    argv = sys.argv[1:]
    separator_index = [*argv, "--"].index("--")
    options = tyro.cli(Options, args=argv[:separator_index], prog="benchmark/TABLE.sh")
    require(options.workers >= 0, f"--workers must be at least 0, not {options.workers}")
    require(options.array_size >= 1, f"--array-size must be at least 1, not {options.array_size}")
    require(
        options.seeds and all(0 <= seed <= 2**32 for seed in options.seeds), "--seeds takes integers from 0 to 2^32"
    )
    jobs = plan_jobs(sys.stdin.read(), options, argv[separator_index + 1 :])
    pending_jobs = [job for job in jobs if not job.is_finished]
    print(f"{len(jobs)} runs, of which {len(jobs) - len(pending_jobs)} have finished", file=sys.stderr, flush=True)
    if pending_jobs:
        (submit_jobs if options.slurm else run_locally)(pending_jobs, options)


if __name__ == "__main__":
    run_tool(main)
