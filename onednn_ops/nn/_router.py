from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import scoring as scorings
from .._core import torch_private
from .._core.checks import check_dtype, check_python_types
from .._ops.dense.api import linear
from .._ops.route.api import route
from .._ops.route.router import route_tokens
from ._construction import check_sizes, initialise_as_linear
from ._operands import suit_our_kernels
from ._tokens import as_rows, check_tokens


class Routing(NamedTuple):
    """What a router chose for tokens `[..., hidden]`. Its floats are float32, or else float64."""

    expert_ids: Tensor  # [..., top_k], the best first
    expert_weights: Tensor  # [..., top_k]
    logits: Tensor  # [..., experts]


class Router(torch.nn.Module):
    """Not a `torch.nn.Linear`, so that nothing which swaps or quantizes those narrows it."""

    bias: Tensor | None
    balancing_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        scoring: str,
        renormalize: bool,
        groups: int | None,
        top_groups: int | None,
        scale: float,
        bias: bool,
        balancing_bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden, experts=experts, top_k=top_k)
        self.hidden, self.top_k = hidden, int(top_k)
        self.scoring, self.renormalize = scoring, bool(renormalize)
        self.groups, self.top_groups, self.scale = groups, top_groups, scale
        scorings.check_python_types(
            self.top_k, scoring, self.renormalize, groups, top_groups, scale
        )
        scorings.resolve(experts, top_k, scoring, renormalize, groups, top_groups, scale)
        self.weight = torch.nn.Parameter(torch.empty(experts, hidden, device=device, dtype=dtype))
        of_logits = torch.nn.Parameter(self.weight.new_empty(experts)) if bias else None
        self.register_parameter("bias", of_logits)
        of_scores = self.weight.new_empty(experts, dtype=_wide(self.weight))
        self.register_buffer("balancing_bias", of_scores if balancing_bias else None)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from 0.1.0 has none of these."""
        state["_parameters"].setdefault("bias", None)
        state["_buffers"].setdefault("balancing_bias", None)
        super().__setstate__({"groups": None, "top_groups": None, "scale": 1.0} | state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """In 16 bits, the balancing bias's small steps would be rounded away."""
        before = self.balancing_bias
        super()._apply(fn, recurse)
        if before is not None and (after := self.balancing_bias) is not None and after.itemsize < 4:
            self.balancing_bias = before.to(after.device, torch.float32)
        return self

    def reset_parameters(self) -> None:
        initialise_as_linear(self.weight)
        for bias in self.bias, self.balancing_bias:
            if bias is not None:
                torch.nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Routing:
        check_tokens(x, self.hidden)
        weight: Tensor = self.weight
        device = x.device.type
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device}, but the router is on {weight.device}")
        if x.dtype != weight.dtype:  # a GEMM takes one type, and the narrower would lose bits
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
            weight = weight.to(x.dtype)
        is_eager = not torch.compiler.is_compiling() and torch_private.is_plain_eager()
        if is_eager and suit_our_kernels(x, weight, self.bias):
            options = self.scoring, self.renormalize, self.groups, self.top_groups, self.scale
            scoring = scorings.resolve(weight.shape[0], self.top_k, *options)
            rows = as_rows(x)
            results = route_tokens(rows, weight, self.bias, self.balancing_bias, scoring)
            if rows is not x:
                results = [t.view(*x.shape[:-1], t.shape[1]) for t in results]
            return Routing(results[1], results[0], results[2])
        narrows = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if narrows else nullcontext():
            logits = linear(x, weight, self.bias, out_dtype=_wide(x))
        ids, weights = route(
            logits,
            self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            bias=self.balancing_bias,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
        )
        return Routing(ids, weights, logits)

    def extra_repr(self) -> str:
        return (
            f"top_k={self.top_k}, scoring={self.scoring!r}, renormalize={self.renormalize}, "
            f"groups={self.groups}, top_groups={self.top_groups}, scale={self.scale}"
        )


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def counted_tokens(routing: Routing, mask: Tensor | None) -> Tensor:
    """`mask`, checked; or all tokens."""
    ids = routing.expert_ids
    if mask is None:
        return ids.new_ones(ids.shape[:-1], dtype=torch.bool)
    check_python_types({"mask": mask}, {}, None)
    check_dtype("mask", mask.dtype, [torch.bool])
    if mask.shape != ids.shape[:-1] or mask.device != ids.device:
        raise ValueError(
            f"mask must have one value for each token, {list(ids.shape[:-1])} on {ids.device}; "
            f"got {list(mask.shape)} on {mask.device}"
        )
    return mask


def token_counts(routing: Routing, mask: Tensor | None) -> Tensor:
    ids, experts = routing.expert_ids.long(), routing.logits.shape[-1]
    counted = (ids >= 0) & (ids < experts) & counted_tokens(routing, mask).unsqueeze(-1)
    # bincount would read the largest id on the host.
    return ids.new_zeros(experts).scatter_add(
        0, (ids * counted).flatten(), counted.flatten().long()
    )
