"""PReLU's rows: a slope for each channel of a ResNet's first stage, beside torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import prelu, prelu_backward
from .measure import OURS, Case, Contender, can_capture, verify_close, verify_sums

_ORDERS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class Inputs(NamedTuple):
    grad: Tensor
    x: Tensor
    weight: Tensor


def _forward(function: Callable[..., Tensor], inputs: Inputs) -> Sequence[Tensor]:
    return [function(inputs.x, inputs.weight)]


def _backward(function: Callable[..., Sequence[Tensor]], inputs: Inputs) -> Sequence[Tensor]:
    return function(*inputs)


def _torch_forward(x: Tensor, weight: Tensor) -> Tensor:
    return torch.prelu(x, weight)


def _torch_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
    """What autograd runs for torch.prelu."""
    grad_x, terms = torch.ops.aten._prelu_kernel_backward(grad, x, weight.view(1, -1, 1, 1))
    return grad_x, terms.sum((0, 2, 3))


def _verify(name: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    """torch rounds each term of the slopes' gradient before it adds them up."""
    verify_close(name, got[:1], want[:1])
    verify_sums(name, got[1:], want[1:])


@dataclass(frozen=True)
class Row:
    shape: tuple[int, ...]
    order: str
    work: str

    def labels(self) -> dict[str, str]:
        return {"x": "x".join(map(str, self.shape)), "order": self.order, "work": self.work}

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        torch.manual_seed(0)
        grad, x = (
            torch.randn(self.shape, device=device, dtype=dtype).contiguous(
                memory_format=_ORDERS[self.order]
            )
            for _ in range(2)
        )
        weight = torch.randn(self.shape[1], device=device, dtype=dtype)
        # x and the result are each larger than a cache, but a second set leaves no doubt.
        inputs = [Inputs(grad, x, weight), Inputs(grad.clone(), x.clone(), weight)]

        backward = self.work == "backward"
        call: Callable[..., Sequence[Tensor]] = _backward if backward else _forward
        stock: Callable[..., Any] = _torch_backward if backward else _torch_forward
        functions = {OURS: prelu_backward if backward else prelu, "torch": stock}
        if compiled:
            functions["torch compiled"] = torch.compile(stock, fullgraph=True, dynamic=False)
        contenders: dict[str, Contender] = {
            name: functools.partial(call, function) for name, function in functions.items()
        }
        # It moves the bytes of a backward pass, and does next to nothing with them.
        bare: dict[str, Contender] = {"x * dy": lambda given: [given.x * given.grad]}
        return Case(
            self.labels(),
            inputs,
            contenders,
            lambda given: call(stock, Inputs(*(tensor.float() for tensor in given))),
            flops=x.numel() * (3 if backward else 1),
            bytes=x.nbytes * (3 if backward else 2),
            captured=list(contenders) if can_capture(device) else (),
            verify=_verify,
            yardsticks=bare if backward and device.type == "cpu" else {},
        )


def rows(device: torch.device, *_: object) -> list[Row]:
    shape = (64 if device.type == "cpu" else 256, 64, 56, 56)
    return [Row(shape, *labels) for labels in product(_ORDERS, ("forward", "backward"))]
