"""Moves weights to pinned host memory, from which a card copies while the host goes on."""

import torch
from torch import Tensor
from torch.nn import Module

from ..._runtime.buffers import aligned
from .tensors import laid_out_like, parts_in, room_for, state_of, with_parts

_MAX_BLOCK = 2 << 30


class Blocks:
    """torch rounds each pinned allocation up to a power of two, so tensors share such blocks."""

    def __init__(self, total: int) -> None:
        self._to_come = total
        self._unused: list[torch.UntypedStorage] = []  # the end of each block

    def take(self, size: int) -> Tensor:
        """Bytes with a storage of their own, as `torch.save` and safetensors need."""
        step = aligned(size)
        index = next((i for i, end in enumerate(self._unused) if end.nbytes() >= step), -1)
        if index < 0:
            fillable = 1 << min(max(self._to_come, 1), _MAX_BLOCK).bit_length() - 1
            block = max(fillable, 1 << (step - 1).bit_length())
            self._unused.append(
                torch.empty(
                    block, dtype=torch.uint8, device="cpu", pin_memory=True
                ).untyped_storage()
            )
        end = self._unused[index]
        self._unused[index], self._to_come = end[step:], self._to_come - step
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(end[:size])


def pin(modules: list[Module]) -> None:
    every = {id(tensor): tensor for module in modules for tensor in state_of(module)}
    tensors = [t for t in every.values() if not all(p.is_pinned() for p in parts_in([t]))]
    blocks = Blocks(room_for(*tensors))

    def pinned(part: Tensor) -> Tensor:
        return laid_out_like(part, blocks.take(part.nbytes)).copy_(part.detach())

    for tensor in sorted(tensors, key=room_for, reverse=True):  # the small ones fill the gaps
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = with_parts(pinned, tensor)
