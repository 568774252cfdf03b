"""PReLU's two private operators, which view any rank and broadcast as groups, rows and columns."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._runtime.problems import Copy, GroupSums, Plan, Prelu, Problem, copied
from ..native import Native, Wanted

_AXES = 3  # of groups, and of rows
_CHUNK_ELEMENTS = 1 << 14
# A chunk has a sum for each of its slopes, so this keeps the sums a small fraction of x.
_MIN_CHUNK_ROWS = 128
# One work-group adds up a column of sums. More than this many are added in two steps.
_MAX_SUMS = 256


class _Tensors(NamedTuple):
    """All have x's rank."""

    x: Tensor
    weight: Tensor
    grad: Tensor | None
    out: Tensor | None
    grad_weight: Tensor | None


class _Axis(NamedTuple):
    size: int
    shared: bool  # one slope serves all of it
    strides: tuple[int, ...]  # for each of _Tensors


_UNIT = _Axis(1, True, (0,) * len(_Tensors._fields))


def aligned(weight: Tensor, rank: int) -> Tensor:
    """A view of x's rank. As in torch, a vector lies along dimension 1."""
    if weight.dim() == rank:
        return weight
    return weight.view([weight.numel() if dim == 1 else 1 for dim in range(rank)])


def _check(x: Tensor, weight: Tensor, integers: Sequence[torch.dtype] = ()) -> None:
    checks.check_dtype("x", x.dtype, (*checks.FLOATS, *integers))
    slopes = (*checks.floats_beside(x.dtype), *(integers if x.dtype in integers else ()))
    checks.check_dtype("weight", weight.dtype, slopes)
    if weight.dim() == x.dim():
        pairs = zip(weight.shape, x.shape, strict=True)
        fits = all(size == full or size == 1 for size, full in pairs)
    else:
        count = weight.numel()
        fits = weight.dim() <= 1 and (count == 1 or (x.dim() > 1 and count == x.shape[1]))
    if not fits:
        channels = f"one for each channel, [{x.shape[1]}]; " if x.dim() > 1 else ""
        raise ValueError(
            f"weight must be one value, [] or [1]; {channels}or of x's rank, with each size 1 or "
            f"as in x's {list(x.shape)}; got {list(weight.shape)}"
        )


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _merged_axes(tensors: _Tensors) -> list[_Axis]:
    """As few as every tensor's strides allow, in the result's memory order."""
    x, weight = tensors.x, tensors.weight
    axes: list[_Axis] = []
    for dim in _memory_order(torch.empty_like(x) if tensors.out is None else tensors.out):
        size, shared = x.shape[dim], weight.shape[dim] == 1
        if size == 1:
            continue
        strides = tuple(0 if t is None or t.shape[dim] == 1 else t.stride(dim) for t in tensors)
        if axes and axes[-1][1:] == (shared, tuple(size * stride for stride in strides)):
            size *= axes.pop().size
        axes.append(_Axis(size, shared, strides))
    return axes or [_UNIT]


def _through_copies(tensors: _Tensors) -> Iterator[Problem]:
    """With the slopes' own dimensions first, dense copies merge into two axes."""
    x, weight, grad, out, grad_weight = tensors
    order = _memory_order(weight if grad_weight is None else grad_weight)
    order.sort(key=lambda dim: weight.shape[dim] == 1)
    x = yield from copied(x.permute(order))
    slopes = yield from copied(weight.permute(order))
    grad = None if grad is None else (yield from copied(grad.permute(order)))
    result = x.new_empty(x.shape)
    grad_weight = None if grad_weight is None else grad_weight.permute(order)
    yield from _steps(_Tensors(x, slopes, grad, None if out is None else result, grad_weight))
    if out is not None:
        yield Copy(out.permute(order), result)


def _add_up(grad_weight: Tensor, sums: Tensor) -> Iterator[Problem]:
    """Each row of `sums` is laid out as the dense `grad_weight` is."""
    if len(sums) > _MAX_SUMS:
        fewer = sums.new_empty(math.isqrt(len(sums)), sums.shape[1])
        yield GroupSums(fewer, sums)
        sums = fewer
    yield GroupSums(grad_weight.as_strided((1, sums.shape[1]), (0, 1)), sums)


def _steps(tensors: _Tensors) -> Iterator[Problem]:
    grad_weight, slopes = tensors.grad_weight, tensors.weight.numel()
    if not tensors.x.numel():
        if grad_weight is not None:
            yield from _add_up(grad_weight, grad_weight.new_empty(0, slopes))
        return
    *outer, cols = _merged_axes(tensors)
    groups, rows = ([axis for axis in outer if axis.shared == shared] for shared in (False, True))
    if max(len(groups), len(rows)) > _AXES:
        yield from _through_copies(tensors)
        return

    axes = [*(groups + [_UNIT] * _AXES)[:_AXES], *(rows + [_UNIT] * _AXES)[:_AXES], cols]
    full, own = [axis.size for axis in axes], [1 if axis.shared else axis.size for axis in axes]
    x, weight, grad, out, sums = (
        None if tensor is None else tensor.as_strided(shape, [axis.strides[i] for axis in axes])
        for i, (tensor, shape) in enumerate(zip(tensors, (full, own, full, full, own), strict=True))
    )
    assert x is not None
    assert weight is not None
    row_count = math.prod(axis.size for axis in rows)
    chunks = -(-row_count * cols.size // _CHUNK_ELEMENTS)
    if not cols.shared:
        chunks = min(chunks, -(-row_count // (1 if sums is None else _MIN_CHUNK_ROWS)))
    if grad_weight is None or sums is None or chunks == 1:
        yield Prelu(x, weight, grad, out, sums, chunks)
        return
    parts = x.new_empty(chunks, slopes, dtype=torch.promote_types(x.dtype, torch.float32))
    strides = list(sums.stride())
    own[_AXES], strides[_AXES] = chunks, slopes
    yield Prelu(x, weight, grad, out, parts.as_strided(own, strides), chunks)
    yield from _add_up(grad_weight, parts)


def _forward(x: Tensor, weight: Tensor) -> Plan:
    _check(x, weight, checks.INTEGERS)
    out = torch.empty_like(x)
    yield [out]
    if not weight.is_floating_point():
        weight = yield from copied(weight, torch.float32)
    yield from _steps(_Tensors(x, aligned(weight, x.dim()), None, out, None))


def _backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: Wanted) -> Plan:
    """Those wanted of the gradients of x and the weight."""
    _check(x, weight)
    checks.check_dtype("grad", grad.dtype, (x.dtype,))
    if grad.shape != x.shape:
        raise ValueError(f"grad must have x's shape, {list(x.shape)}; got {list(grad.shape)}")
    grad_x = torch.empty_like(x) if wanted[0] else None
    grad_weight = torch.empty_like(weight) if wanted[1] else None
    yield [gradient for gradient in (grad_x, grad_weight) if gradient is not None]

    grad_weight = None if grad_weight is None else aligned(grad_weight, x.dim())
    if any(wanted):
        yield from _steps(_Tensors(x, aligned(weight, x.dim()), grad, grad_x, grad_weight))


# The chunks follow x's exact size, so that is part of the key.
forward = Native("prelu", _forward, "x")
backward = Native("prelu_backward", _backward, "x")
