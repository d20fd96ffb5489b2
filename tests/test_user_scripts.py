"""Users' edited copies of a script: code hashes, extra checkpoint objects and custom flags."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same_training, copy_script, read_files, train_briefly
from internal.results import load_results
from test_settings import save_textures

import ppo_ca
import ppo_cnn
import ppo_tile
from crafter_ood_env import InputError, load_policy, runs
from crafter_runs.hashing import hash_code
from crafter_runs.importing import import_script

WIDER = "width = 512", "width = 64"
LOCAL_IMPORT = [("import math\n", "import math\nfrom layers import sizes\n"), ("width = 512", "width = sizes.WIDTH")]


def make_user_script(*replacements, path="my_ppo.py"):
    return import_script(copy_script(path, *replacements))


def write_local_modules(width):
    Path("layers").mkdir(exist_ok=True)
    Path("layers/sizes.py").write_text("from .base import WIDTH\n")
    Path("layers/base.py").write_text(f"WIDTH = {width}\n")


def list_experiments(path="."):
    return [result.experiment for result in load_results([Path(path)])]


def test_code_hash_ignores_comments_docstrings_and_line_endings():
    path = copy_script("ppo_cnn.py", ('"""discount factor"""', '"""gamma"""  # note'), ("# channels-last", ""))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert hash_code(path) == hash_code(ppo_cnn.SCRIPT)
    assert hash_code(copy_script("ppo_cnn.py", ('"SameStep"', '""'))) != hash_code(ppo_cnn.SCRIPT)


@pytest.mark.parametrize("name", ["my_ppo.py", "ppo_cnn.py"])
def test_runs_of_different_code_are_different_experiments(name):
    train_briefly(make_user_script(path=name), "runs/1", total_timesteps=256)
    train_briefly(make_user_script(WIDER, path=name), "runs/2", total_timesteps=256, seed=2)
    first, second = list_experiments()
    assert first != second
    assert second.notes[0] == f"code {hash_code(Path(name))}"


def test_local_imports_are_hashed_copied_and_loaded_with_the_policy():
    for width in 8, 128:
        write_local_modules(width)
        train_briefly(make_user_script(*LOCAL_IMPORT), f"runs/{width}", total_timesteps=256)
    assert len(set(list_experiments())) == 2
    with pytest.raises(InputError, match="has been edited"):
        train_briefly(make_user_script(*LOCAL_IMPORT), "runs/8", total_timesteps=512)
    shutil.rmtree("layers")
    assert [load_policy(f"runs/{width}", "cpu").agent.actor.in_features for width in (8, 128)] == [8, 128]


def test_changed_textures_are_a_different_experiment(tmp_path):
    directory = save_textures(tmp_path / "textures")
    train_briefly(ppo_cnn, "runs/1", total_timesteps=256, texture_dir="textures")
    shutil.copy(directory / "cow1.png", directory / "cow2.png")
    train_briefly(ppo_cnn, "runs/2", total_timesteps=256, texture_dir="textures", seed=2)
    assert len(set(list_experiments())) == 2
    with pytest.raises(InputError, match="files in --texture-dir .* have changed"):
        train_briefly(ppo_cnn, "runs/1", total_timesteps=512, texture_dir="textures")


@pytest.mark.parametrize("edit", [("div_(255)", "div_(25)"), WIDER])
def test_evaluate_with_edited_code_is_refused_with_a_working_command(edit, run_main, capsys):
    train_briefly(make_user_script(), "run", total_timesteps=256)
    with pytest.raises(SystemExit, match="has been edited") as stop:
        run_main(make_user_script(edit), "--evaluate", "run", "--final-episodes", 1)
    _, path, *argv = stop.value.code.rpartition(": ")[2].split()
    run_main(import_script(Path(path).resolve()), *argv)
    assert "(1 episodes)" in capsys.readouterr().out


EXTRA_NETWORK = [
    (
        "    checkpoint_objects = {",
        "    head = nn.Linear(3, 1)\n    extra = torch.optim.Adam(head.parameters())\n    checkpoint_objects = {",
    ),
    (
        "            del rollout",
        "            head(torch.ones(3)).backward()\n            extra.step()\n            del rollout",
    ),
]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("", r"\(Adam\) has stepped but is not in checkpoint_objects"),
        ('"head": head,', "has stepped but is not in checkpoint_objects"),
        ('"extra": extra,', r"2 parameter\(s\) outside checkpoint_objects, the first with shape \(1, 3\)"),
    ],
)
def test_training_outside_the_checkpoint_stops_the_first_save(entries, message):
    script = make_user_script(*EXTRA_NETWORK, ('"agent": agent,', f'"agent": agent, {entries}'))
    with pytest.raises(InputError, match=message):
        train_briefly(script, "run")
    assert not Path("run/checkpoint.pt").exists()
    script = make_user_script(*EXTRA_NETWORK, ('"agent": agent,', '"agent": agent, "head": head, "extra": extra,'))
    assert train_briefly(script, "run", total_timesteps=256)["steps"] == 256  # the corrected script restarts it


@pytest.mark.parametrize("value", ["torch.zeros(1).numpy()", "Path('a')", "staticmethod(lambda: 0)"])
def test_unloadable_state_field_is_named_at_the_first_save(value):
    script = make_user_script(
        ("    checkpoint_objects = {", f"    state.counts = {value}\n    checkpoint_objects = {{")
    )
    with pytest.raises(InputError, match="State.counts could not be loaded"):
        train_briefly(script, "run")


CUSTOM_TYPES = """import enum
class Mode(enum.Enum):
    FAST = 1
    SLOW = 2
@dataclass(frozen=True)
class Bonus:
    coef: float = 1.0
    enabled: bool = True
    verbose: runs.Neutral[bool] = False
@dataclass
class Args:
    num_extra_layers: int = 0
    layer_index: int = -1
    target_kl: float = math.inf
    data_dir: Path | None = None
    files: tuple[Path, ...] = ()
    sizes: list[int] | None = None
    mode: Mode = Mode.FAST
    bonus: Bonus = Bonus()
    log_every: runs.Neutral[int] = 10
"""


def test_custom_flags_round_trip_and_neutral_ones_may_change(run_main):
    script = make_user_script(("@dataclass\nclass Args:\n", CUSTOM_TYPES))
    flags = {"data_dir": Path("a b"), "files": (Path("c"),), "sizes": [1, 2], "mode": script.Mode.SLOW}
    flags |= {"bonus": script.Bonus(-0.5, False), "layer_index": -2, "total_timesteps": 256}
    summary = train_briefly(script, "run", log_every=3, **flags)
    expected = (
        "--layer-index -2 --data-dir 'a b' --files c --sizes 1 2 --mode SLOW --bonus.coef -0.5 --bonus.no-enabled"
    )
    assert runs.read_config(Path("run"))["experiment"].startswith(f"{expected} --num-envs")
    saved = runs.saved_args(Path("run"), script.SCRIPT, script.Args)
    assert {key: getattr(saved, key) for key in flags} == flags
    assert saved.target_kl == float("inf")
    assert train_briefly(script, "run", **flags | {"bonus": script.Bonus(-0.5, False, True)}) == summary
    files = read_files("run")
    with pytest.raises(InputError, match=re.escape("--bonus.coef -0.5, not --bonus.coef 2")):
        train_briefly(script, "run", **flags | {"bonus": script.Bonus(2.0, False)})
    assert read_files("run") == files
    run_main(script, "--evaluate", "run", "--final-episodes", 1, "--log-every", 5)
    assert len(list(Path("run/evaluations").iterdir())) == 1


@pytest.mark.parametrize(
    "edit",
    [
        ("nn.ReLU(inplace=True),\n        ).to", "nn.BatchNorm2d(64),\n        ).to"),
        (
            "init_layer(nn.Linear(self.encoder.width, 1), gain=1.0)",
            "nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, 1))",
        ),
    ],
    ids=["2d", "1d"],
)
def test_batch_norm_changes_only_in_updates(edit):
    script = make_user_script(edit)
    train_briefly(script, "evaluated", total_timesteps=512, eval_every=256, eval_episodes=1)
    train_briefly(script, "unevaluated", total_timesteps=512)
    assert_same_training("evaluated", "unevaluated")
    policy = load_policy("evaluated", "cpu")
    policy.select_actions(np.zeros((1, 36, 36, 3), np.uint8), [True])
    counts = [value for key, value in policy.agent.state_dict().items() if key.endswith("num_batches_tracked")]
    assert counts == [4]  # the minibatches


@pytest.mark.parametrize(
    ("anchor", "definition", "name"),
    [
        ("    obs, _ = envs.reset(seed=args", "    target = nn.Linear(2, 2)\n", "target"),
        ("        policy = make_policy", "        target = nn.Linear(2, 2)\n", "target"),
        ("def train_agent", "HOLDER = {'networks': [nn.Linear(2, 2)]}\n", "HOLDER['networks'][0]"),
        ("    obs, _ = envs.reset(seed=args", "    agent.hidden = [nn.Linear(2, 2)]\n", "agent.hidden[0]"),
    ],
)
def test_module_that_changes_outside_the_checkpoint_is_named(anchor, definition, name):
    update = (
        "            del rollout",
        f"            {name}.bias.data.lerp_(agent.actor.bias.data[:2], 0.5)\n            del rollout",
    )
    with pytest.raises(
        InputError, match=re.escape(f"{name}.bias changes in training but is not in checkpoint_objects")
    ):
        train_briefly(make_user_script((anchor, definition + anchor), update), "run")
    assert not Path("run/checkpoint.pt").exists()
    assert train_briefly(make_user_script((anchor, definition + anchor)), "run", total_timesteps=256)  # it is constant


def test_vector_wrapper_trains_evaluates_and_resumes_exactly():
    script = make_user_script(
        ("    return ood.CrafterVectorEnv(", "    envs = ood.CrafterVectorEnv("),
        ("held_out=held_out,\n    )\n", "held_out=held_out,\n    )\n    return WRAP(envs)\n"),
        ("SCRIPT =", "WRAP = lambda envs: vector.NormalizeReward(vector.RecordEpisodeStatistics(envs))\nSCRIPT ="),
        ("import tyro\n", "import tyro\nfrom gymnasium.wrappers import vector\n"),
    )
    train_briefly(script, "resumed", total_timesteps=512, final_episodes=1)
    for run_dir in "resumed", "uninterrupted":
        assert train_briefly(script, run_dir, total_timesteps=768, final_episodes=1)["final_episodes"] == 1
    assert_same_training("resumed", "uninterrupted")


def test_run_keeps_its_textures(tmp_path, run_main):
    directory = save_textures(tmp_path / "textures")
    summary = train_briefly(ppo_cnn, "run", total_timesteps=256, texture_dir="textures", final_episodes=1)
    expected = read_files(directory)
    directory.rename("moved")
    for index, name in enumerate(["textures", "moved"]):
        assert train_briefly(ppo_cnn, "run", total_timesteps=512 + 256 * index, texture_dir=name, final_episodes=1)
    save_textures(directory).joinpath("cow1.png").write_bytes(b"")
    run_main(ppo_cnn, "--evaluate", "run", "--total-timesteps", 256, "--device", "cpu")
    (path,) = Path("run/evaluations").iterdir()
    assert runs.read_json(path)["final_eval_score"] == summary["final_eval_score"]
    assert sorted(read_files("run/textures").values()) == sorted(expected.values())
    Path("run/textures/cow1.png").write_bytes(b"")
    with pytest.raises(SystemExit, match="have changed"):
        run_main(ppo_cnn, "--evaluate", "run")


@pytest.mark.parametrize(
    ("script", "refused_flags", "accepted_flags", "message"),
    [
        (ppo_ca, {"num_heads": 4}, {"gamma": 0.5}, "--num-heads 8, not --num-heads 4"),
        (ppo_ca, {"slot_competition": True}, {}, "--no-slot-competition, not --slot-competition"),
        (ppo_tile, {"memory": False}, {"event_bonus": 0.0, "replay_size": 2}, "--memory, not --no-memory"),
    ],
)
def test_init_from_refuses_only_flags_that_change_the_policy(script, refused_flags, accepted_flags, message):
    train_briefly(script, "source", total_timesteps=256)
    with pytest.raises(InputError, match=message):
        train_briefly(script, "run", init_from="source", **refused_flags)
    assert not accepted_flags or train_briefly(script, "run", total_timesteps=256, init_from="source", **accepted_flags)
