"""Moves one module of a model onto our kernels, or says why it must stay.

A module changes its class and nothing else, so whatever refers to it or its parameters holds.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .. import nn
from ..nn._linear import AnyLinear
from ..nn._packed_weight import PackedWeight, pack
from ..nn._quantized import QuantizedInnerProduct
from . import accelerate_hooks
from . import transformers_experts as hf

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Kind(NamedTuple):
    """A sort of module that has a counterpart here."""

    label: str
    ours: type[Module]
    quantized: type[Module] | None
    weights: tuple[str, ...] = ("weight",)
    stock: type[Module] | None = None  # the class of torch's or of transformers' that it replaces
    transposed: bool = False  # its weights are [..., in, out]

    def pack(self, weight: Tensor, format: str, block: Sequence[int] | None) -> PackedWeight:
        return pack(weight, format, block, self.transposed, flat=self.ours is nn.InnerProduct)


_KINDS = (
    Kind("Linear", nn.Linear, nn.QuantizedLinear, stock=torch.nn.Linear),
    Kind("PReLU", nn.PReLU, None, stock=torch.nn.PReLU),
    Kind("InnerProduct", nn.InnerProduct, QuantizedInnerProduct),
    Kind("GroupedLinear", nn.GroupedLinear, nn.QuantizedGroupedLinear),
    Kind("Experts", nn.Experts, nn.QuantizedExperts, ("up", "down")),
)
_BY_NAME = {
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts": Kind(
        "experts",
        hf.Llama4Experts,
        hf.Llama4Experts,
        ("gate_up_proj", "down_proj"),
        transposed=True,
    ),
    "transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts": Kind(
        "experts", hf.JetMoeExperts, hf.JetMoeExperts
    ),
}


def original_class(module: Module) -> type:
    return vars(type(module)).get("_combines", type(module))


def kind_of(module: Any) -> Kind | None:
    if hf.is_experts(module):
        weights = hf.up_name(module), "down_proj"
        return Kind(
            "experts", hf.OnOurKernels, hf.OnOurKernels, weights, None, module.is_transposed
        )
    theirs = original_class(module)
    if kind := _BY_NAME.get(f"{theirs.__module__}.{theirs.__name__}"):
        return kind._replace(stock=theirs)
    return next((k for k in _KINDS if isinstance(module, (k.stock or k.ours, k.ours))), None)


def why_it_stays(module: Module, kind: Kind) -> str | None:
    known = [option.forward for option in (kind.stock, kind.ours) if option]
    stock = type(module).forward in known or hf.has_stock_forward(type(module))
    if not stock or accelerate_hooks.has_own_forward(module):
        return "it has its own forward"
    # Our Linear would take it for the activation to fuse.
    becomes_linear = kind.ours is nn.Linear and not isinstance(module, nn.Linear)
    if becomes_linear and getattr(module, "activation", None) is not None:
        return "it has its own activation attribute"
    # Both of these change a module's class back later.
    if parametrize.is_parametrized(module):
        return "its weight is parametrized"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy, and has not run yet"
    for name in kind.weights:
        weight = getattr(module, name, None)
        if isinstance(weight, PackedWeight):
            continue
        if weight is None or type(weight) not in (Parameter, Tensor):
            return f"its weight is a {type(weight).__name__}"
        if weight.layout != torch.strided:
            return "its weight is sparse"
        if weight.dtype not in _KERNEL_TYPES:
            return f"its weight is {weight.dtype}"
    return None


@functools.cache
def combined(
    theirs: type[Module], ours: type[Module], replaced: tuple[str, ...] = ("forward",)
) -> Any:
    """Keeps a class's methods but those `replaced`, and its name, by which libraries look it up."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _new_combined, (theirs, ours, replaced), self.__getstate__()

    members = {name: getattr(ours, name) for name in replaced}
    members |= {"__reduce_ex__": reduce, "_combines": theirs, "__module__": theirs.__module__}
    return type(theirs.__name__, (theirs, ours), members)


def _new_combined(*arguments: Any) -> Module:
    return object.__new__(combined(*arguments))


def swap(module: Module, kind: Kind, quantized: bool = False) -> None:
    """Gives the module our class for float weights, or that for packed ones."""
    ours: Any = kind.quantized if quantized else kind.ours
    theirs = original_class(module)
    is_foreign = kind.label == "experts" or not (theirs is kind.stock or _is_own(theirs))
    if not is_foreign:
        module.__class__ = ours
        if isinstance(module, AnyLinear):
            module.choose_class()
    else:
        module.__class__ = (
            theirs if issubclass(theirs, ours) else combined(theirs, ours, ("forward",))
        )
    accelerate_hooks.follow_class(module)


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith("onednn_ops.")
