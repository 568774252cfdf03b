"""The modules whose weights are frozen and packed. Their biases stay float parameters."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .._ops.dense.api import linear
from .._ops.grouped.api import grouped_gemm
from .._ops.quantize.api import quantize
from ._experts import Experts
from ._grouped_linear import GroupedLinear
from ._linear import AnyLinear, FusedLinear, Linear
from ._packed import PackedWeight, replace_parameter

_Module = TypeVar("_Module", bound="Quantized")


def pack(weight: Tensor, format: str, block: Sequence[int] | None = None) -> PackedWeight:
    return PackedWeight(quantize(weight.detach(), format, block=block), weight.dtype)


class Quantized(torch.nn.Module):
    """Goes before a float module among a class's bases."""

    _FLOAT: ClassVar[type[torch.nn.Module]]
    _OTHER_FLOATS: ClassVar[tuple[type, ...]] = ()
    _WEIGHTS: ClassVar[tuple[str, ...]] = ("weight",)

    def __init__(
        self, *args: Any, format: str, block: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        """Takes the float module's arguments, and `quantize`'s `format` and `block`."""
        super().__init__(*args, **kwargs)
        for name in self._WEIGHTS:
            replace_parameter(self, name, pack(getattr(self, name), format, block))

    @classmethod
    def from_float(
        cls: type[_Module],
        module: torch.nn.Module,
        format: str,
        *,
        block: Sequence[int] | None = None,
    ) -> _Module:
        """A quantized copy of `module`, which is left as it is and shares nothing with it."""
        if not isinstance(module, (cls._FLOAT, *cls._OTHER_FLOATS)) or isinstance(
            module, Quantized
        ):
            raise TypeError(
                f"module must be a float {cls._FLOAT.__name__}; got {type(module).__name__}"
            )
        if type(module).forward not in (cls._FLOAT.forward, Linear.forward):
            raise TypeError(f"module is a {type(module).__name__}, which has its own forward")
        new = cls(**cls._arguments(module), format=format, device="meta")
        for name in cls._WEIGHTS:
            replace_parameter(new, name, pack(getattr(module, name), format, block))
        for name in list(new._parameters):
            setattr(new, name, copy.deepcopy(getattr(module, name)))
        return new.train(module.training)

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        """For the constructor of a module like this one, but for its biases."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        packed = {name: getattr(self, name) for name in self._WEIGHTS}
        fresh = {
            name: torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
            if isinstance(weight, PackedWeight)
            else weight  # while the float constructor runs
            for name, weight in packed.items()
        }
        self._initialise(**fresh)  # type: ignore[operator]
        for name, weight in packed.items():
            if isinstance(weight, PackedWeight):
                weight.load_state_dict(pack(fresh[name], weight.format, weight.block).state_dict())


class _AnyQuantizedLinear(Quantized, AnyLinear):
    _FLOAT, _OTHER_FLOATS = torch.nn.Linear, (FusedLinear,)
    weight: PackedWeight  # type: ignore[assignment]

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        activation = module.activation if isinstance(module, Linear) else None
        out_features, in_features = module.weight.shape
        return {"in_features": in_features, "out_features": out_features, "activation": activation}

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight.qtensor(), self.bias, activation=self.activation)


class QuantizedLinear(_AnyQuantizedLinear, Linear):  # type: ignore[misc]
    """`Linear` with a packed weight. `from_float` takes a `torch.nn.Linear` too."""


@QuantizedLinear.register
class FusedQuantizedLinear(_AnyQuantizedLinear, FusedLinear):
    """What a `QuantizedLinear` with an activation becomes."""


AnyLinear.TWINS.append((QuantizedLinear, FusedQuantizedLinear))


class QuantizedGroupedLinear(Quantized, GroupedLinear):
    """`GroupedLinear` with a packed weight."""

    _FLOAT = GroupedLinear
    weight: PackedWeight  # type: ignore[assignment]

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        names = "groups", "in_features", "out_features", "activation"
        return {name: getattr(module, name) for name in names}

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        weight = self.weight.qtensor().mT
        return grouped_gemm(x, weight, offsets, self.bias, activation=self.activation)


class QuantizedExperts(Quantized, Experts):
    """`Experts` with packed `up` and `down`."""

    _FLOAT = Experts
    _WEIGHTS = ("up", "down")
    up: PackedWeight  # type: ignore[assignment]
    down: PackedWeight  # type: ignore[assignment]

    @staticmethod
    def _arguments(module: Any) -> dict[str, Any]:
        names = "hidden", "intermediate", "activation", "gate"
        return {"experts": module.num_experts} | {name: getattr(module, name) for name in names}

    def _operands(self) -> tuple[Any, Any]:
        return self.up.qtensor(), self.down.qtensor()
