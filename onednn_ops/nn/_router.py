from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._core.checks import check_dtype, check_python_types
from ._construction import check_sizes, initialise_as_linear
from ._tokens import check_tokens

_SCORINGS = ("softmax", "sigmoid")


class Routing(NamedTuple):
    """What a router chose for tokens `[..., hidden]`. Its floats are float32, or else float64."""

    expert_ids: Tensor  # [..., top_k], the best first
    expert_weights: Tensor  # [..., top_k]
    logits: Tensor  # [..., experts]


class Router(torch.nn.Module):
    """Not a `torch.nn.Linear`, so that nothing which swaps or quantizes those narrows it."""

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        scoring: str,
        renormalize: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden, experts=experts, top_k=top_k)
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be from 1 to experts={experts}; got {top_k}")
        if scoring not in _SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(_SCORINGS)}; got {scoring!r}")
        self.hidden, self.top_k = hidden, top_k
        self.scoring, self.renormalize = scoring, renormalize
        self.weight = torch.nn.Parameter(torch.empty(experts, hidden, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_as_linear(self.weight)

    def shares(self, logits: Tensor) -> Tensor:
        """The scores over their sum. Their logarithms cannot all underflow, as sigmoids can."""
        return (logits if self.scoring == "softmax" else functional.logsigmoid(logits)).softmax(-1)

    def forward(self, x: Tensor) -> Routing:
        check_tokens(x, self.hidden)
        if x.device != self.weight.device:
            raise ValueError(f"x is on {x.device}, but the router is on {self.weight.device}")
        wide, device = torch.promote_types(x.dtype, torch.float32), x.device.type
        narrows = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if narrows else nullcontext():
            logits = functional.linear(x.to(wide), self.weight.to(wide))
        # Logits rank as their scores do, and do not tie where those saturate.
        chosen, ids = logits.topk(self.top_k)
        if self.renormalize:
            weights = self.shares(chosen)
        elif self.scoring == "softmax":
            weights = logits.softmax(-1).gather(-1, ids)
        else:
            weights = chosen.sigmoid()
        return Routing(ids, weights, logits)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, scoring={self.scoring!r}, renormalize={self.renormalize}"


def token_counts(routing: Routing, mask: Tensor | None) -> Tensor:
    ids, experts = routing.expert_ids.long(), routing.logits.shape[-1]
    counted = (ids >= 0) & (ids < experts)
    if mask is not None:
        check_python_types({"mask": mask}, {}, None)
        check_dtype("mask", mask.dtype, [torch.bool])
        if mask.shape != ids.shape[:-1] or mask.device != ids.device:
            raise ValueError(
                f"mask must have one value for each token, {list(ids.shape[:-1])} on {ids.device}; "
                f"got {list(mask.shape)} on {mask.device}"
            )
        counted = counted & mask.unsqueeze(-1)
    # bincount would read the largest id on the host.
    return ids.new_zeros(experts).scatter_add(
        0, (ids * counted).flatten(), counted.flatten().long()
    )
