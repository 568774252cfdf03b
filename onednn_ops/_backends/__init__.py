"""Divides a plan's problems between the backends that suit its tensors."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from .._core.torch_private import is_mkldnn_enabled
from .._runtime.buffers import Buffers
from .._runtime.problems import Copy, Gemm, Plan, Problem, Zero, addressable
from .._runtime.program import Part, Program
from . import choice, cpu, reference, sycl, vendor
from .choice import environment
from .sycl import tuning
from .sycl.prepare_operands import prepare


def state() -> Hashable:
    """All that decides a program besides the call itself."""
    return environment(), tuning.state, is_mkldnn_enabled()


def line_elements(device: torch.device) -> int:
    """The 16-bit elements of which a GEMM's dense dimensions should be a multiple."""
    is_sycl = device.type != "cpu" or choice.settings().backend == "sycl"
    return 1 if not is_sycl else 8 if device.type == "cuda" else 32


def program_for(
    operator: str, plan: Plan, arguments: Mapping[str, Tensor], device: torch.device
) -> Program:
    """`arguments` are the meta tensors that `plan` was given. `operator` is for the verbose log."""
    settings = choice.settings()
    buffers = Buffers(arguments, cast(list[Tensor], next(plan)), device)
    steps = cast(Sequence[Problem], plan)
    problems = [p for step in steps for p in addressable(step) if p.out.numel()]
    float64 = any(tensor.dtype == torch.float64 for tensor in arguments.values())
    backend = choice.backend_for(device, float64, settings)
    main = next(iter([p for p in problems if isinstance(p, Gemm)] or problems), None)
    parts = _divide(problems, buffers, backend, settings)
    return Program(buffers, parts, backend, (operator, main) if settings.verbose else None)


def _divide(
    problems: Sequence[Problem], buffers: Buffers, backend: str, settings: choice.Settings
) -> list[Part]:
    device, engine = buffers.device, settings.engine
    # An Intel GPU that has none of our kernels still gains by torch's GEMMs.
    has_peer = backend != "reference" or device.type == "xpu"
    may_hand_over = settings.backend == engine == "auto" and has_peer
    steps: list[tuple[str, Problem]] = []
    for problem in problems:
        if may_hand_over and vendor.is_faster(problem, device):
            steps.append(("vendor", problem))
            continue
        prepared = [problem]
        if backend == "sycl":
            prepared = prepare(problem, device, sycl.choose_engine(device, engine))
        steps += [("copy" if isinstance(p, Copy | Zero) else backend, p) for p in prepared]
    native = all(name in ("cpu", "sycl") for name, _ in steps)
    buffers.add_workspaces((problem for _, problem in steps), may_pool=native)

    parts = []
    for name, group in groupby(steps, key=lambda step: step[0]):
        together = [problem for _, problem in group]
        if name == "cpu":
            run = cpu.runner(together, buffers.locate, engine)
        elif name == "sycl":
            run = sycl.runner(together, buffers.locate, device, engine)
        elif name == "vendor":
            run = vendor.runner(together, buffers)
        else:
            run = buffers.in_torch(together, reference.solve)
        parts.append(Part(name, run))
    return parts
