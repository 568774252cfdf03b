import torch
from torch import Tensor

from .._core.eltwise import Eltwise
from .._core.gate import Gate
from ._experts import PLAIN_GATE, Experts
from ._router import Router, Routing, token_counts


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
        bias, activation, gate: As for `Experts`. The router has no bias.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: bool = False,
        activation: Eltwise | str | None = "silu",
        gate: Gate | None = PLAIN_GATE,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.router = Router(hidden, experts, top_k, scoring, renormalize, device, dtype)
        self.experts = Experts(
            hidden,
            intermediate,
            experts,
            bias=bias,
            activation=activation,
            gate=gate,
            device=device,
            dtype=dtype,
        )

    def reset_parameters(self) -> None:
        self.router.reset_parameters()
        self.experts.reset_parameters()

    def route(self, x: Tensor) -> Routing:
        return self.router(x)

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        """x is `[..., hidden]`, as the result is. `routing` defaults to `route(x)`."""
        if routing is None:
            routing = self.route(x)
        elif not isinstance(routing, Routing):
            raise TypeError(f"routing must be a Routing or None; got {type(routing).__name__}")
        return self.experts(x, routing.expert_ids, routing.expert_weights)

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
        counts, logits = token_counts(routing, mask), routing.logits
        counted = torch.ones_like(logits[..., 0], dtype=torch.bool) if mask is None else mask
        # Masked before the softmax too, or padding's NaN would come back in the gradient.
        left_out = ~counted.unsqueeze(-1)
        shares = self.router.shares(logits.masked_fill(left_out, 0)).masked_fill(left_out, 0)
        total = (shares * counts).sum() / counts.sum().clamp(min=1) / counted.sum().clamp(min=1)
        return logits.shape[-1] * total

    def _routing_of(self, x: Tensor | Routing) -> Routing:
        return x if isinstance(x, Routing) else self.route(x)
