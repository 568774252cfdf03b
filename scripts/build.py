"""Build the kernel libraries in place, for a development install."""

import argparse
import runpy
import sys
from pathlib import Path

import sycl_toolchain

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sycl", action="store_true", help="set up the SYCL toolchain, and build every backend"
    )
    everything, icpx = parser.parse_args().sycl, None
    if everything:
        try:
            icpx = str(sycl_toolchain.set_up())
        except sycl_toolchain.NoToolchainError as error:
            print(f"The SYCL backend is not built, and its tests will be skipped: {error}")

    builder = runpy.run_path(str(ROOT / "setup.py"))["load_builder"]()
    folders = ROOT / "csrc", ROOT / "build/native", ROOT / "onednn_ops/_lib"
    try:
        builder.build(*folders, icpx=icpx, development=everything)
    except builder.BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
