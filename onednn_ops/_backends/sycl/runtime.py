"""Picks the SYCL libraries that fit torch's runtime. A process must hold only one runtime."""

import functools
import re

import torch

from ..._build import oneapi
from ..._build.oneapi import Release
from ..._build.sycl import library_name
from ..._runtime import library


def current_release() -> Release | None:
    """An XPU torch's, which it spells like "20250302", or else the installed runtime's."""
    if text := getattr(torch.version, "xpu", None):
        return int(text) // 10000, int(text) // 100 % 100
    installed = oneapi.find_runtime()
    return installed.release if installed else None


def _refusal(built: list[Release], wanted: Release) -> str:
    served = {*built, *(r for r in oneapi.TESTED if any(oneapi.serves(b, r) for b in built))}
    remedy = library.BUILD_FOR_XPU
    if wanted not in oneapi.TESTED:
        remedy = (
            "upgrade onednn_ops, or install a torch for one of those, or install the DPC++ "
            f"compiler of oneAPI {oneapi.spell(wanted)} and {remedy}"
        )
    return (
        f"torch {torch.__version__} runs on oneAPI {oneapi.spell(wanted)}, but these libraries of "
        f"onednn_ops fit oneAPI {', '.join(map(oneapi.spell, sorted(served)))}: {remedy}"
    )


@functools.cache
def chosen_release() -> Release:
    names = " ".join(path.name for path in library.FOLDER.glob("*-portable.so"))
    built = sorted(map(oneapi.parse, re.findall(r"sycl-(\d+\.\d+)-", names)))
    if not built:
        raise library.UnavailableError(f"no SYCL library has been built: {library.BUILD_FOR_XPU}")
    wanted = current_release()
    fitting = [release for release in built if wanted is None or oneapi.serves(release, wanted)]
    if wanted and not fitting:
        raise library.UnavailableError(_refusal(built, wanted))
    return fitting[-1]


def name_of(engine: str) -> str:
    return library_name(chosen_release(), engine)
