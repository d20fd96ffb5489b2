"""config.json, and the checks that a script and its flags match a saved run."""

import platform
import shlex
import subprocess
import sys
from collections.abc import Collection
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding

from crafter_engine import __version__
from crafter_engine.settings import InputError, require
from crafter_runs.files import check_types, list_archived_budgets, read_json
from crafter_runs.flags import NEUTRAL_FLAGS, decode_value, diff_flags, format_flag_name
from crafter_runs.hashing import analyze_file, hash_code, hash_value
from crafter_runs.identity import Code, hash_sources, identify_code
from crafter_runs.releases import find_release

FORMAT = 1
ORIGIN_TYPES = {"commit": str | None, "versions": dict, "hardware": str}
CODE_TYPES = {"code_hash": str, "sources": dict, "entry_point": str | None, "patches": dict, "library_hash": str | None}
CONFIG_TYPES = {"script": str, "experiment": str, "flags": dict, **ORIGIN_TYPES}


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "config.json"
    config = read_json(path) if path.is_file() else None
    if not isinstance(config, dict) or not {"format", "script"} <= config.keys():
        raise InputError(f"{run_dir} is not a run directory: config.json is missing, or lacks format or script")
    require(config["format"] == FORMAT, f"{run_dir} has format {config['format']}; this release reads format {FORMAT}")
    check_types(path, config, CONFIG_TYPES)
    check_types(path, config["flags"], {"seed": int, "total_timesteps": int})
    check_types(path, {"resumed_with": [], "extended_from": []} | config, {"resumed_with": list, "extended_from": list})
    if "sources" in config:
        check_types(path, config, CODE_TYPES)
    for origin in config.get("resumed_with", []):
        check_types(path, origin, ORIGIN_TYPES)
    require(Path(config["script"]).name == config["script"], f"{path} is damaged: script is not a file name")
    return config


def get_script_copy(run_dir: Path, config: dict[str, Any]) -> Path:
    """Return the path of the run's copy of its script, after checking that the copy is intact."""
    path = run_dir / config["script"]
    require(path.is_file(), f"{path}, the run's copy of its script, is missing")
    if "sources" in config:
        for name, expected_hash in config["sources"].items():
            require((run_dir / name).is_file(), f"{run_dir / name}, the run's copy of a module, is missing")
            message = f"{run_dir / name} is damaged or edited: it is not the code that the run began with"
            require(analyze_file(run_dir / name)[0] == expected_hash, message)
    elif "code_hash" in config:
        message = f"{path} is damaged or edited: its code, or a module that it imports, is not what the run began with"
        require(hash_code(path) == config["code_hash"], message)
    else:  # 0.1.0 stored no hash, but every script ends by calling main()
        require(b"__main__" in path.read_bytes(), f"{path} is damaged: it is truncated")
    return path


def get_code_hash(run_dir: Path, config: dict[str, Any], import_directory: Path | None = None) -> str:
    """0.1.0 stored neither the hash nor the local imports, so for its runs those are read from `import_directory`."""
    return config.get("code_hash") or hash_code(get_script_copy(run_dir, config), import_directory)


def get_code_label(run_dir: Path, config: dict[str, Any]) -> str:
    """Return the release of an unedited shipped script, or else a hash of the run's code."""
    code_hash = get_code_hash(run_dir, config)
    if config.get("patches") or config.get("library_hash"):
        return hash_value([code_hash, sorted(config["patches"].items()), config["library_hash"]])
    return find_release(config["script"], code_hash) or code_hash


def get_policy_budget(run_dir: Path, config: dict[str, Any]) -> int:
    """Return the --total-timesteps of the run's policy. During an extension, that is the last finished one."""
    budgets = [budget for budget in list_archived_budgets(run_dir) if (run_dir / f"checkpoint-{budget}.pt").exists()]
    is_extending = budgets and not (run_dir / "summary.json").exists()
    return budgets[-1] if is_extending else config["flags"]["total_timesteps"]


def find_released_copy(run_dir: Path, script: Path) -> Path | None:
    """Return the run's copy of its script if that and `script` are unedited, and of different releases."""
    config = read_config(run_dir)
    if config["script"] != script.name:
        return None
    copy = get_script_copy(run_dir, config)
    releases = {find_release(script.name, hash_code(path)) for path in (script, copy)}
    is_released = get_code_label(run_dir, config) in releases and None not in releases
    return copy if is_released and len(releases) == 2 else None


def require_same_sources(run_dir: Path, config: dict[str, Any], sources: dict[str, bytes], advice: str) -> None:
    """Refuse any of `sources` that the run has in another version."""
    saved_hashes = config.get("sources", {})
    names = [name for name, value in hash_sources(sources).items() if saved_hashes.get(name, value) != value]
    require(not names, f"{', '.join(names)} has been edited since {run_dir} began. {advice}")


def describe_code_change(run_dir: Path, config: dict[str, Any], script: Path, code: Code) -> str | None:
    """Return how `code` differs from the run's, apart from edits to the files in the run's `sources`."""
    if find_released_copy(run_dir, script):
        return f"{run_dir} was made by release {get_code_label(run_dir, config)} of {script.name}"
    if "sources" not in config:
        is_same = hash_code(script) == get_code_hash(run_dir, config, script.parent)
        return None if is_same else f"{script.name} has been edited since {run_dir} began, or a module that it imports"
    if code.entry_point != config["entry_point"]:
        names = [name or script.name for name in (config["entry_point"], code.entry_point)]
        return f"{run_dir} was started by {names[0]}, not by {names[1]}"
    if names := sorted({name for name, _ in code.patches.items() ^ config["patches"].items()}):
        return f"other code has changed {', '.join(names)} of {script.name}, in this process or in that of {run_dir}"
    names = sorted(code.sources.keys() - config["sources"].keys())
    return f"{', '.join(names)} is not part of the code of {run_dir}" if names else None


def require_same_code(run_dir: Path, script: Path, args_type: type | None = None) -> None:
    """Refuse code that is not the run's. `args_type` is given if this process is the script itself."""
    config = read_config(run_dir)
    require(config["script"] == script.name, f"{run_dir} was made by {config['script']}, not {script.name}")
    copy = get_script_copy(run_dir, config).parent / (config.get("entry_point") or script.name)
    usage = shlex.join([Path(sys.executable).name, str(copy), *sys.argv[1:]]) if args_type else copy
    advice = f"Train the new code in a new directory, or use the run's own copy: {usage}"
    code = identify_code(script, args_type)
    if not find_released_copy(run_dir, script):
        require_same_sources(run_dir, config, code.sources, advice)
    change = describe_code_change(run_dir, config, script, code)
    require(not change, f"{change}. {advice}")
    require(
        code.library_hash == config.get("library_hash"),
        f"the engine, crafter_ood_env.py, the kernels or crafter's rules have been edited since {run_dir} began: "
        "restore them, or use a new directory",
    )


def decode_args(run_dir: Path, args_type: type) -> Any:
    """Return the run's experiment flags, with defaults for the neutral ones."""
    config = read_config(run_dir)
    flags = {key: value for key, value in config["flags"].items() if key not in NEUTRAL_FLAGS}
    unknown = map(format_flag_name, flags.keys() - {field.name for field in fields(args_type)})
    used = ", ".join(name for name in unknown if name in config["experiment"].replace("--no-", "--").split())
    require(not used, f"{run_dir} was made with {used}, which this script lacks: use {run_dir / config['script']}")
    return decode_value(flags, args_type)


def saved_args(run_dir: Path, script: Path, kind: type) -> Any:
    """Return the run's flags as an instance of `kind`, after checking that `script` is the run's code."""
    require_same_code(run_dir, script, kind)
    return decode_args(run_dir, kind)


def require_same(run_dir: Path, saved: Any, args: Any, ignore: Collection[str]) -> None:
    differences = [f"{saved_text}, not {text}" for text, saved_text in diff_flags(args, saved, ignore).items()]
    require(not differences, f"{run_dir} was made with {'; '.join(differences)}")


def describe_origin(script: Path, args: Any) -> dict[str, Any]:
    """Return the git commit, the package versions and the hardware of this process."""
    import torch  # the environment alone does not need it

    command = "git describe --always --dirty --exclude=*"  # in a shell, a missing git gives empty output
    commit = subprocess.run(command, shell=True, cwd=script.parent, capture_output=True).stdout.decode().strip()
    versions = {name: version(name) for name in ("numpy", "numba", "gymnasium", "crafter", "pillow")}
    versions |= {"torch": torch.__version__, "python": platform.python_version(), "crafter-baselines": __version__}
    cpu_name = f"CPU {llvmlite.binding.get_host_cpu_name()}"
    processor = cpu_name if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    hardware = f"{processor}, {torch.get_num_threads()} thread(s), {args.precision}"
    return {"commit": commit or None, "versions": versions, "hardware": hardware}
