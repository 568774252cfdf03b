"""IPEX's fused linear modules. Their attributes have its names, so state dicts carry over."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from .._ops.dense.api import linear as fused_linear
from ..nn import Linear

_UNFUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _checked(name: str, layer: Module) -> Module:
    if not isinstance(layer, Module):
        raise TypeError(f"{name} must be a module such as nn.Linear; got {type(layer).__name__}")
    return layer


def _is_plain(layer: Any) -> bool:
    """Whether a call would do no more than multiply by `weight` and add `bias`.

    Adapters, quantized layers, offloading and FSDP all need the call itself.
    """
    forward = type(layer).forward
    return (
        (forward is torch.nn.Linear.forward or (forward is Linear.forward and not layer.activation))
        and "forward" not in layer.__dict__
        and not (layer._forward_pre_hooks or layer._forward_hooks)
        and not (layer._backward_pre_hooks or layer._backward_hooks)
        and not hasattr(layer.weight, "__tensor_flatten__")
    )


def _activated(layer: Any, x: Tensor, activation: str | None = None) -> Tensor:
    if _is_plain(layer):
        return fused_linear(x, layer.weight, layer.bias, activation=activation)
    return layer(x) if activation is None else _UNFUSED[activation](layer(x))


def _added(layer: Any, x: Tensor, y: Tensor) -> Tensor:
    alike = isinstance(x, Tensor) and isinstance(y, Tensor) and y.dtype == x.dtype
    # Any other y may widen the result's shape or type.
    if alike and _is_plain(layer) and y.shape == (*x.shape[:-1], layer.out_features):
        return fused_linear(x, layer.weight, layer.bias, residual=y, out_dtype=y.dtype)
    return _activated(layer, x) + y


class _LinearFusion(Module):
    def __init__(self, linear: Module) -> None:
        super().__init__()
        self.linear = _checked("linear", linear)


class LinearSilu(_LinearFusion):
    """`silu(linear(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return _activated(self.linear, x, "silu")


class LinearRelu(_LinearFusion):
    """`relu(linear(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return _activated(self.linear, x, "relu")


class LinearGelu(_LinearFusion):
    """`gelu(linear(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return _activated(self.linear, x, "gelu")


class LinearNewGelu(_LinearFusion):
    """`gelu(linear(x), approximate="tanh")`."""

    def forward(self, x: Tensor) -> Tensor:
        return _activated(self.linear, x, "gelu_tanh")


class LinearMul(_LinearFusion):
    """`linear(x) * y`."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _activated(self.linear, x) * y


class LinearSiluMul(_LinearFusion):
    """`silu(linear(x)) * y`."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _activated(self.linear, x, "silu") * y


class LinearAdd(_LinearFusion):
    """`linear(x) + y`."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _added(self.linear, x, y)


class LinearAddAdd(_LinearFusion):
    """`linear(x) + y + z`."""

    def forward(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return _added(self.linear, x, y) + z


class Linear2SiluMul(Module):
    """`silu(linear_s(x)) * linear_m(x)`."""

    def __init__(self, linear_s: Module, linear_m: Module) -> None:
        super().__init__()
        self.linear_1 = _checked("linear_s", linear_s)
        self.linear_2 = _checked("linear_m", linear_m)

    def forward(self, x: Tensor) -> Tensor:
        return _activated(self.linear_1, x, "silu") * _activated(self.linear_2, x)
