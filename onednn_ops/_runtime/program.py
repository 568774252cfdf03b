"""A planned call, which runs on any tensors that have the layouts it was planned for."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .buffers import Buffers, Runner
from .problems import Problem, tensors_of
from .rows import at


@dataclass
class Part:
    """Consecutive problems that one backend takes in one call."""

    backend: str
    run: Runner


@dataclass
class Program:
    buffers: Buffers
    parts: list[Part]
    backend: str
    log: (
        tuple[str, Problem | None] | None
    )  # for the verbose log: the operator, and its main problem

    def __call__(self, tensors: list[Tensor], rows: int) -> list[Tensor]:
        self.buffers.check_storage(tensors, rows)
        buffers = tensors + self.buffers.allocate(rows)
        ran = self.execute(buffers, rows)
        if self.log:
            # "vendor" sorts last: where some steps were handed over, a reader needs to know.
            backend, name = max(ran, default=(self.backend, "empty"))
            shapes = _describe(self.log[1], rows) if self.log[1] else ""
            sys.stderr.write(f"onednn_ops,{self.log[0]},{backend},{name},{shapes}\n")
        return buffers[self.buffers.results]

    def execute(self, buffers: Sequence[Tensor], rows: int) -> list[tuple[str, str]]:
        """Returns each backend that ran, with its instruction set or engine."""
        ran = []
        for part in self.parts:
            name = part.run(buffers, rows)
            if part.backend != "copy":
                ran.append((part.backend, name))
        return ran


def _describe(problem: Problem, rows: int) -> str:
    return " ".join(
        f"{name}:{'x'.join(map(str, at(t.shape, rows)))}:{str(t.dtype).removeprefix('torch.')}"
        for name, t in tensors_of(problem).items()
    )
