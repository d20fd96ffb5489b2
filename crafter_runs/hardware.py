"""Device selection, torch's settings and memory checks."""

from dataclasses import replace
from typing import Any

import torch

from crafter_engine.settings import require
from crafter_runs.flags import resolve_path
from crafter_runs.limits import get_available_memory, limit_core_count
from crafter_runs.textures import locate_textures


def select_device(name: str) -> str:
    """Resolve a --device value to "cpu" or "cuda:N", and make that GPU the current one."""
    devices = [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    device = {"auto": devices[0], "cuda": "cuda:0"}.get(name, name)
    require(device in devices, f"--device {name} is not available: torch finds only {', '.join(devices)}")
    if device != "cpu":
        torch.cuda.set_device(device)
    return device


def configure_torch(args: Any) -> Any:
    """Set torch's device, threads and seed. Return `args` with its automatic values and its paths resolved."""
    device = select_device(args.device)
    is_gpu = device != "cpu"
    default_precision = "bfloat16" if is_gpu else "float32"
    torch.set_num_threads(args.threads or limit_core_count(torch.get_num_threads()))
    torch.manual_seed(args.seed)
    torch.backends.cudnn.benchmark = True
    return replace(
        args,
        device=device,
        precision=default_precision if args.precision == "auto" else args.precision,
        compile=is_gpu if args.compile is None else args.compile,
        cuda_graphs=args.cuda_graphs and is_gpu,
        texture_dir=locate_textures(args),
        init_from=resolve_path(args.init_from),
    )


def require_memory(args: Any, byte_count: float, description: str) -> None:
    """Refuse to train if `byte_count` exceeds the device's free memory. `description` names the flags that set it."""
    if args.evaluate is None:
        is_gpu = args.device.startswith("cuda")
        free_bytes = torch.cuda.mem_get_info(args.device)[0] if is_gpu else get_available_memory()
        message = f"{description} needs {byte_count / 1e9:,.1f} GB of memory, and {free_bytes / 1e9:.1f} GB is free"
        require(byte_count < free_bytes, message)
