"""The mixture-of-experts layer with low-precision operands: its autograd and its operators."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core import eltwise as _eltwise
from ..._core import gate as _gate
from ..._core.qtensor import flatten
from ..._runtime.problems import Operand
from .. import operands
from ..registry import autocast, composite, first_order, in_their_places, needs_autograd
from ..shortcut import apply_function
from . import plan as moe_native


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *inputs: Any) -> Tensor:
        out, pre_activation, routing = moe_native.quantized_forward(*inputs, *options, True)
        *parts, x, _, weights, up_bias, down_bias = inputs
        tensors = x, pre_activation, routing, weights, up_bias, down_bias
        operands.save_operands(ctx, parts, *tensors)
        ctx.options = options
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
        up, down, *tensors = operands.restored(ctx, saved)
        # Where x, the routing weights, up, down and the two biases are among the inputs.
        places = -5, -3, 1, 1 + operands.WIDTH, -2, -1
        wanted = tuple(ctx.needs_input_grad[at] for at in places)
        arguments = *flatten(up), *flatten(down), grad, *tensors, *ctx.options, wanted
        results = in_their_places(moe_native.quantized_backward(*arguments), wanted)
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for at, result in zip(places, results, strict=True):
            gradients[at] = result
        return tuple(gradients)


def _apply(
    x: Operand,
    up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    beta: float | None = None,
    gate: str = "halves",
    limit: float | None = None,
    linear_offset: float = 0.0,
) -> Tensor:
    options = *_eltwise.resolve(activation, alpha, beta), *_gate.resolve(gate, limit, linear_offset)
    x, up, down = autocast(x, up, down)
    if not operands.is_float(x):
        operands.check_operands({"x": x, "up": up, "down": down})
        if torch.is_grad_enabled():
            operands.check_frozen(x=x)
        dtype = operands.default_dtype(x, up)
        x = operands.as_float(x, dtype if dtype in checks.FLOATS else torch.float32)
    inputs = *flatten(up), *flatten(down), x, expert_ids, expert_weights, up_bias, down_bias
    if not needs_autograd(*inputs):
        return moe_native.quantized_forward(*inputs, *options, False)[0]
    operands.check_frozen(up=up, down=down)
    return apply_function(_Moe, options, *inputs)


@composite(
    "moe_quantized(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor up, Tensor down, *, "
    "Tensor? up_bias=None, Tensor? down_bias=None, str activation='silu', float? alpha=None, "
    "float? beta=None, str gate='halves', float? limit=None, float linear_offset=0.0, "
    f"{operands.public_schema('x', 'up', 'down')}) -> Tensor"
)
def _public(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, up: Tensor, down: Tensor, **keywords: Any
) -> Tensor:
    named = {"x": x, "up": up, "down": down}.items()
    rows, first, second = (operands.from_keywords(name, data, keywords) for name, data in named)
    return _apply(rows, first, second, expert_ids, expert_weights, **keywords)


operator = operands.composite_of_parts(
    "moe",
    ("x", "up", "down"),
    "Tensor expert_ids, Tensor expert_weights, Tensor? up_bias, Tensor? down_bias, str activation, "
    "float? alpha, float? beta, str gate, float? limit, float linear_offset) -> Tensor",
    _apply,
)
