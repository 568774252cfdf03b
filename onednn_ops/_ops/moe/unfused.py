"""Sends each token to its experts and sums their results, around the caller's grouped products.

It serves the experts that `moe` cannot fuse, and the demo's stock ones.
No shape depends on a value and nothing is read on the host, so a call compiles to one graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_shape


class Groups(NamedTuple):
    """How rows that are sorted by expert divide among E experts."""

    offsets: Tensor  # [E], each expert's end row, as grouped_gemm takes them
    expert_ids: Tensor  # each row's expert, or E for the skipped rows past the last offset


class _Gather(torch.autograd.Function):
    """`x[sources]`, where row i of x is copied to the rows `destinations[i]`.

    Knowing where the copies went makes the backward pass a gather too. That of `index_select`
    scatters, with atomics on a GPU, and rounds after every term.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
        ctx.save_for_backward(destinations)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (destinations,) = ctx.saved_tensors
        grad = grad.index_select(0, destinations.flatten())
        if destinations.dim() == 2:
            grad = grad.unflatten(0, destinations.shape).sum(1)
        return grad, None, None


def _gather(x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():  # Dynamo cannot trace needs_autograd
        return _Gather.apply(x, sources, destinations)
    return x.index_select(0, sources)


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    num_experts: int,
    experts: Callable[[Tensor, Groups], Tensor],
) -> Tensor:
    """For each token, the sum over its experts of `weight * expert(token)`.

    Args:
        x: `[T,H]`.
        expert_ids: `[T,top_k]`. An id outside `[0, num_experts)` is skipped, whatever its weight.
        expert_weights: `[T,top_k]`, of any float type.
        experts: Maps `[T*top_k,H]` rows, sorted by expert, to `[T*top_k,N]`. The skipped rows
            come last. It must give them finite results and zero gradients, as grouped_gemm does.

    Returns:
        `[T,N]` in x's type, summed in at least float32.
    """
    check_shape("x", x, T=None, H=None)
    check_shape("expert_ids", expert_ids, T=x.shape[0], top_k=None)
    tokens, top_k = expert_ids.shape
    check_shape("expert_weights", expert_weights, T=tokens, top_k=top_k)

    # Ids on either side of the range become num_experts, which sorts last.
    ids = expert_ids.clamp(-1, num_experts).remainder(num_experts + 1)
    sorted_ids, slot_of_row = ids.flatten().sort(stable=True)
    row_of_slot = slot_of_row.argsort()
    every_expert = torch.arange(num_experts, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, every_expert, right=True, out_int32=True)

    rows = _gather(x, slot_of_row // top_k, row_of_slot.view(tokens, top_k))
    rows = experts(rows, Groups(offsets, sorted_ids))
    slots = _gather(rows, row_of_slot, slot_of_row).view(tokens, top_k, rows.shape[1])

    sum_dtype = torch.promote_types(rows.dtype, torch.float32)
    weights = expert_weights.masked_fill(ids == num_experts, 0).to(sum_dtype)
    return (slots * weights.unsqueeze(2)).sum(1).to(x.dtype)
