"""The memory that a plan touches: its arguments, its results and its workspaces."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .problems import Problem, map_tensors, tensors_of
from .rows import Size, at, linear, storage_bytes

# Solves some of a plan's problems in one call's buffers, for its rows, and names what ran.
Runner = Callable[[Sequence[Tensor], int], str]
# Workspaces that add up to less share one allocation, as each takes as long as a tiny kernel.
_MAX_POOLED_BYTES, _ALIGNMENT = 1 << 20, 512


def extent(tensor: Tensor) -> int:
    """How many elements lie from the first to the last, gaps included."""
    if not tensor.numel():
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps)


def aligned(size: Any) -> Any:
    """Bytes, rounded up as a card's allocator rounds them."""
    if isinstance(size, Size):
        return linear(aligned(size.slope), aligned(size.base), size.range)
    return size + -size % _ALIGNMENT


def _for_any_rows(items: list[tuple[Any, ...]]) -> Callable[[int], list[Any]]:
    """`at`, which remembers its last answer."""
    return functools.lru_cache(1)(functools.partial(at, items))


class Buffers:
    """Numbers the meta tensors of a plan by their storage. A call has a real tensor for each."""

    def __init__(
        self, arguments: Mapping[str, Tensor], results: Sequence[Tensor], device: torch.device
    ) -> None:
        tensors = [*arguments.values(), *results]
        self._places = {tensor.untyped_storage(): (i, 0) for i, tensor in enumerate(tensors)}
        self._names, self.results = list(arguments), slice(len(arguments), len(tensors))
        spans = ((i, extent(t), t.itemsize) for i, t in enumerate(arguments.values()))
        self._extents = _for_any_rows([span for span in spans if span[1]])
        self._new = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        self.device, self._allocate = device, torch_private.allocator(device)

    def add_workspaces(self, problems: Iterable[Problem], may_pool: bool) -> None:
        """Only the libraries can use a pool. torch's steps need a tensor of each one's type."""
        every = {t.untyped_storage(): t for p in problems for t in tensors_of(p).values()}
        workspaces = [tensor for storage, tensor in every.items() if storage not in self._places]
        sizes = [storage_bytes(tensor) for tensor in workspaces]
        *starts, total = accumulate(map(aligned, sizes), initial=0)
        pools = may_pool and len(workspaces) > 1 and total < _MAX_POOLED_BYTES
        for tensor, size, start in zip(workspaces, sizes, starts, strict=True):
            self._places[tensor.untyped_storage()] = (
                len(self._names) + len(self._new),
                start * pools,
            )
            if not pools:
                self._new.append(((size // tensor.itemsize,), (1,), tensor.dtype))
        if pools:
            self._new.append(((total,), (1,), torch.uint8))
        self.layouts = _for_any_rows(self._new)

    def check_storage(self, tensors: Sequence[Tensor], rows: int) -> None:
        for place, elements, itemsize in self._extents(rows):
            tensor = tensors[place]
            needed = (tensor.storage_offset() + elements) * itemsize
            if needed > tensor.untyped_storage().nbytes():
                raise ValueError(
                    f"{self._names[place]} needs {needed} bytes, but its storage has "
                    f"{tensor.untyped_storage().nbytes()}. FSDP and offloading leave a tensor so "
                    "until they bring it back"
                )

    def allocate(self, rows: int) -> list[Tensor]:
        """The results, and then the workspaces."""
        return self._allocate(self.layouts(rows))

    def locate(self, tensor: Tensor) -> tuple[int, int]:
        """The buffer that holds a meta tensor, and its offset there in bytes."""
        index, start = self._places[tensor.untyped_storage()]
        return index, start + tensor.storage_offset() * tensor.itemsize  # type: ignore[return-value]

    def viewer(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor], int], list[Tensor]]:
        """Gives a function that makes these meta tensors real, as views of a call's buffers."""
        views = _for_any_rows(
            [(self.locate(t)[0], tuple(t.shape), t.stride(), t.storage_offset()) for t in tensors]
        )
        return lambda real, rows: [
            real[i].as_strided(shape, strides, real[i].storage_offset() + offset)
            for i, shape, strides, offset in views(rows)
        ]

    def in_torch(self, problems: Sequence[Problem], solve: Callable[..., None]) -> Runner:
        """For a backend whose `solve(problem)` takes real tensors."""
        make_real = self.viewer([t for problem in problems for t in tensors_of(problem).values()])

        def run(buffers: Sequence[Tensor], rows: int) -> str:
            with torch.no_grad(), _without_autocast(self.device):
                views = iter(make_real(buffers, rows))
                for problem in problems:
                    solve(map_tensors(lambda _: next(views), problem))
            return "torch"

        return run


def _without_autocast(device: torch.device) -> Any:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()
