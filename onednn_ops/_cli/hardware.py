"""Names the devices, and reads a --device option."""

import argparse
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


def parse_device(text: str) -> torch.device:
    if not re.fullmatch(r"(cpu|cuda|xpu)(:(0|[1-9]\d?))?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, xpu or cuda, or e.g. xpu:1; got {text!r}")
    device = torch.device(text)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} finds no device {text}")
    return device


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)
