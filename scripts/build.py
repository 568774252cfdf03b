"""Build the kernel libraries in place, for a development install."""

import argparse
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--icpx", help="the SYCL compiler; without it only the CPU is built for")
    icpx = parser.parse_args().icpx
    builder = runpy.run_path(str(ROOT / "setup.py"))["load_builder"]()
    try:
        builder.build(
            ROOT / "csrc",
            ROOT / "build/native",
            ROOT / "onednn_ops/_lib",
            icpx=icpx,
            development=bool(icpx),
        )
    except builder.BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
