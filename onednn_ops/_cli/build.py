"""Compile the XPU libraries for the installed torch and the cards that are present."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from .._backends.sycl import runtime
from .._build import BuildError, oneapi, sycl, toolchain
from .._build.architectures import ARCHITECTURES, MIN_DRIVER, Architecture, identify
from .._build.steps import run_steps
from .._build.tree import Tree
from .._runtime import library

_BY_NAME = {card.name: card for card in ARCHITECTURES.values()}
_NO_OCLOC = (
    f"native code needs Intel's offline GPU compiler on PATH, ocloc {MIN_DRIVER[0]}."
    f"{MIN_DRIVER[1]} or later: install the package intel-ocloc"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for",
        dest="cards",
        nargs="+",
        choices=list(_BY_NAME),
        metavar="CARD",
        help=f"in place of the cards that are present: {', '.join(_BY_NAME)}",
    )


def _sources() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "_csrc"
    return installed if installed.exists() else package.parent / "csrc"


def _cards(names: list[str] | None) -> list[Architecture]:
    """Those to make native code for."""
    present = map(torch.xpu.get_device_properties, range(torch.xpu.device_count()))
    found = map(_BY_NAME.get, names) if names else (identify(p.architecture) for p in present)
    cards = sorted(set(filter(None, found)))
    if not cards or toolchain.has_recent_ocloc():
        return cards
    if names:
        raise BuildError(_NO_OCLOC)
    print(f"The driver will compile each kernel at its first use, because {_NO_OCLOC}.")
    return []


def main(arguments: argparse.Namespace) -> int:
    cards = _cards(arguments.cards)
    if not os.access(library.FOLDER if library.FOLDER.exists() else library.FOLDER.parent, os.W_OK):
        raise BuildError(f"{library.FOLDER} is not writable: use an environment that you own")
    tools = toolchain.for_release(runtime.current_release() or toolchain.default_release())

    with tempfile.TemporaryDirectory() as scratch:
        # A checkout keeps its objects, so that `make demo` compiles only what has changed.
        checkout = _sources().name == "csrc"
        objects = _sources().parent / "build/native" if checkout else Path(scratch)
        goals = sycl.for_gpus(Tree(_sources(), objects, library.FOLDER), tools, cards)
        run_steps(goals, objects)
    native = ", ".join(card.name for card in cards) or "no card"
    print(
        f"Built for oneAPI {oneapi.spell(tools.release)}, with native code for {native} and SPIR-V "
        "for any other:"
    )
    print(*(f"  {goal.output}" for goal in goals), sep="\n")
    return 0
