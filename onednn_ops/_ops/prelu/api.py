"""PReLU and its backward pass: their autograd, and the public functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.torch_private import apply_function
from .. import operands
from ..autograd import Gradients, in_their_places, needs_autograd, save_for_backward, saved_tensors
from ..native import Wanted
from ..registry import autocast, composite
from ..shortcut import record_function_call, shortcut
from . import plan


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: Wanted) -> Gradients:
    # Dynamo gets here when it traces a backward pass, and cannot trace needs_autograd.
    is_first_order = torch.compiler.is_dynamo_compiling() and not torch.is_grad_enabled()
    if not is_first_order and needs_autograd([grad, x, weight]):
        return apply_function(_PreluBackward, grad, x, weight, *wanted)
    return in_their_places(plan.backward(grad, x, weight, wanted), wanted)


class _Prelu(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        return tuple(plan.forward(x, weight))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_for_backward(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = saved_tensors(ctx)
        return _gradients(grad, x, weight, tuple(ctx.needs_input_grad))


class _PreluBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> Gradients:
        return in_their_places(plan.backward(grad, x, weight, wanted), wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_for_backward(ctx, *inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.wanted = inputs[3:]
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(
        ctx: Any, of_grad: Tensor, of_x: Tensor | None, of_weight: Tensor | None, *rest: None
    ) -> Gradients:
        if of_x is not None or of_weight is not None:
            raise NotImplementedError("prelu_backward has a jvp for its grad alone")
        _, x, weight = ctx.saved_tensors
        return _gradients(of_grad, x, weight, ctx.wanted)

    @staticmethod
    def backward(ctx: Any, of_dx: Tensor | None, of_dw: Tensor | None) -> Gradients:
        """Each step here is differentiable, so derivatives of any order follow."""
        grad, x, weight = saved_tensors(ctx)
        needs_grad, needs_x, needs_weight = ctx.needs_input_grad[:3]
        wide = torch.promote_types(x.dtype, torch.float32)
        d_grad = d_x = d_weight = None
        if of_dx is not None and needs_grad:
            d_grad, _ = _gradients(of_dx, x, weight, (True, False))
        if of_dx is not None and needs_weight:
            terms = torch.where(x > 0, 0, of_dx.to(wide) * grad)
            d_weight = terms.sum_to_size(plan.aligned(weight, x.dim()).shape)
            d_weight = d_weight.reshape(weight.shape)
        if of_dw is not None:
            factors = plan.aligned(of_dw.to(wide), x.dim())
            if needs_grad:
                through_dw = torch.where(x > 0, 0, factors * x)
                d_grad = through_dw if d_grad is None else d_grad + through_dw
            if needs_x:
                d_x = torch.where(x > 0, 0, factors * grad)
        return d_grad, d_x, d_weight, None, None


def _differentiable(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
    operands.check_float_result(x.dtype, None)
    results = apply_function(_Prelu, x, weight)
    record_function_call(_Prelu, (), [x, weight], results)
    return results


plan.forward.differentiable = _differentiable


@composite("prelu(Tensor x, Tensor weight) -> Tensor")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    (x,) = autocast(x)
    return (_differentiable if needs_autograd([x, weight]) else plan.forward)(x, weight)[0]


@shortcut(operands=2, keyed_by=0)
def _call(x: Tensor, weight: Tensor) -> Tensor:
    checks.check_python_types({"x": x, "weight": weight}, {}, None)
    return _prelu(x, weight)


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
    return _call(x, weight)


def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and the weight, where `grad` is that of `prelu(x, weight)`.

    Each has its input's shape, type and memory order. `grad` has x's shape and type.
    """
    checks.check_python_types({"grad": grad, "x": x, "weight": weight}, {}, None)
    return _prelu_backward(grad, x, weight)
