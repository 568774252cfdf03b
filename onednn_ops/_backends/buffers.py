"""The memory that a plan touches: its arguments, its results and its workspaces."""

from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.utils._pytree import tree_leaves, tree_map_only

from .._qtensor import QTensor
from .problems import Problem

# Solves some of a plan's problems in one call's buffers, and names what ran.
Runner = Callable[[Sequence[Tensor]], str]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _current_device_test(device: torch.device) -> Callable[[], bool]:
    if device.type in ("cuda", "xpu"):
        current, index = getattr(torch._C, f"_{device.type}_getDevice"), device.index
        return lambda: bool(current() == index)
    is_cpu = device.type == "cpu"
    return lambda: is_cpu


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
        self._stand_ins = [*arguments, *results]
        self._index = {_storage(tensor): i for i, tensor in enumerate(self._stand_ins)}
        self._new = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        self._device, self._is_current = device, _current_device_test(device)
        self._quick_empty: Any = getattr(guards, f"_empty_strided_{device.type}", None)

    def add_workspaces(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            for tensor in tensors_of(problem).values():
                if _storage(tensor) not in self._index:
                    self._index[_storage(tensor)] = len(self._stand_ins)
                    self._stand_ins.append(tensor)
                    elements = tensor.untyped_storage().nbytes() // tensor.itemsize
                    self._new.append(((elements,), (1,), tensor.dtype))

    def allocate(self) -> list[Tensor]:
        """The results, and then the workspaces."""
        if self._is_current():  # Inductor's allocators take half the time, but no device
            return list(starmap(self._quick_empty, self._new))
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._new
        ]

    def locate(self, tensor: Tensor) -> tuple[int, int]:
        return self._index[_storage(tensor)], int(tensor.storage_offset()) * tensor.itemsize

    def in_torch(self, problems: Sequence[Problem], solve: Callable[..., None]) -> Runner:
        """For a backend whose `solve(problem)` takes real tensors."""

        def real(tensor: Tensor, buffers: Sequence[Tensor]) -> Tensor:
            buffer = buffers[self._index[_storage(tensor)]]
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
