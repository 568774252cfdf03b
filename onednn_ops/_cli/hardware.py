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


def describe(device: torch.device) -> str:
    """With what a report about an Intel GPU needs."""
    if device.type != "xpu":
        return device_name(device)
    if not torch.xpu.is_available():
        return "no device"
    card = torch.xpu.get_device_properties(device)
    return (
        f"{card.name}, architecture {card.architecture:#x}, {card.gpu_eu_count} vector engines, "
        f"driver {card.driver_version}, oneAPI {torch.version.xpu}"
    )


def default_device() -> torch.device:
    gpus = [name for name in ("xpu", "cuda") if getattr(torch, name).is_available()]
    return torch.device(gpus[0] if gpus else "cpu")


def make_current(device: torch.device) -> None:
    """Events and graphs belong to the current device, whichever one the tensors are on."""
    if device.type != "cpu" and device.index is not None:
        torch.get_device_module(device).set_device(device)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)
