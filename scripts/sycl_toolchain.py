"""Finds or installs the SYCL compiler, and puts a matching CPU runtime in this environment."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

DEFAULT_VERSION = "2025.3.2"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onednn_ops"


class NoToolchainError(RuntimeError):
    pass


def _installed() -> dict[str, str]:
    return {
        found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()
    }


def _install_compiler(version: str) -> Path:
    prefix = CACHE / f"dpcpp-{version}"
    complete = prefix / "installed"
    if not complete.exists():
        installer = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if installer is None:
            raise NoToolchainError("there is no icpx, and no micromamba or conda to install one")
        print(f"installing DPC++ {version} in {prefix} (3 GB)", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted installation left
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        command = [installer, "create", *options, "--prefix", str(prefix)]
        if subprocess.run([*command, f"dpcpp_linux-64={version}"], check=False).returncode:
            raise NoToolchainError(f"{installer} could not install DPC++ {version}")
        complete.touch()
    return prefix / "bin/icpx"


def _install_runtime(version: str) -> None:
    installed = _installed()
    missing = [name for name in ("intel-sycl-rt", "intel-opencl-rt") if name not in installed]
    if not missing:
        return
    # Holding all that is there keeps pip from replacing any part of an XPU torch's runtime.
    with tempfile.NamedTemporaryFile("w") as constraints:
        constraints.writelines(f"{name}=={held}\n" for name, held in installed.items())
        constraints.flush()
        command = [sys.executable, "-m", "pip", "install", "--quiet", "-c", constraints.name]
        result = subprocess.run(
            [*command, *(f"{name}=={version}" for name in missing)], check=False
        )
    if result.returncode:
        print(f"{' and '.join(missing)} {version} could not be installed; using the system's")


def set_up() -> Path:
    """The path of icpx. A runtime that is already here, such as torch's, decides the version."""
    version = _installed().get("intel-sycl-rt")
    found = shutil.which("icpx")
    icpx = Path(found) if found else _install_compiler(version or DEFAULT_VERSION)
    if version is None:
        banner = subprocess.run([icpx, "--version"], capture_output=True, text=True, check=True)
        version = re.findall(r"\d{4}\.\d+\.\d+", banner.stdout)[0]
    _install_runtime(version)
    return icpx
