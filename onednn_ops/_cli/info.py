"""Show what is built, and what can run here."""

import argparse
import os
import platform

import torch

from .. import __version__
from .._backends.targets import find_targets
from .._runtime import library
from .hardware import describe


def versions() -> str:
    return (
        f"onednn_ops {__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )


def main(arguments: argparse.Namespace) -> int:
    print(versions())
    built = sorted(path.name for path in library.FOLDER.glob("*.so"))
    print(f"\nLibraries in {library.FOLDER}", *built or ["none"], sep="\n  ")
    print("\nBackend, device and engine, each device's default first")
    for target in find_targets():
        state = f"unavailable: {target.missing}" if target.missing else "ready"
        print(f"  {target!s:24} {state} ({describe(torch.device(target.device))})")
    for name, value in sorted(os.environ.items()):
        if name.startswith("ONEDNN_OPS_"):
            print(f"{name}={value}")
    return 0
