"""`route(linear(x, weight, bias))` as one call each way, since a small layer waits for the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.eltwise import NO_ACTIVATION
from ..._core.scoring import Scoring
from ..._core.torch_private import apply_function
from ..._runtime.problems import Plan
from ..autograd import (
    Gradients,
    gradients_of,
    in_their_places,
    is_backward_differentiated,
    needs_autograd,
    save_for_backward,
    saved_tensors,
)
from ..dense import plan as dense
from ..native import Native, Wanted
from . import plan


def _linear(x: Tensor) -> dense.Options:
    wide = torch.promote_types(x.dtype, torch.float32)
    return dense.Options("linear", 1.0, *NO_ACTIVATION, wide, None)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, balancing_bias: Tensor | None, scoring: Scoring
) -> Plan:
    """The weights, the ids and the logits."""
    product: Any = dense.forward.plan(x, weight, bias, None, None, None, _linear(x), False)
    (logits,) = next(product)
    choice: Any = plan.forward.plan(logits, balancing_bias, scoring)
    yield [*next(choice), logits]
    yield from product
    yield from choice


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits: Tensor,
    ids: Tensor,
    scoring: Scoring,
    wanted: Wanted,
    on_gpu: bool,
) -> Plan:
    choice: Any = plan.backward.plan(grad, logits, ids, scoring)
    (d_logits,) = next(choice)
    product = dense.backward.plan(d_logits, x, weight, bias, None, None, _linear(x), wanted, on_gpu)
    yield next(product)
    yield from choice
    yield from product


def _gemm(x: Tensor, weight: Tensor) -> list[tuple[int, int, int]]:
    return [(x.shape[0], weight.shape[0], x.shape[1])]


forward = Native("router", _forward, "weight", gemms=lambda *args: _gemm(*args[:2]))
backward = Native(
    "router_backward", _backward, "weight", gemms=lambda *a: _gemm(*a[1:3]) * sum(a[-2][:2])
)


class _Router(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        weights, ids, logits = forward(*inputs)
        ctx.scoring = inputs[-1]
        save_for_backward(ctx, *inputs[:3], logits, ids)
        ctx.set_materialize_grads(False)
        return weights, ids, logits

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor | None, _: None, d_logits: Tensor | None) -> Gradients:
        wanted, scoring = (*ctx.needs_input_grad[:3], False), ctx.scoring
        if (d_weights is None and d_logits is None) or not any(wanted):
            return (None,) * 5

        def compute(d_weights: Any, d_logits: Any, *saved: Any) -> Sequence[Tensor]:
            x, weight, bias, logits, ids = saved
            if d_logits is None:
                return backward(d_weights, *saved, scoring, wanted, not x.is_cpu)
            if d_weights is not None:
                d_logits = d_logits + plan.backward(d_weights, logits, ids, scoring)[0]
            tensors = d_logits, x, weight, bias, None, None
            return dense.backward(*tensors, _linear(x), wanted, not x.is_cpu)

        given: Any = d_weights, d_logits, *saved_tensors(ctx)
        results = gradients_of(compute, *given) if is_backward_differentiated() else compute(*given)
        return *in_their_places(results, wanted), None


def route_tokens(
    x: Tensor, weight: Tensor, bias: Tensor | None, balancing_bias: Tensor | None, scoring: Scoring
) -> Sequence[Tensor]:
    """The weights, ids and logits of x `[T,H]`. It is for plain tensors, in eager mode."""
    inputs = x, weight, bias, balancing_bias, scoring
    if needs_autograd([x, weight] if bias is None else [x, weight, bias]):
        return apply_function(_Router, *inputs)
    return forward(*inputs)
