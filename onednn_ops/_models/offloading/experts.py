"""Calls a module of experts that lie in host memory, with tokens that are on the card."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._core.lora import Lora
from ...nn._packed_weight import PackedWeight, parts_of
from .. import swap
from ..accelerate_hooks import OFFLOADED
from .slots import Slots, Staging
from .tensors import with_parts

# The mean rows for each expert up to which the CPU is done before a copy would be. A 4-bit weight
# takes as long over PCIe 4.0 x16 as three rows' arithmetic at 300 GFLOP/s.
_MAX_HOST_ROWS = 2


class _FetchForBackward(torch.autograd.Function):
    """Autograd has saved views of a slot, which other layers have since overwritten."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, slots: Slots, staging: Staging) -> Tensor:
        ctx.slots, ctx.staging = slots, staging
        ctx.save_for_backward(out.new_empty(0))
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors  # activation checkpointing recomputes now, which uses the slots
        with ctx.slots.lock.held():
            ctx.slots.fetch(ctx.staging)
        return grad, None, None


def _guard_nodes(out: Tensor, inputs: list[Any], slots: Slots, staging: Staging) -> None:
    """Another branch or thread may use the slots between any two of this layer's nodes."""
    outside = (t for value in inputs for t in (value if isinstance(value, Lora) else [value]))
    seen = {None, *(t.grad_fn for t in outside if isinstance(t, Tensor))}
    to_visit: list[Any] = [out.grad_fn]
    while to_visit:
        if (node := to_visit.pop()) not in seen and node.next_functions:
            seen.add(node)
            node.register_prehook(lambda _: slots.claim(staging))
            node.register_hook(lambda *_: slots.lock.release_node())
            to_visit += [earlier for earlier, _ in node.next_functions]


class _GradientToHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.cpu(), None


def _twin(module: Any, staging: Staging) -> Any:
    """With the slot's tensors. The module itself never has them, not even after a Ctrl-C."""

    def on_card(tensor: Tensor) -> Tensor:
        copy = with_parts(staging.on_card, tensor)
        return _GradientToHost.apply(tensor, copy) if tensor.requires_grad else copy

    def each(function: Callable[[Any], Any], named: dict[str, Any]) -> dict[str, Any]:
        return {name: None if value is None else function(value) for name, value in named.items()}

    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        _parameters=each(on_card, module._parameters),
        _buffers=each(on_card, module._buffers),
        _modules=each(lambda child: _twin(child, staging), module._modules),
    )
    return twin


class Offloaded:
    """Stands in for a module's `forward` and `_apply`. Pickled models name this class."""

    def __init__(self, module: Module, names: tuple[str, ...], slots: Slots, index: int) -> None:
        self.module, self.names, self.slots, self.index = module, names, slots, index

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        module, slots = self.module, self.slots
        given = [*args, *kwargs.values()]
        tensors = [value for value in given if isinstance(value, Tensor)]
        if not tensors or tensors[0].device != slots.card or not next(module.parameters()).is_cpu:
            return type(module).forward(module, *args, **kwargs)

        weights = [getattr(module, name) for name in self.names]
        ids = next((t for t in tensors if not t.is_floating_point()), None)
        rows, experts = tensors[0].shape[0] if ids is None else ids.numel(), weights[0].shape[0]
        is_few = rows <= _MAX_HOST_ROWS * experts
        is_adapted = any(isinstance(value, Lora) for value in given)
        if is_few and not (is_adapted or torch.is_autocast_enabled(slots.card.type)):
            return self._on_host(args, kwargs)

        with slots.lock.held():
            staging = slots.stage(self.index)
            if ids is not None and 2 * rows <= experts:
                chosen = {index for index in ids.flatten().tolist() if 0 <= index < experts}
                slots.fetch_some(staging, sorted(chosen), _stacks(weights))
            else:
                slots.fetch(staging)
            out = type(module).forward(_twin(module, staging), *args, **kwargs)
        if not out.requires_grad:
            return out
        _guard_nodes(out, given, slots, staging)
        return _FetchForBackward.apply(out, slots, staging)

    def _on_host(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        def on_host(value: Any) -> Any:
            return value.cpu() if isinstance(value, Tensor) else value

        named = {name: on_host(value) for name, value in kwargs.items()}
        out = type(self.module).forward(self.module, *map(on_host, args), **named)
        return out.to(self.slots.card)

    def apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Trainer and pipelines move a model to its card, which must leave these experts here."""
        module, card = self.module, self.slots.card

        def tried(dtype: torch.dtype) -> Tensor:
            return function(torch.empty(0, dtype=dtype, device=card))

        if tried(torch.float32).device == card:
            return type(module)._apply(module, lambda t: t.to(tried(t.dtype).dtype), recurse)
        detach(module)
        return module._apply(function, recurse)


def _stacks(weights: list[Tensor]) -> list[Tensor]:
    """Not a packed weight's factor: skipped rows index with the last expert's."""
    every = (parts_of(w)[:3] if isinstance(w, PackedWeight) else [w] for w in weights)
    return [part for parts in every for part in parts if part is not None]


def attach(layers: list[Module], card: torch.device) -> None:
    slots = Slots(layers, card)
    for index, module in enumerate(layers):
        kind = swap.kind_of(module)
        assert kind
        offloaded = Offloaded(module, kind.weights, slots, index)
        vars(module).update(
            {OFFLOADED: offloaded}, forward=offloaded.forward, _apply=offloaded.apply
        )


def detach(module: Module) -> None:
    if OFFLOADED in vars(module):
        for name in OFFLOADED, "forward", "_apply":
            del vars(module)[name]
