"""Finds or installs a DPC++ compiler, and the runtime to build against."""

import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from . import oneapi
from .architectures import is_recent_driver
from .oneapi import Release, Runtime
from .steps import BuildError

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onednn_ops"
SYSTEM_ONEAPI = Path("/opt/intel/oneapi")
# With their headers, this compiler can build for every tested runtime.
USUAL_COMPILER = "2025.3.2"
# Earlier ones lack the SPIR-V extensions for XMX.
OLDEST_FOR_XMX = (2025, 2)
_CONDA_INSTALL = """
import asyncio, rattler, sys, tempfile
host = rattler.VirtualPackage.detect()
records = asyncio.run(rattler.solve(["conda-forge"], [sys.argv[1]], virtual_packages=host))
with tempfile.TemporaryDirectory(dir=sys.argv[2]) as downloads:
    asyncio.run(rattler.install(records, sys.argv[2], cache_dir=downloads))
"""


class Toolchain(NamedTuple):
    icpx: Path
    runtime: Runtime | None = None  # to build against, in place of the compiler's own

    @property
    def compiler_release(self) -> Release:
        return release_of(self.icpx)

    @property
    def release(self) -> Release:
        return self.runtime.release if self.runtime else self.compiler_release


@functools.cache
def release_of(icpx: Path) -> Release:
    banner = subprocess.run([icpx, "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"20\d\d\.\d+", banner)
    if not found:
        raise BuildError(f"{icpx} is not Intel's oneAPI compiler: its --version says {banner!r}")
    return oneapi.parse(found[0])


def install_once(name: str, fill: Callable[[Path], object]) -> Path:
    """A folder of the cache, which `fill` makes unless an earlier call has finished it."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            print(f"installing {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted installation left
            folder.mkdir()
            try:
                fill(folder)
            except subprocess.CalledProcessError as error:
                raise BuildError(f"{name} could not be installed: {error}") from error
            (folder / "installed").touch()
    return folder


def install_packages(name: str, *requirements: str, alone: bool = False) -> Path:
    """From PyPI, and apart from this environment, so that none of torch's is replaced."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--ignore-installed", "--no-warn-conflicts", *["--no-deps"] * alone, *requirements, "--prefix"]
    return install_once(name, lambda to: subprocess.run([*pip, to], stdout=sys.stderr, check=True))


def install_runtime(version: str) -> Runtime:
    prefix = install_packages(f"runtime-{version}", f"intel-sycl-rt=={version}")
    return Runtime(oneapi.parse(version), prefix)


def install_driver(script: Path) -> Path:
    """For developers: a current GPU driver, with ocloc, by a checkout's install_driver.sh."""
    return install_once("gpu-driver", lambda to: subprocess.run(["bash", script, to], check=True))


def _install_compiler(version: str) -> Path:
    """From conda-forge, by conda's own library, so that the user needs no conda. It takes 3 GB."""

    def fill(prefix: Path) -> None:
        rattler = install_packages("rattler", "py-rattler==0.30.*")
        packages = next(rattler.glob("lib/*/*-packages"))
        command = [sys.executable, "-c", _CONDA_INSTALL, f"dpcpp_linux-64={version}", str(prefix)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(packages)}, check=True)

    return install_once(f"dpcpp-{version}", fill) / "bin/icpx"


def present_compilers() -> Iterator[Path]:
    """The one on PATH, and then those where Intel's installer puts them, the newest first."""
    if on_path := shutil.which("icpx"):
        yield Path(on_path).resolve()
    named = Path(os.environ.get("ONEAPI_ROOT") or SYSTEM_ONEAPI)
    for root in named, SYSTEM_ONEAPI, Path.home() / "intel/oneapi":
        yield from sorted(root.glob("compiler/20*/bin/icpx"), reverse=True)


def _present_compiler(release: Release) -> Path | None:
    return next((icpx for icpx in present_compilers() if release_of(icpx) == release), None)


def usual_compiler() -> Path:
    return _present_compiler(oneapi.parse(USUAL_COMPILER)) or _install_compiler(USUAL_COMPILER)


def default_release() -> Release:
    """For an environment that has no runtime yet."""
    present = next(present_compilers(), None)
    return release_of(present) if present else oneapi.parse(USUAL_COMPILER)


def _for_libsycl_of(release: Release) -> Toolchain:
    """The usual compiler, with the oldest tested headers. No other pairing has been tested."""
    return Toolchain(usual_compiler(), install_runtime(oneapi.TESTED[oneapi.oldest_like(release)]))


def for_wheel() -> list[Toolchain]:
    return list(map(_for_libsycl_of, oneapi.WHEEL_RELEASES))


def for_source_install() -> list[Toolchain]:
    """pip hides the environment's torch from a build, so each compiler here builds for its own."""
    one_of_each = {release_of(icpx): icpx for icpx in reversed(list(present_compilers()))}
    newest_first = sorted(one_of_each.items(), reverse=True)
    return [Toolchain(icpx) for release, icpx in newest_first if release >= min(oneapi.TESTED)]


def for_release(release: Release) -> Toolchain:
    """The matching compiler if it is present, or else the usual one."""
    if release >= OLDEST_FOR_XMX and (matching := _present_compiler(release)):
        return Toolchain(matching)
    if release not in oneapi.TESTED:
        tested = ", ".join(map(oneapi.spell, oneapi.TESTED))
        raise BuildError(
            f"oneAPI {oneapi.spell(release)} is not among the runtimes that onednn_ops was tested "
            f"with ({tested}), so only its own compiler can build for it: install that release's "
            "DPC++ compiler and run this again, or upgrade onednn_ops"
        )
    if release == oneapi.parse(USUAL_COMPILER):
        return Toolchain(usual_compiler())
    return _for_libsycl_of(release)


def has_recent_ocloc() -> bool:
    """Intel's offline GPU compiler, which makes native code. It comes with the driver."""
    if not shutil.which("ocloc"):
        return False
    answer = subprocess.run(["ocloc", "--version"], capture_output=True, text=True, check=False)
    return is_recent_driver(answer.stdout.strip())
