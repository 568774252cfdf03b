"""The memory that a plan touches: its arguments, its results and its workspaces."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, repeat, starmap
from typing import Any, cast

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.qtensor import QTensor
from .problems import Problem

# Solves some of a plan's problems in one call's buffers, and names what ran.
Runner = Callable[[Sequence[Tensor]], str]
# Workspaces that add up to less share one allocation, as each takes as long as a tiny kernel.
_MAX_POOLED_BYTES, _ALIGNMENT = 1 << 20, 512


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _current_index_reader(device: torch.device) -> Callable[[], object]:
    """What it returns equals the device's index while torch's quick allocators would use it."""
    if device.type in ("cuda", "xpu"):
        return cast(Callable[[], int], getattr(torch._C, f"_{device.type}_getDevice"))
    return repeat(device.index if device.type == "cpu" else -1).__next__


def extent(tensor: Tensor) -> int:
    """How many elements lie from the first to the last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0


def tensors_of(problem: Problem) -> dict[str, Tensor]:
    """A QTensor's data goes by its name, and its other tensors by that and a number."""
    return {
        f"{name}{index or ''}": tensor
        for name, value in problem._asdict().items()
        if isinstance(value, (Tensor, QTensor))
        for index, tensor in enumerate(tree_leaves(value))
    }


class Buffers:
    """Numbers the meta tensors of a plan by their storage. A call has a real tensor for each."""

    def __init__(
        self, arguments: Sequence[Tensor], results: Sequence[Tensor], device: torch.device
    ) -> None:
        # A storage's number lasts only as long as it does.
        self._stand_ins = [*arguments, *results]
        self._places = {_storage(tensor): (i, 0) for i, tensor in enumerate(self._stand_ins)}
        self._arguments = len(arguments)
        self._new = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        self._device, self._device_index = device, device.index
        self._current_index = _current_index_reader(device)
        self._quick_empty: Any = getattr(guards, f"_empty_strided_{device.type}", None)

    def add_workspaces(self, problems: Iterable[Problem], may_pool: bool) -> None:
        """Only the libraries can use a pool. torch's steps need a tensor of each one's type."""
        every = {_storage(t): t for problem in problems for t in tensors_of(problem).values()}
        workspaces = [tensor for storage, tensor in every.items() if storage not in self._places]
        self._stand_ins += workspaces
        sizes = [tensor.untyped_storage().nbytes() for tensor in workspaces]
        *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        pools = may_pool and len(workspaces) > 1 and total < _MAX_POOLED_BYTES
        for tensor, size, start in zip(workspaces, sizes, starts, strict=True):
            self._places[_storage(tensor)] = self._arguments + len(self._new), start * pools
            if not pools:
                self._new.append(((size // tensor.itemsize,), (1,), tensor.dtype))
        if pools:
            self._new.append(((total,), (1,), torch.uint8))

    def allocate(self) -> list[Tensor]:
        """The results, and then the workspaces."""
        # Inductor's allocators take half the time, but no device.
        if self._current_index() == self._device_index:
            return list(starmap(self._quick_empty, self._new))
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._new
        ]

    def locate(self, tensor: Tensor) -> tuple[int, int]:
        index, start = self._places[_storage(tensor)]
        return index, start + int(tensor.storage_offset()) * tensor.itemsize

    def in_torch(self, problems: Sequence[Problem], solve: Callable[..., None]) -> Runner:
        """For a backend whose `solve(problem)` takes real tensors."""

        def real(tensor: Tensor, buffers: Sequence[Tensor]) -> Tensor:
            buffer = buffers[self._places[_storage(tensor)][0]]
            offset = buffer.storage_offset() + tensor.storage_offset()
            return buffer.as_strided(tensor.shape, tensor.stride(), offset)

        def made_real(value: Any, buffers: Sequence[Tensor]) -> Any:
            if isinstance(value, QTensor):
                return tree_map_only(Tensor, lambda part: real(part, buffers), value)
            return real(value, buffers) if isinstance(value, Tensor) else value

        def run(buffers: Sequence[Tensor]) -> str:
            with torch.no_grad(), torch._C._DisableAutocast():
                for problem in problems:
                    solve(type(problem)(*[made_real(value, buffers) for value in problem]))
            return "torch"

        return run
