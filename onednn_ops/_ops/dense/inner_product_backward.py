"""The backward passes of inner_product, as operators of their own.

Their own gradients call only public operators, so autograd loses no term of a second derivative.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.torch_private import apply_function
from ..._runtime.problems import Plan
from ..autograd import needs_autograd, save_for_backward, saved_tensors
from ..lowering.broadcast_sum import broadcast_sum
from ..native import Gemms, Native
from ..registry import autocast, composite
from .api import inner_product
from .forms import FORMS, check_features
from .plan import operand_gradients

_FORM = FORMS["inner_product"]


def _new_like(like: Tensor, rows: int, dtype: torch.dtype | None) -> Tensor:
    """`rows` rows, each stored as those of `like` are."""
    shape, strides, step = (rows, *like.shape[1:]), [0] * like.dim(), 1
    order: list[int] = []  # innermost first. `sorted` cannot order symbolic strides by a key
    for dim in range(1, like.dim()):
        order.insert(sum(bool(like.stride(d) < like.stride(dim)) for d in order), dim)
    for dim in (*order, 0):
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def _plan_data(grad: Tensor, weight: Tensor, out_dtype: torch.dtype | None) -> Plan:
    check_features("weight", "N", weight)
    checks.check_shape("grad", grad, M=None, N=weight.shape[0])
    checks.check_product_types(("grad", "weight"), grad, weight, None, out_dtype)
    grad_x = _new_like(weight, grad.shape[0], out_dtype)
    yield [grad_x]
    yield from operand_gradients(_FORM, grad, grad_x, weight, grad_x, None)


def _plan_weights(grad: Tensor, x: Tensor, bias: bool, out_dtype: torch.dtype | None) -> Plan:
    check_features("x", "M", x)
    checks.check_shape("grad", grad, M=x.shape[0], N=None)
    checks.check_product_types(("grad", "x"), grad, x, None, out_dtype)
    grad_weight = _new_like(x, grad.shape[1], out_dtype)
    grad_bias = grad_weight.new_empty(grad.shape[1]) if bias else None
    yield [grad_weight] if grad_bias is None else [grad_weight, grad_bias]
    yield from operand_gradients(_FORM, grad, x, grad_weight, None, grad_weight)
    if grad_bias is not None:
        yield from broadcast_sum(grad_bias, grad)


def _gemms(grad: Tensor, other: Tensor, *_: object) -> Gemms:
    return [(grad.shape[0], grad.shape[1], prod(other.shape[1:]))]


_data = Native("inner_product_backward_data", _plan_data, "weight", gemms=_gemms)
_weights = Native("inner_product_backward_weights", _plan_weights, gemms=_gemms)


class _SavingOperands(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_for_backward(ctx, *inputs[:2])


class _Data(_SavingOperands):
    @staticmethod
    def forward(grad: Tensor, weight: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return _data(grad, weight, out_dtype)[0]

    @staticmethod
    def backward(ctx: Any, like_x: Tensor) -> tuple[Any, ...]:
        grad, weight = saved_tensors(ctx)
        like_x, (needs_grad, needs_weight, _) = like_x.to(grad.dtype), ctx.needs_input_grad
        return (
            inner_product(like_x, weight) if needs_grad else None,
            _backward_weights(grad, like_x, bias=False)[0] if needs_weight else None,
            None,
        )


class _Weights(_SavingOperands):
    @staticmethod
    def forward(
        grad: Tensor, x: Tensor, bias: bool, out_dtype: torch.dtype | None
    ) -> tuple[Tensor, ...]:
        return tuple(_weights(grad, x, bias, out_dtype))

    @staticmethod
    def backward(ctx: Any, like_weight: Tensor, like_bias: Tensor | None = None) -> tuple[Any, ...]:
        grad, x = saved_tensors(ctx)
        like_weight, (needs_grad, needs_x, _, _) = like_weight.to(x.dtype), ctx.needs_input_grad
        return (
            inner_product(x, like_weight, like_bias) if needs_grad else None,
            _backward_data(grad, like_weight) if needs_x else None,
            None,
            None,
        )


_data.differentiable = lambda *args: [apply_function(_Data, *args)]
_weights.differentiable = lambda *args: apply_function(_Weights, *args)


@composite(
    "inner_product_backward_data(Tensor grad, Tensor weight, *, ScalarType? out_dtype=None) "
    "-> Tensor"
)
def _backward_data(grad: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    grad, weight = autocast(grad, weight)
    if needs_autograd([grad, weight]):
        return _data.differentiable(grad, weight, out_dtype)[0]
    return _data(grad, weight, out_dtype)[0]


@composite(
    "inner_product_backward_weights(Tensor grad, Tensor x, *, bool bias=True, "
    "ScalarType? out_dtype=None) -> (Tensor, Tensor?)"
)
def _backward_weights(
    grad: Tensor, x: Tensor, *, bias: bool = True, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None]:
    grad, x = autocast(grad, x)
    run = _weights.differentiable if needs_autograd([grad, x]) else _weights
    results = run(grad, x, bias, out_dtype)
    return results[0], results[1] if bias else None


def inner_product_backward_data(
    grad: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The gradient of `inner_product`'s x.

    Args:
        grad: `[M,N]`, the gradient of the result.
        weight: `[N,C,*S]`, in grad's type.
        out_dtype: The result's type, by default grad's. Sums are float32 and are rounded once.

    Returns:
        `[M,C,*S]`, with `(C,*S)` in the weight's memory order.
    """
    checks.check_python_types({"grad": grad, "weight": weight}, {}, out_dtype)
    return _backward_data(grad, weight, out_dtype=out_dtype)


def inner_product_backward_weights(
    grad: Tensor, x: Tensor, *, bias: bool = True, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `inner_product`'s weight and bias.

    Args:
        grad: `[M,N]`, the gradient of the result.
        x: `[M,C,*S]`, in grad's type.
        bias: Whether to compute the bias's gradient.
        out_dtype: The results' type, by default grad's. Sums are float32 and are rounded once.

    Returns:
        `[N,C,*S]`, with `(C,*S)` in x's memory order; and `[N]`, or None.
    """
    checks.check_python_types({"grad": grad, "x": x}, {}, out_dtype)
    if not isinstance(bias, bool):
        raise TypeError(f"bias must be True or False; got {type(bias).__name__}")
    return _backward_weights(grad, x, bias=bias, out_dtype=out_dtype)
