"""What the modules with a weight, a bias and a fused activation share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._core.eltwise import Eltwise
from ._construction import check_activation, check_sizes, initialise_as_linear


class Affine(torch.nn.Module):
    activation: Eltwise | str | None = None  # a module that was torch's has none of its own

    def __init__(
        self,
        sizes: Mapping[str, int],
        outputs: tuple[int, ...],
        inputs: tuple[int, ...],
        bias: bool,
        activation: Eltwise | str | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`sizes` become attributes. The bias is `outputs`, and the weight `outputs + inputs`."""
        torch.nn.Module.__init__(self)  # not that of torch's Linear, which may be a base too
        check_sizes(**sizes)
        check_activation(activation)
        for label, size in sizes.items():
            setattr(self, label, size)
        self.activation = activation

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(*outputs, *inputs)
        self.bias: Tensor | None
        self.register_parameter("bias", parameter(*outputs) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_as_linear(self.weight, self.bias)

    def _describe(self, *labels: str) -> str:
        sizes = ", ".join(f"{label}={getattr(self, label)}" for label in labels)
        activation = "" if self.activation is None else f", activation={self.activation!r}"
        return f"{sizes}, bias={self.bias is not None}{activation}"
