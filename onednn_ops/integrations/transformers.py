"""Importing this module registers `experts_implementation="onednn_ops"` with transformers.

Pass that to `from_pretrained`, or call `model.set_experts_implementation("onednn_ops")`.
"""

import functools as _functools
from typing import Any as _Any

import torch as _torch

from .. import _experts
from .._ops.grouped_gemm import grouped_gemm as _grouped_gemm

__all__: list[str] = []

# Earlier releases have the registry, but their models refuse any name that was added to it.
_OLDEST = (5, 7)


def _project(
    module: _Any, name: str, rows: _torch.Tensor, groups: _experts.Groups
) -> _torch.Tensor:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if rows.dtype != weight.dtype and not _torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(weight.dtype)
    return _grouped_gemm(rows, weight if module.is_transposed else weight.mT, groups.offsets, bias)


def _apply_experts(module: _Any, rows: _torch.Tensor, groups: _experts.Groups) -> _torch.Tensor:
    if module.has_gate:
        # No flag announces a family's own gate, so the module applies it, interleaved or not.
        rows = module._apply_gate(_project(module, "gate_up_proj", rows, groups))
    else:
        rows = module.act_fn(_project(module, "up_proj", rows, groups))
    rows = _project(module, "down_proj", rows, groups)
    if getattr(module, "has_post_expert_norm", False):  # older releases lack the flag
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
    local_experts = module.down_proj.shape[0]
    experts = _functools.partial(_apply_experts, module)
    return _experts.routed_experts(
        hidden_states, top_k_index, top_k_weights, local_experts, experts
    )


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
