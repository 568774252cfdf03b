import torch
from torch import Tensor

from .._core.eltwise import Eltwise
from .._ops.dense.api import linear
from ._affine import Affine


class Linear(Affine, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with an optional fused activation. The two exchange state dicts."""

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

    def forward(self, input: Tensor) -> Tensor:  # torch's name, for callers that use the keyword
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return self._describe("in_features", "out_features")
