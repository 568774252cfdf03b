"""A frozen MoE layer with adapters: beside PEFT's way on stock experts, and without adapters."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ... import Lora
from . import moe as moe_rows
from . import moe_peers
from .layers import DECODE_TOKENS, LAYERS, Layer
from .measure import OURS, Case, Contender, LabelledRow
from .moe_peers import Inputs

RANK = 16


def _summed(parameters: Sequence[Tensor], factors: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(parameters, factors[::2], factors[1::2], strict=False)
    return [*(w + (b @ a).to(w.dtype) for w, a, b in pairs), *parameters[2:]]


def _ours(layer: Layer, factors: Sequence[Tensor], *inputs: Tensor) -> Tensor:
    pairs = zip(("up_lora", "down_lora"), factors[::2], factors[1::2], strict=False)
    loras: dict[str, Any] = {name: Lora(a, b) for name, a, b in pairs}
    return moe_rows.our_layer(layer, *inputs, **loras)


def _stock(layer: Layer, factors: Sequence[Tensor], *inputs: Tensor) -> Tensor:
    return moe_peers.stock(layer, *inputs[:3], *_summed(inputs[3:], factors))


def _step(
    forward: moe_peers.Forward, layer: Layer, factors: Sequence[Tensor], inputs: Inputs
) -> Sequence[Tensor]:
    x, weights = (tensor.detach().requires_grad_() for tensor in (inputs.x, inputs.weights))
    out = forward(layer, factors, x, inputs.ids, weights, *inputs.parameters)
    results = out.detach(), *torch.autograd.grad(out, [x, weights, *factors], inputs.grad)
    return [result.to(x.dtype) for result in results]


def _oracle(layer: Layer, factors: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
    summed = _summed([parameter.float() for parameter in inputs.parameters], factors)
    given = inputs._replace(parameters=[parameter.detach() for parameter in summed])
    out, d_x, d_weights, *d_summed = moe_peers.float32_loop(layer, given)
    d_factors = torch.autograd.grad(summed[:2], factors, d_summed[:2])
    return [result.to(out.dtype) for result in (out, d_x, d_weights, *d_factors)]


@dataclass(frozen=True)
class Row(LabelledRow):
    layer: str
    tokens: int
    routing: str

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        layer = LAYERS[self.layer]
        inputs = moe_rows.random_inputs(layer, self.tokens, self.routing, True, device, dtype)
        factors = [
            (
                torch.randn(layer.experts, rows, cols, device=device) / (2 * cols**0.5)
            ).requires_grad_()
            for k, n in map(layer.projection, ("up", "down"))
            for rows, cols in ((RANK, k), (n, RANK))
        ]
        contenders: dict[str, Contender] = {
            name: functools.partial(_step, forward, layer, factors)
            for name, forward in ((OURS, _ours), ("torch", _stock))
        }
        forward_flops, forward_bytes = moe_rows.work_of(layer, inputs, training=False)
        return Case(
            self.labels(),
            inputs,
            contenders,
            functools.partial(_oracle, layer, factors),
            2 * forward_flops,
            2 * forward_bytes,
            verify=moe_rows.verify,
            yardsticks={f"{OURS}, no adapters": functools.partial(_step, _ours, layer, [])},
        )


def rows(
    device: torch.device, layers: Sequence[str], tokens: Sequence[int], routings: Sequence[str]
) -> list[Row]:
    return [Row(*row) for row in product(layers, tokens, routings) if row[1] > DECODE_TOKENS]
