"""A GEMM's results, in floats or in a format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import checks
from .._core.formats import FORMATS
from .._core.qtensor import QTensor
from .._runtime.problems import Operand
from .operands import check_float_result, data_of, is_float
from .quantize.api import quantize
from .quantize.blocks import as_qtensor, new_blocks

_OUT_FORMATS = tuple(name for name, known in FORMATS.items() if known.microscaled)


def check_out_format(out_format: object, **others: object) -> None:
    """`others` would each decide something that the format does."""
    if out_format is None:
        return
    if out_format not in _OUT_FORMATS:
        error = ValueError if isinstance(out_format, str) else TypeError
        raise error(
            f"out_format must be one of {', '.join(_OUT_FORMATS)}; got {out_format!r}. "
            "For the other formats, call quantize on the result"
        )
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"{name} must be None with out_format, which sets the type and scales")


def allocate(
    a: Operand,
    b: Operand,
    shape: Sequence[int],
    dtype: torch.dtype,
    out_format: str | None,
    keep: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A Gemm's out and out_scales, and if `keep` its pre_activation."""
    like = data_of(a)
    if out_format is not None:
        _check_not_scalar(shape)
        if dtype == torch.float64:
            raise TypeError("out_format quantizes a float32 result, but an operand is float64")
        out, scales = new_blocks(like, shape, out_format, FORMATS[out_format].block)
        return out, scales, None
    out = like.new_empty(shape, dtype=dtype)
    if not keep:
        return out, None, None
    for operand in filter(is_float, (a, b)):
        dtype = torch.promote_types(dtype, data_of(operand).dtype)
    return out, None, like.new_empty(shape, dtype=dtype)


def has_two_levels(out_format: object, tensor_scale: object, **others: object) -> bool:
    """A tensor scale depends on the whole result, so no epilogue can apply it."""
    checks.check_flag("tensor_scale", tensor_scale)
    check_out_format(out_format, **others)
    return out_format == "nvfp4" and bool(tensor_scale)


def in_two_levels(result: Tensor) -> QTensor:
    """`result` is in float32."""
    if result.requires_grad:
        check_float_result(None, "nvfp4")
    _check_not_scalar(result.shape)
    return quantize(result, "nvfp4")


def _check_not_scalar(shape: Sequence[int]) -> None:
    if not shape:
        raise ValueError("out_format needs a result with one or more dimensions; got a scalar")


def as_quantized(results: Sequence[Tensor], out_format: str, cols: int) -> QTensor:
    return as_qtensor(results, out_format, FORMATS[out_format].block, cols)
