import torch
from torch import Tensor

from .._core.eltwise import Eltwise
from .._ops.grouped.api import grouped_gemm
from ._affine import Affine
from ._packed_weight import operand_of


class GroupedLinear(Affine):
    """A `torch.nn.Linear` for each group of rows, with an optional fused activation.

    `weight` is `[groups, out_features, in_features]` and `bias` is `[groups, out_features]`.
    Each group is initialised as `torch.nn.Linear` is.
    """

    groups: int
    in_features: int
    out_features: int

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: Eltwise | str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = {"groups": groups, "in_features": in_features, "out_features": out_features}
        outputs = groups, out_features
        super().__init__(sizes, outputs, (in_features,), bias, activation, device, dtype)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """x is `[T, in_features]`, sorted by group; offsets `[groups]` holds each one's end row."""
        return grouped_gemm(
            x, operand_of(self.weight).mT, offsets, self.bias, activation=self.activation
        )

    def extra_repr(self) -> str:
        return self._describe("groups", "in_features", "out_features")
