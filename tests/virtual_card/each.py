"""Run Python on each card that the tests use, side by side. The Makefile calls this."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from . import UNAVAILABLE
from .building import ROOT
from .cards import CARDS, USUAL

_NO_TESTS_SELECTED = 5  # pytest's status


def _run(options, python_arguments):
    command = [ROOT / "scripts/on-card", *options, *python_arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\non-card {' '.join(options)}:\n{result.stdout}", end="", flush=True)
    if result.returncode == UNAVAILABLE and not os.environ.get("ONEDNN_OPS_TEST_REQUIRE_SYCL"):
        print("So what needs it is skipped.")
        return True
    return result.returncode in (0, _NO_TESTS_SELECTED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help=f"not only {' and '.join(USUAL)}")
    parser.add_argument("--xpu", action="store_true", help="also once behind torch.xpu's stand-in")
    parser.add_argument("python_arguments", nargs="*")
    arguments = parser.parse_args()
    runs = [[card] for card in (CARDS if arguments.all else USUAL)]
    runs += [["--xpu", USUAL[0]]] * arguments.xpu
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(_run, runs, [arguments.python_arguments] * len(runs)))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
