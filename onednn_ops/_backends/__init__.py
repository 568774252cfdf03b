"""Picks a backend for each problem, as the environment variables ask."""

import functools
import os
import sys
import warnings
from collections.abc import Collection

import torch
from torch import Tensor

from . import abi, cpu, reference, sycl, vendor
from .library import UnavailableError
from .problems import Problem

_BACKENDS = {"cpu": cpu.solve, "sycl": sycl.solve, "reference": reference.solve}
_BACKEND_CHOICES = ("auto", *_BACKENDS)
_BACKENDS["vendor"] = vendor.solve  # never forced
_ENGINE_CHOICES = (*abi.ENGINES, *cpu.VARIANTS)


def _choice(variable: str, choices: Collection[str]) -> str:
    value = os.environ.get(variable) or "auto"
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}; got {value!r}")
    return value


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


@functools.cache
def _automatic(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    try:
        sycl.library_for(device)
    except UnavailableError as error:
        warnings.warn(f"{device} tensors get plain PyTorch, which is slow. {error}", stacklevel=2)
        return "reference"
    return "sycl"


def _choose(problem: Problem, engine: str) -> str:
    out = problem.out
    forced = _choice("ONEDNN_OPS_BACKEND", _BACKEND_CHOICES)
    if forced == "auto":
        if engine == "auto" and out.is_cpu and vendor.is_faster(problem):
            return "vendor"
        return "reference" if out.dtype == torch.float64 else _automatic(out.device)
    if forced != "reference" and out.dtype == torch.float64:
        raise UnavailableError(f"ONEDNN_OPS_BACKEND={forced} has no float64: unset the variable")
    if forced == "cpu" and not out.is_cpu:
        raise UnavailableError(f"ONEDNN_OPS_BACKEND=cpu cannot take tensors on {out.device}")
    return forced


def check_offsets(name: str, offsets: Tensor, size: int) -> None:
    """On a GPU, reading the offsets would sync with the host, so the kernels clamp them."""
    if not (offsets.is_cpu or _is_set("ONEDNN_OPS_CHECK")):
        return
    before = 0
    for group, end in enumerate(offsets.tolist()):
        if not before <= end <= size:
            raise ValueError(
                f"{name} holds each group's end, so it must start at 0 or more, never decrease, "
                f"and stay within the {size} that the groups divide; {name}[{group}] is {end}"
                + (f", after {before}" if group else "")
            )
        before = end


def _describe(problem: Problem) -> str:
    return " ".join(
        f"{name}:{'x'.join(map(str, value.shape))}:{str(value.dtype).removeprefix('torch.')}"
        for name, value in zip(problem._fields, problem, strict=True)
        if isinstance(value, Tensor)
    )


def solve(operator: str, problem: Problem) -> None:
    """Fills in the problem's results. `operator` names the call in the verbose log."""
    engine = _choice("ONEDNN_OPS_ENGINE", _ENGINE_CHOICES)
    backend = _choose(problem, engine)
    ran = _BACKENDS[backend](problem, engine) if problem.out.numel() else "empty"
    if _is_set("ONEDNN_OPS_VERBOSE"):
        sys.stderr.write(f"onednn_ops,{operator},{backend},{ran},{_describe(problem)}\n")
