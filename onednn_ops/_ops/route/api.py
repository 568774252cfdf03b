"""The router: its autograd, and the public function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core import scoring as scorings
from ..._core.scoring import Scoring
from ..._core.torch_private import apply_function
from ..autograd import (
    Gradients,
    gradients_of,
    is_backward_differentiated,
    needs_autograd,
    save_for_backward,
    saved_tensors,
)
from ..registry import composite
from . import plan


class _Route(torch.autograd.Function):
    """The bias changes only the choice, so no gradient reaches it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, bias: Tensor | None, *scoring: Any) -> tuple[Tensor, ...]:
        return tuple(plan.forward(logits, bias, Scoring(*scoring)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.scoring = Scoring(*inputs[2:])
        save_for_backward(ctx, inputs[0], output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        scoring, others = ctx.scoring, (None,) * (1 + len(Scoring._fields))
        if grad is None:
            return None, *others

        def compute(*tensors: Tensor) -> Sequence[Tensor]:
            return plan.backward(*tensors, scoring)

        if is_backward_differentiated():
            return *gradients_of(compute, grad, *saved_tensors(ctx)), *others
        return *compute(grad, *saved_tensors(ctx)), *others


def _differentiable(logits: Tensor, bias: Tensor | None, scoring: Scoring) -> Sequence[Tensor]:
    return apply_function(_Route, logits, bias, *scoring)


plan.forward.differentiable = _differentiable


@composite(
    "route(Tensor logits, int top_k, *, str scoring='softmax', bool renormalize=True, "
    "Tensor? bias=None, int? groups=None, int? top_groups=None, float scale=1.0) "
    "-> (Tensor, Tensor)"
)
def _route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    if logits.dim() == 0:
        raise ValueError("logits must have shape [..., E]; got []")
    *leading, experts = logits.shape
    options = scorings.resolve(experts, top_k, scoring, renormalize, groups, top_groups, scale)
    rows = logits if logits.dim() == 2 else logits.reshape(-1, experts)
    weights, ids = (_differentiable if needs_autograd([rows]) else plan.forward)(
        rows, bias, options
    )
    if logits.dim() == 2:
        return ids, weights
    return ids.view(*leading, top_k), weights.view(*leading, top_k)


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's `top_k` experts, and gives them their weights, as `moe` takes both.

    Args:
        logits: `[..., E]`, of any float type.
        scoring: "softmax" or "sigmoid", which makes scores of the logits.
        renormalize: Whether the chosen scores are divided by their sum.
        bias: `[E]`. It is added to the scores for choosing only, and gets no gradient.
        groups: Divides the experts into so many groups of neighbours.
        top_groups: Only so many groups count: those whose best two scores sum highest.
        scale: Multiplies the weights.

    Returns:
        The ids, int64, and the weights, float32 (float64 for such logits), each `[..., top_k]`.
        The best comes first, and of equals the lower index.
    """
    checks.check_python_types({"logits": logits}, {"bias": bias}, None)
    scorings.check_python_types(top_k, scoring, renormalize, groups, top_groups, scale)
    return _route(logits, top_k, scoring, renormalize, bias, groups, top_groups, scale)
