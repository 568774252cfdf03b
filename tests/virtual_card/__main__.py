"""Run Python with the `sycl` backend sending CPU tensors to a virtual Intel GPU."""

import argparse
import os
import re
import shlex
import sys
from pathlib import Path

from . import UNAVAILABLE, building
from .cards import CARDS

# The driver needs its own libc, so Python starts under that one's loader. This is its
# sys.executable too, so that its workers have the card, while compilers and other programs do not.
_PYTHON = """#!/bin/sh
exec {loader} --library-path "$VIRTUAL_CARD_LIBRARY_PATH" --preload {card} \\
  "$VIRTUAL_CARD_PYTHON" "$@"
"""


def _version(text):
    if not re.fullmatch(r"20\d\d\.\d+(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected a release such as 2026.1; got {text!r}")
    tested = building.oneapi.TESTED.get(building.oneapi.parse(text), f"{text}.0")
    return text if text.count(".") == 2 else tested


def _arguments():
    parser = argparse.ArgumentParser("scripts/on-card", description=__doc__)
    parser.add_argument(
        "--oneapi", type=_version, help="this intel-sycl-rt, in place of the environment's"
    )
    parser.add_argument(
        "--counts", type=Path, metavar="FILE", help="append a line of JSON for each launch"
    )
    parser.add_argument(
        "--python", type=Path, help="another environment's, with the onednn_ops installed there"
    )
    parser.add_argument(
        "--xpu", action="store_true", help="put the card behind a stand-in for torch.xpu instead"
    )
    parser.add_argument("card", choices=list(CARDS))
    parser.add_argument("python_arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.counts:
        try:
            arguments.counts.open("a").close()
        except OSError as error:
            parser.error(f"--counts cannot be written: {error}")
    return arguments


def _runtime(arguments):
    if arguments.oneapi:
        return building.toolchain.install_runtime(arguments.oneapi)
    runtime = building.oneapi.find_runtime(arguments.python and arguments.python.parents[1])
    if runtime is None:
        raise building.BuildError("intel-sycl-rt is not installed: run `make dev`")
    return runtime


def _python(card):
    path = building.FOLDER / "python"
    loader = building.driver_libraries() / "ld-linux-x86-64.so.2"
    text = _PYTHON.format(loader=shlex.quote(str(loader)), card=shlex.quote(str(card)))
    if not path.exists() or path.read_text() != text:
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(text)
        partial.chmod(0o755)
        partial.replace(path)
    return path


def _environment(arguments, runtime, python):
    driver, here = building.driver_libraries(), Path(__file__).resolve().parent
    listings, cache = building.FOLDER / "listings", building.FOLDER / "driver-cache"
    for folder in listings, cache:
        folder.mkdir(exist_ok=True)
    # onednn_ops picks its libraries by the first intel-sycl-rt that Python finds.
    packages = runtime.prefix.glob("lib/*/*-packages") if arguments.oneapi else ()
    paths = [here / "site", *packages, *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {
        "ONEDNN_OPS_BACKEND": "auto" if arguments.xpu else "sycl",
        "NEO_CACHE_DIR": cache,
        "NEO_CACHE_PERSISTENT": 1,
        "NEO_CACHE_MAX_SIZE": 0,  # no limit
    }
    fixed = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "VIRTUAL_CARD": arguments.card,
        "VIRTUAL_CARD_HARDWARE": " ".join(map(str, CARDS[arguments.card])),
        "VIRTUAL_CARD_IGA": building.driver() / "bin/iga64",
        "VIRTUAL_CARD_LISTINGS": listings,
        "VIRTUAL_CARD_QUEUE": building.queue(runtime),
        "VIRTUAL_CARD_XPU": building.xpu_device() if arguments.xpu else "",
        "VIRTUAL_CARD_LIBRARY_PATH": f"{driver}:{runtime.prefix / 'lib'}",
        "VIRTUAL_CARD_PYTHON": (arguments.python or Path(sys.executable)).absolute(),
        "VIRTUAL_CARD_EXECUTABLE": python,
        "ZE_ENABLE_ALT_DRIVERS": driver / "libze_intel_gpu.so.1",
        "ZE_ENABLE_TRACING_LAYER": 1,
        "ONEAPI_DEVICE_SELECTOR": "level_zero:gpu",
        "SYCL_CACHE_PERSISTENT": 0,
        # With direct submission the driver feeds a ring that the hardware polls, by no ioctl.
        "NEOReadDebugKeys": 1,
        "EnableDirectSubmission": 0,
        "EnableIpcSocketFallback": 0,
    }
    if arguments.counts:
        fixed["VIRTUAL_CARD_COUNTS"] = arguments.counts.absolute()
    return {name: str(value) for name, value in {**defaults, **os.environ, **fixed}.items()}


def main():
    arguments = _arguments()
    try:
        building.driver()
        runtime = _runtime(arguments)
    except building.BuildError as error:
        print(f"the virtual card cannot be set up here: {error}", file=sys.stderr)
        sys.exit(UNAVAILABLE)
    if arguments.oneapi and not arguments.python:
        building.product(runtime)
    python = _python(building.card())
    environment = _environment(arguments, runtime, python)
    os.execve(python, [python, *arguments.python_arguments], environment)


if __name__ == "__main__":
    main()
