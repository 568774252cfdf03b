"""The gradient of a term that was broadcast: summed in float32, scaled, and rounded once."""

from collections.abc import Iterator
from math import gcd

import torch
from torch import Tensor

from ..._core.eltwise import Activation
from ..._runtime.problems import Copy, EltwiseBackward, GroupSums, Problem
from .merging import in_memory_order, merged, merged_input, merges, with_dense_rows

# A GPU sums a strip of columns in one work-group, and needs many to reach its bandwidth.
_STRIP, _ENOUGH_STRIPS = 64, 512
_MIN_ROWS, _MIN_PIECES = 128, 4  # below these, a second step costs more than it gains


def _wide(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.new_empty(shape, dtype=torch.promote_types(tensor.dtype, torch.float32))


def scaled(out: Tensor, matrix: Tensor, scale: float) -> Problem:
    return EltwiseBackward(out, matrix, matrix, Activation("linear", scale))


def _sum_groups(out: Tensor, rows: Tensor) -> Iterator[Problem]:
    groups, cols = out.shape
    each, pieces = rows.shape[0] // groups, 0
    if each >= _MIN_PIECES * _MIN_ROWS:
        strips = groups * -(-cols // _STRIP)
        pieces = min(_ENOUGH_STRIPS // strips * _MIN_ROWS, each) // _MIN_ROWS
    if groups > 1 and pieces:  # no piece may reach into the next group
        pieces = gcd(1 << pieces.bit_length() - 1, each)
    if pieces >= _MIN_PIECES:
        partial = _wide(out, groups * pieces, cols)
        yield GroupSums(partial, rows)
        rows = partial
    yield GroupSums(out, rows)


def broadcast_sum(out: Tensor, grad: Tensor, scale: float = 1.0) -> Iterator[Problem]:
    """out = scale * grad.sum_to_size(out.shape). out is dense, in any memory order."""
    if not out.numel():
        return
    out = out[(None,) * (grad.dim() - out.dim())]
    kept = in_memory_order(out)
    summed = [dim for dim in in_memory_order(grad) if dim not in kept]
    # A copy returns to Python, which costs a lone row more than its kernel does.
    if not summed and scale == 1 and len(kept) > 1:
        yield Copy(out, grad)
        return

    # Kept dimensions that lie outside the summed ones can be groups.
    splits = [(kept[:outer], kept[outer:]) for outer in range(len(kept) or 1)]
    viable = (split for split in splits if merges(grad, split[0] + summed, split[1]))
    groups, cols = next(viable, splits[0])
    rows = yield from merged_input(grad, groups + summed, cols)
    out = with_dense_rows(merged(out, groups, cols))
    if not summed:
        yield scaled(out, rows, scale)
    elif scale == 1:
        yield from _sum_groups(out, rows)
    else:
        sums = _wide(out, *out.shape)
        yield from _sum_groups(sums, rows)
        yield scaled(out, sums, scale)
