"""The fused MoE layer's rows, beside stock experts, a plain loop and Liger-Kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from ... import Eltwise, Lora, moe
from . import moe_peers
from .layers import DECODE_TOKENS, LAYERS, Layer, mean_experts, rotated_copies
from .measure import OURS, Case, Contender, LabelledRow, WrongResultError, capturable, compiled_once
from .moe_peers import Forward, Inputs

# The most roundings between the inputs and a result, the oracle's own included. Those of g count
# twice, since the activation can steepen them.
_ROUNDINGS = 9
# Peers round more often, and keep running sums in 16 bits. They need only compute the same thing.
_PEERS_SLACK = 32


def our_layer(
    layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor, **loras: Lora
) -> Tensor:
    up, down, *biases = parameters
    up_bias, down_bias = biases or (None, None)
    return moe(
        x,
        ids,
        weights,
        up,
        down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=Eltwise("swish", layer.swish_alpha),
        gate=layer.gate,
        **loras,
    )


def one_pass(forward: Forward, layer: Layer, inputs: Inputs) -> Sequence[Tensor]:
    x, ids, weights, parameters, grad = inputs
    if grad is None:
        return [forward(layer, x, ids, weights, *parameters)]
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weights, *parameters)]
    out = forward(layer, leaves[0], ids, *leaves[1:])
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def verify(name: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    """Roundings between the products add up as noise, so both its level and its peak are held."""
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    slack = 1 if name.startswith(OURS) else _PEERS_SLACK
    for mine, theirs in zip(got, want, strict=True):
        step = slack * max(torch.finfo(mine.dtype).eps, 1e-5)
        errors = (a - b for a, b in zip(mine.chunk(8), theirs.chunk(8), strict=True))
        levels, peaks = torch.stack([torch.stack([norm(e), norm(e, math.inf)]) for e in errors]).T
        size = norm(torch.stack([norm(part) for part in theirs.chunk(8)]))
        # One rounding's error is spread evenly over a step, so its variance is at most step² / 12.
        level_holds = norm(levels) <= step * math.sqrt(_ROUNDINGS / 12) * size
        peak_holds = peaks.max() <= 2 * step * torch.linalg.vector_norm(theirs, math.inf)
        if not (level_holds and peak_holds):
            raise WrongResultError(f"{name} differs from the float32 result")


def _saved_bytes(contender: Contender, inputs: Inputs) -> int:
    """What autograd holds between the passes, beyond the inputs."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        contender(inputs)
    for tensor in inputs.x, inputs.ids, inputs.weights, *inputs.parameters:
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def random_parameters(layer: Layer, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    first = [layer.random_weight(name, device, dtype).mT for name in ("up", "down")]
    if layer.biased:
        first += [weight.new_empty(weight.shape[:2]).normal_(std=0.25) for weight in first]
    return first


@functools.lru_cache(maxsize=1)
def _parameter_sets(layer: Layer, device: torch.device, dtype: torch.dtype) -> list[list[Tensor]]:
    first = random_parameters(layer, device, dtype)
    count = rotated_copies(sum(tensor.nbytes for tensor in first))
    return [first, *([tensor.clone() for tensor in first] for _ in range(1, count))]


def random_inputs(
    layer: Layer,
    tokens: int,
    routing: str,
    training: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Inputs]:
    torch.manual_seed(0)
    routings = layer.rotation(tokens, routing, layer.expert_size * dtype.itemsize, device)
    sets = _parameter_sets(layer, device, dtype)
    x = torch.randn(tokens, layer.hidden, device=device, dtype=dtype)
    weights = torch.randn(tokens, layer.top_k, device=device).softmax(1).to(dtype)
    grad = torch.randn_like(x) if training else None
    return [
        Inputs(x, ids.to(device), weights, sets[index % len(sets)], grad)
        for index, ids in enumerate(routings)
    ]


def works(tokens: int) -> list[str]:
    return ["forward", "forward+backward"] if tokens > DECODE_TOKENS else ["forward"]


def work_of(layer: Layer, inputs: Sequence[Inputs], training: bool) -> tuple[float, float]:
    """The FLOPs, and the bytes that must move."""
    x, active = inputs[0].x, mean_experts([each.ids for each in inputs])
    moved = 2 * active + layer.experts if training else active
    flops = 2 * len(x) * layer.top_k * layer.expert_size * (3 if training else 1)
    return flops, moved * layer.expert_size * x.itemsize + (5 if training else 2) * x.nbytes


@dataclass(frozen=True)
class Row(LabelledRow):
    layer: str
    tokens: int
    routing: str
    work: str
    liger: bool = False

    def labels(self) -> dict[str, str]:
        return {name: label for name, label in super().labels().items() if name != "liger"}

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        layer, training = LAYERS[self.layer], self.work != "forward"
        inputs = random_inputs(layer, self.tokens, self.routing, training, device, dtype)
        forwards: dict[str, Forward] = {OURS: our_layer, "torch": moe_peers.stock}
        if compiled:
            forwards |= {f"{name} compiled": compiled_once(f) for name, f in forwards.items()}
        if self.liger:
            forwards["liger"] = moe_peers.liger
        contenders: dict[str, Contender] = {
            name: functools.partial(one_pass, f, layer) for name, f in forwards.items()
        }
        saved_bytes: dict[str, Callable[[], int]] = {
            name: functools.partial(_saved_bytes, contender, inputs[0])
            for name, contender in contenders.items()
            if training
        }
        oracle = functools.partial(moe_peers.float32_loop, layer)
        if device.type == "cpu":
            contenders["float32 loop"] = oracle

        return Case(
            self.labels(),
            inputs,
            contenders,
            oracle,
            *work_of(layer, inputs, training),
            captured=capturable(device, dtype, contenders if self.tokens <= DECODE_TOKENS else ()),
            verify=verify,
            saved_bytes=saved_bytes,
        )


def rows(
    device: torch.device,
    layers: Sequence[str],
    tokens: Sequence[int],
    routings: Sequence[str],
    liger: bool = False,
) -> list[Row]:
    return [
        Row(layer, count, routing, work, liger)
        for layer, count, routing in product(layers, tokens, routings)
        for work in works(count)
    ]
