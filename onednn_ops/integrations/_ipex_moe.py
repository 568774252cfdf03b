"""IPEX's mixture-of-experts module, with the routing of its CPU release."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.checks import FLOATS, check_dtype, check_python_types, check_shape
from .._core.formats import E4M3, E5M2
from .._core.qtensor import QTensor
from .._ops.grouped.api import grouped_gemm
from .._ops.moe.api import moe
from .._ops.moe.unfused import Groups, routed_experts


def _scores(logits: Tensor, scoring_func: str) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.softmax(-1) if scoring_func == "softmax" else logits.sigmoid()


def _within_best_groups(scores: Tensor, groups: int | None, kept: int | None) -> Tensor:
    """Zeroes the scores outside the groups whose best scores are highest."""
    experts = scores.shape[1]
    if groups is None or groups < 1 or experts % groups:
        raise ValueError(
            f"use_grouped_topk needs a num_expert_group that divides the {experts} experts; "
            f"got {groups}"
        )
    if kept is None or not 1 <= kept <= groups:
        raise ValueError(
            f"use_grouped_topk needs a topk_group from 1 to num_expert_group={groups}; got {kept}"
        )
    grouped = scores.unflatten(1, (groups, experts // groups))
    best = grouped.amax(2)
    dropped = torch.ones_like(best, dtype=torch.bool).scatter(1, best.topk(kept).indices, False)
    return grouped.masked_fill(dropped.unsqueeze(2), 0).flatten(1)


def _check_weight(name: str, weight: Tensor, scale_name: str, scale: Tensor | None) -> None:
    if scale is None and weight.dtype in (E4M3, E5M2):
        raise ValueError(f"{name} is {weight.dtype}, so it needs {scale_name}")
    check_dtype(name, weight.dtype, FLOATS if scale is None else (E4M3, E5M2))
    if scale is not None:
        check_shape(scale_name, scale, E=len(weight))


def _scaled(weight: Tensor, scale: Tensor | None) -> Tensor | QTensor:
    return weight if scale is None else QTensor(weight, scale.view(-1, 1, 1))


class GatedMLPMOE(torch.nn.Module):
    """Routes each token to `top_k` experts, each of which is `W2 @ (silu(W1 @ x) * (W3 @ x))`.

    Args:
        W13: `[E,2I,H]`, W1 above W3; or W1 alone, `[E,I,H]`, if W3 is given.
        W2: `[E,H,I]`.
        W3: `[E,I,H]`.
        use_prepack: Has no effect: the weights are read where they are.
        w1_scale_inv: `[E]`, which multiplies an fp8 W13 and W3.
        w2_scale_inv: Likewise for W2.
        a1_scale_inv, a2_scale_inv: Have no effect: activations are not quantized.
    """

    W13: Tensor
    W2: Tensor
    W3: Tensor | None
    w1_scale_inv: Tensor | None
    w2_scale_inv: Tensor | None

    def __init__(
        self,
        W13: Tensor,
        W2: Tensor,
        W3: Tensor | None = None,
        use_prepack: bool = True,
        w1_scale_inv: Tensor | None = None,
        w2_scale_inv: Tensor | None = None,
        a1_scale_inv: Tensor | None = None,
        a2_scale_inv: Tensor | None = None,
    ) -> None:
        super().__init__()
        required = {"W13": W13, "W2": W2}
        optional = {"W3": W3, "w1_scale_inv": w1_scale_inv, "w2_scale_inv": w2_scale_inv}
        check_python_types({**required}, {**optional}, None)
        check_shape("W2", W2, E=None, H=None, I=None)
        _check_weight("W2", W2, "w2_scale_inv", w2_scale_inv)
        experts, hidden, intermediate = W2.shape
        width = {"2I": 2 * intermediate} if W3 is None else {"I": intermediate}
        for name, weight in ("W13", W13), ("W3", W3):
            if weight is not None:
                check_shape(name, weight, E=experts, **width, H=hidden)
                _check_weight(name, weight, "w1_scale_inv", w1_scale_inv)

        for name, tensor in {**required, **optional}.items():
            if isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            else:  # it follows .to(), but as in IPEX it is not in the state dict
                self.register_buffer(name, tensor, persistent=False)

    def forward(
        self,
        hidden_states: Tensor,
        use_grouped_topk: bool,
        top_k: int,
        router_logits: Tensor,
        renormalize: bool,
        topk_group: int | None = None,
        num_expert_group: int | None = None,
        custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
        scoring_func: str = "softmax",
        e_score_correction_bias: Tensor | None = None,
    ) -> Tensor:
        """hidden_states is `[T,H]`, as the result is, and router_logits is `[T,E]`."""
        experts, hidden, _ = self.W2.shape
        bias = e_score_correction_bias
        required = {"hidden_states": hidden_states, "router_logits": router_logits}
        check_python_types({**required}, {"e_score_correction_bias": bias}, None)
        check_shape("hidden_states", hidden_states, T=None, H=hidden)
        if custom_routing_function is not None and not use_grouped_topk:
            weights, ids = custom_routing_function(
                hidden_states=hidden_states,
                gating_output=router_logits,
                topk=top_k,
                renormalize=renormalize,
            )
            return self._experts(hidden_states, ids, weights)

        check_shape("router_logits", router_logits, T=hidden_states.shape[0], E=experts)
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be from 1 to the {experts} experts; got {top_k}")
        if scoring_func != "softmax" and not (scoring_func == "sigmoid" and use_grouped_topk):
            raise ValueError(
                "scoring_func must be 'softmax', or 'sigmoid' with use_grouped_topk; "
                f"got {scoring_func!r}"
            )
        scores = _scores(router_logits, scoring_func)
        if use_grouped_topk:
            if bias is not None:
                check_shape("e_score_correction_bias", bias, E=experts)
                scores = scores + bias
            scores = _within_best_groups(scores, num_expert_group, topk_group)
        weights, ids = scores.topk(top_k)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return self._experts(hidden_states, ids, weights)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(torch.promote_types(x.dtype, torch.float32))
        first = _scaled(self.W13, self.w1_scale_inv)
        down = _scaled(self.W2, self.w2_scale_inv)
        if self.W3 is None:
            return moe(x, ids, weights, first, down).to(x.dtype)

        # Joining W1 and W3 for `moe` would copy them on every call, or miss their updates.
        up = _scaled(self.W3, self.w1_scale_inv)

        def experts(rows: Tensor, groups: Groups) -> Tensor:
            gate = grouped_gemm(rows, first.mT, groups.offsets, activation="silu")
            hidden = gate * grouped_gemm(rows, up.mT, groups.offsets)
            return grouped_gemm(hidden, down.mT, groups.offsets)

        return routed_experts(x, ids, weights, down.shape[0], experts)
