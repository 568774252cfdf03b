"""What a backend is asked to compute. Arguments are checked, and results allocated but unset."""

from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from .._eltwise import Activation


class Ragged(IntEnum):
    """The dimension of a product that the groups divide between them."""

    NONE = 0  # a [G,M,K] @ b [G,K,N] -> [G,M,N]
    ROWS = 1  # a [M,K] @ b [G,K,N] -> [M,N]
    DEPTH = 2  # a [M,K] @ b [K,N] -> [G,M,N]


class Product(NamedTuple):
    """out = activation(a @ b + bias), for each group. bias is [G,N]."""

    out: Tensor
    a: Tensor
    b: Tensor
    offsets: Tensor | None
    bias: Tensor | None
    pre_activation: Tensor | None
    activation: Activation

    @property
    def ragged(self) -> Ragged:
        if self.offsets is None:
            return Ragged.NONE
        return Ragged.ROWS if self.b.dim() == 3 else Ragged.DEPTH


class EltwiseBackward(NamedTuple):
    """out = grad * activation'(pre_activation), all 2-D. out may be pre_activation."""

    out: Tensor
    grad: Tensor
    pre_activation: Tensor
    activation: Activation


class GroupSums(NamedTuple):
    """out[g] = the sum of group g's rows."""

    out: Tensor
    rows: Tensor
    offsets: Tensor


Problem = Product | EltwiseBackward | GroupSums


def spans(offsets: Tensor, size: int) -> list[slice]:
    """Each group's share, clamped as the kernels clamp it. This reads the offsets on the host."""
    ends = accumulate((min(end, size) for end in offsets.tolist()), max, initial=0)
    return [slice(begin, end) for begin, end in pairwise(ends)]


def for_each_group(p: Product) -> list[tuple[int | slice, Tensor, Tensor]]:
    """Where in `out` each group's product goes, and its two matrices."""
    if p.offsets is None:
        return [(group, p.a[group], p.b[group]) for group in range(len(p.out))]
    if p.ragged == Ragged.ROWS:
        return [
            (rows, p.a[rows], b) for rows, b in zip(spans(p.offsets, len(p.a)), p.b, strict=True)
        ]
    return [(group, p.a[:, k], p.b[k]) for group, k in enumerate(spans(p.offsets, len(p.b)))]
