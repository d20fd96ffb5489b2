"""A run is identified by the code that it executes."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, copy_script, make_args, train_briefly
from internal.results import load_results

import ppo_cnn
from crafter_ood_env import InputError, load_policy, runs
from crafter_runs import identity
from crafter_runs.importing import import_script

PROBE = """
import json, pathlib
import crafter_ood_env
from crafter_runs.identity import identify_code
WIDTH = 512
def print_code():
    print(json.dumps(identify_code(pathlib.Path(__file__)).to_config()))
"""
FRAMES = np.zeros((1, 36, 36, 3), np.uint8)


def run_python(name, source, **environment):
    Path(name).write_text(source)
    return subprocess.run([sys.executable, name], capture_output=True, text=True, env=os.environ | environment)


def write_module(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source)


def get_notes(run_dir):
    (result,) = load_results([Path(run_dir)])
    return result.experiment.notes


def test_every_way_to_load_a_file_counts_with_the_text_that_ran():
    names = ["early.py", "lib/far.py", "lib/space/inner.py", "lib/lazy.py", "dynamic.py", "by_spec.py", "by_runpy.py"]
    for name in [*names, "unused.py"]:
        write_module(name, "VALUE = 1\n")
    source = f"""
import importlib.util, runpy, sys, early
{PROBE}
sys.path.insert(0, "lib")
import far
from space import inner
importlib.import_module("dyn" + "amic")
spec = importlib.util.spec_from_file_location("anything", "by_spec.py")
spec.loader.exec_module(importlib.util.module_from_spec(spec))
runpy.run_path("by_runpy.py")
def play():
    import lazy
for name in "early.py", "dynamic.py", "lib/far.py":
    open(name, "w").write("VALUE = 2")
print_code()
"""
    code = json.loads(run_python("script.py", source).stdout)
    assert code["sources"].keys() == {"script.py", *(name.removeprefix("lib/") for name in names)}
    assert len(set(code["sources"].values())) == 2  # every module has the hash of VALUE = 1
    assert (code["entry_point"], code["patches"], code["library_hash"]) == (None, {}, None)


def test_importing_file_and_edits_to_the_library_are_part_of_the_code():
    write_module("script.py", PROBE)
    source = (ROOT / "crafter_ood_env.py").read_text(encoding="utf-8")
    Path("crafter_ood_env.py").write_text(source.replace("[0], rewards,", "[0], 10 * rewards,"), encoding="utf-8")
    code = json.loads(run_python("idea.py", "import script\nscript.WIDTH = 16\nscript.print_code()").stdout)
    assert (code["entry_point"], list(code["sources"]), list(code["patches"])) == (
        "idea.py",
        ["idea.py", "script.py"],
        ["WIDTH"],
    )
    assert code["library_hash"]


def test_script_that_is_restored_while_it_starts_is_refused():
    source = f"open(__file__, 'w').write('pass')\n{PROBE}\nprint_code()"
    assert "script.py changed while Python was starting" in run_python("script.py", source).stderr
    write_module("early.py", "import time\ntime.sleep(0.1)\nopen(__file__, 'w').write('pass')")
    assert "early.py changed while Python" in run_python("script.py", f"import early\n{PROBE}\nprint_code()").stderr


def test_edited_rules_are_another_experiment_and_cannot_resume_the_original(monkeypatch):
    train_briefly(ppo_cnn, "original", total_timesteps=256)
    with monkeypatch.context() as patch:
        patch.setattr(identity.data, "CRAFTER_RULES", {"items": {}})
        patch.setattr(identity, "hash_library", identity.functools.cache(identity.hash_library.__wrapped__))
        train_briefly(ppo_cnn, "edited", total_timesteps=256)
        with pytest.raises(InputError, match="crafter's rules have been edited"):
            train_briefly(ppo_cnn, "original")
    assert get_notes("original") == ("256 steps",)
    assert get_notes("edited")[0].startswith("code ")


def test_patched_script_is_another_experiment_and_loads_only_with_its_patch(monkeypatch):
    for width in 16, 32:
        monkeypatch.setattr(ppo_cnn.NatureCNN, "width", width)
        train_briefly(ppo_cnn, f"runs/{width}", total_timesteps=256)
    assert len({get_notes("runs/16"), get_notes("runs/32"), ("256 steps",)}) == 3
    assert load_policy("runs/32", "cpu").agent.actor.in_features == 32
    for open_run in lambda: load_policy("runs/16"), lambda: train_briefly(ppo_cnn, "runs/16"):
        with pytest.raises(InputError, match="changed NatureCNN.width of ppo_cnn.py"):
            open_run()


def test_subclass_of_args_is_another_experiment():
    @dataclass
    class Args(ppo_cnn.Args):
        gamma: float = 0.5

    flags = vars(make_args(ppo_cnn, run_dir="run", total_timesteps=256, final_episodes=0))
    ppo_cnn.train_agent(Args(**flags | {"gamma": 0.5}))
    assert get_notes("run")[0].startswith("code ")
    assert load_policy("run", "cpu").args.gamma == 0.5


@pytest.mark.parametrize("statement", ["import helper", "helper = __import__('hel' + 'per')"])
def test_import_inside_play_is_stored_and_load_policy_uses_the_stored_version(statement, monkeypatch):
    monkeypatch.syspath_prepend("lib")
    write_module("lib/helper.py", "ACTION = 3\n")
    edit = (
        "        frames, *_ = envs.step(",
        f"        {statement}\n        actions[:] = helper.ACTION\n        frames, *_ = envs.step(",
    )
    train_briefly(import_script(copy_script("my_ppo.py", edit)), "run", total_timesteps=256, final_episodes=1)
    assert list(runs.read_config(Path("run"))["sources"].keys() - {"my_ppo.py"}) == ["helper.py"]
    del sys.modules["helper"]
    write_module("lib/helper.py", "ACTION = 14\n")
    import helper

    policy = load_policy("run", "cpu")
    assert [policy.select_actions(FRAMES, [False])[0] for _ in range(2)] == [3, 3]
    assert sys.modules.pop("helper") is helper


def test_module_from_another_directory_is_copied_and_its_edit_refuses_a_resume(monkeypatch):
    monkeypatch.syspath_prepend("lib")
    edits = ("import math\n", "import math\nimport sizes\n"), ("width = 512", "width = sizes.WIDTH")
    for width in 8, 128:
        write_module("lib/sizes.py", f"WIDTH = {width}\n")
        script = import_script(copy_script("my_ppo.py", *edits))
        train_briefly(script, f"runs/{width}", total_timesteps=256)
        del sys.modules["sizes"]
    assert get_notes("runs/8") != get_notes("runs/128")
    with pytest.raises(InputError, match="sizes.py has been edited"):
        train_briefly(script, "runs/8")
    shutil.rmtree("lib")
    assert torch.Size([17, 8]) == load_policy("runs/8", "cpu").agent.actor.weight.shape
