"""The limits of containers and Slurm jobs, from control group files that the test writes."""

import os
from pathlib import Path

import pytest

from crafter_runs import limits

VERSION_1 = {
    "membership": "5:memory:/job/step\n4:cpu,cpuacct:/job/step\n",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/memory.limit_in_bytes": "5000",
    "memory/job/memory.stat": "cache 900\ntotal_rss 2000",
    "cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "membership": "0::/job/step\n",
    "job/step/memory.max": "max",
    "job/memory.max": "5000",
    "job/memory.stat": "anon 2000\nfile 900",
    "job/step/cpu.max": "max 100000",
    "cpu.max": "250000 100000",
}


@pytest.fixture(autouse=True)
def use_empty_hierarchy(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    for name in "SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_limits_of_an_ancestor_group_apply(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert (limits.get_available_memory(), limits.limit_core_count(64), limits.limit_core_count(2)) == (3000, 3, 2)


def test_slurm_allocation_applies(monkeypatch):
    assert limits.limit_core_count(64) == 32
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1")
    assert (limits.limit_core_count(64), limits.get_available_memory()) == (4, 0)
