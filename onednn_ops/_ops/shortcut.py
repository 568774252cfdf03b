"""Lets a call go straight to where the last one like it ended: a program, or an autograd.Function.

Checking the arguments again would take as long as a small product, and decoding makes many.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled
from torch.autograd import forward_ad

from .. import _backends
from .._backends import Runnable
from .._backends.choice import is_set
from .._core.qtensor import QTensor, flatten
from .registry import RecordedCall, is_observed, recorded_calls

_Function = TypeVar("_Function", bound=Callable[..., Any])


def apply_function(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, for an autograd.Function that makes one native call."""
    result = function.apply(*args)
    if not torch.compiler.is_compiling() and (calls := recorded_calls.get()):
        places = [place for place, argument in enumerate(args) if isinstance(argument, Tensor)]
        others = [None if isinstance(argument, Tensor) else argument for argument in args]
        # What this passes by is for functorch, whose calls do not get past the guard.
        bare_apply = super(torch.autograd.Function, function).apply

        def again(tensors: list[Tensor]) -> list[Tensor]:
            filled = others.copy()
            for index, place in enumerate(places):
                filled[place] = tensors[index]
            return [bare_apply(*filled)]

        calls[-1] = again, [args[place] for place in places], [result]
    return result


def _reordered(run: Runnable, order: list[int]) -> Runnable:
    return run if order == sorted(order) else lambda tensors: run([tensors[i] for i in order])


def _learn(
    function: Callable[..., Any], args: Sequence[Any], key: list[Any], tensors: list[Tensor]
) -> Any:
    """Keeps a call that was nothing but one step, on the caller's own tensors."""
    calls: list[RecordedCall] = []
    token = recorded_calls.set(calls)
    try:
        result = function(*args)
    finally:
        recorded_calls.reset(token)
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    if len(calls) == 1 and len(places) == len(tensors) and not is_set("ONEDNN_OPS_CHECK"):
        run, inputs, results = calls[0]
        if result is results[0] and sorted(places) == sorted(map(id, inputs)):
            _backends.remember(key, tensors, _reordered(run, [places[id(t)] for t in inputs]))
    return result


def shortcut(operands: int) -> Callable[[_Function], _Function]:
    """For a function whose first `operands` arguments are tensors, QTensors or None.

    It takes all by position, reaches its autograd.Functions by `apply_function`, and checks no
    tensor's values unless ONEDNN_OPS_CHECK is set.
    """

    def decorate(function: _Function) -> _Function:
        def call(*args: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or forward_ad._current_level >= 0
                or _is_torch_function_mode_enabled()
                or _is_any_autocast_enabled()
                or is_observed()
            ):
                return function(*args)
            key, tensors = [function, is_grad_enabled(), *args[operands:], *map(type, args)], []
            for operand in args[:operands]:
                if type(operand) is QTensor:
                    data, scale, zero_point, tensor_scale, layout = flatten(operand)
                    key += layout, scale is None, zero_point is None, tensor_scale is None
                    for part in data, scale, zero_point, tensor_scale:
                        if part is not None:
                            tensors.append(part)
                elif operand is not None:
                    tensors.append(operand)
            run = _backends.recall(key, tensors)
            return run(tensors)[0] if run else _learn(function, args, key, tensors)

        return cast(_Function, call)

    return decorate
