"""The grouped GEMM's rows: each layer's up and down projection, beside torch and a plain loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from ... import grouped_gemm, grouped_mm
from .layers import DECODE_TOKENS, LAYERS, mean_experts, rotated_copies
from .measure import OURS, Case, Contender, LabelledRow, capturable, compiled_once, verify_sums

_PARTS = {
    "forward": ("y",),
    "dX": ("dx",),
    "dW": ("dw",),
    "forward+backward": ("y", "dx", "dw"),
}


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    offsets: Tensor
    grad: Tensor


def _loop(parts: Sequence[str], dtype: torch.dtype, inputs: Inputs) -> list[Tensor]:
    """For each expert: convert to `dtype`, and torch.mm. No autograd, and no needless copy."""
    x, weight, offsets, grad = inputs
    outs = {name: torch.empty_like({"y": grad, "dx": x, "dw": weight}[name]) for name in parts}

    def mm(a: Tensor, b: Tensor, out: Tensor) -> None:
        if not out.is_contiguous():
            a, b, out = b.T, a.T, out.T
        if out.dtype == dtype:
            torch.mm(a, b, out=out)
        else:
            out.copy_(torch.mm(a.to(dtype), b.to(dtype)))

    spans = [(group, slice(*pair)) for group, pair in enumerate(pairwise([0, *offsets.tolist()]))]
    used = [(group, rows) for group, rows in spans if rows.stop > rows.start]
    for group, rows in used if "y" in parts else ():
        mm(x[rows], weight[group], outs["y"][rows])
    for group, rows in used if "dx" in parts else ():
        mm(grad[rows], weight[group].T, outs["dx"][rows])
    for group, rows in spans if "dw" in parts else ():
        mm(x[rows].T, grad[rows], outs["dw"][group])
    return list(outs.values())


def _torch_grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offs=offsets)


def _our_grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return grouped_gemm(a, b, offsets) if b.dim() == 3 else grouped_mm(a, b, offs=offsets)


_Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]


def _pass(name: str, multiply: _Multiply, inputs: Inputs) -> Sequence[Tensor]:
    """dX and dW are the products that autograd makes, timed alone."""
    x, weight, offsets, grad = inputs
    if name == "forward":
        return [multiply(x, weight, offsets)]
    if name == "dX":
        return [multiply(grad, weight.mT, offsets)]
    if name == "dW":
        if weight.is_contiguous():
            return [multiply(x.T, grad, offsets)]
        return [multiply(grad.T, x, offsets).mT]
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = multiply(x, weight, offsets)
    return [out.detach(), *torch.autograd.grad(out, (x, weight), grad)]


@dataclass(frozen=True)
class Row(LabelledRow):
    layer: str
    projection: str
    tokens: int
    routing: str
    work: str

    def prepare(
        self, device: torch.device, dtype: torch.dtype, compiled: bool, graphs: bool = False
    ) -> Case:
        graphs |= self.tokens <= DECODE_TOKENS
        layer = LAYERS[self.layer]
        k, n = layer.projection(self.projection)
        rows, parts = self.tokens * layer.top_k, _PARTS[self.work]
        matrix_bytes = k * n * dtype.itemsize
        torch.manual_seed(0)
        routings = layer.rotation(self.tokens, self.routing, matrix_bytes, device)
        sizes = [ids.flatten().bincount(minlength=layer.experts) for ids in routings]
        weights = _weights(self.layer, self.projection, device, dtype)
        x, grad = (torch.randn(rows, width, device=device, dtype=dtype) for width in (k, n))
        inputs = [
            Inputs(x, weights[index % len(weights)], ends.to(device), grad)
            for index, ends in enumerate(s.cumsum(0, dtype=torch.int32) for s in sizes)
        ]

        multipliers: dict[str, _Multiply] = {OURS: _our_grouped_mm, "torch": _torch_grouped_mm}
        if compiled:
            multipliers |= {
                f"{name} compiled": compiled_once(f, dynamic=True)
                for name, f in multipliers.items()
            }
        contenders: dict[str, Contender] = {
            name: functools.partial(_pass, self.work, f) for name, f in multipliers.items()
        }
        oracle = functools.partial(_loop, parts, torch.float32)
        if device.type == "cpu":
            contenders["float32 loop"] = oracle
        else:
            contenders["loop"] = functools.partial(_loop, parts, dtype)

        active = mean_experts(routings)
        matrices = sum(layer.experts if part == "dw" else active for part in parts)
        return Case(
            self.labels(),
            inputs,
            contenders,
            oracle,
            flops=2 * rows * k * n * len(parts),
            bytes=matrices * matrix_bytes + len(parts) * (x.nbytes + grad.nbytes),
            captured=capturable(device, dtype, contenders if graphs else ()),
            verify=verify_sums,
        )


@functools.lru_cache(maxsize=1)
def _weights(name: str, projection: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    first = LAYERS[name].random_weight(projection, device, dtype)
    return [first, *(first.clone() for _ in range(1, rotated_copies(first.nbytes)))]


def rows(
    device: torch.device, layers: Sequence[str], tokens: Sequence[int], routings: Sequence[str]
) -> list[Row]:
    training = ("forward+backward",) if device.type == "cpu" else ("dX", "dW")
    return [
        Row(layer, projection, count, routing, work)
        for layer, projection, count, routing in product(layers, ("up", "down"), tokens, routings)
        for work in ("forward", *(training if count > DECODE_TOKENS else ()))
    ]
