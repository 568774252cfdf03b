"""Sends rows to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


class _AllToAll(torch.autograd.Function):
    """torch's differentiable forms of it are deprecated or private."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


def on_owning_ranks(
    rows: Tensor,
    offsets: Tensor,
    group: dist.ProcessGroup,
    local_experts: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Each row's result from its expert, and zeros past the last offset.

    Args:
        rows: `[R,H]`, sorted by expert.
        offsets: `[E]`, each expert's end row. The ranks share the experts as `Shard(0)` does.
        local_experts: Maps the rows that arrive here, and their ids among this rank's experts.
    """
    ranks, experts = group.size(), len(offsets)
    share = -(-experts // ranks)
    counts = offsets.diff(prepend=offsets.new_zeros(1))
    counts = functional.pad(counts, (0, ranks * share - experts)).view(ranks, share)
    # The last column says whether the sender will ask for its rows' gradients.
    outgoing = functional.pad(counts, (0, 1), value=int(rows.requires_grad))
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    arriving, asking = incoming[:, :-1], incoming[:, -1]

    # The one sync with the host: all_to_all_single takes its sizes as Python integers.
    sent, received, asks = torch.stack([counts.sum(1), arriving.sum(1), asking]).tolist()
    routed = rows[: sum(sent)]
    if any(asks) and not routed.requires_grad:  # or the others would wait for this rank in backward
        routed = routed.detach().requires_grad_()
    ids = torch.arange(share, device=rows.device).repeat(ranks)
    ids = ids.repeat_interleave(arriving.flatten(), output_size=sum(received))

    results = local_experts(_AllToAll.apply(routed, sent, received, group), ids)
    results = _AllToAll.apply(results, received, sent, group)
    skipped = len(rows) - len(routed)
    return functional.pad(results, (0, 0, 0, skipped)) if skipped else results
