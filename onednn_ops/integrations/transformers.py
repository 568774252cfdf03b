"""Importing this module registers `experts_implementation="onednn_ops"` with transformers.

Pass that to `from_pretrained`, or call `model.set_experts_implementation("onednn_ops")`.
"""

import functools as _functools
from typing import Any as _Any

import torch as _torch

from .. import _experts
from .._ops.grouped_gemm import grouped_gemm as _grouped_gemm
from .._ops.moe import moe as _moe
from ._transformers_gates import fusion_of as _fusion_of

__all__: list[str] = []

# Earlier releases have the registry, but their models refuse any name that was added to it.
_OLDEST = (5, 7)


def _projection(module: _Any, name: str) -> tuple[_torch.Tensor, _torch.Tensor | None]:
    """The weight, as `[E,out,in]`, and the bias."""
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return weight.mT if module.is_transposed else weight, bias


def _up_name(module: _Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _has_norm(module: _Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # older releases lack the flag


def _as_operand(x: _torch.Tensor, weight: _torch.Tensor) -> _torch.Tensor:
    fits = x.dtype == weight.dtype or _torch.is_autocast_enabled(x.device.type)
    return x if fits else x.to(weight.dtype)


def _unfused(module: _Any, rows: _torch.Tensor, groups: _experts.Groups) -> _torch.Tensor:
    def project(name: str, rows: _torch.Tensor) -> _torch.Tensor:
        weight, bias = _projection(module, name)
        return _grouped_gemm(_as_operand(rows, weight), weight.mT, groups.offsets, bias)

    activate = module._apply_gate if module.has_gate else module.act_fn
    rows = project("down_proj", activate(project(_up_name(module), rows)))
    if _has_norm(module):
        # A norm may look its weights up by expert, for the skipped rows too.
        last_expert = module.down_proj.shape[0] - 1
        rows = module._apply_post_expert_norm(rows, groups.expert_ids.clamp(max=last_expert))
    return rows


def _forward(
    module: _Any,
    hidden_states: _torch.Tensor,
    top_k_index: _torch.Tensor,
    top_k_weights: _torch.Tensor,
) -> _torch.Tensor:
    # Under expert parallelism the weights hold this rank's experts, and higher ids are sentinels.
    down, down_bias = _projection(module, "down_proj")
    activation, gate = _fusion_of(module)
    if activation is None or _has_norm(module):
        experts = _functools.partial(_unfused, module)
        return _experts.routed_experts(
            hidden_states, top_k_index, top_k_weights, down.shape[0], experts
        )

    up, up_bias = _projection(module, _up_name(module))
    if _torch.float64 in (up.dtype, top_k_weights.dtype):  # which moe mixes with nothing
        top_k_weights = top_k_weights.to(_torch.promote_types(up.dtype, _torch.float32))
    return _moe(
        _as_operand(hidden_states, up),
        top_k_index,
        top_k_weights,
        up,
        down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        gate=gate,
    ).to(hidden_states.dtype)


def _register() -> None:
    oldest = ".".join(map(str, _OLDEST))
    advice = f"{__name__} needs transformers {oldest} or later: "
    advice += f'pip install "transformers>={oldest}"'
    try:
        from transformers import __version__ as version
    except ImportError as error:
        raise ImportError(advice) from error
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST:
        raise ImportError(f"{advice} (found {version})")

    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("onednn_ops", _forward)


_register()
