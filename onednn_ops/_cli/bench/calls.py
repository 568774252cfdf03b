"""What a call costs the host: inference on tensors so small that their kernels take no time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import grouped_gemm, linear, moe, prelu, quantize
from .measure import OURS, Case, Contender, verify_close

_SIZE, _EXPERTS = 32, 2
_OPERATORS = ("linear", "linear int4", "prelu", "grouped_gemm", "moe", "moe int4")


def _call(operator: str, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The same values on every device."""
    torch.manual_seed(0)
    shapes = [(_EXPERTS, 2 * _SIZE, _SIZE), (_EXPERTS, _SIZE, _SIZE), (_SIZE,), (1, _EXPERTS)]
    # Sixteenths are exact in every float type.
    up, stack, bias, weights = (torch.randint(8, s).div(16).to(device, dtype) for s in shapes)
    weight, packed = stack[0], quantize(stack[0].float(), "int4")
    experts = quantize(up.float(), "int4"), quantize(stack.float(), "int4")
    ids = torch.arange(_EXPERTS, device=device)[None]
    offsets = torch.ones(_EXPERTS, dtype=torch.int32, device=device)
    calls: dict[str, Callable[[Tensor], Tensor]] = {
        "linear": lambda x: linear(x, weight, bias, activation="gelu"),
        "linear int4": lambda x: linear(x, packed, bias),
        "prelu": lambda x: prelu(x, bias),
        "grouped_gemm": lambda x: grouped_gemm(x, stack, offsets),
        "moe": lambda x: moe(x, ids, weights, up, stack),
        "moe int4": lambda x: moe(x, ids, weights, *experts),
    }
    return calls[operator]


@dataclass(frozen=True)
class Row:
    operator: str

    def labels(self) -> dict[str, str]:
        return {"operator": self.operator}

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        ours = _call(self.operator, device, dtype)
        exact = _call(self.operator, torch.device("cpu"), torch.float64)
        contenders: dict[str, Contender] = {OURS: lambda x: [ours(x)]}
        return Case(
            self.labels(),
            [torch.rand(1, _SIZE).to(device, dtype)],
            contenders,
            lambda x: [exact(x.to("cpu", torch.float64)).to(device, dtype)],
            flops=0,
            bytes=0,
            verify=partial(verify_close, roundings=3),  # as moe has
        )


def rows(*_: object) -> list[Row]:
    return [Row(operator) for operator in _OPERATORS]
