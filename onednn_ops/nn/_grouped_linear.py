import math

import torch
from torch import Tensor

from .._eltwise import Eltwise, as_arguments, resolve
from .._ops.grouped_gemm import grouped_gemm


class GroupedLinear(torch.nn.Module):
    """A `torch.nn.Linear` for each group of rows, with an optional fused activation.

    `weight` is `[groups, out_features, in_features]` and `bias` is `[groups, out_features]`.
    Each group is initialised as `torch.nn.Linear` is.
    """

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
        super().__init__()
        sizes = {"groups": groups, "in_features": in_features, "out_features": out_features}
        for label, size in sizes.items():
            if size < 0:
                raise ValueError(f"{label} must not be negative; got {size}")
        name, alpha, beta = as_arguments(activation)
        if name is not None:
            resolve(name, alpha, beta)
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.activation = activation

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(groups, out_features, in_features)
        self.bias: Tensor | None
        self.register_parameter("bias", parameter(groups, out_features) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0.0
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """x is `[T, in_features]`, sorted by group; offsets `[groups]` holds each one's end row."""
        return grouped_gemm(x, self.weight.mT, offsets, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        activation = "" if self.activation is None else f", activation={self.activation!r}"
        return (
            f"groups={self.groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}{activation}"
        )
