"""Implementations of a layer's experts: ours, and stock PyTorch's.

They share all else, the router included, so a difference in time is the experts' alone.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..._ops.moe.unfused import Groups, routed_experts
from ...nn import Experts

# Takes the experts, the tokens, their experts' ids and the weights of those.
Implementation = Callable[[Experts, Tensor, Tensor, Tensor], Tensor]


def with_onednn_ops(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return experts(x, ids, weights)


def _stock(on_sorted_rows: Callable[[Experts, Tensor, Groups], Tensor]) -> Implementation:
    def implementation(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        run = functools.partial(on_sorted_rows, experts)
        return routed_experts(x, ids, weights, experts.num_experts, run)

    return implementation


def _gate(projected: Tensor) -> Tensor:
    gate, linear = projected.chunk(2, dim=-1)
    return functional.silu(gate) * linear


@_stock
def with_loop(experts: Experts, rows: Tensor, groups: Groups) -> Tensor:
    ends = groups.offsets.tolist()
    sizes = {
        expert: end - start
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        if end > start
    }
    # An indexed weight's gradient is padded to the whole stack, for each expert; unbind's is not.
    # With no gradients, indexing is the faster, since it passes over the idle experts.
    up, down = (
        weight.unbind() if torch.is_grad_enabled() else weight
        for weight in (experts.up, experts.down)
    )
    results = [
        functional.linear(_gate(functional.linear(group, up[expert])), down[expert])
        for expert, group in zip(sizes, rows.split(list(sizes.values())), strict=True)
    ]
    return torch.cat(results)


@_stock
def with_grouped_mm(experts: Experts, rows: Tensor, groups: Groups) -> Tensor:
    hidden = _gate(torch._grouped_mm(rows, experts.up.mT, groups.offsets))
    return torch._grouped_mm(hidden, experts.down.mT, groups.offsets)


@_stock
def with_bmm(experts: Experts, rows: Tensor, groups: Groups) -> Tensor:
    """Copies an expert's weights for every row, which pays only when rows are few."""
    up = experts.up.index_select(0, groups.expert_ids)
    down = experts.down.index_select(0, groups.expert_ids)
    return _gate(rows.unsqueeze(1).bmm(up.mT)).bmm(down.mT).squeeze(1)
