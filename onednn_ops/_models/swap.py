"""Moves one module of a model onto our kernels, or says why it must stay.

A module changes its class and nothing else, so whatever refers to it or its parameters holds.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .. import nn
from ..integrations import _transformers_experts as hf
from ..nn._linear import FusedLinear
from ..nn._packed import PackedWeight, replace_parameter
from ..nn._quantized import FusedQuantizedLinear
from .weight_readers import weight_readers

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Kind(NamedTuple):
    """A sort of module that has a counterpart here."""

    label: str
    ours: type[Module]
    quantized: type[Module] | None
    weights: tuple[str, ...] = ("weight",)
    stock: type[Module] | None = None  # torch's class


_KINDS = (
    Kind("Linear", nn.Linear, nn.QuantizedLinear, stock=torch.nn.Linear),
    Kind("PReLU", nn.PReLU, None, stock=torch.nn.PReLU),
    Kind("InnerProduct", nn.InnerProduct, None),
    Kind("GroupedLinear", nn.GroupedLinear, nn.QuantizedGroupedLinear),
    Kind("Experts", nn.Experts, nn.QuantizedExperts, ("up", "down")),
)


def kind_of(module: Module) -> Kind | None:
    if hf.is_experts(module):
        return Kind("experts", hf.OnOurKernels, hf.OnOurKernels, (hf.up_name(module), "down_proj"))
    return next((k for k in _KINDS if isinstance(module, (k.stock or k.ours, k.ours))), None)


def why_it_stays(module: Module, kind: Kind) -> str | None:
    known = [option.forward for option in (kind.stock, kind.ours, kind.quantized) if option]
    stock = type(module).forward in known or hf.has_stock_forward(type(module))
    if not stock or "forward" in vars(module):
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
        if weight is None or type(weight) not in (Parameter, torch.Tensor):
            return f"its weight is a {type(weight).__name__}"
        if weight.layout != torch.strided:
            return "its weight is sparse"
        if weight.dtype not in _KERNEL_TYPES:
            return f"its weight is {weight.dtype}"
    return None


def weight_users(model: Module) -> Callable[[Module, Kind], str | None]:
    """Gives a function that says who else needs a module's weights as float parameters."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    readers = weight_readers(model)

    def why_it_stays_float(module: Module, kind: Kind) -> str | None:
        weights = [getattr(module, name) for name in kind.weights]
        if not all(isinstance(weight, Parameter) for weight in weights):
            return "its weight is not a parameter"
        if any(owners[id(weight)] > 1 for weight in weights):
            return "its weight is tied"
        return f"{readers[module]} reads its weight" if module in readers else None

    return why_it_stays_float


@functools.cache
def _combined(theirs: type[Module], ours: type[Module]) -> type[Module]:
    """Keeps a subclass's methods, and its name, by which libraries look classes up."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _new_combined, (theirs, ours), self.__getstate__()

    members = {"forward": ours.forward, "__reduce_ex__": reduce, "_combines": theirs}
    return type(theirs.__name__, (theirs, ours), members)


def _new_combined(theirs: type, ours: type) -> Module:
    return object.__new__(_combined(theirs, ours))


def swap(module: Module, kind: Kind, packed: Mapping[str, PackedWeight] | None = None) -> None:
    """`packed` takes the place of the parameters that it names."""
    ours: Any = kind.quantized if packed else kind.ours
    for name, weight in (packed or {}).items():
        replace_parameter(module, name, weight)
    if not isinstance(module, ours):
        theirs = vars(type(module)).get("_combines", type(module))
        if theirs is FusedLinear:
            module.__class__ = FusedQuantizedLinear
        else:
            module.__class__ = (
                ours if theirs in (kind.stock, kind.ours) else _combined(theirs, ours)
            )


def float_weight(module: Module, name: str) -> torch.Tensor:
    """As `[..., out, in]`."""
    weight = getattr(module, name)
    return weight.mT if hf.is_experts(module) and module.is_transposed else weight
