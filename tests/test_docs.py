"""The docs' commands parse, their examples run, and their links resolve."""

import csv
import functools
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import launch
import numpy as np
import pytest
import tyro
from conftest import ROOT, assert_same_training, copy_script, train_briefly
from internal.experiments import load_script, parse_args, read_definition
from oracle import Oracle

import ppo_lstm

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"(?:^ *|`|&& )((?:python \S+\.py|benchmark/\w+\.sh)[^`#\n]*)", re.MULTILINE)
TEXT = "\n".join(path.read_text(encoding="utf-8") for path in [*PAGES, *ROOT.glob("ppo_*.py")])
TOOL_FUNCTIONS = {
    "record": "record_runs",
    "record_unfinished": "record_unfinished_run",
    "confirm": "confirm_score",
    "pictures": "draw_pictures",
}


def read_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("line", sorted({line.strip() for line in COMMAND.findall(TEXT) if "my_rnd" not in line}))
def test_command_parses(line):
    path, *argv = shlex.split(line.removeprefix("python "))
    assert (ROOT / path).is_file()
    name = Path(path).stem
    if path.startswith("ppo_"):
        load_script(ROOT / path).prepare(parse_args(ROOT / path, argv))
    elif path.endswith(".py"):
        tool = importlib.import_module(name)
        target = getattr(tool, TOOL_FUNCTIONS.get(name, "Options"))
        tyro.cli(target if inspect.isclass(target) else functools.wraps(target)(lambda *_, **__: None), args=argv)
    elif name == "gpu":
        stages = re.search(r"all_stages=\((.*?)\)", (ROOT / path).read_text(), re.DOTALL)[1].split()
        assert set(argv) <= {"--rehearse", *stages}
    elif argv:
        separator_index = [*argv, "--"].index("--")
        options = tyro.cli(launch.Options, args=["--dry-run", *argv[:separator_index]])
        assert launch.plan_jobs(read_definition(name), options, argv[separator_index + 1 :])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_integration_snippets_run():
    train_briefly(ppo_lstm, "runs/mine", total_timesteps=256)
    blocks = read_blocks("integration.md", "python")
    for block in blocks:
        exec(block, {})
    assert all(Path("logs", name, "0/stats.jsonl").stat().st_size for name in ("random", "sb3", "cleanrl"))
    assert np.load("trajectories.npz")["frames"].shape == (200, 4, 36, 36, 3)
    assert inspect.getsource(Oracle).endswith(blocks[1].partition("(crafter.Env):\n")[2])


def apply_rnd_diff(source):
    replacements = [
        ["".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-"]
        for hunk in re.split(r"@@.*\n", read_blocks("ideas.md", "diff")[0])[1:]
    ]
    return copy_script("my_rnd.py", *replacements, source=source)


def test_rnd_example_trains_and_resumes_exactly():
    script = load_script(apply_rnd_diff(source="ppo_cnn.py"))
    train_briefly(script, "resumed", total_timesteps=256)
    for run_dir in "resumed", "uninterrupted":
        train_briefly(script, run_dir, total_timesteps=768)
    assert_same_training("resumed", "uninterrupted")


@pytest.mark.slow
def test_rnd_example_runs_as_written():
    for name in "benchmark", "ppo_cnn.py":
        Path(name).symlink_to(ROOT / name)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    copy_command, commands, sweep_command = read_blocks("ideas.md", "sh")
    run_shell = functools.partial(
        subprocess.run, env=environment, check=True, capture_output=True, text=True, timeout=250
    )
    run_shell(["bash", "-ec", copy_command])
    apply_rnd_diff(source=Path("my_rnd.py").resolve())
    run_shell(["bash", "-ec", commands])
    assert len(list(Path("trial").glob("events.*"))) == 2  # one from the killed process
    assert_same_training("trial", *Path("runs").glob("my_rnd*/seed1"))
    rows = list(csv.DictReader(Path("report/comparison.csv").read_text().splitlines()))
    assert [(row["method"], row["seeds"], bool(row["difference_low"])) for row in rows] == [
        ("PPO-CNN", "2", False),
        ("RND", "2", True),
    ]
    assert all(Path("report", f"{name}.pdf").exists() for name in ("learning_curves", "eval_curves", "success_rates"))
    assert len(run_shell(["bash", "-ec", f"{sweep_command.strip()} --dry-run"]).stdout.splitlines()) == 12
