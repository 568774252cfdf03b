"""Two buffers on the card, which a stream of their own fills with layers of experts in turn."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.module_tracker import ModuleTracker

from .budget import SLOTS
from .lock import Lock
from .tensors import laid_out_like, parts_in, room_for, state_of

_TRACKER = ModuleTracker()  # says whether a backward pass is running


class Slot:
    def __init__(self, card: torch.device) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device=card)
        self.holds: Staging | None = None
        self.filled = torch.Event(card)
        self.reader = torch.accelerator.current_stream(card)


def _identity(parts: list[Tensor]) -> list[tuple[Any, ...]]:
    return [(id(part), part.data_ptr(), part.shape, part.dtype) for part in parts]


class Staging:
    """Where a layer's tensors lie while its slot holds them."""

    def __init__(self, index: int, parts: list[Tensor], memory: Tensor) -> None:
        self.index, self.of, start = index, _identity([memory, *parts]), 0
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}  # on the host and on the card
        for part in parts:
            self.pairs[id(part)] = part.detach(), laid_out_like(part, memory[start:])
            start += room_for(part)

    def on_card(self, part: Tensor) -> Tensor:
        """`data` has a version of its own, so autograd does not object to the slot's reuse."""
        return self.pairs[id(part)][1].data


class Slots:
    def __init__(self, layers: list[Module], card: torch.device) -> None:
        self.layers, self.card = layers, card
        self._open()
        for index in range(len(layers))[:SLOTS]:
            self.stage(index)  # takes the slot's memory

    def _open(self) -> None:
        self.lock = Lock()
        self.slots = [Slot(self.card) for _ in range(SLOTS)]
        self._stream = torch.Stream(self.card)
        self._stagings: dict[int, Staging] = {}
        self._ahead: Staging | None = None

    def __getstate__(self) -> tuple[list[Module], torch.device]:
        return self.layers, self.card

    def __setstate__(self, state: tuple[list[Module], torch.device]) -> None:
        self.layers, self.card = state
        self._open()

    def stage(self, index: int) -> Staging:
        """From the layer's present tensors, which `optimize` or a merge may have replaced."""
        parts, slot = parts_in(state_of(self.layers[index])), self.slots[index % SLOTS]
        known = self._stagings.get(index)
        if known and known.of == _identity([slot.memory, *parts]):
            return known
        with torch.inference_mode(False):  # training may use these later
            if len(slot.memory) < room_for(*parts):
                sharing = self.layers[index % SLOTS :: SLOTS]
                slot.memory = slot.memory.new_empty(max(room_for(*state_of(m)) for m in sharing))
                slot.memory.record_stream(self._stream)
            self._stagings[index] = Staging(index, parts, slot.memory)
        return self._stagings[index]

    def _copy(self, slot: Slot, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """After all that may read the slot or its former memory."""
        for reader in {slot.reader, torch.accelerator.current_stream(self.card)}:
            self._stream.wait_stream(reader)
        slot.holds = None
        with self._stream:
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        slot.filled.record(self._stream)

    def _fill(self, staging: Staging) -> None:
        slot = self.slots[staging.index % SLOTS]
        self._copy(slot, staging.pairs.values())
        slot.holds = staging

    def _read(self, slot: Slot) -> None:
        current = torch.accelerator.current_stream(self.card)
        if current != slot.reader:  # so that waiting for the last reader is enough
            current.wait_stream(slot.reader)
        slot.reader = current
        current.wait_event(slot.filled)

    def fetch(self, staging: Staging) -> None:
        """The current stream may then read the layer, while the one after it arrives.

        Weights can change between two passes, so a forward pass trusts only its own last copy.
        """
        slot, in_backward = self.slots[staging.index % SLOTS], _TRACKER.is_bw
        if not (slot.holds is staging and (in_backward or self._ahead is staging)):
            self._fill(staging)
        following, self._ahead = staging.index + (-1 if in_backward else 1), None
        if 0 <= following < len(self.layers):
            ahead = self.stage(following)
            if not (in_backward and self.slots[following % SLOTS].holds is ahead):
                self._fill(ahead)
            self._ahead = None if in_backward else ahead
        self._read(slot)

    def claim(self, staging: Staging) -> None:
        """For a node of the layer's backward pass. The layer may have lost its slot by now."""
        slot = self.slots[staging.index % SLOTS]
        self.lock.hold_for_node()
        if slot.holds is not staging:
            self._fill(staging)
        self._read(slot)

    def fetch_some(self, staging: Staging, experts: Sequence[int], stacks: list[Tensor]) -> None:
        """Of `stacks`, only these experts' matrices. A GEMM reads no others."""
        slot, partly = self.slots[staging.index % SLOTS], set(map(id, stacks))
        pairs = (
            (source[index], target[index])
            for key, (source, target) in staging.pairs.items()
            for index in (experts if key in partly else [...])
        )
        self._copy(slot, pairs)
        self._read(slot)
