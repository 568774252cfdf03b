"""Compile the XPU libraries for the installed torch and the cards that are present."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import torch

from .._backends import library, runtime
from .._build import BuildError, sycl
from .._build.architectures import ARCHITECTURES, Architecture, identify
from .._build.steps import run_steps
from .._build.tree import Tree

_BY_NAME = {card.name: card for card in ARCHITECTURES.values()}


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


def _compiler() -> Path:
    wanted, found = runtime.torch_version(), shutil.which("icpx")
    release = runtime.spell(wanted) if wanted else "oneAPI"
    advice = f"install the DPC++ compiler of {release}, and run its setvars.sh"
    if not found:
        raise BuildError(f"icpx is not on PATH: {advice}")
    version = sycl.compiler_version(Path(found))[:2]
    if wanted and not runtime.fits(version, wanted):
        raise BuildError(
            f"{found} is {runtime.spell(version)}'s, but torch {torch.__version__} runs on "
            f"{release}: {advice}"
        )
    if version < sycl.OLDEST_FOR_XMX:
        print(f"The XMX engines are left out: they need {runtime.spell(sycl.OLDEST_FOR_XMX)}.")
    return Path(found).resolve()


def _present_cards() -> list[Architecture]:
    properties = map(torch.xpu.get_device_properties, range(torch.xpu.device_count()))
    return sorted({card for found in properties if (card := identify(found.architecture))})


def main(arguments: argparse.Namespace) -> int:
    icpx = _compiler()
    cards = [_BY_NAME[name] for name in arguments.cards] if arguments.cards else _present_cards()
    if cards and not shutil.which("ocloc"):
        raise BuildError("ocloc is not on PATH: install Intel's offline GPU compiler, intel-ocloc")
    if not os.access(library.FOLDER if library.FOLDER.exists() else library.FOLDER.parent, os.W_OK):
        raise BuildError(f"{library.FOLDER} is not writable: use an environment that you own")

    with tempfile.TemporaryDirectory() as objects:
        tree = Tree(_sources(), Path(objects), library.FOLDER)
        goals = sycl.for_gpus(tree, icpx, cards)
        run_steps(goals, tree.objects)
    native = ", ".join(card.name for card in cards) or "no card"
    print(f"Built, with native code for {native} and SPIR-V for any other:")
    print(*(f"  {goal.output}" for goal in goals), sep="\n")
    return 0
