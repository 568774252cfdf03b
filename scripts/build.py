"""Build the kernel libraries in place, for a development install."""

import argparse
import runpy
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
builder = runpy.run_path(str(ROOT / "setup.py"))["load_builder"]()


def install_cpu_runtime(version: str) -> None:
    """SYCL's CPU device runs the portable engine in the tests."""
    installed = {p.name.lower().replace("_", "-"): p.version for p in metadata.distributions()}
    version = installed.get("intel-sycl-rt", version)
    missing = [name for name in ("intel-sycl-rt", "intel-opencl-rt") if name not in installed]
    if not missing:
        return
    # Holding all that is there keeps pip from replacing any part of an XPU torch's runtime.
    with tempfile.NamedTemporaryFile("w") as constraints:
        constraints.writelines(f"{name}=={held}\n" for name, held in installed.items())
        constraints.flush()
        command = [sys.executable, "-m", "pip", "install", "--quiet", "-c", constraints.name]
        command += [f"{name}=={version}" for name in missing]
        if subprocess.run(command, check=False).returncode:
            print(f"{' and '.join(missing)} {version} could not be installed; using the system's")


def development_toolchain() -> Any:
    """A runtime that is already here, such as torch's, decides the release."""
    installed = builder.oneapi.find_runtime()
    release = installed.release if installed else builder.toolchain.default_release()
    toolchain = builder.toolchain.for_release(release)
    install_cpu_runtime(f"{builder.oneapi.spell(release)}.*")
    return toolchain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sycl", action="store_true", help="set up the SYCL toolchain, and build every backend"
    )
    everything, toolchains = parser.parse_args().sycl, []
    if everything:
        try:
            toolchains.append(development_toolchain())
        except builder.BuildError as error:
            print(f"The SYCL backend is not built, and its tests will be skipped: {error}")

    folders = ROOT / "csrc", ROOT / "build/native", ROOT / "onednn_ops/_lib"
    try:
        builder.build(*folders, toolchains=toolchains, development=everything)
    except builder.BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
