"""The number formats and each format's recipe, as functions of a float32 tensor."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.formats import (
    ALL,
    E2M1,
    E4M3,
    E8M0,
    FORMATS,
    Block,
    count_blocks,
    pack_nibbles,
    spread,
)

_MIN_SCALE = 2.0**-126
# The midpoints between e2m1's magnitudes.
_E2M1_TIES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class Quantized(NamedTuple):
    """As a QTensor holds them: 4-bit data is packed, and an e8m0 scale is uint8."""

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None = None


def largest(dtype: torch.dtype) -> float:
    if dtype == E2M1:
        return 6.0
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float32 to fp8, an integer type or unpacked e2m1 codes, and saturates."""
    if dtype == E2M1:
        sizes = values.abs()
        codes = 8 * (values.signbit() & (sizes == sizes)).to(torch.uint8)
        for below, tie in enumerate(_E2M1_TIES):
            codes += sizes >= tie if below % 2 else sizes > tie
        return codes
    if dtype.is_floating_point:
        return values.clamp(-largest(dtype), largest(dtype)).to(dtype)
    whole = values.nan_to_num(0.0).clamp(-(2.0**32), 2.0**32).round().long()
    return whole.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _divide(values: Tensor, number: float) -> Tensor:
    # On a GPU, torch would multiply by the reciprocal of a Python number.
    return values / torch.full_like(values, number)


def block_maxima(values: Tensor, block: Block) -> Tensor:
    """Each block's greatest value, or 0 if that is greater. NaN wins."""
    for dim in (-1, -2):
        size = values.shape[dim]
        count = count_blocks(size, block[dim])
        length = max(size if count <= 1 else block[dim], 1)
        padded = pad(values.movedim(dim, -1), (0, count * length - size))
        values = padded.unflatten(-1, (count, length)).amax(-1).movedim(-1, dim)
    return values.clamp(min=0).abs()


def mx_scale(amax: Tensor, element: torch.dtype, ceil: bool = False) -> Tensor:
    """The e8m0 codes."""
    bits = amax.view(torch.int32)
    mantissa, exponent = math.frexp(largest(element))
    codes = (bits >> 23 & 0xFF) - (exponent - 1)
    if ceil:
        codes += (bits & 0x7FFFFF) > int((2 * mantissa - 1) * 2**23)
    return torch.where(amax.isfinite(), codes.clamp(min=0), 255).to(torch.uint8)


def _unless_special(scale: Tensor, amax: Tensor) -> Tensor:
    return torch.where(amax.isfinite(), torch.where(amax == 0, 1.0, scale), torch.nan)


def fp_scale(amax: Tensor) -> Tensor:
    """nvfp4's e4m3 scale."""
    return narrow(_unless_special(_divide(amax, largest(E2M1)).clamp(min=2.0**-6), amax), E4M3)


def float_scale(amax: Tensor, largest_element: float) -> Tensor:
    return _unless_special(_divide(amax, largest_element).clamp(min=_MIN_SCALE), amax)


def affine_scale(above: Tensor, below: Tensor, highest: int, dropped_bits: int) -> Tensor:
    """For blocks that reach from -below to above. It is rounded up to fewer bits, in float32."""
    step = _divide(above + below, highest)
    step = torch.where(step.isinf(), _divide(above / 2 + below / 2, highest / 2), step)
    bits, low = step.clamp(min=_MIN_SCALE).view(torch.int32), (1 << dropped_bits) - 1
    return _unless_special(((bits + low) & ~low).view(torch.float32), above.maximum(below))


def tensor_scale(x: Tensor) -> Tensor:
    """The second level of nvfp4, by which each matrix is divided before `quantize`."""
    finite_amax = block_maxima(x.abs().nan_to_num(0.0, 0.0), (ALL, ALL))
    return float_scale(finite_amax, largest(E4M3) * largest(E2M1))


def quantize(x: Tensor, format: str, block: Block | None = None, ceil: bool = False) -> Quantized:
    """x has two or more dimensions. Every code of a block whose scale is NaN is 0."""
    element, scale_type, default_block = known = FORMATS[format]
    block = block or default_block
    zero_point = None
    amax = block_maxima(x.abs(), block)

    def each(per_block: Tensor) -> Tensor:
        return spread(per_block, block, x.shape)

    if known.affine:
        below, highest = block_maxima(-x, block), 15 if known.packed else 255
        scale = step = affine_scale(
            block_maxima(x, block), below, highest, 32 - 8 * scale_type.itemsize
        )
        if scale_type == torch.bfloat16:  # conversion would give NaN other bits on some devices
            scale = (step.view(torch.int32) >> 16).short().view(scale_type)
        zero_point = narrow(below / step, torch.uint8)
        data = narrow(((x / each(step)).round() + each(zero_point)).clamp(0, highest), torch.uint8)
    elif scale_type == E8M0:
        scale = mx_scale(amax, element, ceil)
        data = narrow(x * each(((254 - scale.int()) << 23).view(torch.float32)), element)
    else:
        scale = fp_scale(amax) if scale_type == E4M3 else float_scale(amax, largest(element))
        data = narrow(x / each(scale.float()), element)

    codes = (data.view(torch.uint8) * each(amax.isfinite())).contiguous()
    if known.packed:
        codes = pack_nibbles(codes)
    return Quantized(codes.view(data.dtype), scale, zero_point)
