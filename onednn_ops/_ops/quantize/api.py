"""quantize: its operator and its public function."""

from collections.abc import Sequence

from torch import Tensor

from ..._core import checks
from ..._core.formats import E8M0, FORMATS, Format, check_block, find_format
from ..._core.qtensor import QTensor
from .. import operands
from ..autograd import needs_autograd
from ..registry import composite
from . import plan
from .blocks import as_qtensor

_STATIC = [name for name, known in FORMATS.items() if not (known.microscaled or known.packed)]


def _frozen(tensor: Tensor) -> Tensor:
    """A float scale would otherwise seem to have a gradient."""
    return tensor.detach() if needs_autograd([tensor]) else tensor


def _check_static(format: str, known: Format, scale: object, zero_point: object) -> None:
    if scale is None and zero_point is not None:
        raise ValueError("zero_point needs a scale: without one, quantize finds both")
    if scale is not None and format not in _STATIC:
        raise ValueError(f"a given scale needs one of {', '.join(_STATIC)}; got {format!r}")
    if zero_point is not None and known.element.is_floating_point:
        raise ValueError(f"zero_point needs int8 or uint8; got {format!r}")


@composite(
    "quantize(Tensor x, str format, *, int[]? block=None, str rounding='floor', "
    "bool tensor_scale=True, Tensor? scale=None, Tensor? zero_point=None) -> Tensor[]"
)
def _quantize(
    x: Tensor,
    format: str,
    *,
    block: Sequence[int] | None = None,
    rounding: str = "floor",
    tensor_scale: bool = True,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> list[Tensor]:
    known = find_format(format)
    if rounding not in ("floor", "ceil"):
        raise ValueError(f"rounding must be 'floor' or 'ceil'; got {rounding!r}")
    if rounding == "ceil" and known.scale != E8M0:
        raise ValueError(
            f"rounding='ceil' concerns the MX formats' e8m0 scale, which {format} lacks"
        )
    _check_static(format, known, scale, zero_point)
    if scale is not None:
        checks.check_dtype("x", x.dtype, checks.FLOATS)
        checks.check_dtype("scale", scale.dtype, checks.FLOATS[:3])
        return list(
            plan.static(QTensor(_frozen(x), _frozen(scale), zero_point, block=block), format)
        )
    sizes = known.block if block is None else check_block(block)
    two_levels = tensor_scale and format == "nvfp4"
    return list(plan.forward(_frozen(x), format, *sizes, rounding == "ceil", two_levels))


def quantize(
    x: Tensor,
    format: str,
    *,
    block: Sequence[int] | None = None,
    rounding: str = "floor",
    tensor_scale: bool = True,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QTensor:
    """Scales each block of x by its largest magnitude, and rounds it to the format's elements.

    Every backend gives the same bits. No gradient passes through the result.

    Args:
        x: Any float tensor. Blocks lie along its last dimension, so `[G,K,N]` weights take
            `quantize(weight.mT, format).mT`.
        format: mxfp8, mxfp8_e5m2, mxfp4, nvfp4, fp8, fp8_e5m2, int8, uint8 or int4.
        block: `(rows, columns)` of the last two dimensions, where -1 means all. The last block
            may be short. By default, it is the format's.
        rounding: "ceil" picks an MX format's scale so that no element saturates.
        tensor_scale: Whether nvfp4 also has a float32 scale for each matrix.
        scale: For static quantization to int8, uint8 or fp8: the elements are then
            `x / scale + zero_point`, rounded and saturated. A tensor broadcasts or tiles as a
            QTensor's does.
        zero_point: Likewise, for int8 and uint8.
    """
    checks.check_python_types({"x": x}, {}, None)
    known = find_format(format)
    sizes = known.block if block is None else check_block(block)
    if not isinstance(rounding, str):
        raise TypeError(f"rounding must be 'floor' or 'ceil'; got {rounding!r}")
    checks.check_flag("tensor_scale", tensor_scale)
    _check_static(format, known, scale, zero_point)
    if (scale := operands.as_scale("scale", scale, x.device)) is not None:
        zero_point = operands.as_zero_point("zero_point", zero_point, x.device, known.element)
        (data,) = _quantize(
            x, format, rounding=rounding, block=block, scale=scale, zero_point=zero_point
        )
        return QTensor(data, scale.detach(), zero_point, format=format, block=block)
    results = _quantize(x, format, block=sizes, rounding=rounding, tensor_scale=tensor_scale)
    return as_qtensor(results, format, sizes, x.shape[-1])
