"""The plain tensors that hold a module's parameters and buffers."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Module

from ..._runtime.buffers import aligned
from ...nn._packed_weight import PackedWeight, like, map_parts, parts_of


def state_of(module: Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def parts_in(tensors: Iterable[Tensor]) -> list[Tensor]:
    every = (parts_of(t) if isinstance(t, PackedWeight) else [t] for t in tensors)
    return [part for parts in every for part in parts if part is not None]


def with_parts(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if isinstance(tensor, PackedWeight):
        return like(tensor, map_parts(function, tensor))
    return function(tensor)


def room_for(*tensors: Tensor) -> int:
    return sum(aligned(part.nbytes) for part in parts_in(tensors))


def laid_out_like(part: Tensor, memory: Tensor) -> Tensor:
    """At the start of these bytes. With the same strides, a copy is one transfer."""
    strides = torch.empty_like(part, device="meta").stride()
    return memory[: part.nbytes].view(part.dtype).as_strided(part.shape, strides)
