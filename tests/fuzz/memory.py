"""Tensors inside poisoned memory, which shows a stray write and spoils a stray read."""

import ctypes
import mmap

import torch

from onednn_ops._runtime.buffers import extent

GUARD = 512  # bytes; it keeps the alignment of torch's allocators
# All ones is NaN in every float type. The other is huge, both as a float and as an index.
POISONS = 0xFF, 0x7F
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _fenced(size, at_the_end):
    """Bytes that touch an unreadable page, so that even a read which reaches no result crashes."""
    page = mmap.PAGESIZE
    pages = mmap.mmap(-1, (size // page + 3) * page, mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    for fence in memory[:page], memory[-page:]:
        assert _mprotect(fence.data_ptr(), page, 0) == 0
    return memory[-page - size : -page] if at_the_end else memory[page : page + size]


class Guarded:
    """`tensor` lies in `memory`, all of which starts as `poison`."""

    def __init__(self, shape, strides, dtype, device, poison, offset=0, fence=None):
        """`fence` is "before" or "after", for an unreadable page in place of the guard bytes."""
        like = torch.empty_strided(shape, strides, device="meta")
        size = (offset + extent(like)) * dtype.itemsize if like.numel() else 0
        if fence and size:
            self.memory, margin = _fenced(size, fence == "after"), 0
        else:
            self.memory = torch.empty(size + 2 * GUARD, dtype=torch.uint8, device=device)
            margin = GUARD
        self.memory.fill_(poison)
        self.poison, start = poison, self.memory.storage_offset() + margin
        storage = self.memory.untyped_storage()[start : start + size]
        self.tensor = torch.empty(0, dtype=dtype, device=device)
        self.tensor.set_(storage, offset, shape, strides)

    def assert_guards_whole(self):
        for side, guard in ("before", self.memory[:GUARD]), ("after", self.memory[-GUARD:]):
            assert guard.cpu().numpy().tobytes() == bytes([self.poison]) * GUARD, (
                f"bytes were written {side} a buffer of {list(self.tensor.shape)}"
            )
