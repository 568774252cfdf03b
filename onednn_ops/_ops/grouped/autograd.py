"""The one differentiable matrix product, of which the public operators are views."""

from typing import Any

import torch
from torch import Tensor

from ..._core.eltwise import NO_ACTIVATION, Activation
from ..registry import backward_owns, first_order, input_to_save, needs_autograd, save_for_backward
from . import plan as native


def _bare(name: str, a: Tensor, b: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    return native.product(name, a, b, offsets, dtype)[0]


def _in_layout_of(name: str, like: Tensor, a: Tensor, b: Tensor, offsets: Tensor | None) -> Tensor:
    """A stack of a @ b that is stored as `like` is, which spares autograd a transposing copy."""
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return _bare(name, b.mT, a.mT, offsets, like.dtype).mT
    return _bare(name, a, b, offsets, like.dtype)


def _grad_of_a(name: str, grad: Tensor, a: Tensor, b: Tensor, offsets: Tensor | None) -> Tensor:
    if b.dim() == 2:  # the groups divide a's columns, so they divide the rows of its transpose
        return _bare(name, b, grad.mT, offsets, a.dtype).mT
    return _bare(name, grad, b.mT, offsets, a.dtype)


def grad_of_b(name: str, grad: Tensor, a: Tensor, b: Tensor, offsets: Tensor | None) -> Tensor:
    if b.dim() == 2:
        return _bare(name, a.mT, grad, offsets, b.dtype)
    return _in_layout_of(name, b, a.mT, grad, offsets)


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        out_dtype: torch.dtype | None,
        activation: Activation,
        name: str,
    ) -> Tensor:
        forward = native.FORWARD[name]
        out, *kept = forward(a, b, offsets, bias, out_dtype, *activation, bool(activation[0]))
        a = input_to_save(a, ctx.needs_input_grad[1], activation[0])
        save_for_backward(ctx, a, b, bias, offsets, *kept)
        ctx.activation, ctx.operator = activation, name
        return out

    @staticmethod
    @first_order
    def backward(
        ctx: Any,
        grad: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor,
        offsets: Tensor | None,
        pre_activation: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        if pre_activation is not None:
            if backward_owns(ctx, pre_activation) and pre_activation.is_contiguous():
                native.eltwise_backward_in_place(pre_activation, grad, *ctx.activation)
                grad = pre_activation
            else:
                [grad] = native.eltwise_backward(pre_activation, grad, *ctx.activation)

        needs_a, needs_b, needs_bias = ctx.needs_input_grad[:3]
        grad_bias = native.group_sums(grad, offsets, bias.dtype)[0] if needs_bias else None
        if not grad.is_cpu:  # matrix hardware multiplies operands of one type
            grad = grad.to(a.dtype)
        name = ctx.operator
        grad_a = _grad_of_a(f"{name}_backward_data", grad, a, b, offsets) if needs_a else None
        grad_b = grad_of_b(f"{name}_backward_weights", grad, a, b, offsets) if needs_b else None
        return grad_a, grad_b, grad_bias, None, None, None, None


def product(
    name: str,
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: Activation = NO_ACTIVATION,
) -> Tensor:
    """activation(a @ b + bias) for each group. Bias and activation need ragged rows."""
    if needs_autograd(a, b, bias):
        return _Gemm.apply(a, b, bias, offsets, out_dtype, activation, name)
    return native.FORWARD[name](a, b, offsets, bias, out_dtype, *activation, False)[0]
