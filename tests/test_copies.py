"""The scripts repeat each other on purpose. This keeps the repeated parts the same, so that a fix reaches them all."""

import ast
import itertools
import re

import pytest
from conftest import ROOT

ROLLOUT_DEFINITIONS = {
    "Agent",
    "State",
    "Rollout",
    "collect_rollout",
    "compute_minibatch_loss",
    "sample_minibatches",
    "play",
}
OWN_DEFINITIONS = {  # the definitions that a script may have in a version of its own
    "ppo_cnn.py": set(),
    "ppo_spcnn.py": set(),
    "ppo_sa.py": {"Attention"},
    "ppo_ca.py": set(),
    "ppo_lstm.py": ROLLOUT_DEFINITIONS,
    "ppo_tile.py": ROLLOUT_DEFINITIONS | {"compute_explained_variance"},
}
OWN_DEFAULTS = {
    "ppo_sa.py": {"image_size", "patch_size", "patch_stride"},
    "ppo_ca.py": {"image_size"},
    "ppo_lstm.py": {"num_steps", "minibatch_size"},
    "ppo_tile.py": {"num_envs", "num_steps", "minibatch_size", "update_epochs", "learning_rate", "anneal_lr"}
    | {"ent_coef", "vf_coef"},
}


def read_definitions(name):
    """Return a script's definitions and flags as text, without its encoder and schedule."""
    text = (ROOT / name).read_text(encoding="utf-8")
    text = re.sub(r"(self.encoder = )\w+", r"\1Encoder", text)
    schedule = r"( +if args.anneal_lr:| +warmup_factor = .*\n +decay_factor = .*)\n +set_learning_rate.*\n"
    lines = (text := re.sub(schedule, "", text)).splitlines()
    definitions = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Assign):
            definitions[ast.unparse(node.targets[0])] = ast.unparse(node.value)
        elif isinstance(node, ast.ClassDef) and node.name == "Args":
            for flag, docstring in itertools.pairwise(node.body):
                if isinstance(flag, ast.AnnAssign):
                    definitions[f"--{flag.target.id}"] = ast.unparse(flag.annotation), docstring.value.value
                    definitions[f"{flag.target.id} default"] = ast.unparse(flag.value)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            first_line = min(part.lineno for part in [node, *node.decorator_list])
            definitions[node.name] = "\n".join(lines[first_line - 1 : node.end_lineno])
    return definitions


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(OWN_DEFINITIONS, 2)))
def test_shared_definitions_have_the_same_text(first, second):
    a = read_definitions(first)
    b = read_definitions(second)
    exempt = OWN_DEFINITIONS[first] | OWN_DEFINITIONS[second]
    exempt |= {f"{flag} default" for name in (first, second) for flag in OWN_DEFAULTS.get(name, ())}
    for key in sorted(a.keys() & b.keys() - exempt):
        assert a[key] == b[key], key


@pytest.mark.parametrize("name", OWN_DEFINITIONS)
def test_each_script_has_every_definition_of_ppo_cnn(name):
    assert read_definitions("ppo_cnn.py").keys() - read_definitions(name).keys() <= {"NatureCNN"}


@pytest.mark.parametrize("name", sorted(OWN_DEFINITIONS.keys() - {"ppo_tile.py"}))
def test_script_of_the_paper_has_at_most_520_lines(name):
    assert len((ROOT / name).read_bytes().splitlines()) <= 520


def test_sa_attention_extends_that_of_ca():
    assert read_definitions("ppo_sa.py")["Attention"].startswith(read_definitions("ppo_ca.py")["Attention"])
