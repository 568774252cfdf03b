"""Allocates a quantized result's tensors, and makes a QTensor of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.formats import ALL, E8M0, FORMATS, NAMES, Block, count_blocks, stored_type
from ..._core.qtensor import QTensor, unflatten_qtensor


def one_for_each(like: Tensor, shape: Sequence[int], block: Block, dtype: torch.dtype) -> Tensor:
    counts = [count_blocks(shape[dim], block[dim]) for dim in (-2, -1)[-len(shape) :]]
    return like.new_empty(*shape[:-2], *counts, dtype=stored_type(dtype))


def new_blocks(
    like: Tensor, shape: Sequence[int], format: str, block: Block
) -> tuple[Tensor, Tensor]:
    """A QTensor's data and scale, unset."""
    known = FORMATS[format]
    data = one_for_each(like, shape, (1, 2 if known.packed else 1), known.element)
    return data, one_for_each(like, shape, block, known.scale)


def as_qtensor(results: Sequence[Tensor], format: str, sizes: Block, cols: int) -> QTensor:
    """Of an operator's results, for a tensor whose last dimension has `cols` elements."""
    known, (data, scale, *rest) = FORMATS[format], results
    affine = known.affine
    zero_point, second_level = (rest[0], None) if affine else (None, rest[0] if rest else None)
    padding = 1 if known.packed and cols % 2 else 0
    layout = (
        *(NAMES.index(format), -1 if known.packed else 0, padding, int(known.scale == E8M0)),
        *sizes,
        *(sizes if affine else (ALL, ALL)),
    )
    return unflatten_qtensor(data, scale, zero_point, second_level, layout)
