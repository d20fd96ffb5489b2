"""Run directories: resuming, extending, evaluating, and refusing bad input."""

import errno
import fcntl
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import imageio.v2 as imageio
import pytest
import torch
from conftest import ROOT, assert_same_training, build_argv, make_args, read_checkpoint, read_files, train_briefly
from internal.results import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_ca
import ppo_cnn
import ppo_sa
import ppo_spcnn
import ppo_tile
from crafter_engine.state import WORLD
from crafter_ood_env import SCORES, InputError, load_policy, runs

BUDGET = 2048


def start_script(*argv, script=ROOT / "ppo_cnn.py", **options):
    command = [sys.executable, script, *argv]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for_file(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def assert_same_run(actual_dir, expected_dir):
    assert_same_training(actual_dir, expected_dir)
    actual, expected = (
        runs.read_json(Path(path, "summary.json")) | {"seconds": 0} for path in (actual_dir, expected_dir)
    )
    assert actual == expected
    logs = [EventAccumulator(str(path)).Reload() for path in (actual_dir, expected_dir)]
    for tag in (
        "losses/value_loss",
        "losses/explained_variance",
        "charts/learning_rate",
        "charts/score",
        "charts/eval_score",
        "success_rates/wake_up",
    ):
        actual, expected = ([(event.step, event.value) for event in log.Scalars(tag)] for log in logs)
        assert actual == expected


def train_cnn(run_dir, **flags):
    return ppo_cnn.train_agent(make_args(ppo_cnn, run_dir=run_dir, **{"total_timesteps": BUDGET} | flags))


def interrupt_at(step, monkeypatch):
    """Raise KeyboardInterrupt after the iteration that ends at `step` is logged, and before it is saved."""
    save = runs.Run.save_checkpoint_if_due

    def save_or_interrupt(run):
        if run.state.step == step:
            monkeypatch.setattr(runs.Run, "save_checkpoint_if_due", save)
            raise KeyboardInterrupt
        save(run)

    monkeypatch.setattr(runs.Run, "save_checkpoint_if_due", save_or_interrupt)
    return pytest.raises(KeyboardInterrupt)


@pytest.fixture(scope="module")
def finished_run_dir(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished") / "run"
    train_cnn(run_dir)
    return run_dir


@pytest.fixture
def run_dir(finished_run_dir, tmp_path):
    return shutil.copytree(finished_run_dir, tmp_path / "mon essai é")


@pytest.mark.usefixtures("shorten_evaluations")
def test_resumed_run_equals_an_uninterrupted_one(script, monkeypatch):
    flags = {"total_timesteps": 768, "checkpoint_every": 512, "abundance_train": "hard4"}  # for short episodes
    with interrupt_at(768, monkeypatch):
        script.train_agent(make_args(script, run_dir="resumed", **flags))
    start_time = time.monotonic()
    script.train_agent(make_args(script, run_dir="uninterrupted", **flags))
    time.sleep(max(0, start_time + 1 - time.monotonic()))  # TensorBoard orders its files by the second
    script.train_agent(make_args(script, run_dir="resumed", **flags))
    assert_same_run("resumed", "uninterrupted")


@pytest.mark.extended
def test_resume_after_sigterm_and_after_sigkill_during_a_save(finished_run_dir, tmp_path):
    argv = build_argv(run_dir="run", total_timesteps=BUDGET, checkpoint_every=256)
    process = start_script(*argv)
    wait_for_file(tmp_path / "run/checkpoint.pt", process)
    process.terminate()
    _, error = process.communicate(timeout=20)
    assert re.search("Stopped. To resume .*ppo_cnn.py .*--run-dir run", error)
    assert process.returncode == 130 and "Traceback" not in error
    # This process kills itself after writing the temporary file, before the rename.
    code = f"""import os, pathlib, runpy
replace = pathlib.Path.replace
pathlib.Path.replace = lambda path, new: os.kill(os.getpid(), 9) if new.suffix == ".pt" else replace(path, new)
runpy.run_path({str(ROOT / "ppo_cnn.py")!r}, run_name="__main__")"""
    assert start_script(code, *argv, script="-c").wait() == -signal.SIGKILL
    assert (tmp_path / "run/.checkpoint.pt.tmp").exists()
    time.sleep(1)
    train_cnn("run")
    assert_same_run("run", finished_run_dir)


def test_finished_run_reprints_and_a_larger_budget_extends_it(finished_run_dir, tmp_path, capsys):
    summary = train_cnn("run", total_timesteps=1100)
    files = read_files(tmp_path)
    assert summary["steps"] == 1024
    assert train_cnn("run", total_timesteps=1100) == summary
    assert read_files(tmp_path) == files
    time.sleep(1)
    train_cnn("run")
    assert "Extending run from 1,100 to 2,048 steps" in capsys.readouterr().out
    assert_same_run("run", finished_run_dir)


def test_interrupted_extension_keeps_the_finished_result_and_policy(run_dir, monkeypatch, run_main, capsys):
    summary = runs.read_json(run_dir / "summary.json")
    weights = read_checkpoint(run_dir)["agent"]
    with interrupt_at(BUDGET + 512, monkeypatch):
        train_cnn(run_dir, total_timesteps=BUDGET + 512)
    assert read_checkpoint(run_dir)["state"]["step"] > BUDGET
    assert [result.scores["score"] for result in load_results([run_dir])] == [summary["score"]]
    assert train_cnn(run_dir) == summary
    torch.testing.assert_close(load_policy(run_dir, "cpu").agent.state_dict(), weights, atol=0, rtol=0)
    run_main(ppo_cnn, "--evaluate", run_dir, "--device", "cpu")
    assert re.search(rf"step 2,048.*final_score +{summary['final_score']:.2f}", capsys.readouterr().out, re.DOTALL)
    train_cnn(run_dir, total_timesteps=BUDGET + 512)
    assert [result.steps for result in load_results([run_dir])] == [BUDGET, BUDGET + 512]
    assert [load_policy(run_dir, "cpu", budget).step for budget in (BUDGET, None)] == [BUDGET, BUDGET + 512]


@pytest.mark.parametrize(("anneal_lr", "experiment_count"), [(True, 2), (False, 1)])
def test_extension_is_a_separate_experiment_if_it_changes_the_schedule(anneal_lr, experiment_count, tmp_path):
    for budget in 256, 512:
        train_briefly(ppo_cnn, "extended", total_timesteps=budget, anneal_lr=anneal_lr)
    train_briefly(ppo_cnn, "uninterrupted", total_timesteps=512, anneal_lr=anneal_lr, seed=2)
    assert len({result.experiment for result in load_results([tmp_path]) if result.steps == 512}) == experiment_count


def test_deleted_checkpoint_is_refused_and_a_run_with_no_save_restarts(finished_run_dir, monkeypatch):
    with interrupt_at(512, monkeypatch):
        train_cnn("saved")
    Path("saved/checkpoint.pt").unlink()
    files = read_files("saved")
    with pytest.raises(InputError, match="checkpoint.pt is missing"):
        train_cnn("saved")
    assert read_files("saved") == files
    with interrupt_at(1024, monkeypatch):
        train_cnn("unsaved", checkpoint_every=1024)
    assert Path("unsaved/stats.jsonl").stat().st_size
    train_cnn("unsaved")
    assert_same_training("unsaved", finished_run_dir)


@pytest.mark.usefixtures("shorten_evaluations")
def test_evaluation_and_video_do_not_affect_training(finished_run_dir):
    summary = train_cnn("no evaluation", eval_every=0, final_episodes=0)
    assert [summary[name] is None for name in SCORES] == [False, True, True, True]
    assert_same_training("no evaluation", finished_run_dir)
    train_cnn("video", eval_every=1280, final_episodes=0, capture_video=True)
    assert_same_training("video", finished_run_dir)
    names = sorted(path.name for path in Path("video/videos").iterdir())
    assert names == ["step-1280-eval.mp4", "step-2048-eval.mp4", "step-2048-train.mp4"]
    with imageio.get_reader(Path("video/videos", names[0])) as video:
        assert video.get_data(20).shape == (576, 576, 3)


def test_seeds_share_no_worlds(tmp_path):
    for seed in 1, 2:
        ppo_cnn.train_agent(make_args(ppo_cnn, seed=seed, total_timesteps=256, final_episodes=0))
    worlds = [read_checkpoint(path)["envs"].numpy().view(WORLD) for path in tmp_path.glob("runs/ppo_cnn-seed*")]
    assert len({*worlds[0]["seed"], *worlds[1]["seed"]}) == 8


def test_config_records_the_origin(finished_run_dir):
    config = runs.read_config(finished_run_dir)
    assert (config["format"], config["flags"].keys()) == (1, vars(ppo_cnn.Args()).keys())
    assert config["versions"]["torch"] == torch.__version__
    assert (finished_run_dir / "ppo_cnn.py").read_bytes() == (ROOT / "ppo_cnn.py").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seed": 2, "ood_train": (0.5,)}, "--seed 1, not --seed 2; --ood-train 1, not --ood-train 0.5"),
        ({"inventory": False}, "--inventory, not --no-inventory"),
        ({"total_timesteps": 1024}, "--total-timesteps 2048, not --total-timesteps 1024"),
    ],
)
def test_different_experiment_is_refused(run_dir, flags, message):
    files = read_files(run_dir)
    with pytest.raises(InputError, match=message):
        train_cnn(run_dir, **flags)
    assert read_files(run_dir) == files


def test_finished_run_accepts_equivalent_flag_values(run_dir):
    summary = train_cnn(run_dir, ood_train=(1, 0, 0, 0), checkpoint_every=7, cuda_graphs=True)
    assert summary == runs.read_json(run_dir / "summary.json")


def test_other_scripts_locked_runs_and_unrelated_directories_are_refused(run_dir, tmp_path):
    with pytest.raises(InputError, match="made by ppo_cnn.py, not ppo_sa.py"):
        train_briefly(ppo_sa, run_dir)
    with filelock.FileLock(run_dir / ".lock"), pytest.raises(InputError, match=r"in use.*\.lock.*delete it"):
        train_cnn(run_dir)
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/config.json").write_text('{"font": "serif"}')
    with pytest.raises(InputError, match="not a run directory"):
        train_cnn("thesis")
    assert [path.name for path in (tmp_path / "thesis").iterdir()] == ["config.json"]


def test_lock_failure_names_the_lock_file(monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    with pytest.raises(InputError, match=r"cannot lock run/\.lock.*supports flock"):
        train_cnn("run")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.pt", lambda data: data[:5000]),
        ("checkpoint.pt", lambda data: data[:99_999] + b"oops" + data[100_003:]),
        ("ppo_cnn.py", lambda data: data[:300]),
        ("ppo_cnn.py", lambda data: data[: data.index(b"def prepare(")]),
        ("config.json", lambda data: data.replace(b'"experiment"', b'"other"')),
        ("config.json", lambda data: data.replace(b'"seed": 1', b'"seed": null')),
    ],
)
def test_damaged_file_is_named_and_nothing_is_modified(run_dir, name, damage):
    (run_dir / name).write_bytes(damage((run_dir / name).read_bytes()))
    files = read_files(run_dir)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        train_cnn(run_dir, total_timesteps=8192)
    assert read_files(run_dir) == files


@pytest.mark.parametrize("change", [{"seconds": None}, {"score": "1"}, {"success_rates": {"wake_up": 1}}])
def test_damaged_summary_is_named(run_dir, change):
    runs.write_json(run_dir / "summary.json", runs.read_json(run_dir / "summary.json") | change)
    for read in lambda: train_cnn(run_dir), lambda: load_results([run_dir]):
        with pytest.raises(InputError, match="summary.json is damaged"):
            read()


@pytest.mark.extended
def test_full_disk_keeps_the_last_checkpoint(run_dir):
    (run_dir / "summary.json").unlink()
    checkpoint = (run_dir / "checkpoint.pt").read_bytes()
    limit = resource.RLIMIT_FSIZE, (len(checkpoint) // 2,) * 2
    argv = build_argv(run_dir=str(run_dir), total_timesteps=8192)
    process = start_script(*argv, preexec_fn=lambda: resource.setrlimit(*limit))
    _, error = process.communicate()
    assert re.search(r"error: .*File too large.*checkpoint.pt", error)
    assert process.returncode == 1 and "Traceback" not in error
    assert (run_dir / "checkpoint.pt").read_bytes() == checkpoint


def test_non_finite_loss_keeps_the_last_checkpoint(run_dir, monkeypatch):
    checkpoint = (run_dir / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(torch.nn.functional, "mse_loss", lambda values, _: values.mean() * torch.nan)
    with pytest.raises(InputError, match="not finite at step 2,304"):
        train_cnn(run_dir, total_timesteps=8192, checkpoint_every=1)
    assert (run_dir / "checkpoint.pt").read_bytes() == checkpoint


def test_evaluate_needs_no_network_flags_and_only_adds_files(run_dir, run_main, capsys, request):
    files = read_files(run_dir)
    summary = runs.read_json(run_dir / "summary.json")
    run_main(ppo_cnn, "--evaluate", run_dir, "--device", "cpu")
    assert re.search(rf"final_eval_score +{summary['final_eval_score']:.2f}", capsys.readouterr().out)
    (path,) = run_dir.glob("evaluations/*.json")
    assert runs.read_json(path)["final_eval_score"] == summary["final_eval_score"]
    request.getfixturevalue("shorten_evaluations")
    setting = "--abundance-eval", "easy4", "--ood-eval", 0.5
    run_main(ppo_cnn, "--evaluate", run_dir, *setting, "--final-episodes", 3, "--capture-video")
    (video_path,) = set(run_dir.glob("evaluations/*.json")) - {path}
    assert len(list(run_dir.glob(f"videos/{video_path.stem}/*.mp4"))) == 2
    assert "(3 episodes)" in capsys.readouterr().out
    assert read_files(run_dir) == files | read_files(run_dir / "videos") | read_files(run_dir / "evaluations")
    with pytest.raises(SystemExit, match="--image-size 36, not --image-size 64"):
        run_main(ppo_cnn, "--evaluate", run_dir, "--image-size", 64)


def test_init_from_loads_the_weights_and_groups_seeds_by_source(tmp_path):
    for seed in 1, 2:
        train_briefly(ppo_cnn, f"source/{seed}", seed=seed, total_timesteps=256)
        flags = {"seed": seed + 10, "total_timesteps": 256, "ood_train": (0.5,), "learning_rate": 1e-12}
        train_briefly(ppo_cnn, f"tuned/{seed}", init_from=f"source/{seed}", **flags)
        torch.testing.assert_close(
            read_checkpoint(f"tuned/{seed}")["agent"], read_checkpoint(f"source/{seed}")["agent"]
        )
    (experiment,) = {result.experiment for result in load_results([tmp_path / "tuned"])}
    assert re.search(r"--init-from 'ppo_cnn.py --num-envs 4 .* \(256 steps\)'", experiment.flags)
    with pytest.raises(InputError, match="do not fit this network: size mismatch"):
        train_briefly(ppo_cnn, "refused", init_from="source/1", image_size=64)
    assert not Path("refused").exists()
    shutil.rmtree("source")
    assert train_briefly(ppo_cnn, "tuned/2", init_from="source/2", **flags | {"total_timesteps": 512})["steps"] == 512


@pytest.mark.extended
def test_track_is_neutral_and_resumes_the_same_wandb_run(finished_run_dir, monkeypatch, tmp_path, capsys):
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with interrupt_at(1024, monkeypatch):
        train_cnn("run", track=True)
    assert "Traceback" not in capsys.readouterr().err
    train_cnn("run", track=True)
    assert_same_training("run", finished_run_dir)
    assert runs.read_config(Path("run"))["experiment"] == runs.read_config(finished_run_dir)["experiment"]
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {path.stem for path in logs} == {f"run-{Path('run/wandb_id.txt').read_text()}"}
    assert any(b"losses/value_loss" in path.read_bytes() for path in logs)


@pytest.mark.parametrize(
    ("script", "argv", "message"),
    [
        (ppo_cnn, "--ood-train 88", "--ood-train .* did you mean 0.88"),
        (ppo_cnn, "--ood-eval -0.5", "--ood-eval takes probabilities between 0 and 1"),
        (ppo_cnn, "--ood-train nan", "between 0 and 1"),
        (ppo_cnn, "--ood-train 0.5 0.5 0.5 0.5", "sum to 2"),
        (ppo_cnn, "--minibatch-size 100", "divide one rollout"),
        (ppo_cnn, "--total-timesteps 1e3", "1000 is less than one rollout"),
        (ppo_cnn, "--total-timesteps 1_000", "1000 is less than one rollout"),
        (ppo_cnn, "--image-size 30", "at least 36"),
        (ppo_cnn, "--device cuda:99", "not available"),
        (ppo_cnn, "--num-steps 1000000000 --total-timesteps 1e12", "GB of memory"),
        (ppo_cnn, "--num-envs 0", "--num-envs must be between 1"),
        (ppo_cnn, "--gamma 95", "--gamma must be between 0 and 1"),
        (ppo_cnn, "--learning-rate nan", "--learning-rate"),
        (ppo_cnn, "--learning-rate 0", "--learning-rate must be greater than 0"),
        (ppo_cnn, "--max-grad-norm 0", "--max-grad-norm must be greater than 0"),
        (ppo_cnn, "--abundance-eval easy", "easy2"),
        (ppo_cnn, "--texture-dir nowhere", "tree1.png is missing"),
        (ppo_cnn, "--evaluate nowhere", "not a run directory"),
        (ppo_cnn, "--init-from nowhere", "not a run directory"),
        (ppo_spcnn, "--conv-channels 100000", "--conv-channels must be between 1 and 1,024"),
        (ppo_spcnn, "--conv-channels 1024 --image-size 512 --num-steps 4", "--conv-channels needs .* GB"),
        (ppo_ca, "--num-slots 1000000", "--num-slots must be between 1 and 1,024"),
        (ppo_ca, "--num-heads 0", "--num-heads must divide"),
        (ppo_sa, "--num-layers 100000", "--num-layers must be between 1 and 64"),
        (ppo_tile, "--replay-size 1000000", "--replay-size must be between 0 and 4,096"),
    ],
)
def test_invalid_flag_gives_one_line_and_writes_nothing(script, argv, message, tmp_path, run_main, capsys):
    with pytest.raises(SystemExit, match=message) as stop:
        run_main(script, *argv.split())
    assert "\n" not in stop.value.code
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.extended
def test_copy_runs_from_another_directory(tmp_path):
    copy = shutil.copy(ROOT / "ppo_cnn.py", tmp_path / "my idea.py")
    output, _ = start_script(*build_argv(), script=copy).communicate()
    (run_dir,) = tmp_path.glob("runs/my idea-seed1-*")
    assert f"{json.loads((run_dir / 'summary.json').read_text())['score']:.2f}   all training episodes" in output
