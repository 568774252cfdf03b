"""Lets an inference call go straight to the program that the last one like it ended in.

Checking the arguments again would take as long as a small product, and decoding makes many.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled

from .. import _backends
from .._backends.choice import is_set
from .._qtensor import QTensor, take_apart
from .registry import NativeCall, is_observed, needs_autograd, recorded_calls

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _learn(
    function: Callable[..., Any], args: tuple[Any, ...], key: list[Any], tensors: list[Tensor]
) -> Any:
    """Keeps a call that was nothing but one program, run on the caller's own tensors."""
    calls: list[NativeCall] = []
    token = recorded_calls.set(calls)
    try:
        result = function(*args)
    finally:
        recorded_calls.reset(token)
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    if len(calls) == 1 and len(places) == len(tensors):
        program, inputs, results = calls[0]
        if result is results[0] and sorted(places) == sorted(map(id, inputs)):
            order = [places[id(tensor)] for tensor in inputs]
            _backends.remember(key, tensors, lambda new: program([new[i] for i in order]))
    return result


def shortcut(operands: int) -> Callable[[_Function], _Function]:
    """For a function whose first `operands` arguments are tensors, QTensors or None.

    It takes all by position, and checks no tensor's values unless ONEDNN_OPS_CHECK is set.
    """

    def decorate(function: _Function) -> _Function:
        def call(*args: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or needs_autograd(*args[:operands])
                or _is_torch_function_mode_enabled()
                or _is_any_autocast_enabled()
                or is_observed()
                or is_set("ONEDNN_OPS_CHECK")
            ):
                return function(*args)
            options = args[operands:]
            # With gradients enabled, a QTensor's part that requires one is refused.
            key, tensors = [function, torch.is_grad_enabled(), *options, *map(type, options)], []
            for operand in args[:operands]:
                if type(operand) is QTensor:
                    *parts, layout = take_apart(operand)
                    key.append(layout)
                    for part in parts:
                        key.append(part is None)
                        if part is not None:
                            tensors.append(part)
                elif operand is None:
                    key.append(None)
                else:
                    key.append(...)
                    tensors.append(operand)
            run = _backends.recall(key, tensors)
            return run(tensors)[0] if run else _learn(function, args, key, tensors)

        return cast(_Function, call)

    return decorate
