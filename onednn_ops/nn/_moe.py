from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.eltwise import Eltwise
from .._core.gate import Gate
from .._core.scoring import shares
from ._construction import check_sizes
from ._experts import PLAIN_GATE, Experts
from ._router import Router, Routing, counted_tokens, token_counts


class MoE(torch.nn.Module):
    """A mixture-of-experts layer: `router` picks each token's `top_k` of `experts`, which run it.

    A call leaves nothing behind in the module. To get the result and the balancing loss from one
    run of the router, pass on what `route` returns:

        routing = layer.route(x)
        y, loss = layer(x, routing), layer.balancing_loss(routing)

    Args:
        scoring: "softmax" or "sigmoid", of the router's logits. They are computed in float32,
            whatever the layer's type, and under autocast too.
        renormalize: Whether each token's chosen scores are divided by their sum.
        groups, top_groups, scale: As for `onednn_ops.route`.
        router_bias: Whether the logits have a trained bias.
        balancing_bias: Whether the scores have one for choosing; see `update_balancing_bias`.
        shared_intermediate: The width of an expert that every token also goes through.
        bias, activation, gate: As for `Experts`.
    """

    shared: Experts | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
        router_bias: bool = False,
        balancing_bias: bool = False,
        shared_intermediate: int = 0,
        bias: bool = False,
        activation: Eltwise | str | None = "silu",
        gate: Gate | None = PLAIN_GATE,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(shared_intermediate=shared_intermediate)
        routing = scoring, renormalize, groups, top_groups, scale, router_bias, balancing_bias
        self.router = Router(hidden, experts, top_k, *routing, device, dtype)
        options: dict[str, Any] = {"bias": bias, "activation": activation, "gate": gate}
        options |= {"device": device, "dtype": dtype}
        self.experts = Experts(hidden, intermediate, experts, **options)
        self.shared = (
            Experts(hidden, shared_intermediate, 1, **options) if shared_intermediate else None
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from 0.1.0 has no `shared`."""
        super().__setstate__(state if "shared" in state["_modules"] else {"shared": None} | state)

    def reset_parameters(self) -> None:
        for part in self.router, self.experts, self.shared:
            if part is not None:
                part.reset_parameters()

    def route(self, x: Tensor) -> Routing:
        return self.router(x)

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        """x is `[..., hidden]`, as the result is. `routing` defaults to `route(x)`."""
        if routing is None:
            routing = self.route(x)
        elif not isinstance(routing, Routing):
            raise TypeError(f"routing must be a Routing or None; got {type(routing).__name__}")
        out = self.experts(x, routing.expert_ids, routing.expert_weights)
        if self.shared is None:
            return out
        one_slot = *x.shape[:-1], 1
        return out + self.shared(x, x.new_zeros(one_slot, dtype=torch.int32), x.new_ones(one_slot))

    def token_counts(self, x: Tensor | Routing, mask: Tensor | None = None) -> Tensor:
        """How many tokens each expert gets: `[experts]`, int64, without a sync with the host.

        x is the layer's input or its routing. `mask`, `[...]`, is False for tokens to leave out.
        """
        return token_counts(self._routing_of(x), mask)

    def balancing_loss(self, x: Tensor | Routing, mask: Tensor | None = None) -> Tensor:
        """`experts * sum(f * p)`, which is 1 for an even load, and 0 without tokens.

        f is each expert's share of the choices, and p its mean share of a token's scores.
        The arguments are those of `token_counts`.
        """
        routing = self._routing_of(x)
        counts, (logits, counted) = token_counts(routing, mask), _counted_logits(routing, mask)
        of_tokens = shares(logits, self.router.scoring == "sigmoid") * counted.unsqueeze(-1)
        total = (of_tokens * counts).sum() / counts.sum().clamp(min=1) / counted.sum().clamp(min=1)
        return logits.shape[-1] * total

    def z_loss(self, x: Tensor | Routing, mask: Tensor | None = None) -> Tensor:
        """The tokens' mean of `logsumexp(logits) ** 2`, which keeps the logits small.

        The arguments are those of `token_counts`.
        """
        logits, counted = _counted_logits(self._routing_of(x), mask)
        return (logits.logsumexp(-1).square() * counted).sum() / counted.sum().clamp(min=1)

    @torch.no_grad()
    def update_balancing_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Lowers the bias of each expert with more than the mean load by `rate`; raises the rest's.

        `counts` is the sum of `token_counts` over a training step's batches, and over its ranks.
        """
        if (bias := self.router.balancing_bias) is None:
            raise RuntimeError("the layer has no balancing bias: make it with balancing_bias=True")
        checks.check_python_types({"counts": counts}, {}, None)
        checks.check_shape("counts", counts, experts=len(bias))
        checks.check_placement(balancing_bias=bias, counts=counts)
        bias.add_((counts.sum() - len(bias) * counts).sign(), alpha=rate)

    def _routing_of(self, x: Tensor | Routing) -> Routing:
        return x if isinstance(x, Routing) else self.route(x)


def _counted_logits(routing: Routing, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Zeros stand for the other tokens' logits, or padding's NaN would come back in a gradient."""
    counted = counted_tokens(routing, mask)
    return routing.logits.masked_fill(~counted.unsqueeze(-1), 0), counted
