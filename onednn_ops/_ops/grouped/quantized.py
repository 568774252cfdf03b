"""grouped_gemm in low precision: its autograd and its operators."""

from typing import Any

import torch
from torch import Tensor

from ..._core.eltwise import resolve_optional
from ..._core.qtensor import flatten
from ..._runtime.problems import Operand
from .. import operands, quantized_native
from ..registry import autocast, composite, first_order, input_to_save, needs_autograd
from . import plan as native
from .autograd import grad_of_b


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *inputs: Any) -> Tensor:
        *parts, offsets, bias = inputs
        out, *kept = quantized_native.grouped(*inputs, *options, None, bool(options[0]))
        parts[0] = input_to_save(parts[0], ctx.needs_input_grad[1 + operands.WIDTH], options[0])
        operands.save_operands(ctx, parts, offsets, bias, *kept)
        ctx.activation = options[:3]
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, offsets, bias, *kept = operands.restored(ctx, saved)
        if kept:
            [grad] = native.eltwise_backward(kept[0], grad, *ctx.activation)
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        x_at, weight_at, bias_at = 1, 1 + operands.WIDTH, -1
        if ctx.needs_input_grad[bias_at]:
            [gradients[bias_at]] = native.group_sums(grad, offsets, bias.dtype)
        if ctx.needs_input_grad[x_at]:
            rows = grad if grad.is_cpu else grad.to(x.dtype)  # as matrix hardware needs
            name = "grouped_gemm_backward_data"
            gradients[x_at] = quantized_native.gradient(name, rows, weight.mT, offsets, x.dtype)
        if ctx.needs_input_grad[weight_at]:
            x = operands.as_float(x, torch.promote_types(weight.dtype, torch.float32))
            name = "grouped_gemm_backward_weights"
            gradients[weight_at] = grad_of_b(name, grad, x, weight, offsets)
        return tuple(gradients)


def _apply(
    x: Operand,
    weight: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
) -> list[Tensor]:
    options = *resolve_optional(activation, alpha, beta), out_dtype
    x, weight = autocast(x, weight)
    inputs = *flatten(x), *flatten(weight), offsets, bias
    if not needs_autograd(*inputs):
        return quantized_native.grouped(*inputs, *options, out_format, False)
    operands.check_frozen(x=x, weight=weight, bias=bias)
    operands.check_float_result(out_dtype or operands.default_dtype(x, weight), out_format)
    return [_Grouped.apply(options, *inputs)]


@composite(
    "grouped_gemm_quantized(Tensor x, Tensor weight, Tensor offsets, Tensor? bias=None, *, "
    "str? activation=None, float? alpha=None, float? beta=None, ScalarType? out_dtype=None, "
    f"str? out_format=None, {operands.public_schema('x', 'weight')}) -> Tensor[]"
)
def _public(x: Tensor, weight: Tensor, *others: Any, **keywords: Any) -> list[Tensor]:
    rows = operands.from_keywords("x", x, keywords)
    return _apply(rows, operands.from_keywords("weight", weight, keywords), *others, **keywords)


operator = operands.composite_of_parts(
    "grouped_gemm",
    ("x", "weight"),
    "Tensor offsets, Tensor? bias, str? activation, float? alpha, float? beta, "
    "ScalarType? out_dtype, str? out_format) -> Tensor[]",
    _apply,
)
