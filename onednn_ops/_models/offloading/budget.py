"""Decides which layers of experts stay in host memory."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import swap
from ..accelerate_hooks import OFFLOADED
from .tensors import room_for, state_of

SLOTS = 2  # one layer is read while the next arrives
_RESERVE = 2 << 30  # the activations and the KV cache of some 8192 tokens


class BudgetError(ValueError):
    pass


def check_device(device: Any) -> torch.device:
    """With its index."""
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a device, its name or its index; got {device!r}")
    try:
        named = torch.device(device)
        count = torch.get_device_module(named).device_count()
    except RuntimeError as error:
        raise ValueError(f"device must be a card or the CPU; got {device!r}: {error}") from error
    if (named.index or 0) >= count:
        raise ValueError(f"device is {named}, which torch {torch.__version__} does not find")
    return torch.empty(0, device=named).device


def parse(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, int | float | str):
        raise TypeError(f'memory must be bytes, or text such as "10GiB"; got {memory!r}')
    size = math.nan if isinstance(memory, str) else memory
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b", str(memory).strip().lower()):
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not 0 <= size < math.inf:
        raise ValueError(f'memory must be a size, such as "10GiB" or "800MB"; got {memory!r}')
    return int(size)


def _spell(size: float) -> str:
    """Rounded up, so that it can be passed as `memory`."""
    power = min(3, int(math.log(max(size, 1024), 1024)))
    return f"{math.ceil(100 * size / 1024**power) / 100:g}{' KMG'[power]}iB"


def movable_experts(model: Module) -> dict[Module, swap.Kind]:
    """A lone expert serves every token, so it belongs on the card."""
    return {
        module: kind
        for module in model.modules()
        if (kind := swap.kind_of(module))
        and kind.label.lower() == "experts"
        and not swap.why_it_stays(module, kind)
        and getattr(module, kind.weights[0]).shape[0] > 1
    }


def _available(model: Module, card: torch.device) -> int:
    """With what the model has there already."""
    gpu = torch.get_device_module(card)
    try:
        free = gpu.mem_get_info(card)[0] + gpu.memory_reserved(card)
    except RuntimeError:  # Intel's driver does not tell under WSL2, or for an integrated GPU
        free = gpu.get_device_properties(card).total_memory
    slots = {vars(m)[OFFLOADED].slots for m in model.modules() if OFFLOADED in vars(m)}
    own = [*state_of(model), *(slot.memory for each in slots for slot in each.slots)]
    return free - gpu.memory_allocated(card) + room_for(*(t for t in own if t.device == card))


def spread(sizes: list[int], room: float) -> list[int]:
    """The fewest layers to stream, evenly spaced, so that the others' work hides their copies."""
    total = len(sizes)
    for count in range(total):
        chosen = [i for i in range(total) if (i + 1) * count // total > i * count // total]
        streamed = [sizes[i] for i in chosen]
        if sum(sizes) - sum(streamed) + SLOTS * max(streamed, default=0) <= room:
            return chosen
    return list(range(total))


def choose_streamed(
    model: Module,
    card: torch.device,
    memory: int | None,
    size_of: Callable[[Tensor], int] = room_for,
) -> list[Module]:
    """`size_of` gives a parameter's or a buffer's bytes."""
    layers = list(movable_experts(model))
    sizes = [sum(map(size_of, state_of(layer))) for layer in layers]
    in_layers = {id(tensor) for layer in layers for tensor in state_of(layer)}
    rest = sum(size_of(tensor) for tensor in state_of(model) if id(tensor) not in in_layers)
    least = rest + min(sum(sizes), SLOTS * max(sizes, default=0))
    if memory is None and card.type == "cpu":
        return []
    limit = _available(model, card) if memory is None else memory
    if limit < least:
        have = f"memory is {_spell(limit)}" if memory is not None else f"{_spell(limit)} is free"
        raise BudgetError(
            f"{have}, but the model needs at least {_spell(least)} ({least} bytes) on {card}, of "
            f"which {_spell(rest)} is for all but its experts"
        )
    room = max(least, limit - _RESERVE * (memory is None)) - rest
    return [] if card.type == "cpu" else [layers[i] for i in spread(sizes, room)]
