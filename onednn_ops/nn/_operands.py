"""Which inputs a module that stands in for one of torch's leaves to torch."""

import torch
from torch import Tensor, strided

from .._core import torch_private
from .._core.checks import FLOATS

_PLAIN = frozenset((Tensor, torch.nn.Parameter, *torch_private.TRACED_TENSORS))


def suit_our_kernels(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """False for subclasses such as DTensor, fx's proxies, and nested, sparse or complex tensors.

    torch also takes torch.func and forward mode, for which it has every derivative.
    """
    return (
        type(x) in _PLAIN
        and type(weight) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and x.layout == weight.layout == strided
        and not x.is_nested
        and weight.dtype in FLOATS
        and not torch_private.is_transformed()
    )
