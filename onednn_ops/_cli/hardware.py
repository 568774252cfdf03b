"""Names the devices, and waits for them."""

import platform
import re
from pathlib import Path

import torch


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def default_device() -> torch.device:
    gpus = [name for name in ("xpu", "cuda") if getattr(torch, name).is_available()]
    return torch.device(gpus[0] if gpus else "cpu")


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)
