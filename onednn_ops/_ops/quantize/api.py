"""quantize: its checks, its plan, and the public function."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..._core import checks
from ..._core.formats import ALL, E8M0, FORMATS, UINT4, check_block, find_format
from ..._core.qtensor import QTensor
from ..._runtime.problems import Plan, Quantize, Steps, copied
from ..registry import composite, native, needs_autograd
from .blocks import as_qtensor, new_blocks, one_for_each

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
    return x.view(x.shape[:-2].numel(), *x.shape[-2:])


def _with_workspace(p: Quantize) -> Quantize:
    blocks, (rows, cols) = p.out.numel(), p.block_sizes
    parts = min(rows * cols // _MIN_PART, _MAX_PARTS // max(blocks, 1))
    if parts < 2:
        return p
    return p._replace(ranges=p.out.new_empty(blocks, parts, 2, dtype=torch.int32))


@native(
    "_quantize(Tensor x, str format, int block_rows, int block_cols, bool ceil, bool two_levels)"
    " -> Tensor[]",
    "quantize",
)
def _plan(
    x: Tensor, format: str, block_rows: int, block_cols: int, ceil: bool, two_levels: bool
) -> Plan:
    """The data and the scale; then int4's zero point, or the tensor scale."""
    checks.check_dtype("x", x.dtype, checks.FLOATS)
    if x.dim() == 0:
        raise ValueError("x must have one or more dimensions; got a scalar")
    block = block_rows, block_cols
    data, scale = new_blocks(x, x.shape, format, block)
    affine = FORMATS[format].element == UINT4
    zero_point = one_for_each(x, x.shape, block, torch.uint8) if affine else None
    tensor_scale = one_for_each(x, x.shape, (ALL, ALL), torch.float32) if two_levels else None
    yield [result for result in (data, scale, zero_point, tensor_scale) if result is not None]

    stack = yield from _as_stack(x)
    if tensor_scale is not None:
        in_memory_order = stack.mT if stack.stride(1) < stack.stride(2) else stack
        yield _with_workspace(Quantize(tensor_scale, in_memory_order, None, (ALL, ALL)))
    yield _with_workspace(
        Quantize(scale, stack, format, block, ceil, data, zero_point, tensor_scale)
    )


@composite(
    "quantize(Tensor x, str format, *, int[]? block=None, str rounding='floor', "
    "bool tensor_scale=True) -> Tensor[]"
)
def _quantize(
    x: Tensor,
    format: str,
    *,
    block: Sequence[int] | None = None,
    rounding: str = "floor",
    tensor_scale: bool = True,
) -> list[Tensor]:
    known = find_format(format)
    if rounding not in ("floor", "ceil"):
        raise ValueError(f"rounding must be 'floor' or 'ceil'; got {rounding!r}")
    if rounding == "ceil" and known.scale != E8M0:
        raise ValueError(
            f"rounding='ceil' concerns the MX formats' e8m0 scale, which {format} lacks"
        )
    sizes = known.block if block is None else check_block(block)
    # A float scale would otherwise seem to have a gradient.
    source = x.detach() if needs_autograd(x) else x
    return _plan(source, format, *sizes, rounding == "ceil", tensor_scale and format == "nvfp4")


def quantize(
    x: Tensor,
    format: str,
    *,
    block: Sequence[int] | None = None,
    rounding: str = "floor",
    tensor_scale: bool = True,
) -> QTensor:
    """Scales each block of x by its largest magnitude, and rounds it to the format's elements.

    Every backend gives the same bits. No gradient passes through the result.

    Args:
        x: Any float tensor. Blocks lie along its last dimension, so `[G,K,N]` weights take
            `quantize(weight.mT, format).mT`.
        format: mxfp8, mxfp8_e5m2, mxfp4, nvfp4, fp8, fp8_e5m2, int8 or int4.
        block: `(rows, columns)` of the last two dimensions, where -1 means all. The last block
            may be short. By default, it is the format's.
        rounding: "ceil" picks an MX format's scale so that no element saturates.
        tensor_scale: Whether nvfp4 also has a float32 scale for each matrix.
    """
    checks.check_python_types({"x": x}, {}, None)
    known = find_format(format)
    sizes = known.block if block is None else check_block(block)
    if not isinstance(rounding, str):
        raise TypeError(f"rounding must be 'floor' or 'ceil'; got {rounding!r}")
    checks.check_flag("tensor_scale", tensor_scale)
    results = _quantize(x, format, block=sizes, rounding=rounding, tensor_scale=tensor_scale)
    return as_qtensor(results, format, sizes, x.shape[-1])
