"""gemm, linear and inner_product in low precision: their autograd and their operators."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._core.eltwise import NO_ACTIVATION, resolve_optional
from ..._core.qtensor import flatten
from ..._runtime.problems import Operand
from .. import operands, quantized_native
from ..grouped import plan as native
from ..operands import data_of
from ..registry import (
    autocast,
    composite,
    first_order,
    in_their_places,
    input_to_save,
    needs_autograd,
)
from ..shortcut import apply_function
from . import features
from . import plan as dense_native
from .forms import FORMS


def _gradient_of(name: str, own: Tensor, grad: Tensor, other: Operand) -> Tensor:
    """`grad @ other`, summed over the batch dimensions along which `own` was broadcast."""
    if not grad.is_cpu:  # matrix hardware multiplies operands of one type
        grad = grad.to(own.dtype)
    sums = prod(grad.shape[:-2]) != prod(own.shape[:-2])
    dtype = torch.promote_types(own.dtype, torch.float32) if sums else own.dtype
    gradient = quantized_native.gradient(f"{name}_backward", grad, other, None, dtype)
    return gradient.sum_to_size(own.shape).to(own.dtype) if sums else gradient.view(own.shape)


def _gradient_of_b(name: str, a: Operand, b: Tensor, grad: Tensor) -> Tensor:
    """As `[...,N,K]`."""
    if b.dim() == 2 and len(a.shape) > 2:
        # One long sum, in place of a whole gradient for each matrix of activations.
        if not operands.is_float(a):
            a = operands.as_float(a, torch.promote_types(b.dtype, torch.float32))
        a, grad = data_of(a).flatten(0, -2), grad.flatten(0, -2)
    return _gradient_of(name, b.mT, grad.mT, a)


def _gradients_of_terms(
    name: str,
    grad: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: float,
    wanted: Sequence[bool],
) -> Sequence[Tensor | None]:
    tensors = grad, grad, grad, bias, residual, None  # grad stands in for the unread operands
    options = scale, *NO_ACTIVATION, (False, False, *wanted), False
    return in_their_places(dense_native.backward(f"{name}_backward", *tensors, *options), wanted)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, options: tuple[Any, ...], *inputs: Any) -> Tensor:
        *parts, bias, residual, out_scale, _ = inputs
        out, *kept = quantized_native.DENSE[name](*inputs, *options, None, bool(options[1]))
        parts[0] = input_to_save(parts[0], ctx.needs_input_grad[2 + operands.WIDTH], options[1])
        operands.save_operands(ctx, parts, bias, residual, out_scale, *kept)
        ctx.operator, ctx.options = name, options
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, bias, residual, out_scale, *kept = operands.restored(ctx, saved)
        name, (residual_scale, *activation, _) = ctx.operator, ctx.options
        if out_scale is not None:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) / out_scale.view(())
        if kept:
            rows = prod(grad.shape[:-1]), prod(grad.shape[-1:])
            [inner] = native.eltwise_backward(
                kept[0].reshape(rows), grad.reshape(rows), *activation
            )
            grad = inner.view(grad.shape)

        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        a_at, b_at, bias_at = 2, 2 + operands.WIDTH, 2 + 2 * operands.WIDTH
        wanted = ctx.needs_input_grad[bias_at : bias_at + 2]
        if any(wanted):
            terms = _gradients_of_terms(name, grad, bias, residual, residual_scale, wanted)
            gradients[bias_at : bias_at + 2] = terms
        left, right = quantized_native.matrices(name, a, b)
        grad = quantized_native.like_matrices(grad, a, b)
        if ctx.needs_input_grad[a_at]:
            gradients[a_at] = _gradient_of(name, data_of(left), grad, right.mT).view(a.shape)
        if ctx.needs_input_grad[b_at]:
            transposed = _gradient_of_b(name, left, data_of(right), grad)
            gradients[b_at] = (
                transposed.mT if name == "gemm" and b.dim() > 1 else transposed.view(b.shape)
            )
        return tuple(gradients)


def _apply(
    name: str,
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_scale: Tensor | None = None,
    out_zero_point: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
) -> list[Tensor]:
    options = residual_scale, *resolve_optional(activation, alpha, beta), out_dtype
    a, b, bias = autocast(a, b, bias)
    if name == "inner_product" and len(a.shape) > 2:
        FORMS[name].result_shape(a, b)
        a, b = features.as_matrices(a, b)
    inputs = *flatten(a), *flatten(b), bias, residual, out_scale, out_zero_point
    if not needs_autograd(*inputs):
        return quantized_native.DENSE[name](*inputs, *options, out_format, False)

    first, second = FORMS[name].names
    operands.check_frozen(**{first: a, second: b}, bias=bias, residual=residual)
    operands.check_float_result(out_dtype or operands.default_dtype(a, b), out_format)
    if out_scale is not None and out_scale.requires_grad:
        raise RuntimeError(
            "out_scale requires grad, but gets none: divide the result by it instead"
        )
    return [apply_function(_Dense, name, options, *inputs)]


def _register(name: str) -> Callable[..., list[Tensor]]:
    """The public operator takes QTensor's arguments. The private one trusts a QTensor's layout."""
    first, second = FORMS[name].names

    @composite(
        f"{name}_quantized(Tensor {first}, Tensor {second}, Tensor? bias=None, *, "
        "Tensor? residual=None, float residual_scale=1.0, str? activation=None, float? alpha=None, "
        "float? beta=None, ScalarType? out_dtype=None, Tensor? out_scale=None, "
        "Tensor? out_zero_point=None, str? out_format=None, "
        f"{operands.public_schema(first, second)}) -> Tensor[]"
    )
    def _(a: Tensor, b: Tensor, bias: Tensor | None = None, **keywords: Any) -> list[Tensor]:
        left = operands.from_keywords(first, a, keywords)
        return _apply(name, left, operands.from_keywords(second, b, keywords), bias, **keywords)

    rest = (
        "Tensor? bias, Tensor? residual, Tensor? out_scale, Tensor? out_zero_point, "
        "float residual_scale, str? activation, float? alpha, float? beta, ScalarType? out_dtype, "
        "str? out_format) -> Tensor[]"
    )
    return operands.composite_of_parts(name, (first, second), rest, functools.partial(_apply, name))


OPERATORS = {name: _register(name) for name in FORMS}
