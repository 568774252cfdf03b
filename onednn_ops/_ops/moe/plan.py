"""The MoE layer's private operators. Each is one native call."""

from collections.abc import Generator, Iterator, Sequence
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Activation
from ..._core.gate import Gating
from ..._core.lora import Lora
from ..._runtime.problems import (
    Combine,
    GateBackward,
    Gemm,
    GroupSums,
    Operand,
    Permute,
    Plan,
    Problem,
    SortSlots,
    dense,
    split_routing,
)
from .. import limits, operands
from ..grouped.plan import new_gradient, weight_gradient
from ..native import Gemms, Native, Wanted
from . import adapter
from .adapter import Adapter

_ALIGNMENT = 256  # elements: the widest tile, and a whole number of cache lines
_HALVE_FROM = 1 << 26  # elements, whose GEMM is long enough not to notice a second launch


class Options(NamedTuple):
    algorithm: str
    alpha: float
    beta: float
    gate_layout: str
    limit: float
    linear_offset: float
    up_lora_scale: float = 1.0
    down_lora_scale: float = 1.0
    rank_multiple: int = 1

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


def _loras(
    x: Tensor, up: Operand, down: Operand, factors: Sequence[Tensor | None], options: Options
) -> tuple[Lora | None, Lora | None]:
    return (
        adapter.checked("up_lora", factors[0], factors[1], options.up_lora_scale, x, up),
        adapter.checked("down_lora", factors[2], factors[3], options.down_lora_scale, x, down),
    )


def _adapters(
    loras: Sequence[Lora | None], x: Tensor, offsets: Tensor, options: Options
) -> Generator[Problem, None, list[Adapter | None]]:
    """All copies come first, so that the other steps are one native call."""
    adapters = []
    for lora in loras:
        adapters.append(
            lora and (yield from adapter.prepared(lora, x, offsets, options.rank_multiple))
        )
    return adapters


def _any(*values: object) -> bool:
    return any(value is not None for value in values)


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
    up_lora_a: Tensor | None,
    up_lora_b: Tensor | None,
    down_lora_a: Tensor | None,
    down_lora_b: Tensor | None,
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
    loras = _loras(x, up, down, (up_lora_a, up_lora_b, down_lora_a, down_lora_b), options)
    slots = expert_ids.numel()
    out = x.new_empty(x.shape)
    routing = x.new_empty(experts + 2 * slots, dtype=torch.int32)
    kept = x.new_empty(slots, up.shape[1]) if training else None
    yield [out] if kept is None else [out, kept, routing]

    limits.check_count("expert_ids", slots, "elements", limits.MAX_SLOTS)
    limits.check_count("up", experts, "experts", limits.MAX_GROUPS)
    offsets, row_of_slot, token_of_row = split_routing(routing, slots)
    activated, results = x.new_empty(slots, intermediate), x.new_empty(slots, hidden)
    by_token = row_of_slot.view(expert_ids.shape)
    on_up, on_down = yield from _adapters(loras, x, offsets, options)
    yield SortSlots(routing, expert_ids)
    ending: Any = {"pre_activation": kept, "activation": options.activation, "gate": options.gate}
    first = Gemm(activated, x, up.mT, offsets, _for_each_expert(up_bias))
    if on_up is None:
        yield first._replace(a_rows=token_of_row, **ending)
    else:
        sums = x.new_empty(slots, up.shape[1]) if kept is None else kept
        yield Permute(results, x, by_token)
        yield first._replace(out=sums, a=results)
        low = yield from on_up.through_a(results)
        yield on_up.added_to(sums, low)._replace(out=activated, **ending)
    yield Gemm(results, activated, down.mT, offsets, _for_each_expert(down_bias))
    if on_down is not None:
        yield on_down.added_to(results, (yield from on_down.through_a(activated)))
    yield Combine(out, results, by_token, expert_weights)


def _within(gradient: Any, slots: int, *widths: int) -> list[Tensor] | None:
    """A workspace `[slots, width]` in each half of a gradient's memory, if they fit."""
    half = gradient.numel() // (2 * _ALIGNMENT) * _ALIGNMENT
    if not 0 < slots * max(widths) <= half:
        return None
    return [gradient.as_strided((slots, n), (n, 1), i * half) for i, n in enumerate(widths)]


def _up_gradient_in_parts(
    d_up: Tensor, d_z: Tensor, x: Tensor, by_token: Tensor, offsets: Tensor
) -> Iterator[Problem]:
    """A large x is gathered half of its columns at a time, since that is the only workspace."""
    slots, hidden = d_z.shape[0], x.shape[1]
    halves = hidden % (2 * _ALIGNMENT) == 0 and slots * hidden >= _HALVE_FROM
    width = hidden // 2 if halves else hidden
    rows = x.new_empty(slots, width)
    for start in range(0, hidden, width):
        yield Permute(rows, x[:, start : start + width], by_token)
        yield weight_gradient(d_up[..., start : start + width], d_z.T, rows, offsets)


def _backward(
    grad: Tensor,
    x: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_lora_a: Tensor | None,
    up_lora_b: Tensor | None,
    down_lora_a: Tensor | None,
    down_lora_b: Tensor | None,
    pre_activation: Tensor,
    routing: Tensor,
    options: Options,
    wanted: Wanted,
    overwrite: bool = False,
) -> Plan:
    """The wanted gradients of x, the routing weights, up, down, the biases and the adapters."""
    inputs: Any = x, expert_weights, up, down, up_bias, down_bias
    gradients = [
        new_gradient(tensor, None if tensor.dim() == 3 else False) if needed else None
        for tensor, needed in zip(inputs, wanted[:6], strict=True)
    ]
    factors: Any = up_lora_a, up_lora_b, down_lora_a, down_lora_b
    pairs = zip(factors, wanted[6:], strict=True)
    gradients += [torch.empty_like(factor) if needed else None for factor, needed in pairs]
    yield [gradient for gradient in gradients if gradient is not None]

    d_x, d_weights, d_up, d_down, d_up_bias, d_down_bias = gradients[:6]
    d_up_a, d_up_b, d_down_a, d_down_b = gradients[6:]
    slots = expert_weights.numel()
    # A saved-tensor hook may have given these other strides.
    routing, pre_activation = (yield from dense(routing)), (yield from dense(pre_activation))
    offsets, row_of_slot, token_of_row = split_routing(routing, slots)
    by_token = row_of_slot.view(expert_weights.shape)
    loras = _loras(x, up, down, factors, options)
    on_up, on_down = yield from _adapters(loras, x, offsets, options)
    reads_x, reads_activated = _any(d_up, d_up_a, d_up_b), _any(d_down, d_down_a, d_down_b)
    reaches_up = reads_x or _any(d_x, d_up_bias)
    needs_d_activated = reaches_up or d_weights is not None
    # `rows` holds the gathered gradient, then that of the gathered x, and then x itself.
    # d_up is written last, so until then it can hold both of these.
    may_borrow = on_up is None and d_up is not None and d_up.dtype == x.dtype
    borrowed = _within(d_up, slots, x.shape[1], down.shape[2]) if may_borrow else None
    rows, activated = borrowed or (x.new_empty(slots, n) for n in (x.shape[1], down.shape[2]))
    # The routing weight scales this down only later, so in float16 it could overflow.
    is_half = x.dtype == torch.float16
    d_activated = x.new_empty(activated.shape, dtype=torch.float32) if is_half else activated
    row_weights = x.new_empty(slots, dtype=torch.promote_types(x.dtype, torch.float32))
    d_z = None
    if reaches_up:
        d_z = pre_activation if overwrite else x.new_empty(pre_activation.shape)

    if not _any(d_down, d_down_bias, on_down):
        yield Gemm(d_activated, grad, down, offsets, a_rows=token_of_row)
    else:
        yield Permute(rows, grad, by_token)
        if needs_d_activated:
            yield Gemm(d_activated, rows, down, offsets)
    if on_down is not None:
        d_low = yield from on_down.back_through_b(rows)
        if needs_d_activated:
            yield on_down.added_to_gradient(d_activated, d_low)
    yield GateBackward(
        row_weights,
        pre_activation,
        d_activated if needs_d_activated else None,
        expert_weights,
        grad,
        down_bias,
        d_z,
        activated if reads_activated else None,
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
    if on_down is not None:
        yield from on_down.gradients(d_down_a, d_down_b, activated, d_low, rows)
    if d_z is not None:
        if d_up_bias is not None:
            yield GroupSums(d_up_bias, d_z, offsets)
        if on_up is not None:
            d_low = yield from on_up.back_through_b(d_z)
        if d_x is not None:
            yield Gemm(rows, d_z, up, offsets)
            if on_up is not None:
                yield on_up.added_to_gradient(rows, d_low)
            yield Combine(d_x, rows, by_token)
        if borrowed and d_up is not None:
            yield from _up_gradient_in_parts(d_up, d_z, x, by_token, offsets)
        elif reads_x:
            yield Permute(rows, x, by_token)
            if d_up is not None:
                yield weight_gradient(d_up, d_z.T, rows, offsets)
            if on_up is not None:
                yield from on_up.gradients(d_up_a, d_up_b, rows, d_low, d_z)
    for used in on_up, on_down:
        yield from used.last_copies if used else ()


_MATRICES = "up", "down", "up_lora_a", "up_lora_b", "down_lora_a", "down_lora_b"


def _gemms(given: dict[str, Any], counts: Sequence[int]) -> Gemms:
    """Skipped slots count too, since only their values tell."""
    slots, weights = given["expert_weights"].numel(), [given[name] for name in _MATRICES]
    pairs = [pair for pair in zip(weights, counts, strict=True) if pair[0] is not None]
    return [(slots, w.shape[1], w.shape[2]) for w, count in pairs for _ in range(count)]


def _forward_gemms(*args: Any) -> Gemms:
    return _gemms(signature(_forward).bind(*args).arguments, [1] * len(_MATRICES))


def _backward_gemms(*args: Any) -> Gemms:
    given = signature(_backward).bind(*args).arguments
    d_x, d_weights, d_up, d_down, d_up_bias, _, d_up_a, d_up_b, d_down_a, d_down_b = given["wanted"]
    reaches_up = d_x or d_up or d_up_bias or d_up_a or d_up_b
    through_down = reaches_up or d_weights
    counts = [d_x + d_up, through_down + d_down]
    counts += [d_x + d_up_a + d_up_b, reaches_up + d_up_b]
    counts += [through_down + d_down_a + d_down_b, 1 + d_down_b]
    return _gemms(given, counts)


forward = Native("moe", _forward, "up", gemms=_forward_gemms, check_values=_check_ids)
backward = Native("moe_backward", _backward, "up", gemms=_backward_gemms)
