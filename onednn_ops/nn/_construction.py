"""What the modules' constructors share."""

import math

import torch
from torch import Tensor

from .._core.eltwise import Eltwise, as_arguments, resolve_optional


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be an integer; got {size!r}")
        if size < 0:
            raise ValueError(f"{name} must not be negative; got {size}")


def check_activation(activation: Eltwise | str | None) -> None:
    resolve_optional(*as_arguments(activation))


def initialise_as_linear(weight: Tensor, bias: Tensor | None = None, input_dims: int = 1) -> None:
    """One output is a sum over the weight's last `input_dims` dimensions."""
    fan_in = weight.shape[-input_dims:].numel()
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    torch.nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        torch.nn.init.uniform_(bias, -bound, bound)
