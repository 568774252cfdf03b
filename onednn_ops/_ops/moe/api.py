"""The fused mixture-of-experts layer: its checks, its autograd, and the public function."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core import eltwise as _eltwise
from ..._core import gate as _gate
from ..._core.eltwise import Activation, Eltwise
from ..._core.gate import Gate, Gating
from ..._core.qtensor import QTensor
from ..._runtime.problems import Operand
from .. import operands
from ..registry import (
    autocast,
    composite,
    first_order,
    in_their_places,
    needs_autograd,
    save_for_backward,
)
from ..shortcut import apply_function, shortcut
from . import plan as moe_native
from . import quantized as moe_quantized

_PLAIN_GATE = Gate()


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: Gating, *inputs: Tensor | None) -> Tensor:
        out, pre_activation, routing = moe_native.forward(*inputs, *activation, *gate, True)
        x, _, *parameters = inputs
        save_for_backward(ctx, x, pre_activation, routing, *parameters)
        ctx.options = *activation, *gate
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
        _, _, needs_x, _, *needs_parameters = ctx.needs_input_grad
        wanted = needs_x, *needs_parameters
        gradients = moe_native.backward(grad, *saved, *ctx.options, wanted)
        return in_their_places(gradients, ctx.needs_input_grad)


@composite(
    "moe(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor up, Tensor down, *, "
    "Tensor? up_bias=None, Tensor? down_bias=None, str activation='silu', float? alpha=None, "
    "float? beta=None, str gate='halves', float? limit=None, float linear_offset=0.0) -> Tensor"
)
def _moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    beta: float | None = None,
    gate: str = "halves",
    limit: float | None = None,
    linear_offset: float = 0.0,
) -> Tensor:
    if not operands.all_floats((x.dtype, up.dtype, down.dtype)):
        inputs = x, up, down, expert_ids, expert_weights, up_bias, down_bias
        options = activation, alpha, beta, gate, limit, linear_offset
        return moe_quantized.operator(*inputs, *options)
    eltwise = _eltwise.resolve(activation, alpha, beta)
    gating = _gate.resolve(gate, limit, linear_offset)
    x, up, down = autocast(x, up, down)
    inputs = x, expert_ids, expert_weights, up, down, up_bias, down_bias
    if needs_autograd(*inputs):
        return apply_function(_Moe, eltwise, gating, *inputs)
    return moe_native.forward(*inputs, *eltwise, *gating, False)[0]


@shortcut(operands=7)
def _call(
    x: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Eltwise | str | None,
    gate: Gate | None,
) -> Tensor:
    quantized = isinstance(up, QTensor) or isinstance(down, QTensor) or isinstance(x, QTensor)
    tensors: Any = x, up, down
    rows, first, second = map(operands.data_of, tensors) if quantized else tensors
    checks.check_python_types(
        {
            "x": rows,
            "expert_ids": expert_ids,
            "expert_weights": expert_weights,
            "up": first,
            "down": second,
        },
        {"up_bias": up_bias, "down_bias": down_bias},
        None,
    )
    name, alpha, beta = _eltwise.as_arguments(activation)
    options = "linear" if name is None else name, alpha, beta, *_gate.as_arguments(gate)
    if quantized:
        inputs = x, up, down, expert_ids, expert_weights, up_bias, down_bias
        return moe_quantized.operator(*inputs, *options)
    return _moe(rows, expert_ids, expert_weights, first, second, up_bias, down_bias, *options)


def moe(
    x: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Eltwise | str | None = "silu",
    gate: Gate | None = _PLAIN_GATE,
) -> Tensor:
    """For each token, the sum over its experts e of `weight * (down[e] @ hidden + down_bias[e])`.

    `hidden` is `activation(g) * u`, where g and u are the halves of `up[e] @ x + up_bias[e]`.

    Args:
        x: `[T,H]`; float32, bfloat16, float16 or float64. A QTensor is dequantized first.
        expert_ids: `[T,top_k]`, int32 or int64. An id outside `[0, E)` is skipped.
        expert_weights: `[T,top_k]`. It may be float32 beside 16-bit data, as may the biases.
        up: `[E,2I,H]`, or `[E,I,H]` without a gate. Transposed views are read in place.
        down: `[E,H,I]`. Each of the two has x's type, or is int8, uint8, fp8 or a QTensor.
        up_bias: `[E,2I]`, or `[E,I]` without a gate.
        down_bias: `[E,H]`.
        activation: An `Eltwise` or a name.
        gate: How g and u are laid out and clamped. With None, `hidden` is the activation alone.

    Returns:
        `[T,H]` in x's type.
    """
    return _call(x, expert_ids, expert_weights, up, down, up_bias, down_bias, activation, gate)
