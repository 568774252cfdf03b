"""The `cpu` backend: SIMD kernels for the best instruction set that this processor has."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import abi, library
from .._runtime.buffers import Runner
from .._runtime.encode import Encoded, Locate
from .._runtime.problems import Problem

# Each variant with the level of onednn_ops_cpu_level that it needs, best last.
VARIANTS = {"baseline": 0, "avx512_on_avx2": 1, "avx2": 1, "avx512": 2}
_FAST_BF16_PAIRS, _AMX = 3, 4
_OMP_PAUSE_SOFT = 1


def _end_openmp_threads() -> None:
    """A forked child would wait for them for ever. Each side starts new ones when it needs them."""
    with contextlib.suppress(OSError, AttributeError):  # another runtime, or an older one
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


if sys.platform == "linux":
    os.register_at_fork(before=_end_openmp_threads)


def _level() -> int:
    level: int = library.load("cpu_baseline").functions.onednn_ops_cpu_level()
    return level


def multiplies_bf16_pairs() -> bool:
    """Whether the kernels use the processor's bf16 instructions, as torch does."""
    return _level() == _FAST_BF16_PAIRS


def uses_amx() -> bool:
    """Whether the kernels multiply bf16 on AMX."""
    return _level() == _AMX


@functools.cache
def variants() -> tuple[str, ...]:
    """Those that are built and that run here."""
    return tuple(
        name
        for name, needed in VARIANTS.items()
        if needed <= _level() and library.path_of(f"cpu_{name}").exists()
    )


def prefer_huge_pages(result: Tensor) -> None:
    """As the kernels do for their own results."""
    advise = library.load("cpu_baseline").functions.onednn_ops_prefer_huge_pages
    advise(ctypes.c_void_p(result.data_ptr()), ctypes.c_int64(result.nbytes))


def runner(problems: Sequence[Problem], locate: Locate, engine: str) -> Runner:
    available = variants()
    if engine == "auto":
        engine = available[-1]
    elif engine not in available:
        raise library.UnavailableError(
            f"ONEDNN_OPS_ENGINE={engine} cannot run on this CPU; choose from {', '.join(available)}"
        )
    kernels, steps = library.load(f"cpu_{engine}"), Encoded(problems, locate)

    def run(buffers: Sequence[Tensor], rows: int) -> str:
        context = abi.Context()
        context.threads = torch.get_num_threads()
        return kernels.run(steps, [rows, *map(Tensor.data_ptr, buffers)], context)

    return run
