"""The scripts and a run directory of earlier releases, from tests/data, against this release."""

import importlib
import shutil
import tarfile
from pathlib import Path

import confirm
import launch
import pytest
import report
import torch
from conftest import (
    NO_EVALUATION_FLAGS,
    ROOT,
    assert_same_training,
    build_argv,
    copy_script,
    make_args,
    read_checkpoint,
    read_files,
    train_briefly,
)
from internal.experiments import load_script, read_definition

import ppo_cnn
import ppo_tile
from crafter_ood_env import SCORES, InputError, load_policy, runs
from crafter_runs.releases import MIGRATIONS, OLD_DEFAULTS

ARCHIVE_DIR = ROOT / "tests/data/0.1.0"


@pytest.fixture
def old_script(script):
    return load_script(ARCHIVE_DIR / script.SCRIPT.name)


@pytest.fixture
def old_run(tmp_path):
    with tarfile.open(ARCHIVE_DIR / "run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run"


def train_old_script(old_script, run_dir, **flags):
    return old_script.train(make_args(old_script, run_dir=run_dir, **NO_EVALUATION_FLAGS | flags))


def test_script_reproduces_and_resumes_its_predecessor(script, old_script):
    old_flags = OLD_DEFAULTS.get(script.SCRIPT.name, {}) | MIGRATIONS.get(script.SCRIPT.name, {})
    expected = train_old_script(old_script, "old", anneal_lr=True, final_episodes=1)
    actual = train_briefly(script, "new", anneal_lr=True, final_episodes=1, **old_flags)
    shutil.copytree("old", "old continued by old")
    if script.__name__ in ("ppo_ca", "ppo_sa"):  # their attention rounds differently
        torch.testing.assert_close(read_checkpoint("new")["agent"], read_checkpoint("old")["agent"])
    else:
        assert_same_training("new", "old")
        assert [actual[name] for name in SCORES] == [expected[name] for name in SCORES]
    train_old_script(old_script, "old continued by old", anneal_lr=True, final_episodes=1, total_timesteps=1280)
    train_briefly(script, "old", anneal_lr=True, final_episodes=1, total_timesteps=1280)
    tolerance = 1e-5 if script.__name__ in ("ppo_ca", "ppo_sa") else 0
    expected_weights = read_checkpoint("old continued by old")["agent"]
    torch.testing.assert_close(read_checkpoint("old")["agent"], expected_weights, atol=tolerance, rtol=0)
    # The run's own copy continues it, also from a checkpoint that this release wrote.
    assert train_old_script(old_script, "old", anneal_lr=True, final_episodes=1, total_timesteps=1536)["steps"] == 1536


@pytest.mark.parametrize(
    ("version", "flags", "need_coef"),
    [("0.2.0", {}, 0.3), ("0.2.0", {"context_bonus": 0.0, "need_coef": 0.9}, 0.9), ("0.3.0", {}, 0.5)],
)
def test_old_tile_run_resumes_and_plays_as_in_its_release(version, flags, need_coef):
    old_script = load_script(ROOT / "tests/data" / version / "ppo_tile.py")
    train_briefly(old_script, "expected", total_timesteps=512, final_episodes=1, **flags)
    shutil.copytree("expected", "actual")
    expected = train_briefly(old_script, "expected", final_episodes=1, **flags)
    actual = train_briefly(ppo_tile, "actual", final_episodes=1, **flags)
    assert_same_training("actual", "expected")
    assert [actual[name] for name in SCORES] == [expected[name] for name in SCORES]
    assert load_policy("actual", "cpu").args.need_coef == need_coef


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--goal-coef", "0"], "--goal-coef 1.5, not --goal-coef 0"),
        (["--goal_coef=0"], "--goal-coef 1.5, not --goal-coef 0"),
        (["--no-level-input"], "--level-input, not --no-level-input"),
        (["--flat-colour-prob", ppo_tile.Args.flat_colour_prob], "--flat-colour-prob 0, not --flat-colour-prob"),
    ],
)
def test_old_run_refuses_a_flag_that_is_given_its_new_default(run_main, argv, message):
    train_briefly(load_script(ROOT / "tests/data/0.3.0/ppo_tile.py"), "run", total_timesteps=256)
    files = read_files("run")
    with pytest.raises(SystemExit, match=message):
        run_main(ppo_tile, *build_argv(run_dir="run", image_size=ppo_tile.Args.image_size), *argv)
    assert read_files("run") == files


def test_old_default_is_not_applied_to_a_run_of_this_release():
    train_briefly(ppo_tile, "run", total_timesteps=256, need_coef=0.3)
    with pytest.raises(InputError, match="--need-coef 0.3, not --need-coef 0.5"):
        train_briefly(ppo_tile, "run")


def test_old_script_resumes_a_new_run_unless_the_algorithm_changed(script, old_script):
    train_briefly(script, "run", total_timesteps=256)
    if script.SCRIPT.name in MIGRATIONS:
        with pytest.raises(InputError, match="run's own copy"):
            train_old_script(old_script, "run", total_timesteps=512)
    else:
        assert train_old_script(old_script, "run", total_timesteps=512)["steps"] == 512


def test_old_script_works_with_launch_and_load_policy(script, old_script):
    options = launch.Options(seeds=(1,), agents=(str(old_script.SCRIPT),), dry_run=True)
    (job,) = launch.plan_jobs(read_definition("compare"), options, [])
    assert job.run_dir == Path("runs", script.__name__, "seed1")
    train_old_script(old_script, "run", total_timesteps=256)
    policy = load_policy("run", "cpu")
    frames, _ = script.make_envs(policy.args, 2).reset(seed=0)
    for _ in range(2):
        assert policy.select_actions(frames, [False, False]).shape == (2,)


@pytest.mark.parametrize("name", ["ppo_lstm.py", "ppo_tile.py"])
def test_edited_old_copy_works_with_confirm(name):
    path = copy_script("my_ppo.py", ("eps=1e-5", "eps=1e-6"), source=ARCHIVE_DIR / name)
    train_old_script(load_script(path), "run", total_timesteps=256)
    assert "default Crafter (1 episodes)" in confirm.confirm_score(Path("run"), episodes=1, script=path)


def test_archived_run_is_reported_evaluated_and_extended(old_run, run_main, capsys):
    summary = runs.read_json(old_run / "summary.json")
    files = read_files(old_run)
    assert ppo_cnn.train_agent(make_args(ppo_cnn, run_dir=old_run)) == summary
    assert f"| {summary['score']:.1f} (n=1) |" in report.write_report(report.Options((old_run,)))
    assert Path("report/learning_curves.png").exists()
    assert read_files(old_run) == files
    run_main(ppo_cnn, "--evaluate", old_run, "--device", "cpu")
    assert "(2 episodes)" in capsys.readouterr().out
    extended = ppo_cnn.train_agent(make_args(ppo_cnn, run_dir=old_run, total_timesteps=1536))
    assert (extended["steps"], extended["eval_episodes"]) == (1536, summary["eval_episodes"] + 2)
    assert (old_run / "stats.jsonl").read_bytes().startswith(files[old_run / "stats.jsonl"])
    assert runs.read_config(old_run)["resumed_with"][0]["versions"]["crafter-baselines"] != "0.1.0"


def test_new_release_does_not_exempt_edited_scripts(old_run):
    edited_script = load_script(copy_script("edited/ppo_cnn.py", ("div_(255)", "div_(128)")))
    with pytest.raises(InputError, match="has been edited"):
        edited_script.train_agent(make_args(edited_script, run_dir=old_run, total_timesteps=1280))
    copy_script(old_run / "ppo_cnn.py", ("div_(255)", "div_(128)"), source=ARCHIVE_DIR / "ppo_cnn.py")
    with pytest.raises(InputError, match="has been edited"):
        importlib.import_module("ppo_cnn").train_agent(make_args(ppo_cnn, run_dir=old_run, total_timesteps=1280))


def test_unfinished_old_run_without_its_checkpoint_is_refused(old_run):
    (old_run / "summary.json").unlink()
    (old_run / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match="checkpoint.pt is missing"):
        ppo_cnn.train_agent(make_args(ppo_cnn, run_dir=old_run))
