import torch
from torch import Tensor

from .._ops.prelu.api import prelu
from ._construction import check_sizes
from ._operands import suit_our_kernels


class PReLU(torch.nn.PReLU):
    """`torch.nn.PReLU` on our kernels. Its weight may stay float32 beside 16-bit input."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(num_parameters=num_parameters)
        super().__init__(num_parameters, init, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        return (prelu if suit_our_kernels(input, weight) else torch.prelu)(input, weight)
