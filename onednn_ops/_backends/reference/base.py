"""`solve`, with which each kind of problem registers."""

import functools

from torch import Tensor

from ..._runtime.problems import Copy, Problem, Zero


def wide(tensor: Tensor) -> Tensor:
    # float64 is beyond the reach of torch's TF32 flags, but not every device has it.
    has_float64 = tensor.device.type in ("cpu", "cuda") or tensor.itemsize == 8
    return tensor.double() if has_float64 else tensor.float()


@functools.singledispatch
def solve(problem: Problem) -> None:
    raise NotImplementedError(type(problem))


@solve.register
def _copy(p: Copy) -> None:
    p.out.copy_(p.source if p.scale == 1 else p.source * p.scale)


@solve.register
def _zero(p: Zero) -> None:
    p.out.zero_()
