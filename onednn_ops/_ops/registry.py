"""Registers operators, and holds the autograd and autocast rules that they all follow.

A public operator is composite: it checks its arguments, applies autocast, and calls native
operators, through an autograd.Function where a gradient is needed. So its checks serve real and
fake tensors alike. A native operator is private, and knows nothing of autograd.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from operator import ne, or_
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _dispatch_keys, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

from .. import _backends
from .._backends import Runnable
from .._core.checks import FLOATS, check_placement
from .._runtime.compile_cache import tag_compile_cache
from .._runtime.problems import Operand, Plan
from . import limits

_LIBRARY = torch.library.Library("onednn_ops", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Gradients = tuple[Tensor | None, ...]
_PLAIN_KEYS = functools.reduce(
    or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for device in ("CPU", "CUDA", "XPU")
        for name in (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    ),
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).raw_repr(),
)
# AOTInductor cannot load a package in which an argument is infinite.
_INFINITY_IN_GRAPHS = sys.float_info.max
# What an eager call ran, with its tensors and its results. shortcut.py listens for them.
RecordedCall = tuple[Runnable, list[Tensor], list[Tensor]]
recorded_calls: ContextVar[list[RecordedCall] | None] = ContextVar("recorded_calls", default=None)


def composite(schema: str) -> Callable[[_Function], _Function]:
    """The result also takes the schema's keywords by position, which is quicker."""

    def register(function: _Function) -> _Function:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        operator = getattr(torch.ops.onednn_ops, name).default
        keywords = tuple(each.name for each in operator._schema.arguments if each.kwarg_only)
        first_keyword = len(operator._schema.arguments) - len(keywords)

        def call(*args: Any, **kwargs: Any) -> Any:
            # The dispatcher would only call `function`, at a cost that decoding notices.
            if torch.compiler.is_compiling() or has_torch_function(args):
                # torch 2.8 traces zip(strict=False) as if it were strict.
                named = {keywords[i]: value for i, value in enumerate(args[first_keyword:])}
                return operator(*args[:first_keyword], **named, **kwargs)
            return function(*args, **kwargs)

        return cast(_Function, call)

    return register


def _dispatch_is_plain(arguments: Sequence[Any], places: Sequence[int]) -> bool:
    """Whether the dispatcher would do nothing but call the real kernel, which doubles its cost.

    Tracers, modes, subclasses, meta tensors and lazy negation each add a dispatch key.
    """
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for place in places:
        if (tensor := arguments[place]) is not None:
            keys |= _dispatch_keys(tensor).raw_repr()
    return not keys & ~_PLAIN_KEYS


def is_observed() -> bool:
    """Whether a call must pass through the dispatcher, for a reason that no tensor guard sees."""
    return bool(profiler._is_profiler_enabled or _len_torch_dispatch_stack())


class _NoGradient(torch.autograd.Function):
    """Without this, a private operator's inputs would get no gradient, and no error."""

    @staticmethod
    def forward(ctx: Any, name: str, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.operator = name
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            f"a traced graph holds onednn_ops::{ctx.operator}, which has no gradient: to train, "
            "use torch.compile or torch.export, which keep the public operators"
        )


def native(
    schema: str, reported_as: str | None = None, check_values: Callable[..., None] | None = None
) -> Callable[[Callable[..., Plan]], Callable[..., list[Tensor]]]:
    """Makes a plan a private operator, which takes its arguments by position and returns a list.

    The verbose log calls it `reported_as`, or else by its first argument. `check_values` sees the
    real arguments of every call that the plan accepts.
    """

    def register(plan: Callable[..., Plan]) -> Callable[..., list[Tensor]]:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        operator = getattr(torch.ops.onednn_ops, name).default
        names = [argument.name for argument in operator._schema.arguments]
        types = [str(argument.type) for argument in operator._schema.arguments]
        places = [place for place, kind in enumerate(types) if "Tensor" in kind]
        floats = [place for place, kind in enumerate(types) if kind == "float"]
        returns = bool(operator._schema.returns)

        def check_tensors(args: Sequence[Any]) -> None:
            pairs = zip(names, args, strict=True)
            check_placement(**{name: arg for name, arg in pairs if isinstance(arg, Tensor)})

        def check_new(args: Sequence[Any]) -> None:
            check_tensors(args)
            for place in places:
                if args[place] is not None:
                    limits.check_size(names[place], args[place])

        def find(args: Sequence[Any]) -> Runnable:
            return _backends.find(reported_as or args[0], plan, args, names, places, check_new)

        def run(args: Sequence[Any], program: Runnable, tensors: list[Tensor]) -> list[Tensor]:
            if check_values:
                check_values(*args)
            return program(tensors)

        def real(*args: Any) -> list[Tensor] | None:
            hashable = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
            for place in floats:
                if abs(args[place]) == _INFINITY_IN_GRAPHS:
                    hashable[place] = math.copysign(math.inf, args[place])
            # Not under `plan`: what `call` finds there, it runs without the dispatcher.
            others, tensors = _backends.split(real, hashable, places)
            program = _backends.recall(others, tensors)
            if program is None:
                check_tensors(args)  # a sparse tensor has no strides to look up
                program = find(hashable)
                _backends.remember(others, tensors, program)
            results = run(hashable, program, tensors)
            if results and needs_autograd(*tensors):  # which our own Functions never let it see
                return list(_NoGradient.apply(name, results, *tensors))
            return results if returns else None

        def dispatch(args: Sequence[Any]) -> list[Tensor]:
            finite = list(args)
            for place in floats:
                if abs(args[place]) == math.inf:
                    finite[place] = math.copysign(_INFINITY_IN_GRAPHS, args[place])
            return operator(*finite)

        def call(*args: Any) -> list[Tensor]:
            # Dynamo gets here when it traces a backward pass.
            if torch.compiler.is_dynamo_compiling() or is_observed():
                return dispatch(args)
            others, tensors = _backends.split(plan, args, places)
            program = _backends.recall(others, tensors)
            if program is None:
                if not _dispatch_is_plain(args, places):
                    return dispatch(args)
                program = find(args)
                _backends.remember(others, tensors, program)
            results = run(args, program, tensors)
            if (calls := recorded_calls.get()) is not None:
                calls.append((program, tensors, results))
            return results

        def fake(*args: Any) -> Any:
            tag_compile_cache()
            check_tensors(args)
            results = next(plan(*args))
            return results if returns else None

        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"onednn_ops::{name}", fake, lib=_LIBRARY)
        return call

    return register


def autocast(*tensors: Operand | None) -> tuple[Any, ...]:
    """Casts as autocast casts a matrix product's operands. The first names the device.

    QTensors, fp8 and float64 stay as they are.
    """
    if not torch._C._is_any_autocast_enabled():
        return tensors
    device = tensors[0].device.type  # type: ignore[union-attr]
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS[:3] else t for t in tensors
    )


def needs_autograd(*arguments: Any) -> bool:
    # A Function refuses forward-mode tangents, which a native operator would drop in silence.
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def save_for_backward(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.saved_types = _types_of(tensors)


def _types_of(tensors: Sequence[Tensor | None]) -> list[tuple[torch.Size, torch.dtype] | None]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """A hook, or a write to `.data`, can change them, and the kernels trust their sizes."""
    tensors = ctx.saved_tensors
    if (types := _types_of(tensors)) != ctx.saved_types:
        before, now = next(pair for pair in zip(ctx.saved_types, types, strict=True) if ne(*pair))
        raise RuntimeError(
            f"onednn_ops saved a tensor of {before} for its backward pass, but autograd handed "
            f"back one of {now}: a saved-tensor hook or a write to `.data` has changed it"
        )
    return tensors


def backward_owns(ctx: Any, saved: Tensor) -> bool:
    """Whether the running backward pass is the last to read `saved`, which it saved last.

    If so, it counts as overwritten, so that a pass that fails midway cannot be run again on it.
    """
    if (
        torch.compiler.is_compiling()
        or type(saved) is not Tensor
        or torch._C._autograd._get_current_graph_task_keep_graph()
        # A hook may have kept it.
        or getattr(ctx._raw_saved_tensors[-1], "unpack_hook", True) is not None
    ):
        return False
    torch.autograd.graph.increment_version(saved)
    return True


def input_to_save(x: Tensor, weight_learns: bool, algorithm: str) -> Tensor:
    """Beside a frozen weight and no activation, no derivative of a product reads x's values."""
    if weight_learns or algorithm or not x.is_contiguous():  # its gradient takes its layout
        return x
    return x.new_empty(()).expand(x.shape)


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("onednn_ops has no second derivative of its matrix products")


def in_their_places(gradients: Iterable[Tensor], wanted: Iterable[bool]) -> _Gradients:
    """A backward operator returns only the wanted gradients. Autograd takes None for the rest."""
    given = iter(gradients)
    return tuple([next(given) if needed else None for needed in wanted])


def first_order(backward: Callable[..., _Gradients]) -> Callable[..., _Gradients]:
    """Makes differentiating a backward pass raise. The Function saves each input that matters.

    torch's once_differentiable looks only at the incoming gradient. Where that is a constant, as
    in a gradient penalty, it lets the terms that come through the saved tensors vanish.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, grad: Tensor) -> _Gradients:
        saved = saved_tensors(ctx)  # checkpointing lets them be unpacked only once
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(grad).tangent is not None:
            raise NotImplementedError("onednn_ops has no forward-mode derivative of its gradients")
        if not torch.is_grad_enabled():
            return backward(ctx, grad, *saved)
        with torch.no_grad():
            gradients = backward(ctx, grad, *saved)
        return tuple(
            None if gradient is None else _NoSecondDerivative.apply(gradient, grad, *saved)
            for gradient in gradients
        )

    return guarded
