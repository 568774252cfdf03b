"""quantize: its operator and its public function."""

from collections.abc import Sequence

from torch import Tensor

from ..._core import checks
from ..._core.formats import E8M0, check_block, find_format
from ..._core.qtensor import QTensor
from ..autograd import needs_autograd
from ..registry import composite
from . import plan
from .blocks import as_qtensor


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
    source = x.detach() if needs_autograd([x]) else x
    two_levels = tensor_scale and format == "nvfp4"
    return list(plan.forward(source, format, *sizes, rounding == "ceil", two_levels))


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
