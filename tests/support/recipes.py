"""Checks quantize's bits against the reference recipes."""

import math

import torch

from onednn_ops import quantize
from onednn_ops._backends.reference import recipes
from onednn_ops._core.formats import FORMATS, spread
from onednn_ops._core.qtensor import flatten

# Each format, with each option that changes its recipe.
RECIPES = [
    *((name, {}) for name in FORMATS),
    ("nvfp4", {"tensor_scale": False}),
    *((name, {"rounding": "ceil"}) for name in ("mxfp8", "mxfp8_e5m2", "mxfp4")),
]


def bytes_of(tensor):
    return tensor.cpu().flatten().view(torch.uint8)


def assert_follows_recipe(x, format, block=None, rounding="floor", tensor_scale=True):
    """Every byte equals that of the recipe in plain torch, on the CPU."""
    q = quantize(x, format, block=block, rounding=rounding, tensor_scale=tensor_scale)
    wide, second_level = torch.atleast_2d(x.cpu().float()), None
    if format == "nvfp4" and tensor_scale:
        second_level = recipes.tensor_scale(wide)
        wide = wide / second_level
    want = *recipes.quantize(wide, format, block, rounding == "ceil"), second_level
    case = format, block, rounding, tensor_scale, x.shape, x.stride(), x.dtype
    assert q.shape == x.shape
    for mine, theirs in zip(flatten(q)[:4], want, strict=True):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape[-x.dim() :]), case
            assert torch.equal(bytes_of(mine), bytes_of(theirs)), case
    return q


def assert_quantized_with(x, format, scale, zero_point, block):
    """The elements of a static `quantize`, against one torch operator for each step."""
    q = quantize(x, format, block=block, scale=scale, zero_point=zero_point)
    values = x.cpu().float() / spread(scale.cpu().float(), block, x.shape)
    if zero_point is not None:
        values += spread(zero_point.cpu().float(), block, x.shape)
    want = recipes.narrow(values, FORMATS[format].element)
    torch.testing.assert_close(q.data.cpu().float(), want.float(), rtol=0, atol=0, equal_nan=True)
    assert (q.data.dtype, q.format) == (want.dtype, format)
    return q


def wild(*shape, dtype=torch.float32, special=True):
    """Rows of every size that the type has, with zeros of both signs and a few NaN and Inf."""
    info = torch.finfo(dtype)
    exponents = torch.empty(*shape[:-1], 1).uniform_(math.log2(info.tiny) - 12, math.log2(info.max))
    x = (torch.randn(shape) * exponents.exp2()).clamp(-info.max, info.max)
    x *= torch.rand(shape) > 0.1
    for value in (torch.nan, -torch.nan, torch.inf, -torch.inf) if special else ():
        x[torch.rand(shape) < 5e-4] = value
    return x.to(dtype)
