"""The MoE layer's private operators. Each is one native call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Activation
from ..._core.gate import Gating
from ..._runtime.problems import (
    Combine,
    GateBackward,
    Gemm,
    GroupSums,
    Operand,
    Permute,
    Plan,
    Route,
    dense,
    split_routing,
)
from .. import limits, operands
from ..grouped.plan import new_gradient, weight_gradient
from ..native import Gemms, Native, Wanted


class Options(NamedTuple):
    algorithm: str
    alpha: float
    beta: float
    gate_layout: str
    limit: float
    linear_offset: float

    @property
    def activation(self) -> Activation:
        return Activation(self.algorithm, self.alpha, self.beta)

    @property
    def gate(self) -> Gating:
        return Gating(self.gate_layout, self.limit, self.linear_offset)


def _check(
    x: Tensor, ids: Tensor, weights: Tensor, up: Operand, down: Operand, gated: bool
) -> None:
    checks.check_shape("x", x, T=None, H=None)
    checks.check_shape("expert_ids", ids, T=x.shape[0], top_k=None)
    checks.check_shape("expert_weights", weights, T=x.shape[0], top_k=ids.shape[1])
    checks.check_shape("down", down, E=None, H=x.shape[1], I=None)
    width = {"2I": 2 * down.shape[2]} if gated else {"I": down.shape[2]}
    checks.check_shape("up", up, E=down.shape[0], **width, H=x.shape[1])
    checks.check_dtype("expert_ids", ids.dtype, checks.INDICES)
    operands.check_operands({"x": x, "up": up, "down": down})
    checks.check_dtype("expert_weights", weights.dtype, checks.floats_beside(x.dtype))


def _check_ids(x: Tensor, ids: Tensor, weights: Tensor, up: Operand, *_: object) -> None:
    """-1 and E are the usual marks of an unused slot. Another id out of range is a likely slip."""
    experts = up.shape[0]
    if len(wrong := ids[(ids < -1) | (ids > experts)]):
        raise ValueError(
            f"expert_ids must be in [0, {experts}), or -1 or {experts} for an unused slot; "
            f"got {wrong[0].item()} (ONEDNN_OPS_CHECK is set; without it such an id is skipped)"
        )


def _for_each_expert(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.unsqueeze(1)


def _forward(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    options: Options,
    training: bool,
) -> Plan:
    """The result; and for training the pre-activation and the routing."""
    _check(x, expert_ids, expert_weights, up, down, options.gate_layout != "none")
    experts, hidden, intermediate = down.shape
    for name, bias, width in ("up_bias", up_bias, up.shape[1]), ("down_bias", down_bias, hidden):
        if bias is not None:
            checks.check_shape(name, bias, E=experts, N=width)
            checks.check_dtype(name, bias.dtype, checks.floats_beside(x.dtype))
    slots = expert_ids.numel()
    out = x.new_empty(x.shape)
    routing = x.new_empty(experts + 2 * slots, dtype=torch.int32)
    kept = x.new_empty(slots, up.shape[1]) if training else None
    yield [out] if kept is None else [out, kept, routing]

    limits.check_count("expert_ids", slots, "elements", limits.MAX_SLOTS)
    limits.check_count("up", experts, "experts", limits.MAX_GROUPS)
    offsets, row_of_slot, token_of_row = split_routing(routing, slots)
    activated, results = x.new_empty(slots, intermediate), x.new_empty(slots, hidden)
    yield Route(routing, expert_ids)
    yield Gemm(
        activated,
        x,
        up.mT,
        offsets,
        _for_each_expert(up_bias),
        kept,
        options.activation,
        a_rows=token_of_row,
        gate=options.gate,
    )
    yield Gemm(results, activated, down.mT, offsets, _for_each_expert(down_bias))
    yield Combine(out, results, row_of_slot.view(expert_ids.shape), expert_weights)


def _backward(
    grad: Tensor,
    x: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    pre_activation: Tensor,
    routing: Tensor,
    options: Options,
    wanted: Wanted,
) -> Plan:
    """The wanted gradients of x, the routing weights, up, down and the two biases."""
    inputs: Any = x, expert_weights, up, down, up_bias, down_bias
    gradients = [
        new_gradient(tensor, None if tensor.dim() == 3 else False) if needed else None
        for tensor, needed in zip(inputs, wanted, strict=True)
    ]
    yield [gradient for gradient in gradients if gradient is not None]

    d_x, d_weights, d_up, d_down, d_up_bias, d_down_bias = gradients
    slots = expert_weights.numel()
    # A saved-tensor hook may have given these other strides.
    routing, pre_activation = (yield from dense(routing)), (yield from dense(pre_activation))
    offsets, row_of_slot, token_of_row = split_routing(routing, slots)
    by_token = row_of_slot.view(expert_weights.shape)
    reaches_up = not (d_x is None and d_up is None and d_up_bias is None)
    needs_d_activated = reaches_up or d_weights is not None
    # `rows` holds the gathered gradient, then the gathered x, and then the gradient of that.
    rows, activated = x.new_empty(slots, x.shape[1]), x.new_empty(slots, down.shape[2])
    # The routing weight scales this down only later, so in float16 it could overflow.
    is_half = x.dtype == torch.float16
    d_activated = x.new_empty(activated.shape, dtype=torch.float32) if is_half else activated
    row_weights = x.new_empty(slots, dtype=torch.promote_types(x.dtype, torch.float32))
    d_z = x.new_empty(pre_activation.shape) if reaches_up else None

    if d_down is None and d_down_bias is None:
        yield Gemm(d_activated, grad, down, offsets, a_rows=token_of_row)
    else:
        yield Permute(rows, grad, by_token)
        if needs_d_activated:
            yield Gemm(d_activated, rows, down, offsets)
    yield GateBackward(
        row_weights,
        pre_activation,
        d_activated if needs_d_activated else None,
        expert_weights,
        grad,
        down_bias,
        d_z,
        None if d_down is None else activated,
        d_weights,
        offsets,
        row_of_slot,
        options.activation,
        options.gate,
    )
    if d_down is not None:
        yield weight_gradient(d_down, rows.T, activated, offsets)
    if d_down_bias is not None:
        yield GroupSums(d_down_bias, rows, offsets, row_weights)
    if d_z is None:
        return
    if d_up_bias is not None:
        yield GroupSums(d_up_bias, d_z, offsets)
    if d_up is not None:
        yield Permute(rows, x, by_token)
        yield weight_gradient(d_up, d_z.T, rows, offsets)
    if d_x is not None:
        yield Gemm(rows, d_z, up, offsets)
        yield Combine(d_x, rows, by_token)


def _gemms(ids: Tensor, up: Operand, down: Operand, ups: int = 1, downs: int = 1) -> Gemms:
    """Skipped slots count too, since only their values tell."""
    slots = ids.numel()
    return [(slots, up.shape[1], up.shape[2])] * ups + [
        (slots, down.shape[1], down.shape[2])
    ] * downs


def _backward_gemms(
    grad: Tensor, x: Tensor, weights: Tensor, up: Operand, down: Operand, *rest: Any
) -> Gemms:
    d_x, d_weights, d_up, d_down, d_up_bias, _ = rest[-1]
    through_down = d_x or d_weights or d_up or d_up_bias
    return _gemms(weights, up, down, d_x + d_up, through_down + d_down)


forward = Native(
    "moe",
    _forward,
    "up",
    gemms=lambda x, ids, weights, up, down, *_: _gemms(ids, up, down),
    check_values=_check_ids,
)
backward = Native("moe_backward", _backward, "up", gemms=_backward_gemms)
