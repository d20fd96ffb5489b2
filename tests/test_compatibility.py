"""Run directories that earlier releases saved, from tests/data, against this release."""

import re
import shutil
import tarfile
from pathlib import Path

import attention
import confirm
import launch
import pytest
import report
from conftest import (
    NO_EVALUATION_FLAGS,
    ROOT,
    SMALL_TRUNK_FLAGS,
    assert_same_training,
    build_argv,
    copy_script,
    make_args,
    read_files,
    train_briefly,
)
from internal.experiments import load_script, read_definition

import crafter_ood_env as ood
import ppo_ca
import ppo_cnn
import ppo_tile
from crafter_ood_env import SCORES, InputError, load_policy, runs
from crafter_runs.importing import LocalImports

ARCHIVED_RUNS = {  # the script, and the flags that it was given in addition to build_argv's
    "0.1.0": (ppo_cnn, {}),
    "0.4.0": (ppo_ca, SMALL_TRUNK_FLAGS | {"patch_size": 4, "patch_stride": 4}),
}


def extract_run(version):
    with tarfile.open(ROOT / "tests/data" / version / "run.tar.xz") as archive:
        archive.extractall(filter="data")
    return Path("run").resolve()


@pytest.fixture
def old_run():
    return extract_run("0.1.0")


@pytest.mark.parametrize("version", ARCHIVED_RUNS)
def test_archived_run_is_reported_evaluated_loaded_and_extended(version, run_main, capsys, monkeypatch):
    monkeypatch.setattr(report.Figure, "savefig", lambda _, path: path.touch())  # test_report.py renders them
    script, flags = ARCHIVED_RUNS[version]
    run_dir = extract_run(version)
    summary = runs.read_json(run_dir / "summary.json")
    files = read_files(run_dir)
    run_main(script, *build_argv(**flags), f"--run_dir={run_dir}")
    assert ood.score_table(summary) in capsys.readouterr().out
    assert f"| {summary['score']:.1f} (n=1) |" in report.write_report(report.Options((run_dir,)))
    assert Path("report/learning_curves.png").exists()
    policy = load_policy(run_dir, "cpu")
    frames, _ = ood.CrafterVectorEnv(2, image_size=36).reset(seed=0)
    assert (policy.step, policy.select_actions(frames, [True, True]).shape) == (1024, (2,))
    assert read_files(run_dir) == files
    run_main(script, "--evaluate", run_dir, "--device", "cpu")
    assert re.search(rf"final_score +{summary['final_score']:.2f} .*\(2 episodes\)", capsys.readouterr().out)
    run_main(script, *build_argv(**flags, run_dir=str(run_dir), total_timesteps=1536))
    extended = runs.read_json(run_dir / "summary.json")
    assert (extended["steps"], extended["eval_episodes"]) == (1536, summary["eval_episodes"] + 2)
    assert (run_dir / "stats.jsonl").read_bytes().startswith(files[run_dir / "stats.jsonl"])
    assert runs.read_config(run_dir)["resumed_with"][0]["versions"]["crafter-baselines"] != version


def test_unfinished_archived_run_resumes_and_works_with_the_tools(run_main, request):
    script, flags = ARCHIVED_RUNS["0.4.0"]
    run_dir = extract_run("0.4.0")
    expected = runs.read_json(run_dir / "summary.json")
    (run_dir / "summary.json").unlink()
    run_main(script, *build_argv(**flags, run_dir=str(run_dir)))
    assert runs.read_json(run_dir / "summary.json") | {"seconds": 0} == expected | {"seconds": 0}
    request.getfixturevalue("shorten_evaluations")
    assert (attention.draw_attention(attention.Options(run_dir, columns=1)) / "episode.png").exists()


def test_ppo_cnn_reproduces_release_0_1_0(old_run):
    old_script = load_script(old_run / "ppo_cnn.py")
    flags = {"anneal_lr": True, "final_episodes": 1}
    expected = old_script.train(make_args(old_script, run_dir="old", **NO_EVALUATION_FLAGS | flags))
    actual = train_briefly(ppo_cnn, "new", **flags)
    assert_same_training("new", "old")
    assert [actual[name] for name in SCORES] == [expected[name] for name in SCORES]


def test_table_script_resumes_an_old_run_with_flags_that_it_has(old_run):
    options = launch.Options(seeds=(1, 2), dry_run=True, slurm=True)
    shutil.copytree(old_run, "runs/ppo_cnn/seed1")
    jobs = launch.plan_jobs(read_definition("compare"), options, [])
    assert ["--cuda-graphs" in job.argv for job in jobs] == [False, True]


@pytest.mark.parametrize("version", ARCHIVED_RUNS)
def test_users_copy_of_a_released_script_trains_and_works_with_the_tools(version, run_main):
    script, flags = ARCHIVED_RUNS[version]
    path = copy_script("my_ppo.py", ("eps=1e-5", "eps=1e-6"), source=extract_run(version) / script.SCRIPT.name)
    argv = build_argv(**flags | NO_EVALUATION_FLAGS, run_dir="mine", total_timesteps=256)
    run_main(load_script(path), *argv)
    (job,) = launch.plan_jobs(read_definition("compare"), launch.Options((1,), (str(path),), dry_run=True), [])
    assert job.run_dir == Path("runs/my_ppo/seed1")
    with pytest.raises(InputError, match="give its path with --script"):
        confirm.confirm_score(Path("mine"))
    assert "default Crafter (1 episodes)" in confirm.confirm_score(Path("mine"), episodes=1, script=path)


def test_only_a_release_is_executed_unasked(old_run, run_main):
    argv = build_argv(run_dir=str(old_run), total_timesteps=1280)
    with pytest.raises(SystemExit, match="has been edited"):
        run_main(load_script(copy_script("edited/ppo_cnn.py", ("div_(255)", "div_(128)"))), *argv)
    with pytest.raises(InputError, match="made by release 0.1.0 .* the run's own copy"):
        train_briefly(ppo_cnn, old_run)
    with pytest.raises(SystemExit, match="made by ppo_cnn.py, not ppo_tile.py"):
        run_main(ppo_tile, "--evaluate", old_run)
    copy = old_run / "ppo_cnn.py"
    copy_script(copy, ("import math\n", "import math\nopen('executed', 'w')\n"), source=copy)
    for arguments in argv, ["--evaluate", old_run]:
        with pytest.raises(SystemExit, match="has been edited"):
            run_main(ppo_cnn, *arguments)
    assert not Path("executed").exists()


def test_release_loads_no_module_of_its_run_directory():
    train_briefly(ppo_cnn, "run", total_timesteps=256)
    Path("run/numpy.py").write_text("raise SystemExit")
    imports = LocalImports(Path("run/ppo_cnn.py"), ["numpy.py"])
    assert (imports.find_spec("numpy"), imports.search_path) == (None, [])


def test_unfinished_old_run_without_its_checkpoint_is_refused(old_run, run_main):
    (old_run / "summary.json").unlink()
    (old_run / "checkpoint.pt").unlink()
    with pytest.raises(SystemExit, match="checkpoint.pt is missing"):
        run_main(ppo_cnn, *build_argv(run_dir=str(old_run)))


def test_names_that_stored_scripts_call_exist():
    section = (ROOT / "docs/development.md").read_text(encoding="utf-8").partition("## Format 1")[2]
    rows = re.findall(r"^\| `(ood|runs|kernels|Run)` \| (.*) \|$", section, re.MULTILINE)
    owners = {"ood": ood, "runs": runs, "kernels": ood.kernels, "Run": runs.Run}
    listed = {(owner, name) for owner, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert [pair for pair in listed if not hasattr(owners[pair[0]], pair[1])] == []
    text = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("ppo_*.py"))
    assert set(re.findall(r"\b(ood|runs|kernels)\.(\w+)", text)) <= listed
