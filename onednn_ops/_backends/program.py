"""An operator's plan, made once for some shapes, strides and types, and run on many tensors."""

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._runtime.buffers import Buffers, Runner, extent, tensors_of
from .._runtime.problems import Copy, Gemm, Plan, Problem, addressable
from . import choice, cpu, reference, sycl, vendor
from .sycl import prepare_operands


class _Part(NamedTuple):
    """Problems in a row that one backend takes in one call."""

    backend: str
    run: Runner


def _describe(problem: Problem) -> str:
    return " ".join(
        f"{name}:{'x'.join(map(str, tensor.shape))}:{str(tensor.dtype).removeprefix('torch.')}"
        for name, tensor in tensors_of(problem).items()
    )


class Program:
    def __init__(
        self,
        operator: str,
        plan: Callable[..., Plan],
        arguments: Mapping[str, Any],
        device: torch.device,
        settings: choice.Settings,
    ) -> None:
        """`arguments` hold meta tensors. `operator` names the call in the verbose log."""
        named = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        tensors = list(named.values())
        self._extents = [
            (place, name, extent(tensor), tensor.itemsize)
            for place, (name, tensor) in enumerate(named.items())
            if tensor.numel()
        ]
        steps = plan(*arguments.values())
        results = cast(list[Tensor], next(steps))
        problems = [
            p
            for step in cast("Sequence[Problem]", steps)
            for p in addressable(step)
            if p.out.numel()
        ]
        self._buffers, self._device = Buffers(tensors, results, device), device
        self._results = slice(len(tensors), len(tensors) + len(results))

        float64 = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.backend = choice.backend_for(device, float64, settings)
        self._parts = self._divide(problems, settings)
        self._log = None
        if settings.verbose:
            main = [p for p in problems if isinstance(p, Gemm)] or problems
            self._log = operator, _describe(main[0]) if main else ""

    def _divide(self, problems: Sequence[Problem], settings: choice.Settings) -> list[_Part]:
        device, engine, buffers = self._device, settings.engine, self._buffers
        # An Intel GPU that has none of our kernels still gains by torch's products.
        has_peer = self.backend != "reference" or device.type == "xpu"
        may_hand_over = settings.backend == engine == "auto" and has_peer
        steps: list[tuple[str, Problem]] = []
        for problem in problems:
            if may_hand_over and vendor.is_faster(problem, device):
                steps.append(("vendor", problem))
                continue
            prepared = [problem]
            if self.backend == "sycl":
                prepared = prepare_operands.prepare(
                    problem, device, sycl.choose_engine(device, engine)
                )
            steps += [("copy" if isinstance(p, Copy) else self.backend, p) for p in prepared]
        native = all(backend in ("cpu", "sycl") for backend, _ in steps)
        buffers.add_workspaces((problem for _, problem in steps), may_pool=native)

        parts = []
        for backend, group in groupby(steps, key=lambda step: step[0]):
            together = [problem for _, problem in group]
            if backend == "cpu":
                run = cpu.runner(together, buffers.locate, engine)
            elif backend == "sycl":
                run = sycl.runner(together, buffers.locate, device, engine)
            elif backend == "vendor":
                run = vendor.runner(together, buffers)
            else:
                run = buffers.in_torch(together, reference.solve)
            parts.append(_Part(backend, run))
        return parts

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        for place, name, elements, itemsize in self._extents:
            tensor = tensors[place]
            needed = (tensor.storage_offset() + elements) * itemsize
            if needed > tensor.untyped_storage().nbytes():
                raise ValueError(
                    f"{name} needs {needed} bytes, but its storage has "
                    f"{tensor.untyped_storage().nbytes()}. FSDP and offloading leave a tensor so "
                    "until they bring it back"
                )
        buffers = tensors + self._buffers.allocate()
        ran = self.execute(buffers)
        if self._log:
            # Where some steps were handed over, that is what a reader needs to know.
            backend, name = max(ran, default=(self.backend, "empty"))
            sys.stderr.write(f"onednn_ops,{self._log[0]},{backend},{name},{self._log[1]}\n")
        return buffers[self._results]

    def execute(self, buffers: Sequence[Tensor]) -> list[tuple[str, str]]:
        """Returns each backend that ran, with its instruction set or engine."""
        ran = []
        for backend, run in self._parts:
            name = run(buffers)
            if backend != "copy":
                ran.append((backend, name))
        return ran
