"""Finds the program that runs an operator's plan, on the backend that suits its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from . import choice, tuning
from .problems import Plan
from .program import Program

_Key = tuple[Any, ...]
_Planner = Callable[..., Plan]

# Planning takes far longer than a small kernel. A program holds no tensor and no address.
_programs: dict[_Key, Program] = {}
_MOST_PROGRAMS = 4096
# The last program for tensors of these sizes, behind Dynamo's guard on their shapes, strides, types
# and dispatch keys. It takes a tenth of the time that Python needs to read those.
_recent: dict[_Key, tuple[TensorGuards, Program]] = {}
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def forget_programs() -> None:
    _programs.clear()
    _recent.clear()


def _keep(cache: dict[_Key, Any], key: _Key, value: object) -> None:
    if len(cache) >= _MOST_PROGRAMS:
        cache.clear()
    cache[key] = value


def _stand_in(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    shape, strides = argument.shape, argument.stride()
    return torch.empty_strided(shape, strides, dtype=argument.dtype, device="meta")


def _layout(tensor: Tensor) -> _Key:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _signature(
    plan: _Planner, arguments: Sequence[Any], places: Sequence[int], describe: Callable[..., Any]
) -> tuple[_Key, list[Tensor]]:
    """The arguments at `places` are tensors or None."""
    parts = [*arguments, plan, choice.environment(), tuning.state, torch._C._get_mkldnn_enabled()]
    tensors: list[Any] = []
    for place in places:
        if (tensor := parts[place]) is not None:
            tensors.append(tensor)
            parts[place] = describe(tensor)
    return tuple(parts), tensors


def find(
    operator: str,
    plan: _Planner,
    arguments: Sequence[Any],
    places: Sequence[int],
    check_new: Callable[[Sequence[Any]], None],
) -> tuple[Program, list[Tensor]]:
    """The program, and the tensors to call it with.

    `check_new` sees the real arguments whenever their shapes, types or devices are new.
    """
    key, tensors = _signature(plan, arguments, places, _layout)
    program = _programs.get(key)
    if program is None:
        check_new(arguments)
        stand_ins = [_stand_in(argument) for argument in arguments]
        program = Program(operator, plan, stand_ins, tensors[0].device, choice.settings())
        _keep(_programs, key, program)
    return program, tensors


def remember(
    plan: _Planner, arguments: Sequence[Any], places: Sequence[int], program: Program
) -> None:
    """`recall` will give the program to calls that the dispatcher would treat as it does this."""
    key, tensors = _signature(plan, arguments, places, Tensor.numel)
    if all(type(tensor) in _PLAIN_TYPES for tensor in tensors):
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _keep(_recent, key, (guard, program))


def recall(
    plan: _Planner, arguments: Sequence[Any], places: Sequence[int]
) -> tuple[Program, list[Tensor]] | None:
    key, tensors = _signature(plan, arguments, places, Tensor.numel)
    try:
        guard, program = _recent[key]
    except (KeyError, TypeError):  # a tracer's numbers and lists have no hash
        return None
    return (program, tensors) if guard.check(*tensors) else None
