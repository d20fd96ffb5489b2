"""Reading and recording results, and the report."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import record
import record_unfinished
import report
from conftest import ROOT, make_args, make_episode
from internal import comparison, figures, formats, tables
from internal.intervals import compute_difference_interval, compute_interval, compute_prediction_interval
from internal.results import group_by_experiment, load_results
from internal.results_file import COLUMNS, read_results_file
from scipy import stats

import ppo_cnn
from crafter_ood_env import CrafterEnv, InputError, RecordStats, runs

HEADER = ",".join(COLUMNS)


def write_rows(*lines):
    Path("rows.csv").write_text("\n".join([HEADER, *lines]), encoding="utf-8")
    return Path("rows.csv")


def build_tables(*paths):
    return tables.build_tables(group_by_experiment(load_results(paths)))


def write_log(path, episodes):
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text("\n".join(map(json.dumps, episodes)))


@pytest.fixture(scope="module")
def short_run_dir(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("short") / "run"
    ppo_cnn.train_agent(make_args(ppo_cnn, run_dir=run_dir))
    return run_dir


@pytest.fixture
def make_full_run(short_run_dir):
    """Return a function that copies a short run and relabels it as a full one."""

    def make(path, seed=1, steps=999_424, score=5.0, **config_changes):
        run_dir = Path(shutil.copytree(short_run_dir, path, ignore=shutil.ignore_patterns("*.pt")))
        config = runs.read_config(run_dir)
        flags = config["flags"] | {"total_timesteps": 10**6, "seed": seed}
        runs.write_json(run_dir / "config.json", config | {"experiment": "", "flags": flags} | config_changes)
        summary = runs.read_json(run_dir / "summary.json")
        runs.write_json(run_dir / "summary.json", summary | {"steps": steps, "score": score})
        return run_dir

    return make


def test_only_runs_of_the_same_experiment_are_averaged():
    path = write_rows(
        "ppo_cnn.py,,1,999424,9,5,,,1,cpu,a",
        "ppo_cnn.py,--ood-train 1.0,2,999424,11,7,,,1,cpu,a code=0.2.0",
        "ppo_cnn.py,,2,999424,11,7,,,1,cpu,a",
        "ppo_cnn.py,,3,200000,2,2,,,1,cpu,a",
        "ppo_cnn.py,--gamma 0.5,4,999424,3,3,,,1,cpu,a",
        "ppo_cnn.py,,5,999424,1,1,,,1,cpu,a code=123abc",
        "ppo_sa.py,,1,999424,4,4,,,1,cpu,a",
        "ppo_sa.py,,2,999424,8,4,,,1,cpu,a code=0.2.0",
    )
    text = tables.format_document(build_tables(path))
    assert "| PPO-CNN |  | 10.0 ± 1.0 (n=2) | -2.7 to 22.7 | 10.3 ± 0.6 |" in text
    assert "| PPO-SA |  | 8.0 (n=1) |" in text
    assert "| --ood-train 1 | eval_score | 6.0 ± 1.0 (n=2) [7.3 ± 0.5] | 4.0 (n=1) [8.0 ± 1.2] |" in text
    assert "Not run: PPO-SPCNN; RecPPO-CNN; RecPPO-SPCNN; PPO-CA;" in text and "not run" not in text
    assert "| ppo_cnn.py | (200,000 steps) | 2.0 (n=1) |" in text
    assert "| ppo_cnn.py | (code 123abc) | 1.0 (n=1) |" in text
    assert "| ppo_sa.py | (version 0.1.0) | 4.0 (n=1) |" in text


def test_old_rows_keep_flags_that_have_become_defaults():
    path = write_rows(
        "ppo_tile.py,,1,999424,43,,,,1,cpu,code=0.2.0",
        "ppo_tile.py,--station-bonus 1.5,2,999424,41,,,,1,cpu,code=0.2.0",
        "ppo_tile.py,--station-bonus 1.5,3,999424,50,,,,1,cpu,code=0.4.0",
    )
    text = tables.format_document(build_tables(path))
    assert "| ppo_tile.py | (version 0.2.0) | 43.0 (n=1) |" in text
    assert "| ppo_tile.py | --station-bonus 1.5 (version 0.2.0) | 41.0 (n=1) |" in text
    assert "| PPO-Tile |  | 50.0 (n=1) |" in text


def test_ingredients_have_their_own_table():
    cells = build_tables(write_rows("ppo_tile.py,--recolour-coef 0 --final-episodes 0,1,999424,30,7,,,1,c,code=0.4.0"))
    assert not cells["others"]
    text = formats.format_markdown(tables.build_rows("ingredients", cells["ingredients"]))
    assert "| PPO-Tile | --recolour-coef 0 --final-episodes 0 | 30.0 (n=1) | 7.0 (n=1) |" in text
    assert "| PPO-Tile | --no-memory --eval-every 0 --final-episodes 0 | not run | - |" in text


@pytest.mark.parametrize("seed_count", [2, 3, 10])
def test_interval_covers_the_mean_in_95_percent_of_samples(seed_count):
    samples = np.random.default_rng(seed_count).normal(10, 2, (4000, seed_count))
    coverage = np.mean([low < 10 < high for low, high in map(compute_interval, samples)])
    assert coverage == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize("seed_count", [2, 3, 10])
def test_prediction_interval_covers_another_seed_in_95_percent_of_samples(seed_count):
    samples = np.random.default_rng(seed_count).normal(10, 2, (4000, seed_count + 1))
    lows, highs = np.transpose([compute_prediction_interval(sample) for sample in samples[:, 1:]])
    assert np.mean((lows < samples[:, 0]) & (samples[:, 0] < highs)) == pytest.approx(0.95, abs=0.012)


def test_intervals_by_hand_and_against_scipy():
    assert compute_interval([0, 0, 3]) == pytest.approx((1 - 4.303, 1 + 4.303), abs=1e-3)  # the standard error is 1
    expected = stats.ttest_ind([1, 2, 6], [0, 1, 1, 3], equal_var=False).confidence_interval()
    assert compute_difference_interval([1, 2, 6], [0, 1, 1, 3]) == pytest.approx(tuple(expected))
    assert compute_difference_interval([2, 2], [1, 1]) == (1, 1)


def test_csv_saved_by_a_spreadsheet_reads_the_same():
    expected = list(read_results_file(write_rows("ppo_cnn.py,--gamma 0.5,1,999424,6.5,,,,1,cpu,a")))
    lines = [
        HEADER.replace(",", ";"),
        "ppo_cnn.py; --gamma\xa0 0.5 ;1;999424;6,5;;;;1;cpu;a",
        ";;;;",
        "Total;;1;999424;650",
    ]
    Path("saved.csv").write_text("\ufeff" + "\r\n".join(lines), encoding="utf-8")
    assert list(read_results_file(Path("saved.csv"))) == expected
    with pytest.raises(InputError, match="line 2"):
        list(read_results_file(write_rows("ppo_cnn.py,,1,999424,nan,,,,1,cpu,a")))


@pytest.mark.parametrize("steps", ["999424.0", "9.99424E+05", "999.424", '"999,424"', "999\xa0424"])
def test_steps_in_spreadsheet_formats(steps):
    (result,) = read_results_file(write_rows(f"ppo_cnn.py,,1.0,{steps},6.5,,,,1,cpu,a"))
    assert (result.seed, result.steps, result.budget) == ("1", 999_424, 10**6)


def test_user_text_is_escaped():
    rows = [["=cmd()", "a|b <i> 5% \\input γ -1"]]
    assert formats.format_csv(rows).startswith("'=cmd()")
    assert r"a\|b \<i\> 5% \\input" in formats.format_markdown(rows)
    assert r"5\% \textbackslash{}input $\gamma$ $-$1" in formats.format_latex(rows)


def test_record_keeps_existing_bytes_and_adds_each_run_once(make_full_run):
    existing = f"notes;{HEADER.replace(',', ';')}\r\nétude;ppo_cnn.py;;9;999424;6,5;;;;1;cpu;a".encode("cp1252")
    Path("results.csv").write_bytes(existing)
    make_full_run("runs/large-rollout", steps=917_504, experiment="--num-steps 8192", hardware="=1+1")
    for _ in range(2):
        record.record_runs([Path("runs")], to=Path("results.csv"))
    data = Path("results.csv").read_bytes()
    assert data.startswith(existing + b"\r\n;ppo_cnn.py;--num-steps 8192;1;917504;5,000;")
    assert data.count(b"\r\n") == 3 and b";'=1+1;" in data
    _, result = load_results([Path("results.csv")])
    assert (result.experiment.notes, result.hardware) == ((), "=1+1")
    assert result.curve == runs.read_json(Path("runs/large-rollout/summary.json"))["curve"] != []
    assert len(load_results([Path("results.csv"), Path("runs")])) == 2


def test_unfinished_run_is_recorded_up_to_its_checkpoint_and_the_longest_stays(short_run_dir):
    run_dir = Path(shutil.copytree(short_run_dir, "run"))
    summary = runs.read_json(run_dir / "summary.json")
    (run_dir / "summary.json").unlink()
    with (run_dir / "stats.jsonl").open("a") as file:
        file.write('{"length": ')
    path = Path("unfinished.jsonl")
    record_unfinished.record_unfinished_run(run_dir, to=path)
    entry = json.loads(path.read_text())
    assert (entry["steps"], entry["score_so_far"], entry["curve"]) == (1024, summary["score"], summary["curve"])
    path.write_text(json.dumps(entry | {"steps": 2048}))
    record_unfinished.record_unfinished_run(run_dir, to=path)
    assert json.loads(path.read_text())["steps"] == 2048


def test_concurrent_record_calls_lose_no_row(make_full_run):
    run_dirs = [make_full_run(f"runs/{seed}", seed) for seed in range(6)]
    with ThreadPoolExecutor(12) as executor:
        list(executor.map(lambda run_dir: record.record_runs([run_dir], to=Path("results.csv")), run_dirs * 2))
    assert sorted(row["seed"] for row in csv.DictReader(Path("results.csv").read_text().splitlines())) == list("012345")


def test_recorder_log_layouts():
    episodes = [make_episode(wake_up=1) | {"length": 10**4}] * 100 + [make_episode(eat_cow=1)]
    write_log("logs/flat/0/stats.jsonl", episodes)  # the last episode is past the budget
    for seed in 0, 1:
        write_log(f"logs/dreamerv3/{seed}/env0/stats.jsonl", episodes[:50])
        write_log(f"logs/dreamerv3/{seed}/env1/stats.jsonl", [make_episode() | {"length": 10**4}] * 50)
        write_log(f"logs/short/{seed}/stats.jsonl", episodes[:5] + episodes[-1:] * seed)
    groups = group_by_experiment(load_results([Path("logs")]))
    assert [(key.script, key.notes, len(results)) for key, results in groups.items()] == [
        ("dreamerv3", (), 2),
        ("flat", (), 1),
        ("short", ("50,005 steps",), 2),
    ]
    scores = [results[0].scores["score"] for results in groups.values()]
    assert scores[:2] == pytest.approx([51 ** (1 / 22) - 1, 101 ** (1 / 22) - 1])


def test_report_leads_with_the_comparison_and_replaces_only_its_own_files(make_full_run, capsys):
    for seed in 1, 2, 3:
        make_full_run(f"runs/baseline/{seed}", seed, score=seed)
        make_full_run(f"runs/idea/{seed}", seed, score=seed + 5, experiment="--gamma 0.5")
    (make_full_run("runs/unfinished", seed=4) / "summary.json").unlink()
    text = report.write_report(report.Options((Path("runs"),), labels=("cnn --gamma 0.5=Short horizon",)))
    assert text.splitlines()[4:6] == [
        "| PPO-CNN | 2.0 ± 0.8 (n=3) | -0.5 to 4.5 | baseline |  |",
        "| Short horizon | 7.0 ± 0.8 (n=3) | 4.5 to 9.5 | +5.0 | +2.7 to +7.3 |",  # 5 ± 2.776 * sqrt(2 / 3)
    ]
    assert "not finished: runs/unfinished" in capsys.readouterr().err
    assert [entry["seed"] for entry in json.loads(Path("report/crafter_reward-ppo_cnn.json").read_text())] == list(
        "012"
    )
    assert len(list(Path("report").glob("*.png"))) == len(list(Path("report").glob("*.pdf"))) == 6
    Path("report/notes.md").touch()
    report.write_report(report.Options((write_rows("ppo_cnn.py,,1,999424,9,5,,,1,cpu,a"),)))
    assert not [*Path("report").glob("*curves*"), *Path("report").glob("crafter_reward*")]
    assert Path("report/notes.md").exists()


def test_sweep_figure_marks_the_prediction_interval_of_the_default():
    rows = [f"ppo_cnn.py,,{seed},999424,{score},,,,1,cpu,a" for seed, score in enumerate([10, 12, 11])]
    cells = build_tables(write_rows(*rows, "ppo_cnn.py,--gamma 0.99,1,999424,7,,,,1,cpu,a"))["table3"]
    (axis,) = [axis for axis in figures.plot_sweep(cells).axes if axis.get_xlabel() == "--gamma"]
    (band,) = axis.patches
    assert (band.get_y(), band.get_height()) == pytest.approx((11 - 4.968, 2 * 4.968), abs=1e-3)  # 4.303 * sqrt(4 / 3)
    assert [line.get_xydata().tolist() for line in axis.lines[1:4]] == [[], [[2, 7]], []]
    assert [label.get_text() for label in axis.get_xticklabels()][:3] == ["0.95", "0.97\nnot run", "0.99"]


def test_labels_baseline_and_colours():
    rows = [
        "ppo_lstm.py,--encoder spcnn --gamma 0.5,1,999424,3,,,,1,cpu,code=0.2.0",
        "ppo_cnn.py,--gamma 0.5,1,999424,9,,,,1,cpu,code=0.2.0",
        "my.py,--gamma 0.5,1,999424,1,,,,1,cpu,code=aaa",
        "my.py,--gamma 0.5,1,999424,2,,,,1,cpu,code=bbb",
        "other.py,--gamma 0.5 --note 'a --b',1,999424,2,,,,1,cpu,code=ccc",
    ]
    groups = group_by_experiment(load_results([write_rows(*rows)]))
    methods = comparison.build_methods(groups, list(groups), "lstm-spcnn", [])
    labels = ["RecPPO-SPCNN", "my.py (code aaa)", "my.py (code bbb)", "other.py --note 'a --b'", "PPO-CNN"]
    assert [method.label for method in methods] == labels
    colours = figures.assign_colours(methods)
    assert len(set(colours.values())) == 5
    assert colours[methods[-1].experiment] == figures.AGENT_COLOURS["PPO-CNN"]
    assert comparison.build_methods(groups, list(groups), labels[2], [])[0].label == labels[2]
    with pytest.raises(InputError, match=r"matches 2 methods; use one of: my.py \(code aaa\)"):
        comparison.build_methods(groups, list(groups), "my.py", [])


def test_results_page_is_current():
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert report.TABLES_SECTION.search(page)[0] == tables.format_document(build_tables(report.PROJECT_RESULTS))


def compare_rows(rows, score="score", baseline="cnn", labels=()):
    groups = group_by_experiment(load_results([write_rows(*rows)]))
    selected = [experiment for experiment in groups if experiment.script != "ppo_cnn.py"]
    methods = comparison.build_methods(groups, selected, baseline, labels, score)
    return [[row[0], *row[3:]] for row in comparison.build_comparison(methods, score)[0][1:]]


@pytest.mark.parametrize("baseline", ["cnn", None, "cnn --ood-train 0.88"])
def test_method_is_compared_with_the_baseline_of_its_setting(baseline):
    rows = [
        "ppo_cnn.py,,1,999424,10,6,,,1,cpu,code=0.4.0",
        "ppo_cnn.py,--ood-train 0.88,1,999424,11,9,,,1,cpu,code=0.4.0",
        "my.py,--ood-train 0.88,1,999424,11,9,,,1,cpu,code=aaa",
        "my.py,--no-inventory,1,999424,7,5,,,1,cpu,code=aaa",
        "my.py,--ood-train 1,1,999424,12,7,,,1,cpu,code=aaa",
        "short.py,,1,5000,2,2,,,1,cpu,",
    ]
    assert compare_rows(rows, "eval_score", baseline, ["my.py --no-inventory=Mine"]) == [
        ["PPO-CNN", "baseline", "", ""],
        ["PPO-CNN --ood-train 0.88", "baseline", "", "--ood-train 0.88"],
        ["Mine (--no-inventory)", "", comparison.NO_BASELINE, "--no-inventory"],
        ["my.py --ood-train 0.88", "+0.0", "", "--ood-train 0.88"],
        ["my.py --ood-train 1", "+1.0", "", ""],
        ["short.py (5,000 steps)", "", comparison.NO_BASELINE, "5,000 steps"],
    ]


@pytest.mark.parametrize(("score", "expected"), [("score", "+2.0"), ("eval_score", "")])
def test_evaluation_setting_matters_only_for_evaluation_scores(score, expected):
    rows = ["ppo_cnn.py,,1,999424,10,6,,,1,cpu,code=0.4.0", "my.py,--ood-eval 1,1,999424,12,9,,,1,cpu,code=aaa"]
    assert compare_rows(rows, score)[1][1] == expected


def test_setting_that_is_a_copys_default_is_reported(make_full_run):
    run_dir = make_full_run("run", code_hash="aaa")
    config = runs.read_config(run_dir)
    runs.write_json(run_dir / "config.json", config | {"flags": config["flags"] | {"ood_train": [0.5]}})
    assert load_results([run_dir])[0].flags == "--ood-train 0.5 --image-size 36"


def test_outside_logs_are_counted_once_named_apart_and_cut_aloud(capsys):
    episodes = [make_episode(wake_up=1) | {"length": 10**5}] * 10 + [make_episode() | {"length": 10**5}] * 90
    write_log("logs/ood/ppo/0/stats.jsonl", episodes)
    write_log("logs/plain/ppo/1/stats.jsonl", episodes)
    Path("logs/ood/ppo/7").mkdir()
    Path("logs/ood/ppo/7/stats.jsonl").symlink_to("../0/stats.jsonl")
    Path("logs/ood/loop").symlink_to("..")
    paths = [Path("logs"), Path("logs/ood/ppo/0/stats.jsonl").resolve()]
    for budget, rate, notes in (10**6, 100, ()), (10**7, 10, ("10,000,000 steps",)):
        results = load_results(paths, budget)
        assert [(item.script, item.seed, item.experiment.notes) for item in results] == [
            ("ood/ppo", "0", notes),
            ("plain/ppo", "1", notes),
        ]
        assert results[0].success_rates["wake_up"] == rate
        assert capsys.readouterr().err.count("Cut at 1,000,000 steps, which --budget sets") == 2 * (not notes)


def test_record_stats_refuses_other_settings_and_the_report_shows_its_own():
    env = RecordStats(CrafterEnv(variant_probs=0.88, length=1), "logs/mine/0")
    RecordStats(CrafterEnv(variant_probs=(0.88, 0.04, 0.04, 0.04), length=np.int64(1)), "logs/mine/0")
    with pytest.raises(InputError, match="inventory=True, not False"):
        RecordStats(CrafterEnv(variant_probs=0.88, length=1, inventory=False), "logs/mine/0")
    env.reset()
    env.step(0)
    assert load_results([Path("logs")])[0].experiment == ("mine", "--ood-train 0.88", ("length 1", "1 steps"))


def test_paper_scores_read_the_same_with_spaces_after_commas():
    path = ROOT / "benchmark/paper.csv"
    Path("spaced.csv").write_text(
        "\ufeff" + path.read_text(encoding="utf-8").replace(",", ", ") + "\n", encoding="utf-8"
    )
    scores = tables.read_paper_scores(Path("spaced.csv"))
    assert scores == tables.read_paper_scores(path)
    assert scores["1", "cnn", "", "score"] == (10.3, 0.6)
