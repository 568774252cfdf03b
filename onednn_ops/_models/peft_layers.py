"""Changes two things in PEFT's layers, for modules that are on our kernels.

PEFT adapts experts by building each `W + B @ A`; here `moe` gets the factors. And it merges by
writing to a weight, which for a packed one would round away most of what was learnt.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.torch_version import TorchVersion

from .. import nn
from .._core.lora import Lora
from ..nn._packed_weight import PackedWeight
from . import transformers_experts as hf
from .optimize import dequantize

if TorchVersion(peft.__version__) < "0.22":  # some earlier ones lay the factors out otherwise
    raise ImportError(f"onednn_ops needs PEFT 0.22 or later; found {peft.__version__}")


def _keyword_of(wrapper: Any) -> str | None:
    """Under which the wrapped module's forward takes an adapter of the wrapper's parameter."""
    experts = wrapper.get_base_layer()
    if type(experts).forward is nn.Experts.forward:
        names = "up", "down"
    elif hf.takes_adapters(experts):
        names = hf.up_name(experts), "down_proj"
    else:
        return None
    return {names[0]: "up_lora", names[1]: "down_lora"}.get(wrapper.parameter_name)


def _lora_of(wrapper: Any, name: str) -> Lora:
    """PEFT orders A's rows by expert, and B's columns by rank."""
    a, b, experts = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return Lora(a, b, wrapper.scaling[name])


def _joined(loras: list[Lora]) -> Lora:
    if len(loras) == 1:
        return loras[0]
    a = torch.cat([lora.a for lora in loras], 1)
    return Lora(a, torch.cat([lora.b * lora.scale for lora in loras], 2))


def _passing_factors(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        keyword = _keyword_of(self)
        names = [name for name in self.active_adapters if name in self.lora_A]
        if not (keyword and names) or self.disable_adapters or self.merged:
            return theirs(self, x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        # The other weight's wrapper, if it lies within this one, passes the keyword on.
        kwargs[keyword] = _joined([_lora_of(self, name) for name in names])
        return self.base_layer(x, *args, **kwargs)

    return forward


def _merging_into_floats(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def merge(self: Any, *args: Any, **kwargs: Any) -> Any:
        base = self.get_base_layer()
        packed = [name for name, p in base.named_parameters() if isinstance(p, PackedWeight)]
        dequantize(base)
        for name in packed:
            base.get_parameter(name).requires_grad_(False)
        return theirs(self, *args, **kwargs)

    return merge


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


ParamWrapper.forward = _passing_factors(ParamWrapper.forward)  # type: ignore[method-assign]
for _layer in set(_subclasses(BaseTunerLayer)):
    if "merge" in vars(_layer):
        _layer.merge = _merging_into_floats(_layer.merge)
