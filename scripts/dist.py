"""Build an sdist in dist/, and from it a wheel with every library that this machine can compile."""

import os
import subprocess
import sys
from pathlib import Path

from onednn_ops._build import BuildError, oneapi, toolchain

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    try:
        toolchain.usual_compiler()
        # The wheel is built in an environment of its own, which has no pip to install these.
        for release in oneapi.WHEEL_RELEASES:
            toolchain.install_runtime(oneapi.TESTED[release])
        os.environ["ONEDNN_OPS_BUILD_FOR_EVERY_TORCH"] = "1"
        driver = toolchain.install_driver(ROOT / "scripts/install_driver.sh")
        os.environ["PATH"] = f"{driver / 'bin'}{os.pathsep}{os.environ['PATH']}"
    except BuildError as error:
        print(f"The wheel will lack some of its GPU code: {error}", flush=True)
    return subprocess.run([sys.executable, "-m", "build"], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
