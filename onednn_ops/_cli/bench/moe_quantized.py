"""The fused MoE layer with quantized weights, beside itself with float ones."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import QTensor, quantize
from . import moe_peers
from .layers import DECODE_TOKENS, LAYERS, Layer, mean_experts, rotated_copies
from .measure import OURS, Case, LabelledRow, can_capture
from .moe import our_layer, random_parameters, verify
from .moe_peers import Inputs

DEFAULT_FORMATS = ("fp8", "mxfp8", "int8", "mxfp4", "int4")
_PEER = "float weights"


@dataclass(frozen=True)
class _Experts:
    """Dequantizes one expert at a time, since all of them may not fit the device in float32."""

    stack: QTensor

    def __getitem__(self, expert: int) -> Tensor:
        return tree_map(itemgetter(expert), self.stack).dequantize()


def _bytes(parameters: Sequence[Any]) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(parameters))


def _with_copies(parameters: list[Any]) -> list[list[Any]]:
    count = rotated_copies(_bytes(parameters))
    return [parameters, *(tree_map(torch.clone, parameters) for _ in range(1, count))]


@functools.lru_cache(maxsize=1)
def _parameter_sets(
    layer: Layer, format: str, device: torch.device, dtype: torch.dtype
) -> tuple[list[list[Any]], list[list[Any]]]:
    """The quantized ones, and float ones of the same values."""
    floats = random_parameters(layer, device, dtype)
    stacks = [quantize(weight, format) for weight in floats[:2]]
    for (weight, stack), expert in product(zip(floats, stacks, strict=False), range(layer.experts)):
        weight[expert] = _Experts(stack)[expert]
    return _with_copies([*stacks, *floats[2:]]), _with_copies(floats)


def _forward(layer: Layer, inputs: Inputs) -> list[Tensor]:
    return [our_layer(layer, inputs.x, inputs.ids, inputs.weights, *inputs.parameters)]


def _oracle(layer: Layer, inputs: Inputs) -> list[Tensor]:
    parameters: list[Any] = [
        _Experts(p) if isinstance(p, QTensor) else p for p in inputs.parameters
    ]
    return moe_peers.float32_loop(layer, inputs._replace(parameters=parameters))


@dataclass(frozen=True)
class Row(LabelledRow):
    layer: str
    format: str
    tokens: int
    routing: str

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        layer = LAYERS[self.layer]
        torch.manual_seed(0)
        both = _parameter_sets(layer, self.format, device, dtype)
        expert_bytes = _bytes(both[0][0]) // layer.experts
        routings = layer.rotation(self.tokens, self.routing, expert_bytes, device)
        x = torch.randn(self.tokens, layer.hidden, device=device, dtype=dtype)
        weights = torch.randn(self.tokens, layer.top_k, device=device).softmax(1).to(dtype)
        pairs = [
            [Inputs(x, ids.to(device), weights, sets[index % len(sets)], None) for sets in both]
            for index, ids in enumerate(routings)
        ]
        return Case(
            self.labels(),
            pairs,
            {
                OURS: lambda pair: _forward(layer, pair[0]),
                _PEER: lambda pair: _forward(layer, pair[1]),
            },
            lambda pair: _oracle(layer, pair[0]),
            flops=6 * self.tokens * layer.top_k * layer.hidden * layer.intermediate,
            bytes=mean_experts(routings) * expert_bytes + 2 * x.nbytes,
            captured=(OURS, _PEER) if can_capture(device) and self.tokens <= DECODE_TOKENS else (),
            verify=verify,
        )


def rows(
    device: torch.device,
    layers: Sequence[str],
    tokens: Sequence[int],
    routings: Sequence[str],
    formats: Sequence[str] = DEFAULT_FORMATS,
) -> list[Row]:
    return [Row(*labels) for labels in product(layers, formats, tokens, routings)]
