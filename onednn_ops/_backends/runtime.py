"""Picks the SYCL libraries that fit torch's runtime. A process must hold only one runtime."""

import functools
import re

import torch

from .._build.sycl import library_name
from . import library

Version = tuple[int, int]


def torch_version() -> Version | None:
    """The oneAPI release that torch was built with. `torch.version.xpu` is like "20250302"."""
    text = getattr(torch.version, "xpu", None)
    return (int(text) // 10000, int(text) // 100 % 100) if text else None


def fits(built: Version, runtime: Version) -> bool:
    """A runtime serves its own year's earlier compilers. Each year has had a new libsycl."""
    return built[0] == runtime[0] and built <= runtime


def spell(version: Version) -> str:
    return f"oneAPI {version[0]}.{version[1]}"


@functools.cache
def chosen_version() -> Version:
    names = " ".join(path.name for path in library.FOLDER.glob("*-portable.so"))
    built = sorted((int(a), int(b)) for a, b in re.findall(r"sycl-(\d+)\.(\d+)-", names))
    if not built:
        raise library.UnavailableError(f"no SYCL library has been built: {library.BUILD_FOR_XPU}")
    wanted = torch_version()
    fitting = [version for version in built if wanted is None or fits(version, wanted)]
    if wanted and not fitting:
        raise library.UnavailableError(
            f"torch {torch.__version__} runs on {spell(wanted)}, but onednn_ops was built with "
            f"{' and '.join(map(spell, built))}: install {spell(wanted)}, and "
            f"{library.BUILD_FOR_XPU}"
        )
    return fitting[-1]


def name_of(engine: str, emulated: bool = False) -> str:
    return library_name(chosen_version(), engine, emulated)
