"""Installation, the import layers, and what a release must keep."""

import ast
import hashlib
import os
import re
import subprocess
import sys

import pytest
from conftest import ROOT

from crafter_engine import __version__
from crafter_engine.snapshot import CHECKSUM
from crafter_engine.state import WORLD
from crafter_runs.hashing import hash_code
from crafter_runs.identity import hash_library
from crafter_runs.releases import LIBRARY_HASH, SCRIPT_HASHES, VERSIONS

WORLD_LAYOUT_OF_FORMAT_1 = "066af96284b8"
TOOL_NAMES = "|".join(path.stem for path in ROOT.glob("benchmark/*.py"))
PROJECT_MODULE = rf"crafter_|ppo_|internal|({TOOL_NAMES})$"
ALLOWED_IMPORTS = {
    "ppo_*.py": r"crafter_ood_env",
    "crafter_ood_env.py": r"crafter_(engine|kernels|runs|ood_env)",
    "crafter_engine/*.py": r"crafter_engine",
    "crafter_kernels/*.py": r"crafter_kernels|crafter_engine\.(jit|settings)",
    "crafter_runs/*.py": r"crafter_runs|crafter_engine\.(settings|data|__version__)",
    "benchmark/**/*.py": r"crafter_|internal",
}


def test_scripts_have_the_hashes_of_this_release():
    hashes = {path.name: hash_code(path) for path in sorted(ROOT.glob("ppo_*.py"))}
    assert hashes == SCRIPT_HASHES[__version__], f"a new version needs this entry: {hashes}"
    assert VERSIONS[-1] == __version__


def test_library_has_the_hash_of_this_commit():
    assert hash_library() == LIBRARY_HASH, f"set LIBRARY_HASH to {hash_library()}, or every run counts as edited"


def list_fields(dtype, offset=0):
    """Return the offset, shape and type of every field, without the names."""
    if dtype.base.names is None:
        return [offset, dtype.shape, dtype.base.str]
    return [
        dtype.shape,
        dtype.itemsize,
        *(list_fields(field[0], offset + field[1]) for field in dtype.base.fields.values()),
    ]


def test_world_record_keeps_its_byte_layout():
    assert hashlib.sha256(str(list_fields(WORLD)).encode()).hexdigest()[:12] == WORLD_LAYOUT_OF_FORMAT_1
    assert WORLD.fields["done"][1] < CHECKSUM.fields["crc"][1] <= WORLD.fields["stream"][1] - 4


@pytest.mark.parametrize("pattern", ALLOWED_IMPORTS)
def test_import_layers(pattern):
    names = set()
    for path in ROOT.glob(pattern):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {prefix + alias.name for alias in node.names}
    project_names = {name for name in names if re.match(PROJECT_MODULE, name.partition(".")[0])}
    assert project_names
    assert {name for name in project_names if not re.match(ALLOWED_IMPORTS[pattern], name)} == set()


def test_checkout_with_autocrlf_keeps_shell_scripts_runnable(tmp_path):
    (tmp_path / ".gitattributes").write_bytes((ROOT / ".gitattributes").read_bytes())
    (tmp_path / "table.sh").write_bytes(b"true\n")
    commands = "git init -q && git config core.autocrlf true && git add . && rm table.sh && git checkout -q table.sh"
    subprocess.run(commands, shell=True, check=True)
    assert (tmp_path / "table.sh").read_bytes() == b"true\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_copy_works_when_first_runs_start_together(source, tmp_path):
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    train = [sys.executable, "-m", "ppo_cnn", "--total-timesteps", "2048", "--final-episodes", "1", "--threads", "1"]
    assert [run.wait() for run in [subprocess.Popen(train, **options) for _ in range(3)]] == [0, 0, 0]
    logs = [path.read_bytes() for path in tmp_path.glob("runs/*/stats.jsonl")]
    assert logs == [logs[0]] * 3
    assert not list(tmp_path.glob("runs/*/torch"))  # an installed script has no local imports
    code = "import gymnasium, sys; gymnasium.make('crafter_ood_env:CrafterOOD-v0').reset(); "
    code += "print(sys.modules['crafter_engine'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, **options)
    assert str(tmp_path / "site") in result.stdout
    assert "Compiling" not in result.stderr
