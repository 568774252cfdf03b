"""Reads the option values that the commands share."""

import argparse
import re
from pathlib import Path

import torch


def parse_device(text: str) -> torch.device:
    if not re.fullmatch(r"(cpu|cuda|xpu)(:(0|[1-9]\d?))?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, xpu or cuda, or e.g. xpu:1; got {text!r}")
    device = torch.device(text)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} finds no device {text}")
    return device


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0; got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path
