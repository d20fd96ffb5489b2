"""The memory and the cores that this process may use. psutil and torch report those of the whole machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def list_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control groups of version 1 or 2, and their ancestors, whose limits apply too."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / ancestor for ancestor in (path, *path.parents))


def read_words(directory: Path, *names: str) -> list[str]:
    return [word for name in names if (directory / name).exists() for word in (directory / name).read_text().split()]


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within a container's or a Slurm job's limit."""
    byte_counts = [psutil.virtual_memory().available]
    for group in list_cgroups("memory"):
        limit = read_words(group, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0] != "max":
            words = read_words(group, "memory.stat")
            statistics = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            byte_counts.append(int(limit[0]) - statistics.get("anon", statistics.get("total_rss", 0)))  # not the cache
    # Slurm may enforce a request by polling instead of by a control group. Its variables are in MiB, and 0 means all.
    cpu_count = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cpu_count
    if megabytes:
        byte_counts.append(megabytes * 2**20 - psutil.Process().memory_info().rss)
    return max(0, min(byte_counts))


def limit_core_count(core_count: int) -> int:
    """Lower `core_count` to the CPU affinity, a container's CPU quota and a Slurm job's allocation."""
    counts = [core_count, int(os.environ.get("SLURM_CPUS_ON_NODE", core_count))]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in list_cgroups("cpu"):
        words = read_words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0].isdecimal():
            counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)
