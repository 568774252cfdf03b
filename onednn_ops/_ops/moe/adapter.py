"""An adapter's share of a plan: thin GEMMs on the routed rows, beside the weight's own."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from torch import Tensor

from ..._core import checks
from ..._core.eltwise import FLOAT32_MAX
from ..._core.lora import Lora
from ..._runtime.problems import Copy, Gemm, Operand, Problem, Steps, Zero


def checked(
    name: str, a: Tensor | None, b: Tensor | None, scale: float, x: Tensor, weight: Operand
) -> Lora | None:
    if a is None and b is None:
        return None
    if a is None or b is None:
        raise ValueError(f"{name}_a and {name}_b must be given together")
    experts, outputs, inputs = weight.shape
    checks.check_shape(f"{name}_a", a, E=experts, r=None, K=inputs)
    checks.check_shape(f"{name}_b", b, E=experts, N=outputs, r=a.shape[1])
    for part, tensor in ("a", a), ("b", b):
        checks.check_dtype(f"{name}_{part}", tensor.dtype, checks.floats_beside(x.dtype))
    if not abs(scale) <= FLOAT32_MAX:
        raise ValueError(f"{name}_scale must be finite in float32; got {scale}")
    return Lora(a, b, scale)


class Adapter(NamedTuple):
    """Its factors have the rows' type, and a rank that zeros may pad. `b` includes the scale."""

    a: Tensor
    b: Tensor
    scale: float
    offsets: Tensor
    last_copies: list[Copy]

    def _project(self, rows: Tensor, factor: Tensor) -> Steps:
        low = rows.new_empty(rows.shape[0], factor.shape[2])
        yield Gemm(low, rows, factor, self.offsets)
        return low

    def through_a(self, inputs: Tensor) -> Steps:
        return self._project(inputs, self.a.mT)

    def back_through_b(self, d_outputs: Tensor) -> Steps:
        return self._project(d_outputs, self.b)

    def added_to(self, outputs: Tensor, low: Tensor) -> Gemm:
        """`low` is from `through_a`."""
        return Gemm(outputs, low, self.b.mT, self.offsets, residual=outputs)

    def added_to_gradient(self, d_inputs: Tensor, d_low: Tensor) -> Gemm:
        """`d_low` is from `back_through_b`."""
        return Gemm(d_inputs, d_low, self.a, self.offsets, residual=d_inputs)

    def gradients(
        self,
        d_a: Tensor | None,
        d_b: Tensor | None,
        inputs: Tensor,
        d_low: Tensor,
        d_outputs: Tensor,
    ) -> Iterator[Problem]:
        """`last_copies` then bring them to their own type and layout."""
        if d_a is not None:
            yield self._sum_over_rows(d_a, d_low, inputs, 1.0)
        if d_b is not None:
            low = yield from self.through_a(inputs)  # again, so that the forward pass saves no more
            yield self._sum_over_rows(d_b.mT, low, d_outputs, self.scale)

    def _sum_over_rows(self, out: Tensor, low: Tensor, rows: Tensor, scale: float) -> Gemm:
        experts, rank, width = out.shape
        sums = rows.new_empty(experts, low.shape[1], width)
        self.last_copies.append(Copy(out, sums[:, :rank], scale))
        return Gemm(sums, low.T, rows, self.offsets)


def prepared(
    lora: Lora, x: Tensor, offsets: Tensor, rank_multiple: int
) -> Generator[Problem, None, Adapter]:
    """Each factor is read in place, or copied once."""
    rank = lora.a.shape[1]
    padded = -(-rank // rank_multiple) * rank_multiple

    def factor(given: Tensor, scale: float) -> Steps:
        """`[E,r,K]` or `[E,r,N]`."""
        if padded == rank and scale == 1 and given.dtype == x.dtype and 1 in given.stride()[1:]:
            return given
        copy = x.new_empty(given.shape[0], padded, given.shape[2])
        yield Copy(copy[:, :rank], given, scale)
        yield Zero(copy[:, rank:])
        return copy

    a, b = (yield from factor(lora.a, 1.0)), (yield from factor(lora.b.mT, lora.scale))
    return Adapter(a, b.mT, lora.scale, offsets, [])
