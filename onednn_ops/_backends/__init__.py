"""Finds the program that runs an operator's plan, on the backend that suits its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_mkldnn_enabled
from torch._C._dynamo.guards import TensorGuards

from .._runtime.problems import Plan
from . import choice
from .choice import environment
from .program import Program
from .sycl import tuning

_Key = tuple[Any, ...]
_Planner = Callable[..., Plan]
Runnable = Callable[[list[Tensor]], list[Tensor]]

# Planning takes far longer than a small kernel. A program holds no tensor and no address.
_programs: dict[_Key, Program] = {}
_MAX_PROGRAMS = 4096
# The last program for tensors of these sizes, behind Dynamo's guard on their shapes, strides, types
# and dispatch keys. It takes a tenth of the time that Python needs to read those.
_recent: dict[_Key, tuple[TensorGuards, Runnable]] = {}
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def forget_programs() -> None:
    _programs.clear()
    _recent.clear()


def _keep(cache: dict[_Key, Any], key: _Key, value: object) -> None:
    if len(cache) >= _MAX_PROGRAMS:
        cache.clear()
    cache[key] = value


def _stand_in(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    shape, strides = argument.shape, argument.stride()
    return torch.empty_strided(shape, strides, dtype=argument.dtype, device="meta")


def _layout(tensor: Tensor) -> _Key:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def split(
    owner: object, arguments: Sequence[Any], places: Sequence[int]
) -> tuple[list[Any], list[Tensor]]:
    """All that a call has but its tensors, and those. The arguments at `places` may be tensors."""
    others: list[Any] = [*arguments, owner]
    tensors = []
    for place in places:
        if (tensor := others[place]) is not None:
            tensors.append(tensor)
            others[place] = ...
    return others, tensors


def _signature(others: list[Any], tensors: list[Tensor], describe: Callable[..., Any]) -> _Key:
    return environment(), tuning.state, _get_mkldnn_enabled(), *others, *map(describe, tensors)


def find(
    operator: str,
    plan: _Planner,
    arguments: Sequence[Any],
    names: Sequence[str],
    places: Sequence[int],
    check_new: Callable[[Sequence[Any]], None],
) -> Program:
    """`check_new` sees the real arguments whenever their shapes, types or devices are new."""
    others, tensors = split(plan, arguments, places)
    key = _signature(others, tensors, _layout)
    program = _programs.get(key)
    if program is None:
        check_new(arguments)
        stand_ins = dict(zip(names, map(_stand_in, arguments), strict=True))
        program = Program(operator, plan, stand_ins, tensors[0].device, choice.settings())
        _keep(_programs, key, program)
    return program


def remember(others: list[Any], tensors: list[Tensor], program: Runnable) -> None:
    """`recall` will give the program to calls that the dispatcher would treat as it does this."""
    if all(type(tensor) in _PLAIN_TYPES for tensor in tensors):
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _keep(_recent, _signature(others, tensors, Tensor.numel), (guard, program))


def recall(others: list[Any], tensors: list[Tensor]) -> Runnable | None:
    try:
        guard, program = _recent[_signature(others, tensors, Tensor.numel)]
    except (KeyError, TypeError):  # a wrong argument, or a tracer's, may have no size or no hash
        return None
    return program if guard.check(*tensors) else None
