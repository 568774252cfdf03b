"""Asks a matrix engine's library whether it takes a GEMM, so that its rules are written once."""

import ctypes

import torch
from torch import Tensor

from ..._runtime import library
from ..._runtime.encode import Encoded
from ..._runtime.problems import Gemm, map_tensors, tensors_in
from ..._runtime.rows import FixedRowsError, Resizable, Size
from . import runtime, xmx_variants

_LINE = 64  # bytes of a cache line
_BASE = 1 << 20  # an address as aligned as torch's allocations, and not null


def engine_takes(p: Gemm, device: torch.device, engine: str) -> bool:
    """For a GEMM on meta tensors, whose storages are assumed to be aligned."""
    if engine == "portable":
        return False
    for operand in tensors_in(p.a)[0], tensors_in(p.b)[0]:
        for size, stride in zip(operand.shape, operand.stride(), strict=True):
            step = size if stride == 1 else stride
            # The answer must hold for every row count, so alignments must not vary with it.
            if isinstance(step, Size) and (stride == 1 or step.slope * operand.itemsize % _LINE):
                raise FixedRowsError

    def locate(tensor: Tensor) -> tuple[int, int]:
        return 0, _BASE + int(tensor.storage_offset()) * tensor.itemsize

    steps = Encoded(
        [map_tensors(lambda t: t.pair[0] if isinstance(t, Resizable) else t, p)], locate
    )
    kernels = library.load("cuda" if engine == "hopper" else runtime.name_of(engine))
    refused = ctypes.c_uint64(0 if engine == "hopper" else xmx_variants.refused(engine, device))
    problem = ctypes.byref(steps.steps[0].problem)
    return bool(kernels.functions.onednn_ops_engine_takes(problem, refused))
