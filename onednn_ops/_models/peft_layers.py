"""Changes three things in PEFT's layers, for modules that are on our kernels.

PEFT adapts experts by building each `W + B @ A`; here `moe` gets the factors. It merges by
writing to a weight, which for a packed one would round away most of what was learnt. And it puts
an adapter beside its weight, which for offloaded experts is not where it is used.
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
from .accelerate_hooks import OFFLOADED
from .optimize import dequantize

if TorchVersion(peft.__version__) < "0.22":  # some earlier ones lay the factors out otherwise
    raise ImportError(f"onednn_ops needs PEFT 0.22 or later; found {peft.__version__}")


def _keyword_of(wrapper: Any) -> str | None:
    """Under which the wrapped module's forward takes an adapter of the wrapper's parameter."""
    experts = wrapper.get_base_layer()
    forward = type(experts).forward
    if forward is hf.JetMoeExperts.forward:
        return "lora"
    if forward is nn.Experts.forward:
        names = "up", "down"
    elif forward is hf.Llama4Experts.forward:
        names = "gate_up_proj", "down_proj"
    elif hf.takes_adapters(experts):
        names = hf.up_name(experts), "down_proj"
    else:
        return None
    return {names[0]: "up_lora", names[1]: "down_lora"}.get(wrapper.parameter_name)


def _lora_of(wrapper: Any, name: str) -> Lora:
    """PEFT orders A's rows by expert, and B's columns by rank."""
    a, b, experts = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    if isinstance(wrapper.get_base_layer(), hf.Llama4Experts):  # PEFT takes its outputs for inputs
        a, b = b.mT, a.mT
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


def _place_on_the_card(wrapper: Any) -> None:
    if isinstance(wrapper, ParamWrapper) and OFFLOADED in vars(base := wrapper.get_base_layer()):
        for factor in *wrapper.lora_A.values(), *wrapper.lora_B.values():
            if not factor.weight.is_meta:
                factor.to(vars(base)[OFFLOADED].slots.card)


def _then_placing(theirs: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def move(*args: Any, **kwargs: Any) -> None:
        theirs(*args, **kwargs)
        for module in *args, *kwargs.values():
            for wrapper in module.modules() if isinstance(module, ParamWrapper) else ():
                _place_on_the_card(wrapper)

    return move


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


ParamWrapper.forward = _passing_factors(ParamWrapper.forward)  # type: ignore[method-assign]
for _owner, _name in (
    (ParamWrapper, "_move_adapter_to_device_of_base_layer"),
    (peft.LoraModel, "_replace_module"),
):
    setattr(_owner, _name, _then_placing(getattr(_owner, _name)))
for _layer in set(_subclasses(BaseTunerLayer)):
    if "merge" in vars(_layer):
        _layer.merge = _merging_into_floats(_layer.merge)
