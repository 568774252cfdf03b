"""Lets a call go straight to where the last one like it ended: a program, or an autograd.Function.

Checking the arguments again would take as long as a small GEMM, and decoding makes many calls.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import is_
from typing import Any, TypeVar, cast

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._backends import state
from .._core.torch_private import bare_apply, is_plain_eager
from .._runtime import cache
from .operands import PLAIN_TYPES, split

_Function = TypeVar("_Function", bound=Callable[..., Any])
# What ran while a call was being learnt: each cache entry, with its tensors and its results.
_Steps = list[tuple[cache.Entry, list[Tensor], Sequence[Tensor]]]
_steps: ContextVar[_Steps | None] = ContextVar("steps", default=None)


def record(entry: cache.Entry, tensors: list[Tensor], results: Sequence[Tensor]) -> None:
    if (steps := _steps.get()) is not None:
        steps.append((entry, tensors, results))


def record_function_call(
    function: Any, leading: Sequence[Any], tensors: list[Tensor], results: Sequence[Tensor]
) -> None:
    """The last step ran inside `function.apply(*leading, *tensors)`, which a repeat must call."""
    if steps := _steps.get():
        apply = bare_apply(function)  # torch.func's tensors fail the guard
        entry = steps[-1][0]._replace(run=lambda given, _: apply(*leading, *given))
        steps[-1] = entry, tensors, results


def learn(call: Callable[[], Any], key: Any, tensors: list[Any]) -> Any:
    """Keeps a call that was nothing but one step, on the caller's own tensors."""
    steps: _Steps = []
    token = _steps.set(steps)
    try:
        result = call()
    finally:
        _steps.reset(token)
    if len(steps) == 1 and all(type(t) in PLAIN_TYPES for t in tensors):
        entry, inputs, results = steps[0]
        if (
            (result is results or result is results[0])
            and len(inputs) == len(tensors)
            and all(map(is_, inputs, tensors))
        ):
            cache.add(key, entry._replace(guard=entry.pattern.guard(tensors)))
    return result


def shortcut(operands: int, keyed_by: int) -> Callable[[_Function], _Function]:
    """For a function that takes the private operator's `operands` first, and all by position.

    `keyed_by` is the place of the one whose size is part of that operator's key.
    """

    def decorate(function: _Function) -> _Function:
        def call(*args: Any) -> Any:
            # Other tracers set a mode. While an outer call is being learnt, it must see the steps.
            if is_dynamo_compiling() or not is_plain_eager() or _steps.get() is not None:
                return function(*args)
            structure, tensors = split(args[:operands])
            try:
                weight = tensors[structure[keyed_by][0]].numel()
            except (AttributeError, TypeError):  # not a tensor, which `function` will say
                return function(*args)
            options = args[operands:]
            types = tuple(map(type, options))
            key = function, structure, options, types, weight, state(), is_grad_enabled()
            if found := cache.find(key, tensors):
                return found[0].run(tensors, found[1])[0]
            return learn(lambda: function(*args), key, tensors)

        return cast(_Function, call)

    return decorate
