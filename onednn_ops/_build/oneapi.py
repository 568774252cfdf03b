"""oneAPI's releases, and which of their runtimes a library serves."""

import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

Release = tuple[int, int]

# `make test-dist` runs the wheel on each of these, in the latest intel-sycl-rt that is named here.
TESTED: dict[Release, str] = {
    (2025, 1): "2025.1.1",
    (2025, 2): "2025.2.2",
    (2025, 3): "2025.3.3",
    (2026, 0): "2026.0.0",
    (2026, 1): "2026.1.2",
    (2026, 2): "2026.2.1",
}


class Runtime(NamedTuple):
    """An installation of intel-sycl-rt, which has the headers too."""

    release: Release
    prefix: Path


def parse(version: str) -> Release:
    year, minor = version.split(".")[:2]
    return int(year), int(minor)


def spell(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def serves(built: Release, runtime: Release) -> bool:
    """Each year has had a new libsycl. Within one, only what was tested is trusted."""
    return built == runtime or (runtime in TESTED and built[0] == runtime[0] and built < runtime)


def oldest_like(release: Release) -> Release:
    """The release to build for, so that the library serves as many others as it can."""
    return min((tested for tested in TESTED if serves(tested, release)), default=release)


# The wheel has libraries for these: one for each libsycl.
WHEEL_RELEASES = sorted(set(map(oldest_like, TESTED)))


def find_runtime(prefix: Path | None = None) -> Runtime | None:
    """That of this environment, or of one that pip has filled at `prefix`."""
    folders = list(map(str, prefix.glob("lib/*/*-packages"))) if prefix else sys.path
    for package in metadata.distributions(name="intel-sycl-rt", path=folders):
        for file in package.files or ():
            if re.fullmatch(r"libsycl\.so\.\d+", file.name):
                return Runtime(parse(package.version), Path(str(file.locate())).resolve().parents[1])
    return None
