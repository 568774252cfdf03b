"""A router's choice of experts, and its backward pass."""

import torch
from torch import Tensor

from ..._core.scoring import Scoring, shares
from ..._runtime.problems import Route, RouteBackward
from .base import solve, wide


def _scores(logits: Tensor, scoring: Scoring) -> Tensor:
    return logits.sigmoid() if scoring.sigmoid else logits.softmax(1)


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)


def _weights(logits: Tensor, ids: Tensor, scoring: Scoring) -> Tensor:
    if scoring.renormalize:
        return shares(logits.gather(1, ids), scoring.sigmoid)
    return _scores(logits, scoring).gather(1, ids)


@solve.register
def _route(p: Route) -> None:
    logits, scoring = wide(p.logits), p.scoring
    scores = _scores(logits, scoring)
    biased = scores if p.bias is None else scores + p.bias
    # Logits rank as their scores do, and do not tie where those saturate.
    order = _best_first(logits if p.bias is None else biased)
    if scoring.top_groups < scoring.groups:
        size = logits.shape[1] // scoring.groups
        sums = biased.unflatten(1, (-1, size)).topk(min(size, 2)).values.sum(2)
        counts = _best_first(sums).argsort(dim=1) < scoring.top_groups
        order = order.gather(1, _best_first(counts.gather(1, order // size).byte()))
    p.ids.copy_(order[:, : scoring.top_k])
    p.out.copy_(scoring.scale * _weights(logits, p.ids, scoring))
    if not scoring.sigmoid and (p.bias is not None or scoring.groups > 1):
        p.out.masked_fill_(scores[:, :1].isnan(), torch.nan)


@solve.register
def _route_backward(p: RouteBackward) -> None:
    logits, scoring = wide(p.logits), p.scoring
    ids = p.ids.clamp(0, logits.shape[1] - 1)
    weights = _weights(logits, ids, scoring)
    terms = weights * p.grad
    through_total, out = terms.sum(1, keepdim=True), torch.zeros_like(logits)
    if scoring.renormalize:
        terms -= weights * through_total
    elif not scoring.sigmoid:
        out -= _scores(logits, scoring) * through_total
    if scoring.sigmoid:
        terms *= logits.gather(1, ids).neg().sigmoid()
    p.out.copy_(scoring.scale * out.scatter_add(1, ids, terms))
