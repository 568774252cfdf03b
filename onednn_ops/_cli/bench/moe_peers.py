"""The other ways to run an MoE layer, which the benchmark times beside ours."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import Gate
from .layers import Layer

# Takes a layer, x, the ids, the routing weights and then each of the parameters.
Forward = Callable[..., Tensor]


class Inputs(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    parameters: Sequence[Tensor]  # up and down as moe takes them, and then any biases
    grad: Tensor | None  # None for a forward pass alone


def _gated(layer: Layer, z: Tensor) -> Tensor:
    gate, alpha = layer.gate, layer.swish_alpha
    g, u = (z[:, ::2], z[:, 1::2]) if gate.interleaved else z.chunk(2, 1)
    if gate.limit is not None:
        g, u = g.clamp(max=gate.limit), u.clamp(-gate.limit, gate.limit)
    if gate.linear_offset:
        u = u + gate.linear_offset
    return u * (torch.nn.functional.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g))


def stock(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
    """The steps of transformers' `grouped_mm` experts."""
    up, down, *biases = parameters
    experts, slot_of_row = ids.flatten().sort()
    countable = experts.int() if x.is_cuda else experts.float()
    counts = countable.histc(layer.experts, 0, layer.experts - 1)
    offsets = counts.cumsum(0, dtype=torch.int32)

    z = torch._grouped_mm(x[slot_of_row // layer.top_k], up.mT, offs=offsets)
    if biases:
        z = z.add_(biases[0][experts])
    rows = torch._grouped_mm(_gated(layer, z), down.mT, offs=offsets)
    if biases:
        rows = rows.add_(biases[1][experts])

    row_of_slot = torch.empty_like(slot_of_row)
    row_of_slot[slot_of_row] = torch.arange(len(rows), device=x.device)
    return (rows[row_of_slot].unflatten(0, ids.shape) * weights.unsqueeze(2)).sum(1)


def liger(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
    if layer.biased or layer.swish_alpha != 1 or layer.gate != Gate():
        raise RuntimeError("it has neither biases nor any gate but SwiGLU")
    try:
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
    except ImportError as error:
        raise RuntimeError(f"it needs `pip install liger-kernel` ({error})") from error
    return LigerFusedMoEFunction.apply(x, *parameters, ids.int(), weights)


def _expert(layer: Layer, x: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
    up, down, *biases = parameters
    up_bias, down_bias = biases or (None, None)
    linear = torch.nn.functional.linear
    return linear(_gated(layer, linear(x, up, up_bias)), down, down_bias) * weights.unsqueeze(1)


def float32_loop(layer: Layer, inputs: Inputs) -> list[Tensor]:
    """The result and any gradients. An expert takes both passes at once, to spare memory."""
    x, ids, weights, parameters, grad = inputs
    wide_x, wide_weights = x.float(), weights.flatten().float()
    out = torch.zeros_like(wide_x)
    if grad is not None:
        d_x, d_weights = torch.zeros_like(wide_x), torch.empty_like(wide_weights)
        d_parameters = [torch.empty_like(parameter) for parameter in parameters]

    counts = ids.flatten().bincount(minlength=layer.experts).tolist()
    for expert, slots in enumerate(ids.flatten().argsort().split(counts)):
        if grad is None and not len(slots):
            continue
        tokens = slots // layer.top_k
        leaves = [wide_x[tokens], wide_weights[slots], *(p[expert].float() for p in parameters)]
        rows = _expert(layer, *(leaf.requires_grad_(grad is not None) for leaf in leaves))
        out.index_add_(0, tokens, rows.detach())
        if grad is not None:
            d_rows, d_weights[slots], *parts = torch.autograd.grad(
                rows, leaves, grad[tokens].float()
            )
            d_x.index_add_(0, tokens, d_rows)
            for whole, part in zip(d_parameters, parts, strict=True):
                whole[expert] = part

    if grad is None:
        return [out.to(x.dtype)]
    return [*(t.to(x.dtype) for t in (out, d_x, d_weights.view_as(weights))), *d_parameters]
