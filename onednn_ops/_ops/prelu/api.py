"""PReLU and its backward pass: their autograd, and the public functions."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from .. import operands
from ..registry import (
    autocast,
    composite,
    in_their_places,
    needs_autograd,
    save_for_backward,
    saved_tensors,
)
from . import plan as prelu_native

_Gradients = tuple[Tensor | None, ...]


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, ...]) -> _Gradients:
    if needs_autograd(grad, x, weight):
        return _PreluBackward.apply(grad, x, weight, wanted)
    return in_their_places(prelu_native.backward(grad, x, weight, wanted), wanted)


class _Prelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        save_for_backward(ctx, x, weight)
        return prelu_native.forward(x, weight)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        x, weight = saved_tensors(ctx)
        return _gradients(grad, x, weight, ctx.needs_input_grad)


class _PreluBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, ...]
    ) -> _Gradients:
        save_for_backward(ctx, grad, x, weight)
        ctx.set_materialize_grads(False)
        return in_their_places(prelu_native.backward(grad, x, weight, wanted), wanted)

    @staticmethod
    def backward(ctx: Any, of_dx: Tensor | None, of_dw: Tensor | None) -> _Gradients:
        """Each step here is differentiable, so derivatives of any order follow."""
        grad, x, weight = saved_tensors(ctx)
        needs_grad, needs_x, needs_weight, _ = ctx.needs_input_grad
        wide = torch.promote_types(x.dtype, torch.float32)
        d_grad = d_x = d_weight = None
        if of_dx is not None and needs_grad:
            d_grad, _ = _gradients(of_dx, x, weight, (True, False))
        if of_dx is not None and needs_weight:
            terms = torch.where(x > 0, 0, of_dx.to(wide) * grad)
            d_weight = terms.sum_to_size(prelu_native.aligned(weight, x.dim()).shape)
            d_weight = d_weight.reshape(weight.shape)
        if of_dw is not None:
            factors = prelu_native.aligned(of_dw.to(wide), x.dim())
            if needs_grad:
                through_dw = torch.where(x > 0, 0, factors * x)
                d_grad = through_dw if d_grad is None else d_grad + through_dw
            if needs_x:
                d_x = torch.where(x > 0, 0, factors * grad)
        return d_grad, d_x, d_weight, None


@composite("prelu(Tensor x, Tensor weight) -> Tensor")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    (x,) = autocast(x)
    if needs_autograd(x, weight):
        operands.check_float_result(x.dtype, None)
        return _Prelu.apply(x, weight)
    return prelu_native.forward(x, weight)[0]


@composite("prelu_backward(Tensor grad, Tensor x, Tensor weight) -> (Tensor, Tensor)")
def _prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    grad, x = autocast(grad, x)
    return _gradients(grad, x, weight, (True, True))


def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`x` where it is above 0, and `x * weight` elsewhere.

    Args:
        x: Any shape; float32, bfloat16, float16 or float64. int8, uint8 and int32 have no
            gradient, and their products are rounded and saturated.
        weight: One value; `[C]`, for dimension 1 of x; or of x's rank, with each size x's or 1.
            It may be float32 beside 16-bit data, and any of these but float64 beside integers.

    Returns:
        A tensor of x's shape, type and memory order.
    """
    checks.check_python_types({"x": x, "weight": weight}, {}, None)
    return _prelu(x, weight)


def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and the weight, where `grad` is that of `prelu(x, weight)`.

    Each has its input's shape, type and memory order. `grad` has x's shape and type.
    """
    checks.check_python_types({"grad": grad, "x": x, "weight": weight}, {}, None)
    return _prelu_backward(grad, x, weight)
