"""The MoE layer's private operators. Each is one native call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends.choice import is_set
from ..._core import checks
from ..._core.qtensor import schema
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
from ..registry import native

_PARAMETERS = "Tensor expert_weights, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias"
_OPTIONS = "str algorithm, float alpha, float beta, str gate, float limit, float linear_offset"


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


def _check_ids(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, *_: object) -> None:
    """-1 and E are the usual marks of an unused slot. Another id out of range is a likely slip."""
    if is_set("ONEDNN_OPS_CHECK"):
        wrong = ids[(ids < -1) | (ids > len(up))]
        if len(wrong):
            raise ValueError(
                f"expert_ids must be in [0, {len(up)}), or -1 or {len(up)} for an unused slot; "
                f"got {wrong[0].item()} (ONEDNN_OPS_CHECK is set; without it such an id is skipped)"
            )


def _for_each_expert(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.unsqueeze(1)


def _plan_forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    algorithm: str,
    alpha: float,
    beta: float,
    gate: str,
    limit: float,
    linear_offset: float,
    training: bool,
) -> Plan:
    """The result; and for training the pre-activation and the routing."""
    _check(x, ids, weights, up, down, gate != "none")
    experts, hidden, intermediate = down.shape
    for name, bias, width in ("up_bias", up_bias, up.shape[1]), ("down_bias", down_bias, hidden):
        if bias is not None:
            checks.check_shape(name, bias, E=experts, N=width)
            checks.check_dtype(name, bias.dtype, checks.floats_beside(x.dtype))
    slots = ids.numel()
    out = x.new_empty(x.shape)
    routing = x.new_empty(experts + 2 * slots, dtype=torch.int32)
    kept = x.new_empty(slots, up.shape[1]) if training else None
    yield [out] if kept is None else [out, kept, routing]

    limits.check_count("expert_ids", slots, "elements", limits.MAX_SLOTS)
    limits.check_count("up", experts, "experts", limits.MAX_GROUPS)
    offsets, row_of_slot, token_of_row = split_routing(routing, slots)
    activated, results = x.new_empty(slots, intermediate), x.new_empty(slots, hidden)
    yield Route(routing, ids)
    yield Gemm(
        activated,
        x,
        up.mT,
        offsets,
        _for_each_expert(up_bias),
        kept,
        (algorithm, alpha, beta),
        a_rows=token_of_row,
        gate=(gate, limit, linear_offset),
    )
    yield Gemm(results, activated, down.mT, offsets, _for_each_expert(down_bias))
    yield Combine(out, results, row_of_slot.view(ids.shape), weights)


def _empty_like_stack(weight: Tensor) -> Tensor:
    """Stored as `weight` is, which spares autograd a transposing copy."""
    experts, rows, cols = weight.shape
    if weight.stride(1) == 1 and weight.stride(2) != 1:
        return weight.new_empty_strided(weight.shape, (rows * cols, 1, rows))
    return weight.new_empty(experts, rows, cols)


def _weight_gradient(out: Tensor, grad: Tensor, inputs: Tensor, offsets: Tensor) -> Gemm:
    if out.is_contiguous():
        return Gemm(out, grad.T, inputs, offsets)
    return Gemm(out.mT, inputs.T, grad, offsets)


def _gradients(inputs: Sequence[Operand | None], wanted: Sequence[bool]) -> Iterator[Tensor | None]:
    for tensor, needed in zip(inputs, wanted, strict=True):
        if not (needed and isinstance(tensor, Tensor)):
            yield None
        else:
            yield _empty_like_stack(tensor) if tensor.dim() == 3 else tensor.new_empty(tensor.shape)


def _plan_backward(
    grad: Tensor,
    x: Tensor,
    pre_activation: Tensor,
    routing: Tensor,
    weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    algorithm: str,
    alpha: float,
    beta: float,
    gate: str,
    limit: float,
    linear_offset: float,
    wanted: Sequence[bool],
) -> Plan:
    """Those wanted of the gradients of x, the routing weights, up, down and the two biases."""
    gradients = list(_gradients((x, weights, up, down, up_bias, down_bias), wanted))
    yield [gradient for gradient in gradients if gradient is not None]

    d_x, d_weights, d_up, d_down, d_up_bias, d_down_bias = gradients
    slots = weights.numel()
    # A saved-tensor hook may have given these other strides.
    routing, pre_activation = (yield from dense(routing)), (yield from dense(pre_activation))
    offsets, row_of_slot, token_of_row = split_routing(routing, slots)
    by_token = row_of_slot.view(weights.shape)
    reaches_up = not (d_x is None and d_up is None and d_up_bias is None)
    needs_d_activated = reaches_up or d_weights is not None
    # `rows` holds the gathered gradient, then the gathered x, and then the gradient of that.
    rows, activated = x.new_empty(slots, x.shape[1]), x.new_empty(slots, down.shape[2])
    row_weights = x.new_empty(slots, dtype=torch.promote_types(x.dtype, torch.float32))
    d_z = x.new_empty(pre_activation.shape) if reaches_up else None

    if d_down is None and d_down_bias is None:
        yield Gemm(activated, grad, down, offsets, a_rows=token_of_row)
    else:
        yield Permute(rows, grad, by_token)
        if needs_d_activated:
            yield Gemm(activated, rows, down, offsets)
    yield GateBackward(
        row_weights,
        pre_activation,
        activated if needs_d_activated else None,
        weights,
        grad,
        down_bias,
        d_z,
        None if d_down is None else activated,
        d_weights,
        offsets,
        row_of_slot,
        (algorithm, alpha, beta),
        (gate, limit, linear_offset),
    )
    if d_down is not None:
        yield _weight_gradient(d_down, rows, activated, offsets)
    if d_down_bias is not None:
        yield GroupSums(d_down_bias, rows, offsets, row_weights)
    if d_z is None:
        return
    if d_up_bias is not None:
        yield GroupSums(d_up_bias, d_z, offsets)
    if d_up is not None:
        yield Permute(rows, x, by_token)
        yield _weight_gradient(d_up, d_z, rows, offsets)
    if d_x is not None:
        yield Gemm(rows, d_z, up, offsets)
        yield Combine(d_x, rows, by_token)


def _plan_floats(
    x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, *others: Any
) -> Plan:
    checks.check_product_types(("x", "up"), x, up, None, None)
    checks.check_product_types(("x", "down"), x, down, None, None)
    return _plan_forward(x, ids, weights, up, down, *others)


forward = native(
    f"_moe(Tensor x, Tensor expert_ids, {_PARAMETERS}, {_OPTIONS}, bool training) -> Tensor[]",
    "moe",
    _check_ids,
)(_plan_floats)
backward = native(
    f"_moe_backward(Tensor grad, Tensor x, Tensor pre_activation, Tensor routing, {_PARAMETERS}, "
    f"{_OPTIONS}, bool[6] wanted) -> Tensor[]",
    "moe_backward",
)(_plan_backward)


def _with_experts_first(plan: Callable[..., Plan], place: int) -> Callable[..., Plan]:
    """A schema begins with the operands that it takes apart. The plan has them at `place`."""
    return operands.taking_operands(
        2, lambda up, down, *rest: plan(*rest[:place], up, down, *rest[place:])
    )


_EXPERTS = f"{schema('up')}, {schema('down')}"
_ROUTED = "Tensor expert_weights, Tensor? up_bias, Tensor? down_bias"
quantized_forward = native(
    f"_moe_quantized({_EXPERTS}, Tensor x, Tensor expert_ids, {_ROUTED}, {_OPTIONS}, bool training)"
    " -> Tensor[]",
    "moe",
    lambda *args: _check_ids(*args[2 * operands.WIDTH :][:3], args[0]),
)(_with_experts_first(_plan_forward, 3))
quantized_backward = native(
    f"_moe_quantized_backward({_EXPERTS}, Tensor grad, Tensor x, Tensor pre_activation, "
    f"Tensor routing, {_ROUTED}, {_OPTIONS}, bool[6] wanted) -> Tensor[]",
    "moe_backward",
)(_with_experts_first(_plan_backward, 5))
