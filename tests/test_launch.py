"""The table scripts, locally and on Slurm."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import launch
import psutil
import pytest
from conftest import NO_EVALUATION_FLAGS, ROOT, build_argv, copy_script, train_briefly
from internal import slurm
from internal.experiments import read_definition
from test_runs import wait_for_file

import ppo_cnn
from crafter_ood_env import InputError

WIDER = "width = 512", "width = 64"


def plan_jobs(table, *flags, **options):
    options = launch.Options(**{"dry_run": True, "seeds": (1,)} | options)
    return launch.plan_jobs(read_definition(table), options, list(flags))


@pytest.mark.parametrize(
    ("table", "count"),
    [("table1", 10), ("table2", 49), ("table3", 27), ("table5", 18), ("oodnum", 56), ("ingredients", 17)],
)
def test_experiment_count(table, count):
    assert len({job.run_dir for job in plan_jobs(table)}) == count


def test_tables_share_runs_and_short_runs_are_separate():
    def list_directories(*arguments):
        return {job.run_dir for job in plan_jobs(*arguments, agents=("cnn",), seeds=(1, 2))}

    directories = [list_directories(table) for table in ("table1", "table2", "table3")]
    assert set.intersection(*directories) == {Path("runs/ppo_cnn/seed1"), Path("runs/ppo_cnn/seed2")}
    assert list_directories("table1", "--compile") == directories[0]
    assert not list_directories("table1", "--total-timesteps", "1e4") & directories[0]


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ("cnn --num-slots 3", "does not accept: --num-slots 3"),
        ("cnn --ood-train 88", "did you mean"),
        ("ca --num-heads 3", "--num-heads must divide"),
        ("cnn --init-from runs/none/seed{seed}", "seed1 is not a run directory"),
        ("ccn", "neither a script nor one of the agents"),
    ],
)
def test_invalid_flags_stop_a_table_before_it_starts(agent, message):
    with pytest.raises(InputError, match=message):
        plan_jobs("compare", agents=(agent,))


def test_entries_carry_flags_and_edited_scripts_get_their_own_directories():
    copy_script("wide/ppo_cnn.py", WIDER)
    copy_script("my ideas/my.py")
    agents = "cnn", "wide/ppo_cnn.py", "my ideas/my.py --gamma 0.5", "my ideas/my.py --gamma 0.9"
    names = [job.run_dir.parent.name for job in plan_jobs("compare", agents=agents)]
    assert names[1].startswith("ppo_cnn-")
    assert [names[0], *names[2:]] == ["ppo_cnn", "my_gamma_0.5", "my_gamma_0.9"]
    copy_script("wide/my.py", WIDER)
    with pytest.raises(InputError, match="would share the directory"):
        plan_jobs("compare", agents=("my ideas/my.py", "wide/my.py"))


def test_entries_that_differ_only_in_a_neutral_flag_are_refused():
    with pytest.raises(InputError, match="differ only in --precision"):
        plan_jobs("compare", agents=("cnn", "cnn --precision bfloat16"))
    assert len(plan_jobs("compare", agents=("cnn", "cnn --precision float32 --ood-train 1 0 0 0"))) == 1


def test_only_unedited_scripts_get_cuda_graphs():
    agents = "cnn", "cnn --gamma 0.5 --device cpu", str(copy_script("wide/ppo_cnn.py", WIDER))
    assert ["--cuda-graphs" in job.argv for job in plan_jobs("compare", agents=agents, slurm=True)] == [
        True,
        False,
        False,
    ]


def test_seed_placeholder_selects_each_source_run():
    for seed in 1, 2:
        train_briefly(ppo_cnn, f"source/{seed}", total_timesteps=256)
    jobs = plan_jobs("compare", "--init-from", "source/{seed}", seeds=(1, 2))
    assert [job.argv[job.argv.index("--init-from") + 1] for job in jobs] == ["source/1", "source/2"]


@pytest.mark.extended
def test_table_continues_after_a_failure_names_it_and_skips_finished_runs(tmp_path, monkeypatch, capsys):
    directory = tmp_path / "it's $(mine)"
    command = [ROOT / "benchmark/compare.sh", "--seeds", "1", "2", "--workers", "1", "--runs", directory, "--"]
    flags = build_argv(total_timesteps=256, **NO_EVALUATION_FLAGS)
    command += flags
    (job,) = plan_jobs("compare", *flags)
    (directory / job.run_dir.parent.name / "seed1/unrelated").mkdir(parents=True)
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "1 of 2 runs failed" in result.stderr and "seed1.log" in result.stderr
    assert [path.parent.name for path in directory.rglob("summary.json")] == ["seed2"]
    monkeypatch.setattr(sys, "argv", ["launch.py", "--dry-run", *map(str, command[1:])])
    monkeypatch.setattr(sys, "stdin", io.StringIO(read_definition("compare")))
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    launch.main()
    (line,) = capsys.readouterr().out.splitlines()
    assert shlex.split(line)[-4:-2] == ["--seed", "1"]


@pytest.mark.extended
def test_sigterm_stops_the_running_job_and_starts_no_other():
    process = subprocess.Popen(
        [ROOT / "benchmark/compare.sh", "--workers", "1", "--", "--device", "cpu", "--threads", "1"]
    )
    wait_for_file(Path("runs/ppo_cnn/seed1/stats.jsonl"), process)
    (child,) = psutil.Process(process.pid).children()
    process.terminate()
    assert process.wait(timeout=30) == 130
    assert not child.is_running()
    assert sorted(path.name for path in Path("runs/ppo_cnn").iterdir()) == ["seed1", "seed1.log"]


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_slurm_task_runs_its_own_line(variable):
    Path("commands").write_text("echo one\necho 'two  $HOME' \"$THREAD_COUNT\"\n")
    environment = {"PATH": os.environ["PATH"], "SLURM_ARRAY_TASK_ID": "2", variable: "3"}
    command = ["bash", ROOT / "benchmark/internal/job.sbatch", "commands"]
    assert subprocess.check_output(command, env=environment) == b"two  $HOME 3\n"


@pytest.mark.parametrize(
    ("options", "expected_defaults"),
    [
        ("--time=60 --mem-bind=local --constraint=a", ["--cpus-per-task=2", "--mem=8G"]),
        ("--mem-per-cpu=4G", ["--cpus-per-task=2"]),
        ("--mem 16G -c4", []),
        ("--tres-per-task=cpu=4", ["--mem=8G"]),
        ("--tres-per-task gres/gpu:1,cpu:4", ["--mem=8G"]),
        ("--tres-per-task=gres/gpu=1", ["--cpus-per-task=2", "--mem=8G"]),
        ("--gpus=1 --mem-per-gpu=16G --cpus-per-gpu=4", []),
    ],
)
def test_default_requests_yield_to_the_users(options, expected_defaults):
    assert slurm.build_sbatch_options(options) == [*expected_defaults, *options.split()]


def test_sbatch_variables_and_reserved_options(monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "1G")
    assert slurm.build_sbatch_options("") == ["--cpus-per-task=2"]
    with pytest.raises(InputError, match="cannot take --array=1-3"):
        slurm.build_sbatch_options("--array=1-3")


def test_large_table_is_split_into_arrays_that_share_the_workers(capsys):
    slurm.submit_commands(["true"] * 1500, Path("runs"), "", 50, launch.Options.array_size, dry_run=True)
    submissions = [line.split()[2] for line in capsys.readouterr().out.splitlines() if line.startswith("#")]
    assert submissions == ["--array=1-1000%25", "--array=1-500%25"]


def test_gpu_script_continues_after_a_failed_stage(tmp_path):
    mock_python = tmp_path / "python"
    mock_python.write_text(f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\ntest "$2" != pytest\n')
    mock_python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(mock_python), "RUNS": str(tmp_path)}
    for _ in range(2):
        result = subprocess.run([ROOT / "benchmark/gpu.sh"], env=environment, capture_output=True, text=True)
        assert (result.returncode, "failed stages: tests;" in result.stderr) == (1, True)
    calls = Path("calls").read_text()
    assert [calls.count(name) for name in ("-m pytest", "launch.py", "speed.py", "record.py")] == [2, 16, 4, 2]


@pytest.mark.slow
def test_gpu_script_rehearses_on_a_cpu(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "RUNS": str(tmp_path)}
    subprocess.run([ROOT / "benchmark/gpu.sh", "--rehearse"], env=environment, check=True)
    assert len(list(tmp_path.rglob("summary.json"))) == 8
