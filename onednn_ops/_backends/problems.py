"""What a backend is asked to compute. Arguments are checked, and results allocated but unset."""

from enum import IntEnum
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
