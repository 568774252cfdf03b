"""quantize's private operators: one finds the scales, and one is given them."""

from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from ..._core import checks
from ..._core.formats import ALL, FORMATS
from ..._core.qtensor import flatten, unflatten_qtensor
from ..._runtime.problems import Operand, Plan, Quantize, QuantizeStatic, Steps, copied
from ..native import Native
from .blocks import new_blocks, one_for_each

# Blocks that are too few to fill a device are cut into parts of at least this many elements.
_MIN_PART = 2**15
_MAX_PARTS = 2**12


def _as_stack(x: Tensor) -> Steps:
    """[G,rows,cols]"""
    if x.dim() == 1:
        return x[None, None]
    pairs = zip(x.shape[:-2], x.stride()[:-2], strict=True)
    leading = [(size, stride) for size, stride in pairs if size != 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(leading)):
        x = yield from copied(x)
    return x.view(prod(x.shape[:-2]), *x.shape[-2:])


def _with_workspace(p: Quantize) -> Quantize:
    blocks, (rows, cols) = p.out.numel(), p.block_sizes
    if rows * cols < 2 * _MIN_PART or 2 * blocks > _MAX_PARTS:
        return p
    parts = min(rows * cols // _MIN_PART, _MAX_PARTS // max(blocks, 1))
    return p._replace(ranges=p.out.new_empty(blocks, parts, 2, dtype=torch.int32))


def _plan(
    x: Tensor, format: str, block_rows: int, block_cols: int, ceil: bool, two_levels: bool
) -> Plan:
    """The data and the scale; then the zero point, or the tensor scale."""
    checks.check_dtype("x", x.dtype, checks.FLOATS)
    if x.dim() == 0:
        raise ValueError("x must have one or more dimensions; got a scalar")
    block = block_rows, block_cols
    data, scale = new_blocks(x, x.shape, format, block)
    zero_point = one_for_each(x, x.shape, block, torch.uint8) if FORMATS[format].affine else None
    tensor_scale = one_for_each(x, x.shape, (ALL, ALL), torch.float32) if two_levels else None
    yield [result for result in (data, scale, zero_point, tensor_scale) if result is not None]

    stack = yield from _as_stack(x)
    if tensor_scale is not None:
        in_memory_order = stack.mT if stack.stride(1) < stack.stride(2) else stack
        yield _with_workspace(Quantize(tensor_scale, in_memory_order, None, (ALL, ALL)))
    yield _with_workspace(
        Quantize(scale, stack, format, block, ceil, data, zero_point, tensor_scale)
    )


def _static(x: Operand, format: str) -> Plan:
    """The data. x holds the floats, with the scale and the zero point that the data will have."""
    floats, scale, zero_point, _, layout = flatten(x)
    data = floats.new_empty(floats.shape, dtype=FORMATS[format].element)
    yield [data]

    parts = []
    for part in floats, scale, zero_point, data:
        if part is not None:
            part = yield from _as_stack(part.expand(*floats.shape[:-2], *(1, 1, *part.shape)[-2:]))
        parts.append(part)
    yield QuantizeStatic(parts[3], unflatten_qtensor(*parts[:3], None, layout))


forward, static = Native("quantize", _plan), Native("quantize_static", _static)
forward.differentiable = static.differentiable = None
