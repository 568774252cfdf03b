"""Registers the public operators.

They are composite: each checks its arguments, applies autocast, and calls private operators
(native.py), through autograd if a gradient is needed. So real and fake tensors share the checks.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .._core.checks import FLOATS
from .._core.qtensor import PARTS, QTensor, flatten, schema, unflatten
from .._core.torch_private import is_jit_tracing, may_autocast
from .._runtime.problems import Operand

LIBRARY = torch.library.Library("onednn_ops", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., Any])
WIDTH = len(PARTS) + 1  # a flattened operand's tensors, and its layout


def define(schema: str) -> tuple[str, Any]:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return name, getattr(torch.ops.onednn_ops, name).default


def _is_traced(args: Sequence[Any]) -> bool:
    """Otherwise the dispatcher would only call our function, at a cost that decoding notices."""
    return torch.compiler.is_compiling() or has_torch_function(args) or is_jit_tracing()


def composite(schema: str) -> Callable[[_Function], _Function]:
    """The result also takes the schema's keywords by position, which is quicker."""

    def register(function: _Function) -> _Function:
        name, operator = define(schema)
        LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        arguments = torch.parse_schema(schema).arguments
        keywords = tuple(each.name for each in arguments if each.kwarg_only)
        first_keyword = len(arguments) - len(keywords)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not _is_traced(args):
                return function(*args, **kwargs)
            # torch 2.8 traces zip(strict=False) as if it were strict.
            named = {keywords[i]: value for i, value in enumerate(args[first_keyword:])}
            return operator(*args[:first_keyword], **named, **kwargs)

        return cast(_Function, call)

    return register


def composite_of_parts(
    name: str, operands: Sequence[str], rest: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """`composite`, for a function that begins with operands. `rest` is the rest of its schema.

    Traced graphs call this where an operand is a QTensor. Saved programs name it, so it is fixed.
    """
    count, parts = len(operands), ", ".join(map(schema, operands))

    @composite(f"_{name}_of_parts({parts}, {rest}")
    def operator(*args: Any) -> Any:
        whole = [unflatten(*args[i * WIDTH : (i + 1) * WIDTH]) for i in range(count)]
        return function(*whole, *args[count * WIDTH :])

    def call(*args: Any) -> Any:
        if not _is_traced(args):
            return function(*args)
        return operator(*[part for each in args[:count] for part in flatten(each)], *args[count:])

    return call


def keyword_schema(*names: str) -> str:
    """QTensor's own arguments, as keywords that begin with each operand's name."""
    return ", ".join(
        f"Tensor? {name}_scale=None, Tensor? {name}_zero_point=None, str? {name}_format=None, "
        f"int[]? {name}_block=None, Tensor? {name}_tensor_scale=None, SymInt[]? {name}_shape=None"
        for name in names
    )


def from_keywords(name: str, data: Tensor, keywords: dict[str, Any]) -> Operand:
    """Takes one operand's share of `keyword_schema` out of `keywords`."""
    own = {
        key.removeprefix(f"{name}_"): keywords.pop(key)
        for key in (f"{name}_{part}" for part in (*PARTS[1:], "format", "block", "shape"))
        if key in keywords
    }
    return QTensor(data, **own) if any(value is not None for value in own.values()) else data


def autocast(*tensors: Operand | None) -> tuple[Any, ...]:
    """Casts as autocast casts a matrix product's operands. The first names the device.

    QTensors, fp8 and float64 stay as they are.
    """
    if not may_autocast():
        return tensors
    device = tensors[0].device.type  # type: ignore[union-attr]
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS[:3] else t for t in tensors
    )
