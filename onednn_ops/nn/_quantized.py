"""The modules whose weights are frozen and packed. Their biases stay float parameters."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch.nn import Parameter

from ._experts import Experts
from ._grouped_linear import GroupedLinear
from ._holder import HoldsPackedWeights
from ._inner_product import InnerProduct
from ._linear import AnyLinear, FusedLinear, Linear
from ._packed_weight import PackedWeight, pack

_Module = TypeVar("_Module", bound="Quantized")


class Quantized(HoldsPackedWeights):
    """Goes before a float module among a class's bases."""

    _FLOAT: ClassVar[type[torch.nn.Module]]
    _OTHER_FLOATS: ClassVar[tuple[type, ...]] = ()
    _WEIGHTS: ClassVar[tuple[str, ...]] = ("weight",)

    def __init__(
        self, *args: Any, format: str, block: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        """Takes the float module's arguments, and `quantize`'s `format` and `block`."""
        super().__init__(*args, **kwargs)
        self._pack(self, format, block)

    def _pack(self, source: torch.nn.Module, format: str, block: Sequence[int] | None) -> None:
        for name in self._WEIGHTS:
            weight = pack(getattr(source, name), format, block, flat=isinstance(self, InnerProduct))
            setattr(self, name, Parameter(weight, False))

    @classmethod
    def from_float(
        cls: type[_Module],
        module: torch.nn.Module,
        format: str,
        *,
        block: Sequence[int] | None = None,
    ) -> _Module:
        """A quantized copy of `module`, which is left as it is and shares nothing with it."""
        floats = cls._FLOAT, *cls._OTHER_FLOATS
        if not isinstance(module, floats) or isinstance(module, Quantized):
            raise TypeError(
                f"module must be a float {cls._FLOAT.__name__}; got {type(module).__name__}"
            )
        if type(module).forward not in (cls._FLOAT.forward, Linear.forward):
            raise TypeError(f"module is a {type(module).__name__}, which has its own forward")
        new = cls(**cls._arguments(module), format=format, device="meta")
        new._pack(module, format, block)
        for name in new._parameters.keys() - cls._WEIGHTS:
            setattr(new, name, copy.deepcopy(getattr(module, name)))
        return new.train(module.training)

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        """For the constructor of a module like this one, but for its biases."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        weights = [w for w in self.parameters(recurse=False) if isinstance(w, PackedWeight)]
        formats = dict.fromkeys(f"format={w.format!r}, block={w.block}" for w in weights)
        return ", ".join([super().extra_repr(), *formats])


class _AnyQuantizedLinear(Quantized, AnyLinear):
    _FLOAT, _OTHER_FLOATS = torch.nn.Linear, (FusedLinear,)

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        activation = module.activation if isinstance(module, Linear) else None
        out_features, in_features = module.weight.shape
        return {"in_features": in_features, "out_features": out_features, "activation": activation}


class QuantizedLinear(_AnyQuantizedLinear, Linear):  # type: ignore[misc]
    """`Linear` with a packed weight. `from_float` takes a `torch.nn.Linear` too."""


@QuantizedLinear.register
class FusedQuantizedLinear(_AnyQuantizedLinear, FusedLinear):
    """What a `QuantizedLinear` with an activation becomes."""


AnyLinear.TWINS.append((QuantizedLinear, FusedQuantizedLinear))


class QuantizedInnerProduct(Quantized, InnerProduct):
    """What `optimize` makes of an `InnerProduct`."""


class QuantizedGroupedLinear(Quantized, GroupedLinear):
    """`GroupedLinear` with a packed weight."""

    _FLOAT = GroupedLinear

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        names = "groups", "in_features", "out_features", "activation"
        return {name: getattr(module, name) for name in names}


class QuantizedExperts(Quantized, Experts):
    """`Experts` with packed `up` and `down`."""

    _FLOAT = Experts
    _WEIGHTS = ("up", "down")

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        names = "hidden", "intermediate", "activation", "gate"
        return {"experts": module.num_experts} | {name: getattr(module, name) for name in names}
