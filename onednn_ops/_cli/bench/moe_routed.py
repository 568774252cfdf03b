"""`nn.MoE`, router and all: beside stock experts with their router, and our experts alone."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from ... import Eltwise, nn
from . import moe as moe_rows
from . import moe_peers
from .layers import DECODE_TOKENS, LAYERS, Layer
from .measure import OURS, Case, Contender, LabelledRow, capturable, compiled_once
from .moe_peers import Inputs

_NAMES = "router.weight", "experts.up", "experts.down", "experts.up_bias", "experts.down_bias"


def _torch_router(layer: Layer, x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    """Qwen3's."""
    weights, ids = (x @ router.T).softmax(1, dtype=torch.float32).topk(layer.top_k)
    return ids, (weights / weights.sum(1, keepdim=True)).to(x.dtype)


def _stock(layer: Layer, x: Tensor, router: Tensor, *parameters: Tensor) -> Tensor:
    return moe_peers.stock(layer, x, *_torch_router(layer, x, router), *parameters)


def _module(layer: Layer, parameters: Sequence[Tensor]) -> nn.MoE:
    module = nn.MoE(
        *(layer.hidden, layer.intermediate, layer.experts, layer.top_k),
        bias=layer.biased,
        activation=Eltwise("swish", layer.swish_alpha),
        gate=layer.gate,
        device="meta",
    )
    module.load_state_dict(dict(zip(_NAMES, parameters, strict=False)), assign=True)
    return module


def _tokens_for(layer: Layer, ids: Tensor) -> Tensor:
    """The first elements are the logits. No rounding closes the gap below those of `ids`."""
    x = torch.randn(len(ids), layer.hidden, device=ids.device)
    x[:, : layer.experts].clamp_(max=1)
    return x.scatter_(1, ids, 2 + torch.rand(ids.shape, device=ids.device))


def _oracle(layer: Layer, inputs: Inputs) -> list[Tensor]:
    router, *parameters = inputs.parameters
    leaves = [tensor.detach().float().requires_grad_() for tensor in (inputs.x, router)]
    ids, weights = _torch_router(layer, *leaves)
    given = Inputs(leaves[0].detach(), ids, weights.detach(), parameters, inputs.grad)
    out, *gradients = moe_peers.float32_loop(layer, given)
    if gradients:
        d_x, d_router = torch.autograd.grad(weights, leaves, gradients[1])
        gradients[:2] = gradients[0] + d_x, d_router
    return [result.to(router.dtype) for result in (out, *gradients)]


@dataclass(frozen=True)
class Row(LabelledRow):
    layer: str
    tokens: int
    routing: str
    work: str

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        layer, training = LAYERS[self.layer], self.work != "forward"
        inputs = moe_rows.random_inputs(layer, self.tokens, self.routing, training, device, dtype)
        router = torch.eye(layer.experts, layer.hidden)
        router = (router + torch.randn_like(router) / (20 * layer.hidden**0.5)).to(device, dtype)
        sets = {id(each.parameters): [router, *each.parameters] for each in inputs}
        modules = {id(own): _module(layer, own).requires_grad_(training) for own in sets.values()}
        parameters_of = {key: [*module.parameters()] for key, module in modules.items()}
        for index, (_, ids, _, parameters, grad) in enumerate(inputs):
            x = _tokens_for(layer, ids).to(dtype)
            inputs[index] = Inputs(x, *_torch_router(layer, x, router), sets[id(parameters)], grad)

        def passes(forward: moe_peers.Forward | None, inputs: Inputs) -> Sequence[Tensor]:
            key, x = id(inputs.parameters), inputs.x.detach().requires_grad_(training)
            module, leaves = modules[key], [x, *parameters_of[key]]
            out = module(x) if forward is None else forward(layer, *leaves)
            return [
                out.detach(),
                *(torch.autograd.grad(out, leaves, inputs.grad) if training else ()),
            ]

        def experts_alone(inputs: Inputs) -> Sequence[Tensor]:
            given = inputs._replace(parameters=inputs.parameters[1:])
            return moe_rows.one_pass(moe_rows.our_layer, layer, given)

        forwards = {OURS: None, "torch": _stock}
        forwards |= {"torch compiled": compiled_once(_stock)} if compiled else {}
        contenders: dict[str, Contender] = {
            name: functools.partial(passes, forward) for name, forward in forwards.items()
        }
        yardsticks: dict[str, Contender] = {f"{OURS}, experts alone": experts_alone}
        decodes = self.tokens <= DECODE_TOKENS
        return Case(
            self.labels(),
            inputs,
            contenders,
            functools.partial(_oracle, layer),
            *moe_rows.work_of(layer, inputs, training),
            captured=capturable(device, dtype, contenders | yardsticks if decodes else ()),
            verify=moe_rows.verify,
            yardsticks=yardsticks,
        )


def rows(
    device: torch.device, layers: Sequence[str], tokens: Sequence[int], routings: Sequence[str]
) -> list[Row]:
    """A router cannot choose one expert several times, as `single` does."""
    return [
        Row(layer, count, routing, work)
        for layer, count, routing in product(layers, tokens, routings)
        for work in moe_rows.works(count)
        if routing != "single"
    ]
