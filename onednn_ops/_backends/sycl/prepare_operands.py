"""Gives a SYCL engine a problem as it needs it: with workspaces, and after any copies."""

from collections.abc import Generator, Iterator
from typing import cast

import torch
from torch import Tensor

from ..._core.qtensor import QTensor, layout_of, unflatten_qtensor
from ..._runtime import abi, scaling
from ..._runtime.problems import (
    Copy,
    Gather,
    Gemm,
    Operand,
    Prelu,
    Problem,
    Ragged,
    Route,
    Steps,
    with_dense_lines,
)
from . import tuning

# From this many results on, a product has enough tiles for work-groups to claim them as they go.
_CLAIM_TILES_FROM = 1 << 22
# Gathering slows Hopper's loads by a tenth, which from this many rows and columns exceeds a copy.
_COPY_ROWS_FROM = 4096
_STREAM_ROWS = 10  # up to these mean rows, Hopper always streams packed weights
# PReLU's chunks are sized to keep its partial sums few. Smaller ones end a launch more evenly.
_FINER_WITHOUT_SUMS = 8
# Routing gives a work-group at least this many slots. Each reads the counts of all the others.
_CHUNK_SLOTS, _MAX_CHUNKS = 512, 64
# In 16-bit elements: engines load lines that are a multiple of the first apart, best of the second.
_PITCH, _BEST_PITCH = 8, 64
_LINE_MULTIPLE = {"hopper": 1, "xe": 2, "xe_hpg": 8}  # what each engine asks of a line's length
# With fewer multiplications than this, launching copies costs more than the portable engine.
_ALIGN_FROM = 1 << 24


def _expanded(a: Operand, dtype: torch.dtype) -> Generator[Problem, None, Operand]:
    """Hopper expands only b in its kernel. The scales that can wait for the sums still do."""
    parts = scaling.split(a, -1)
    rows = parts.data.new_empty(a.shape, dtype=dtype)
    yield Gather(rows, a, None)
    if not isinstance(a, QTensor):
        return rows
    scale, tensor_scale = (part and part.values for part in (parts.sum_scale, parts.tensor_scale))
    layout = layout_of(a)._replace(format=0, packed_dim=0, padding=0)
    return unflatten_qtensor(rows, scale, None, tensor_scale, layout)


def _is_aligned(matrix: Tensor) -> bool:
    pitches = (step for step in matrix.stride() if step != 1)
    return not any(step % _PITCH for step in (*pitches, matrix.storage_offset()))


def _hopper_gathers(p: Gemm, device: torch.device) -> bool:
    """Its kernels for floats can, in loads of 16 bytes, and so can the one that streams weights."""
    a, rows = cast(Tensor, p.a), len(p.out)
    if a.stride(1) != 1 or a.shape[1] % _PITCH:
        return False
    if not scaling.is_low_precision(p):
        return min(rows, p.b.shape[-1]) < _COPY_ROWS_FROM
    b = scaling.split(p.b, -2).data
    shape = tuning.shape_for(p, device, "hopper")
    decodes = shape in (abi.SHAPES["auto"], abi.SHAPES["decode"]) and rows <= _STREAM_ROWS * len(b)
    return decodes and b.itemsize == b.stride(-2) == 1 and a.shape[1] % 32 == 0 and _is_aligned(a)


def _new_aligned(like: Tensor, *shape: int) -> Tensor:
    pitch = -(-shape[-1] // _BEST_PITCH) * _BEST_PITCH
    return like.new_empty(*shape[:-1], pitch)[..., : shape[-1]]


def _aligned(matrix: Tensor) -> Steps:
    """The same dimension stays dense."""
    if _is_aligned(matrix):
        return matrix
    by_rows = matrix.stride(-1) == 1
    out = _new_aligned(matrix, *(matrix if by_rows else matrix.mT).shape)
    out = out if by_rows else out.mT
    yield Copy(out, matrix)
    return out


def _gains_by_aligning(p: Gemm, engine: str) -> bool:
    """Whether aligned copies would bring a float product to the engine, and earn their cost."""
    if scaling.is_low_precision(p):
        return False
    a, b = p.tensors
    if a.dtype != b.dtype:
        return False
    rows, (k, cols) = p.out.shape[-2], b.shape[-2:]
    if p.ragged == Ragged.ROWS and rows < len(b):  # most of the weights would never be read
        return False
    if 0 in (*a.stride(), *b.stride()):  # a copy would spell out the broadcast
        return False
    a_by_rows, b_by_rows = a.stride(-1) == 1 or p.a_rows is not None, b.stride(-1) == 1
    # Where the groups or a gate's halves divide a line, its parts start at any address.
    divided = {Ragged.ROWS: not a_by_rows, Ragged.K: a_by_rows or not b_by_rows}.get(p.ragged)
    if divided or (b_by_rows and p.gate[0] == "halves" and cols // 2 % _PITCH):
        return False
    lengths = k if a_by_rows else rows, cols if b_by_rows else k
    multiplications = p.out.shape[:-1].numel() * cols * k if p.offsets is None else rows * cols * k
    return multiplications >= _ALIGN_FROM and not any(n % _LINE_MULTIPLE[engine] for n in lengths)


def _prepare_gemm(p: Gemm, device: torch.device, engine: str) -> Iterator[Problem]:
    a, arithmetic, parts = p.a, scaling.arithmetic(p), scaling.split(p.a, -1)
    if engine == "portable" or parts.dtype == torch.float32:
        yield p
        return
    aligns = _gains_by_aligning(p, engine)
    if p.a_rows is not None and not (engine == "hopper" and _hopper_gathers(p, device)):
        shape = len(p.a_rows), a.shape[1]
        a = (
            _new_aligned(parts.data, *shape)
            if aligns and shape[1] % _PITCH
            else parts.data.new_empty(shape)
        )
        yield Gather(a, p.a, p.a_rows)
        p = p._replace(a_rows=None)
    elif engine == "hopper" and not parts.is_plain and arithmetic.itemsize == len(a.shape) == 2:
        a = yield from _expanded(a, arithmetic)
    # Matrix engines load dense lines, and a copy costs far less than the portable engine.
    a = yield from with_dense_lines(a, anyway=True)
    b = yield from with_dense_lines(p.b, anyway=True)
    if aligns:
        a, b = (yield from _aligned(cast(Tensor, a))), (yield from _aligned(cast(Tensor, b)))
    claims = engine == "hopper" and p.out.numel() >= _CLAIM_TILES_FROM
    counter = p.out.new_empty(1, dtype=torch.int32) if claims else None
    yield p._replace(a=a, b=b, tile_counter=counter)


def prepare(problem: Problem, device: torch.device, engine: str) -> list[Problem]:
    if isinstance(problem, Gemm):
        return [p for p in _prepare_gemm(problem, device, engine) if p.out.numel()]
    if isinstance(problem, Prelu) and problem.sums is None:
        return [problem._replace(chunks=problem.chunks * _FINER_WITHOUT_SUMS)]
    if isinstance(problem, Route):
        chunks = min(max(problem.ids.numel() // _CHUNK_SLOTS, 1), _MAX_CHUNKS)
        if chunks > 1:
            return [problem._replace(counts=problem.out.new_empty(chunks, len(problem.parts()[0])))]
    return [problem]
