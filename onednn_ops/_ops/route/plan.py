"""The router's private operators. Each is one kernel."""

import torch
from torch import Tensor

from ..._core import checks
from ..._core.scoring import Scoring
from ..._runtime.problems import Plan, Route, RouteBackward, dense
from .. import limits
from ..native import Native


def _forward(logits: Tensor, bias: Tensor | None, scoring: Scoring) -> Plan:
    """The weights and the ids."""
    tokens, experts = logits.shape
    checks.check_dtype("logits", logits.dtype, checks.FLOATS)
    if bias is not None:
        checks.check_shape("bias", bias, E=experts)
        checks.check_dtype("bias", bias.dtype, checks.floats_beside(logits.dtype))
    wide = torch.promote_types(logits.dtype, torch.float32)
    weights = logits.new_empty(tokens, scoring.top_k, dtype=wide)
    ids = logits.new_empty(tokens, scoring.top_k, dtype=torch.int64)
    yield [weights, ids]

    limits.check_count("logits", experts, "experts", limits.MAX_GROUPS // 2)
    ranks = logits.new_empty(tokens, experts + scoring.groups, dtype=torch.int32)
    yield Route(weights, ids, logits, bias, ranks, scoring)


def _backward(grad: Tensor, logits: Tensor, ids: Tensor, scoring: Scoring) -> Plan:
    out = logits.new_empty(logits.shape)
    yield [out]
    # A saved-tensor hook may have given the ids other strides.
    yield RouteBackward(out, (yield from dense(ids)), logits, grad, scoring)


forward = Native("route", _forward)
backward = Native("route_backward", _backward)
