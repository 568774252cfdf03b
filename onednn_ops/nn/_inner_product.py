from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.eltwise import Eltwise
from .._ops.dense.api import inner_product
from ._affine import Affine
from ._construction import check_sizes, initialise_as_linear
from ._packed_weight import operand_of


class InnerProduct(Affine):
    """`torch.nn.Flatten` and `torch.nn.Linear` in one, with an optional fused activation.

    `in_shape` is one sample's `(C, *S)`, and `weight` is `[out_features, C, *S]`. For channels-last
    inputs, `module.to(memory_format=torch.channels_last)` spares each call a copy.
    """

    in_shape: tuple[int, ...]
    out_features: int

    def __init__(
        self,
        in_shape: int | Sequence[int],
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Eltwise | str | None = None,
    ) -> None:
        shape = tuple(in_shape) if isinstance(in_shape, Sequence) else (in_shape,)
        if not 1 <= len(shape) <= 4:
            raise ValueError(f"in_shape must be (C, *S), with 1 to 4 sizes; got {shape}")
        check_sizes(**{f"in_shape[{dim}]": size for dim, size in enumerate(shape)})
        self.in_shape = shape
        sizes = {"out_features": out_features}
        super().__init__(sizes, (out_features,), shape, bias, activation, device, dtype)

    def reset_parameters(self) -> None:
        initialise_as_linear(self.weight, self.bias, len(self.in_shape))

    def forward(self, x: Tensor) -> Tensor:
        """`[M, *in_shape]` gives `[M, out_features]`."""
        weight = operand_of(self.weight)
        if weight is not self.weight and x.shape[1:] == self.in_shape:  # it is packed as a matrix
            x = x.flatten(1)
        return inner_product(x, weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return self._describe("in_shape", "out_features")
