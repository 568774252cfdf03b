"""Gives a SYCL engine a problem as it needs it: with workspaces, and after any copies."""

from collections.abc import Generator, Iterator
from math import prod
from typing import cast

import torch
from torch import Tensor

from ..._build.sycl import XMX_ENGINES
from ..._core.qtensor import QTensor, layout_of, unflatten_qtensor
from ..._runtime import abi, scaling
from ..._runtime.problems import (
    Copy,
    GateBackward,
    Gather,
    Gemm,
    GroupSums,
    Operand,
    Prelu,
    Problem,
    Ragged,
    SortSlots,
    tensors_of,
    with_dense_lines,
)
from . import tuning
from .eligibility import engine_takes
from .padding import padded

# From this many results on, a GEMM has enough tiles for work-groups to claim them as they go.
_CLAIM_TILES_FROM = 1 << 22
# Gathering slows Hopper's loads by a tenth, which from this many rows and columns exceeds a copy.
_COPY_ROWS_FROM = 4096
# Up to these mean rows, the kernel that gathers is fastest.
_GEMV_ROWS = {"hopper": 10, "xe": 8, "xe_hpg": 8}
# PReLU's chunks are sized to keep its partial sums few. Smaller ones end a launch more evenly.
_FINER_WITHOUT_SUMS = 8
# Routing gives a work-group at least this many slots. Each reads the counts of all the others.
_CHUNK_SLOTS, _MAX_CHUNKS = 512, 64
_BEST_PITCH = 64  # elements: a copy's lines start at whole cache lines
# With fewer multiplications than this, launching copies costs more than the portable engine.
_ALIGN_FROM = 1 << 24
# Up to so many results, a long sum is split into parts of at least this length.
_FEW_RESULTS, _SPLIT_K, _MAX_SPLITS = 1 << 19, 512, 15


def _dequantized(a: Operand, dtype: torch.dtype) -> Generator[Problem, None, Operand]:
    """Hopper dequantizes only b in its kernel. Scales that apply to the accumulators still do."""
    parts = scaling.split(a, -1)
    rows = parts.data.new_empty(a.shape, dtype=dtype)
    yield Gather(rows, a, None)
    if not isinstance(a, QTensor):
        return rows
    scale, tensor_scale = (part and part.values for part in (parts.sum_scale, parts.tensor_scale))
    layout = layout_of(a)._replace(format=0, packed_dim=0, padding=0)
    return unflatten_qtensor(rows, scale, None, tensor_scale, layout)


def _gathers_in_kernel(p: Gemm, device: torch.device, engine: str) -> bool:
    """Whether the engine can read a's rows through `a_rows`, and that is faster than a copy."""
    rows = p.out.shape[0]
    if not engine_takes(p, device, engine):
        return False
    if engine == "hopper" and not scaling.is_low_precision(p):
        return min(p.b.shape[-1], rows) < _COPY_ROWS_FROM
    if engine == "xe_hpg" and scaling.is_low_precision(p):  # each lane reads a row of its own
        return True
    shape, most = tuning.shape_for(p, device, engine), _GEMV_ROWS[engine]
    return shape in (abi.SHAPES["auto"], abi.SHAPES["decode"]) and rows <= most * p.b.shape[0]


def _aligned_like(matrix: Tensor) -> Tensor:
    """A workspace in which the same dimension is dense."""
    if matrix.stride(-1) != 1:
        return _aligned_like(matrix.mT).mT
    *outer, length = matrix.shape
    return matrix.new_empty(*outer, -(-length // _BEST_PITCH) * _BEST_PITCH)[..., :length]


def _copies_pay(p: Gemm) -> bool:
    if scaling.is_low_precision(p):
        return False
    a, b = p.tensors
    rows, (k, cols) = p.out.shape[-2], b.shape[-2:]
    if p.ragged == Ragged.ROWS and rows < b.shape[0]:  # most of the weights would never be read
        return False
    if 0 in (*a.stride(), *b.stride()):  # a copy would spell out the broadcast
        return False
    return (prod(p.out.shape[:-1]) if p.offsets is None else rows) * cols * k >= _ALIGN_FROM


def _with_aligned_operands(p: Gemm, device: torch.device, engine: str) -> Gemm:
    """With new workspaces for as few of a and b as bring it to the engine, if their copies pay."""
    if engine_takes(p, device, engine) or not _copies_pay(p):
        return p
    a, b = map(_aligned_like, p.tensors)
    candidates = p._replace(a=a), p._replace(b=b), p._replace(a=a, b=b)
    return next((aligned for aligned in candidates if engine_takes(aligned, device, engine)), p)


def _prepare_gemm(p: Gemm, device: torch.device, engine: str) -> Iterator[Problem]:
    arithmetic, parts = scaling.arithmetic(p), scaling.split(p.a, -1)
    if engine == "portable" or parts.dtype == torch.float32:
        yield p
        return
    # Matrix engines load dense lines, and a copy costs far less than the portable engine.
    p = p._replace(b=(yield from with_dense_lines(p.b, anyway=True)))
    if p.a_rows is not None and not _gathers_in_kernel(p, device, engine):
        rows = parts.data.new_empty(p.a_rows.shape[0], p.a.shape[1])
        gathered = p._replace(a=rows, a_rows=None)
        aligned = _with_aligned_operands(gathered, device, engine)
        yield Gather(cast(Tensor, aligned.a), p.a, p.a_rows)
    else:
        a = p.a
        if engine == "hopper" and not parts.is_plain and arithmetic.itemsize == len(a.shape) == 2:
            a = yield from _dequantized(a, arithmetic)
        a = yield from with_dense_lines(a, anyway=True)
        aligned = _with_aligned_operands(p._replace(a=a), device, engine)
        if aligned.a is not a:
            yield Copy(cast(Tensor, aligned.a), cast(Tensor, a))
    if aligned.b is not p.b:
        yield Copy(cast(Tensor, aligned.b), cast(Tensor, p.b))
    if engine in XMX_ENGINES and not engine_takes(aligned, device, engine) and _copies_pay(aligned):
        before, large, after = padded(aligned)
        if engine_takes(large, device, engine):
            yield from (*before, large, *after)
            return
    claims = engine == "hopper" and p.out.numel() >= _CLAIM_TILES_FROM
    yield aligned._replace(tile_counter=p.out.new_empty(1, dtype=torch.int32) if claims else None)


def _split_k(p: Gemm, device: torch.device, engine: str) -> list[Problem]:
    """A small weight's gradient, such as a router's, has too few tiles to fill a GPU."""
    is_bare = len(tensors_of(p)) == 3 and not p.activation.algorithm and p.out.dim() == 2
    if not is_bare or scaling.is_low_precision(p) or p.tensors[0].stride(0) != 1:
        return [p]
    (a, b), (rows, cols), k = p.tensors, p.out.shape, p.a.shape[1]
    is_small = rows * cols <= _FEW_RESULTS and p.out.is_contiguous()
    if not (is_small and k >= 4 * _SPLIT_K and engine_takes(p, device, engine)):
        return [p]
    each = _SPLIT_K
    while k > _MAX_SPLITS * each:
        each *= 2
    splits = k // each
    whole = splits * each
    sums = p.out.new_empty(splits + (k > whole), rows, cols, dtype=torch.float32)
    left = a.as_strided((splits, rows, each), (each * a.stride(1), *a.stride()))
    right = b.as_strided((splits, each, cols), (each * b.stride(0), *b.stride()))
    rest = [Gemm(sums[splits], a[:, whole:], b[whole:])] if k > whole else []
    return [Gemm(sums[:splits], left, right), *rest, GroupSums(p.out.view(1, -1), sums.flatten(1))]


def prepare(problem: Problem, device: torch.device, engine: str) -> list[Problem]:
    if isinstance(problem, Gemm):
        steps = [p for p in _prepare_gemm(problem, device, engine) if p.out.numel()]
        parts = (_split_k(p, device, engine) if isinstance(p, Gemm) else [p] for p in steps)
        return [p for part in parts for p in part]
    if isinstance(problem, GateBackward) and problem.grad is not None and engine in XMX_ENGINES:
        rows, cols = problem.grad.shape
        return [problem._replace(terms=problem.out.new_empty(rows, -(-cols // abi.COLS_OF_TERM)))]
    if isinstance(problem, Prelu) and problem.sums is None:
        return [problem._replace(chunks=problem.chunks * _FINER_WITHOUT_SUMS)]
    if isinstance(problem, SortSlots):
        chunks = 1  # a power of two, so that few ranges of row counts need a program each
        while chunks < _MAX_CHUNKS and problem.ids.numel() >= 2 * chunks * _CHUNK_SLOTS:
            chunks *= 2
        if chunks > 1:
            return [problem._replace(counts=problem.out.new_empty(chunks, len(problem.parts()[0])))]
    return [problem]
