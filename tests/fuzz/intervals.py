"""For each element of a result, the float64 range in which a right one lies."""

from math import inf
from typing import NamedTuple

import torch
from support import FLOATS
from torch import Tensor

from onednn_ops._backends.reference import recipes
from onednn_ops._backends.reference.eltwise import activate
from onednn_ops._core.formats import E2M1, FORMATS, spread, widen_e2m1


def _rounded(values, dtype):
    if dtype in FLOATS:
        return values.to(dtype).double()
    codes = recipes.narrow(values.float() if dtype.is_floating_point else values, dtype)
    return (widen_e2m1(codes) if dtype == E2M1 else codes).double()


class Interval(NamedTuple):
    """Two NaN ends demand NaN. From -inf to inf, anything goes."""

    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, value, radius):
        radius = torch.where(value.isfinite(), radius, 0)
        return cls(value - radius, value + radius).unless(~radius.isfinite())

    @classmethod
    def spanning(cls, samples):
        stack = torch.stack(samples) if isinstance(samples, list) else samples
        nan = stack.isnan()
        return cls(stack.amin(0), stack.amax(0)).unless(nan.any(0) & ~nan.all(0))

    @property
    def is_open(self):
        return (self.low == -inf) & (self.high == inf)

    def unless(self, unknown):
        return Interval(self.low.masked_fill(unknown, -inf), self.high.masked_fill(unknown, inf))

    def middle_and_radius(self):
        radius = torch.where(self.high > self.low, (self.high - self.low) / 2, 0)
        return torch.where(radius == inf, 0, self.low + radius), radius

    def times(self, factor):
        """In float32, after which the ends may have swapped."""
        ends = [end * factor * step for end in self for step in (1 - 2**-22, 1 + 2**-22)]
        return Interval.spanning(ends).unless(self.is_open).maybe_rounded(torch.float32)

    def rounded(self, dtype):
        return Interval(*(_rounded(end, dtype) for end in self)).unless(self.is_open)

    def maybe_rounded(self, dtype):
        low, high = self.rounded(dtype)
        return Interval(self.low.minimum(low), self.high.maximum(high))

    def through(self, activation, derivative=False):
        low, high = self
        # Poles lie at 0, whose sign is open.
        zeros = [torch.where((low <= 0) & (high >= 0), zero, low) for zero in (0.0, -0.0)]
        name, alpha, beta = activation
        # hardswish's slope is at its extremes just inside its two jumps.
        jumps = (1e-9, 1 - 1e-9) if derivative and name == "hardswish" and alpha else ()
        extremes = [low.clamp(min=(at - beta) / alpha).minimum(high) for at in jumps]
        samples = activate(torch.stack([low, high, *zeros, *extremes]), activation, low, derivative)
        # Within 16 of 0, a function may turn between the samples. The rest is test_eltwise's bound.
        turning = torch.where((low < 16) & (high > -16), (high - low).clamp(max=16), 0)
        slack = (turning + 1e-6 + 2e-6 * samples.abs()).nan_to_num(0, 0)
        result = Interval.spanning(torch.cat([samples - slack, samples + slack]))
        # No document gives a slope at NaN or infinity.
        unknown = ~(low.isfinite() & high.isfinite()) if derivative else self.is_open
        return result.unless(unknown).maybe_rounded(torch.float32)

    def _assert_between(self, got, name):
        assert got.shape == self.low.shape, f"{name} has shape {list(got.shape)}"
        inside = (self.low <= got) & (got <= self.high)
        wrong = ~(inside | self.is_open | (got.isnan() & self.low.isnan()))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{name}: {wrong.sum()} of {got.numel()} are wrong. At {at} it is {got[at]:.9g}, "
                f"not from {self.low[at]:.9g} to {self.high[at]:.9g}"
            )

    def assert_holds(self, got, dtype, name):
        assert got.dtype == dtype, f"{name} is {got.dtype}, not {dtype}"
        self.rounded(dtype)._assert_between(got.double(), name)

    def assert_holds_quantized(self, got, format):
        """A block is passed over where the interval leaves its scale open."""
        assert (got.format, got.shape) == (format, self.low.shape)
        low, high = (torch.atleast_2d(end) for end in self)
        sizes = low.maximum(-high).clamp(min=0), low.abs().maximum(high.abs())
        # A block of zeros may have a larger scale than one just above them.
        sizes += (sizes[1].clamp(max=2.0**-126).maximum(sizes[0]),)
        least, most, above_zero = (
            recipes.quantize(size.float(), format).scale.view(torch.uint8) for size in sizes
        )
        scale = torch.atleast_2d(got.scale)
        settled = (least == most) & (least == above_zero)
        same = scale.view(torch.uint8) == least
        assert same[settled].all(), f"{(~same[settled]).sum()} scales are wrong"
        scale = spread(scale.double(), got.block, low.shape)
        ends = (_rounded(end / scale, FORMATS[format].element) * scale for end in (low, high))
        want = Interval(*ends).unless(Interval(low, high).is_open)
        want._assert_between(torch.atleast_2d(got.dequantize(torch.float64)), "the result")
