"""The dense rows: our own GEMM kernel beside torch.mm, and `linear` beside torch's."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import gemm, linear
from .layers import DECODE_TOKENS, rotated_copies
from .measure import OURS, Case, Contender, LabelledRow, can_capture, compiled_once, verify_close

_FEATURES = 4096


def _own_gemm(a: Tensor, b: Tensor) -> list[Tensor]:
    """Forces the backend, so that nothing is handed over. Target.forced would take too long."""
    before = os.environ.get("ONEDNN_OPS_BACKEND") or "auto"
    if before == "auto":
        os.environ["ONEDNN_OPS_BACKEND"] = "cpu" if a.is_cpu else "sycl"
    try:
        return [gemm(a, b)]
    finally:
        os.environ["ONEDNN_OPS_BACKEND"] = before


@dataclass(frozen=True)
class GemmRow:
    size: int
    layout: str

    def labels(self) -> dict[str, str]:
        return {"size": f"{self.size}^3", "layout": self.layout}

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        torch.manual_seed(0)
        a, b = (torch.randn(self.size, self.size, device=device, dtype=dtype) for _ in range(2))
        b.mul_(self.size**-0.5)
        operands = a.T if "a.T" in self.layout else a, b.T if "b.T" in self.layout else b

        def in_float32(pair: Sequence[Tensor]) -> list[Tensor]:
            return [torch.mm(pair[0].float(), pair[1].float()).to(dtype)]

        contenders: dict[str, Contender] = {
            OURS: lambda pair: _own_gemm(*pair),
            "torch": lambda pair: [torch.mm(*pair)],
        }
        if device.type == "cpu" and dtype != torch.float32:
            contenders["torch in float32"] = in_float32
        return Case(
            self.labels(), [operands], contenders, in_float32, 2 * self.size**3, 3 * a.nbytes
        )


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    grad: Tensor | None


_Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def _our_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(x, weight, bias, activation="gelu")


def _torch_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _our_plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(x, weight, bias)


def _torch_plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


_LAYERS: dict[str, dict[str, _Layer]] = {
    "bias": {OURS: _our_plain, "torch": _torch_plain},
    "bias+GELU": {OURS: _our_gelu, "torch": _torch_gelu},
}


def _in_float32(layer: _Layer, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer(x.float(), weight.float(), bias.float()).to(x.dtype)


def _pass(layer: _Layer, inputs: Inputs) -> list[Tensor]:
    x, weight, bias, grad = inputs
    out = layer(x, weight, bias)
    if grad is None:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, (x, weight, bias), grad)]


@dataclass(frozen=True)
class LinearRow(LabelledRow):
    epilogue: str
    rows: int
    work: str

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        training, decoding = self.work != "forward", self.rows <= DECODE_TOKENS
        torch.manual_seed(0)
        x, grad, weight, bias = (
            torch.randn(*outer, _FEATURES, device=device, dtype=dtype)
            for outer in ([self.rows], [self.rows], [_FEATURES], [])
        )
        weight.mul_(_FEATURES**-0.5)
        x.requires_grad_(training)
        bias.requires_grad_(training)
        # Much work keeps a CPU so long that two sets of weights must do.
        slow = device.type == "cpu" and (training or not decoding)
        inputs = [
            Inputs(x, weight.clone().requires_grad_(training), bias, grad if training else None)
            for _ in range(2 if slow else rotated_copies(weight.nbytes))
        ]

        layers = dict(_LAYERS[self.epilogue])
        oracle = functools.partial(_in_float32, layers["torch"])
        if compiled:
            layers |= {f"{name} compiled": compiled_once(layer) for name, layer in layers.items()}
        if device.type == "cpu" and dtype != torch.float32:
            layers["torch in float32"] = oracle
        products = 3 if training else 1
        return Case(
            self.labels(),
            inputs,
            {name: functools.partial(_pass, layer) for name, layer in layers.items()},
            functools.partial(_pass, oracle),
            flops=products * 2 * self.rows * weight.numel(),
            bytes=products * (weight.nbytes + 2 * x.nbytes),
            captured=list(layers) if decoding and not training and can_capture(device) else (),
            # Training rounds the pre-activation, its gradient, and the result.
            verify=functools.partial(verify_close, roundings=3 if training else 1),
        )


def gemm_rows(device: torch.device, *_: object) -> list[GemmRow]:
    size = 1024 if device.type == "cpu" else 4096
    return [GemmRow(size, layout) for layout in ("a @ b", "a @ b.T", "a.T @ b")]


def linear_rows(
    device: torch.device, layers: Sequence[str], tokens: Sequence[int], routings: Sequence[str]
) -> list[LinearRow]:
    plain = [LinearRow("bias", rows, "forward") for rows in tokens if device.type == "cpu"]
    passes = "forward", "forward+backward"
    return plain + [LinearRow("bias+GELU", rows, work) for work in passes for rows in tokens]
