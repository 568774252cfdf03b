"""What the modules with a weight, a bias and a fused activation share."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .._eltwise import Eltwise, as_arguments, resolve


class Affine(torch.nn.Module):
    activation: Eltwise | str | None = None  # a module that was torch's has none of its own

    def __init__(
        self,
        sizes: Mapping[str, int | tuple[int, ...]],
        outputs: tuple[int, ...],
        inputs: tuple[int, ...],
        bias: bool,
        activation: Eltwise | str | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`sizes` become attributes. The bias is `outputs`, and the weight `outputs + inputs`."""
        torch.nn.Module.__init__(self)  # not that of torch's Linear, which may be a base too
        for label, size in sizes.items():
            if any(side < 0 for side in (size if isinstance(size, tuple) else [size])):
                raise ValueError(f"{label} must not be negative; got {size}")
            setattr(self, label, size)
        name, alpha, beta = as_arguments(activation)
        if name is not None:
            resolve(name, alpha, beta)
        self.activation = activation

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(*outputs, *inputs)
        self.bias: Tensor | None
        self.register_parameter("bias", parameter(*outputs) if bias else None)
        self.reset_parameters()

    def _fan_in(self) -> int:
        return self.weight.shape[1:].numel()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        self._initialise(self.weight)

    def _initialise(self, weight: Tensor) -> None:
        bound = 1 / math.sqrt(self._fan_in()) if self._fan_in() else 0.0
        torch.nn.init.uniform_(weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def _describe(self, *labels: str) -> str:
        sizes = ", ".join(f"{label}={getattr(self, label)}" for label in labels)
        activation = "" if self.activation is None else f", activation={self.activation!r}"
        return f"{sizes}, bias={self.bias is not None}{activation}"
