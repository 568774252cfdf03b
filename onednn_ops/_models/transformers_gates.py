"""Recognises the gates of transformers' families that `moe` can apply itself.

No flag announces a family's own gate, so a gate is known by the function that applies it. Whatever
is not listed here, a subclass's or an instance's override too, is left to that function.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._core.eltwise import Eltwise
from .._core.gate import Gate

# moe's `activation` and `gate`. An activation of None is one that it lacks.
Fusion = tuple[Eltwise | str | None, Gate | None]
_UNKNOWN: Fusion = None, None
_PLAIN = Gate()

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
}


def _activation(module: Any) -> str | None:
    function = module.act_fn
    if function is torch.nn.functional.silu:
        return "silu"
    kind = type(function)
    if kind.__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return None
    hooked = function._forward_hooks or function._forward_pre_hooks
    return None if hooked else _ACTIVATIONS.get(kind.__name__)


def _plain(module: Any) -> Fusion:
    return _activation(module), _PLAIN


def _clamped_after_activation(module: Any) -> Fusion:
    return _plain(module) if module.limit is None else _UNKNOWN


def _clamped_silu(module: Any) -> Fusion:
    return "silu", Gate(limit=module.swiglu_limit)


def _as_gpt_oss(alpha: float, limit: float, interleaved: bool = False) -> Fusion:
    return Eltwise("swish", alpha), Gate(interleaved, limit, 1.0)


# By the module of transformers that defines `_apply_gate`.
_GATES: dict[str, Callable[[Any], Fusion]] = {
    "transformers.integrations.moe": _plain,
    **{
        f"transformers.models.{family}.modeling_{family}": recognise
        for family, recognise in {
            "bailing_hybrid": _clamped_after_activation,
            "beam": _plain,
            "deepseek_v4": lambda m: (_activation(m), Gate(limit=m.limit)),
            "glm5_next": _clamped_silu,
            "gpt_oss": lambda m: _as_gpt_oss(m.alpha, m.limit, interleaved=True),
            "hy_v4": _clamped_silu,
            "hy_v4_vl": _clamped_silu,
            "minimax_m3_vl": lambda m: _as_gpt_oss(m.swiglu_alpha, m.swiglu_limit),
            "openai_privacy_filter": lambda m: _as_gpt_oss(m.alpha, m.limit),
            "step3p7": _clamped_after_activation,
        }.items()
    },
}


def fusion_of(module: Any) -> Fusion:
    if not module.has_gate:
        return _activation(module), None
    if "_apply_gate" in module.__dict__:
        return _UNKNOWN
    # A wrapper made by functools.wraps has the __module__ of what it wraps.
    function = type(module)._apply_gate
    recognise = None if hasattr(function, "__wrapped__") else _GATES.get(function.__module__)
    return _UNKNOWN if recognise is None else recognise(module)
