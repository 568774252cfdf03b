"""The `cpu` backend: SIMD kernels for the best instruction set that this processor has."""

import functools

import torch

from . import abi, library
from .problems import Problem

# Each variant with the level of onednn_ops_cpu_level that it needs, best last.
VARIANTS = {"baseline": 0, "avx512_on_avx2": 1, "avx2": 1, "avx512": 2}


@functools.cache
def variants() -> tuple[str, ...]:
    """Those that are built and that run here."""
    level = library.load("cpu_baseline").functions.onednn_ops_cpu_level()
    return tuple(
        name
        for name, needed in VARIANTS.items()
        if needed <= level and library.path_of(f"cpu_{name}").exists()
    )


def solve(problem: Problem, engine: str) -> str:
    available = variants()
    if engine not in VARIANTS:
        engine = available[-1]
    elif engine not in available:
        raise library.UnavailableError(
            f"ONEDNN_OPS_ENGINE={engine} cannot run here; choose from {', '.join(available)}"
        )
    context = abi.Context(threads=torch.get_num_threads())
    return library.load(f"cpu_{engine}").solve(problem, context)
