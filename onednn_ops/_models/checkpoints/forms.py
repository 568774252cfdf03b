"""Gives matrices that were quantized each in its own way one form, without rounding any."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import ALL, E8M0, Block, pack_nibbles, unpack_nibbles, widen_e8m0
from ..._core.qtensor import QTensor, flatten, unflatten
from ...nn._factored import Factored
from .decoders import transposed

Matrix = Tensor | QTensor | Factored  # or a stack of them
# For each format, one that holds all its values and those of its relatives.
_WIDER = dict.fromkeys(["int4", "int8", "uint8"], "uint8") | dict.fromkeys(["fp8", "mxfp8"], "fp8")


def parts_of(matrix: Matrix) -> tuple[Any, ...]:
    """`flatten`'s, with any factor before the layout."""
    *tensors, layout = flatten(matrix.core if isinstance(matrix, Factored) else matrix)
    return *tensors, matrix.factor if isinstance(matrix, Factored) else None, layout


def from_parts(*parts: Any) -> Any:
    core: Any = unflatten(*parts[:4], parts[5])
    return core if parts[4] is None else Factored(core, parts[4])


def _form_of(matrix: Matrix) -> Any:
    *tensors, layout = parts_of(matrix)
    return layout, [None if t is None else (t.dtype, t.shape[-2:]) for t in tensors]


def _with(matrix: QTensor, **changes: Any) -> QTensor:
    names = "data", "scale", "zero_point", "format", "block", "tensor_scale", "shape"
    return QTensor(**{name: getattr(matrix, name) for name in names} | changes)


def in_blocks_of(block: Block, matrix: QTensor) -> QTensor:
    """Each side of `block` divides the present one's."""
    if block == matrix.block:
        return matrix
    parts = {"scale": matrix.scale, "zero_point": matrix.zero_point}
    for dim in -2, -1:
        if (old := matrix.block[dim]) != (new := block[dim]):
            sources = torch.arange(0, matrix.shape[dim], new) // (
                matrix.shape[dim] if old == ALL else old
            )
            parts = {n: t if t is None else t.index_select(dim, sources) for n, t in parts.items()}
    return _with(matrix, block=block, **parts)


def _widened(matrix: QTensor) -> QTensor:
    data, scale, zero_point, _, _ = flatten(matrix)
    if matrix.format == "int4":
        data = unpack_nibbles(data, -1, matrix.shape[-1]).contiguous()
    elif matrix.format == "int8":
        data, zero_point = (
            data.view(torch.uint8) ^ 128,
            torch.full_like(scale, 128, dtype=torch.uint8),
        )
    elif matrix.scale is not None and matrix.scale.dtype == E8M0:
        scale = widen_e8m0(scale)
    format = _WIDER[str(matrix.format)]
    return _with(matrix, data=data, scale=scale.float(), zero_point=zero_point, format=format)


def _common_cores(a: QTensor, b: QTensor) -> list[Any] | None:
    if a.format != b.format:
        if _WIDER.get(str(a.format), a.format) != _WIDER.get(str(b.format), b.format):
            return None
        a, b = _widened(a), _widened(b)
    rows, cols = (
        math.gcd(*(side for side in sides if side != ALL)) or ALL
        for sides in zip(a.block, b.block, strict=True)
    )
    pair: list[Any] = [in_blocks_of((rows, cols), core) for core in (a, b)]
    if pair[0].scale.dtype != pair[1].scale.dtype:
        return [_with(core, scale=core.scale.float()) for core in pair]
    return pair


def with_factor_like(other: Tensor, core: QTensor, factor: Tensor | None) -> Factored:
    *stack, rows, cols = core.shape
    if other.is_floating_point():
        if factor is None:
            factor = flatten(core)[3].expand(*stack, rows, 1).contiguous()
        return Factored(_with(core, tensor_scale=None), factor)
    if factor is None:
        factor = torch.arange(cols, dtype=other.dtype).view(1, cols)
    return Factored(
        core, factor.expand(*stack, max(factor.shape[-2], other.shape[-2]), cols).contiguous()
    )


def as_floats(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix.dequantize(dtype)


def in_one_form(a: Any, b: Any, dtype: torch.dtype) -> list[Any]:
    """Where no format holds both, they become floats of `dtype`."""
    if _form_of(a) == _form_of(b):
        return [a, b]
    pairs = [matrix if isinstance(matrix, Factored) else (matrix, None) for matrix in (a, b)]
    (first, first_factor), (second, second_factor) = pairs
    is_packed = isinstance(first, QTensor) and isinstance(second, QTensor)
    if not (cores := _common_cores(first, second) if is_packed else None):
        return [as_floats(a, dtype), as_floats(b, dtype)]
    factors = [factor for factor in (first_factor, second_factor) if factor is not None]
    if not factors:
        return cores
    largest = max(factors, key=lambda factor: factor.shape[-2])
    return [
        with_factor_like(largest, core, own) for core, (_, own) in zip(cores, pairs, strict=True)
    ]


def flipped(matrix: Matrix) -> Matrix:
    """The transpose, as a view."""
    return matrix.dequantize().mT if isinstance(matrix, Factored) else matrix.mT


def dense_along_inputs(matrix: Any) -> Any:
    """As `quantize` lays it out, and as the kernels read it fastest."""
    if not isinstance(matrix, QTensor):
        return matrix
    data, *others, _ = flatten(matrix)
    if data.shape[-2] != matrix.shape[-2]:
        data = pack_nibbles(unpack_nibbles(data, -2, matrix.shape[-2]))
    elif data.is_contiguous():
        return matrix
    data, scale, zero_point = (t if t is None else transposed(t.mT) for t in (data, *others[:2]))
    return _with(matrix, data=data, scale=scale, zero_point=zero_point)
