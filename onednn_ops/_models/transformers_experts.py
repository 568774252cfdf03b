"""Runs an experts module of transformers on our operators. It does not import transformers."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._core.lora import Lora
from .._ops.dense.api import gemm
from .._ops.grouped.api import grouped_gemm
from .._ops.moe import unfused as _experts
from .._ops.moe.api import moe
from ..nn import _factored
from ..nn._factored import Factored
from ..nn._holder import HoldsPackedWeights
from ..nn._packed_weight import PackedWeight, contents_of
from .transformers_gates import fusion_of

NAME = "onednn_ops"  # in transformers' registry


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it has the flags that transformers' experts interface sets."""
    return all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed"))


def is_on_our_kernels(module: Any) -> bool:
    """By `optimize`, or by the name in its configuration."""
    named = is_experts(module) and module.config._experts_implementation == NAME
    return named or isinstance(module, OnOurKernels)


def has_stock_forward(kind: type[torch.nn.Module]) -> bool:
    scope = getattr(kind.forward, "__globals__", {})
    return scope.get("__name__") == "transformers.integrations.moe"


def takes_adapters(module: Any) -> bool:
    """Whether its forward is `forward` below, and so takes `up_lora` and `down_lora`."""
    kind = type(module)
    return kind.forward is OnOurKernels.forward or (
        is_on_our_kernels(module) and has_stock_forward(kind)
    )


def _projection(module: Any, name: str) -> tuple[Any, Tensor | None, torch.dtype]:
    """The weight, as `[E,out,in]`; the bias; and the type that they work in."""
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if isinstance(weight, PackedWeight):
        return contents_of(weight), bias, weight.dtype
    return weight.mT if module.is_transposed else weight, bias, weight.dtype


def up_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # older releases lack the flag


def _as_operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    fits = x.dtype == dtype or torch.is_autocast_enabled(x.device.type)
    return x if fits else x.to(dtype)


def _projected(
    multiply: Callable[..., Tensor],
    rows: Tensor,
    weight: Any,
    expert_ids: Tensor | None,
    lora: Lora | None,
    bias: Tensor | None = None,
) -> Tensor:
    """`multiply(rows, stack[, bias])` takes a stack `[E,out,in]`. A factor needs `expert_ids`."""
    if not isinstance(weight, Factored):
        out = multiply(rows, weight) if bias is None else multiply(rows, weight, bias)
    else:
        out = _factored.multiply(multiply, rows, weight, expert_ids)
        if bias is not None:
            padded = torch.nn.functional.pad(bias, (0, 0, 0, 1))  # zeros for the skipped rows
            out = out + padded[expert_ids].to(out.dtype)
    if lora is None:
        return out
    for factor in lora.a, lora.b:
        rows = multiply(rows, factor.to(rows.dtype))
    return out.add(rows, alpha=lora.scale)


def _unfused(
    module: Any, up_lora: Lora | None, down_lora: Lora | None, rows: Tensor, groups: _experts.Groups
) -> Tensor:
    def grouped(rows: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return grouped_gemm(rows, weight.mT, groups.offsets, bias)

    def project(name: str, lora: Lora | None, rows: Tensor) -> Tensor:
        weight, bias, dtype = _projection(module, name)
        return _projected(grouped, _as_operand(rows, dtype), weight, groups.expert_ids, lora, bias)

    activate = module._apply_gate if module.has_gate else module.act_fn
    rows = project("down_proj", down_lora, activate(project(up_name(module), up_lora, rows)))
    if _has_norm(module):
        # A norm may look its weights up by expert, for the skipped rows too.
        last_expert = module.down_proj.shape[0] - 1
        rows = module._apply_post_expert_norm(rows, groups.expert_ids.clamp(max=last_expert))
    return rows


def forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    up_lora: Lora | None = None,
    down_lora: Lora | None = None,
) -> Tensor:
    # Under expert parallelism the weights hold this rank's experts, and higher ids are sentinels.
    down, down_bias, _ = _projection(module, "down_proj")
    up, up_bias, dtype = _projection(module, up_name(module))
    activation, gate = fusion_of(module)
    if activation is None or _has_norm(module) or Factored in (type(up), type(down)):
        experts = functools.partial(_unfused, module, up_lora, down_lora)
        return _experts.routed_experts(
            hidden_states, top_k_index, top_k_weights, down.shape[0], experts
        )

    if torch.float64 in (dtype, top_k_weights.dtype):  # which moe mixes with nothing
        top_k_weights = top_k_weights.to(torch.promote_types(dtype, torch.float32))
    out = moe(
        _as_operand(hidden_states, dtype),
        top_k_index,
        top_k_weights,
        up,
        down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        gate=gate,
        up_lora=up_lora,
        down_lora=down_lora,
    )
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


class OnOurKernels(HoldsPackedWeights):
    """As a base of an experts class, it decides for one module what the registry does for all."""

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **loras: Lora
    ) -> Tensor:
        return forward(self, hidden_states, top_k_index, top_k_weights, **loras)


# Two families' experts are outside transformers' experts interface.


def _batched(rows: Tensor, stack: Tensor, lora: Lora | None) -> Tensor:
    """`[E, T, in] @ [E, in, out]`."""
    weight = contents_of(stack) if isinstance(stack, PackedWeight) else stack.mT
    expert_ids = None
    if isinstance(weight, Factored):
        expert_ids = torch.arange(rows.shape[0], device=rows.device)[:, None]
    return _projected(lambda x, w: gemm(x, w.mT), rows, weight, expert_ids, lora)


class Llama4Experts(HoldsPackedWeights):
    """Each expert gets every token, which is zero where the router has not chosen it.

    It must not say `is_transposed`, or PEFT's adapters would not fit the stock class.
    """

    def forward(
        self: Any, hidden_states: Tensor, up_lora: Lora | None = None, down_lora: Lora | None = None
    ) -> Tensor:
        up, down = self.gate_up_proj, self.down_proj
        rows = hidden_states.view(up.shape[0], -1, up.shape[1])
        gate, linear = _batched(rows, up, up_lora).chunk(2, dim=-1)
        return _batched(linear * self.act_fn(gate), down, down_lora).flatten(0, 1)


class JetMoeExperts(HoldsPackedWeights):
    """Its rows come sorted by expert."""

    def forward(
        self: Any, inputs: Tensor, expert_size: list[int], lora: Lora | None = None
    ) -> Tensor:
        offsets = torch.tensor(list(accumulate(expert_size)), device=inputs.device)
        weight = contents_of(self.weight) if isinstance(self.weight, PackedWeight) else self.weight
        expert_ids = None
        if isinstance(weight, Factored):
            rows = torch.arange(len(inputs), device=inputs.device)
            expert_ids = torch.searchsorted(offsets, rows, right=True)
        return _projected(
            lambda x, w: grouped_gemm(x, w.mT, offsets), inputs, weight, expert_ids, lora
        )
