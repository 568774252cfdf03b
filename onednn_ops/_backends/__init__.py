"""Runs an operator's plan on the backend that suits its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import choice, tuning
from .problems import Plan
from .program import Program

# Planning takes far longer than a small kernel. A program holds no tensor and no address.
_programs: dict[tuple[Any, ...], Program] = {}
_MOST_PROGRAMS = 4096


def forget_programs() -> None:
    _programs.clear()


def _stand_in(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    shape, strides = argument.shape, argument.stride()
    return torch.empty_strided(shape, strides, dtype=argument.dtype, device="meta")


def run(
    operator: str,
    plan: Callable[..., Plan],
    arguments: Sequence[Any],
    places: Sequence[int],
    check_new: Callable[[Sequence[Any]], None],
) -> list[Tensor]:
    """The arguments at `places` are tensors or None.

    `check_new` sees the real arguments whenever their shapes, types or devices are new.
    """
    parts = [*arguments, plan, choice.environment(), tuning.state, torch._C._get_mkldnn_enabled()]
    tensors = []
    for place in places:
        if (tensor := parts[place]) is not None:
            tensors.append(tensor)
            parts[place] = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    key = tuple(parts)
    program = _programs.get(key)
    if program is None:
        check_new(arguments)
        if len(_programs) >= _MOST_PROGRAMS:
            forget_programs()
        stand_ins = [_stand_in(argument) for argument in arguments]
        program = Program(operator, plan, stand_ins, tensors[0].device, choice.settings())
        _programs[key] = program
    return program(tensors)
