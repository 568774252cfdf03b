"""Where a low-precision product applies its operands' scales, and in what type it may multiply."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOATS
from .._core.formats import ALL, E2M1, E4M3, E8M0, UINT4, Block
from .._core.qtensor import QTensor, element_type, flatten, layout_of, scale_type
from .problems import Gemm, Operand

_16_BIT = (torch.bfloat16, torch.float16)
_INTEGERS = (torch.int8, torch.uint8, UINT4)


class Blocks(NamedTuple):
    values: Tensor
    dtype: torch.dtype  # an e8m0 tensor is held as uint8
    block: Block = (1, 1)


class Split(NamedTuple):
    """An operand, with those scales set apart that can wait for the sums."""

    data: Tensor
    dtype: torch.dtype
    packed_dim: int = 0
    zero_point: Blocks | None = None
    scale: Blocks | None = None
    sum_scale: Blocks | None = None  # these two broadcast against the result
    tensor_scale: Blocks | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a kernel for floats can read it."""
        return self.dtype in FLOATS and self.zero_point is None and self.scale is None

    def is_exact_in(self, dtype: torch.dtype) -> bool:
        """Whether a 16-bit type holds every value that the elements can stand for."""
        if self.dtype in FLOATS:
            return self.is_plain and self.dtype == dtype
        if self.zero_point is not None:
            # The difference must be within 256, for bfloat16.
            like = torch.int8 if self.dtype == torch.int8 else torch.uint8
            return self.dtype in _INTEGERS and self.zero_point.dtype == like and self.scale is None
        if self.scale is None or (self.dtype, self.scale.dtype) == (E2M1, E4M3):
            return True
        return self.scale.dtype == E8M0 and dtype == torch.bfloat16


def split(operand: Operand, k_dim: int | None) -> Split:
    """`k_dim` is -1 for a, -2 for b, and None where nothing is summed."""
    if not isinstance(operand, QTensor):
        return Split(operand, operand.dtype)
    data, scale, zero_point, tensor_scale, _ = flatten(operand)
    layout = layout_of(operand)
    parts = {}
    if zero_point is not None:
        parts["zero_point"] = Blocks(zero_point, zero_point.dtype, layout.zero_point_block)
    if dtype := scale_type(operand):
        counts = (1, 1, *scale.shape)
        waits = (
            k_dim and counts[k_dim] == 1 and counts[-3 - k_dim] in (1, operand.shape[-3 - k_dim])
        )
        parts["sum_scale" if waits else "scale"] = Blocks(scale, dtype, layout.scale_block)
    if tensor_scale is not None:
        parts["tensor_scale"] = Blocks(tensor_scale, tensor_scale.dtype, (ALL, ALL))
    return Split(data, element_type(operand), layout.packed_dim, **parts)


def split_operands(p: Gemm) -> tuple[Split, Split]:
    return split(p.a, -1), split(p.b, -2)


def arithmetic(p: Gemm) -> torch.dtype:
    """int32 for exact sums of integers. Otherwise the narrowest type for both operands' values.

    Beside 16-bit floats in `a`, a weight may be rounded once. Nothing else may be.
    """
    a, b = split_operands(p)
    if all(x.dtype in _INTEGERS and x.scale is None for x in (a, b)):
        return torch.int32
    if a.is_plain and a.dtype in _16_BIT and b.dtype not in FLOATS:
        return a.dtype
    return next((t for t in _16_BIT if a.is_exact_in(t) and b.is_exact_in(t)), torch.float32)


def is_low_precision(p: Gemm) -> bool:
    """Whether it has anything that the kernels for floats leave out."""
    tensors = p.a, p.b, p.out, p.bias, p.residual
    return (p.out_scale is not None or p.out_zero_point is not None) or any(
        t is not None and (isinstance(t, QTensor) or t.dtype not in FLOATS) for t in tensors
    )


def is_exact(p: Gemm) -> bool:
    """Whether integer sums are stored as they are."""
    a, b = split_operands(p)
    steps = a.sum_scale, a.tensor_scale, b.sum_scale, b.tensor_scale, p.bias, p.residual
    steps += p.out_scale, p.out_zero_point, p.pre_activation  # type: ignore[assignment]
    bare = all(step is None for step in steps) and not p.activation.algorithm
    return bare and p.out_format is None and p.out.dtype == torch.int32 == arithmetic(p)
