"""Build an sdist in dist/, and from it a wheel with every library that this machine can compile."""

import os
import subprocess
import sys
from pathlib import Path

import sycl_toolchain

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    try:
        # Last, so that the toolchain's other programs hide none of the system's.
        os.environ["PATH"] += f"{os.pathsep}{sycl_toolchain.set_up().parent}"
    except sycl_toolchain.NoToolchainError as error:
        print(f"The wheel will hold the CPU libraries alone: {error}", flush=True)
    return subprocess.run([sys.executable, "-m", "build"], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
