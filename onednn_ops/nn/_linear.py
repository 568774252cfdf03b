"""Linear, whose class says whether it is a plain linear map."""

from abc import ABCMeta
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backends.reference.eltwise import activate
from .._core.eltwise import Eltwise, as_arguments, resolve_optional
from .._core.qtensor import QTensor
from .._ops.dense.api import linear
from .._ops.shortcut import shortcut
from . import _factored
from ._affine import Affine
from ._factored import Factored
from ._operands import suit_our_kernels
from ._packed_weight import PackedWeight, contents_of


def _linear(
    x: Tensor, weight: Any, bias: Tensor | None, activation: Eltwise | str | None
) -> Tensor:
    is_packed = isinstance(weight, (QTensor, Factored))
    if not (suit_our_kernels(x, x if is_packed else weight, bias) and len(weight.shape) == 2):
        out = torch.nn.functional.linear(
            x, weight.dequantize(x.dtype) if is_packed else weight, bias
        )
    elif isinstance(weight, Factored):
        out = _factored.multiply(linear, x, weight)
        out = out if bias is None else out + bias.to(out.dtype)
    else:
        return linear(x, weight, bias, activation=activation)
    if activation is None:
        return out
    return activate(out, resolve_optional(*as_arguments(activation)), out).to(out.dtype)


_repeated = shortcut(operands=3, keyed_by=1)(_linear)


class AnyLinear(Affine):
    """A linear layer with or without a fused activation.

    PEFT, torchao and others take any `torch.nn.Linear` for `x @ weight.T + bias`, and would drop or
    misplace an activation. So setting one moves the module to a twin class that is not torch's.
    """

    TWINS: ClassVar[list[tuple[type, type]]] = []  # each plain class, and its fused one
    in_features: int
    out_features: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Eltwise | str | None = None,
    ) -> None:
        sizes = {"in_features": in_features, "out_features": out_features}
        super().__init__(sizes, (out_features,), (in_features,), bias, activation, device, dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "activation":
            self.choose_class()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.choose_class()

    def choose_class(self) -> None:
        for twins in self.TWINS:
            if type(self) in twins:
                self.__class__ = twins[self.activation is not None]

    def forward(self, input: Tensor) -> Tensor:  # torch's name, for callers that use the keyword
        weight: Any = self.weight
        weight = contents_of(weight) if isinstance(weight, PackedWeight) else weight
        # The shortcut takes no Factored, and fx would record its look-up.
        is_plain = type(input) is Tensor and type(weight) is not Factored
        return (_repeated if is_plain else _linear)(input, weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return self._describe("in_features", "out_features")


class Linear(AnyLinear, torch.nn.Linear, metaclass=ABCMeta):  # type: ignore[misc]
    """`torch.nn.Linear`, with an optional fused activation. The two exchange state dicts."""


@Linear.register
class FusedLinear(AnyLinear):
    """What a `Linear` with an activation becomes."""


AnyLinear.TWINS.append((Linear, FusedLinear))
