"""What a node of Dynamo's graph calls, and what is known of its value."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from .._backends import choice
from .._core import torch_private
from .._core.checks import floats_beside

_NAMESPACES = (torch, torch.nn.functional, operator)


def name_of(node: Node) -> str:
    """The name of a method or of torch's function, or an operator's `library::name`, or ""."""
    target = node.target
    if node.op == "call_method":
        return str(target)
    if hasattr(target, "overloadpacket") or hasattr(target, "overloads"):  # one of torch.ops
        return str(target).removesuffix(".default").replace(".", "::", 1)
    name = getattr(target, "__name__", "")
    public = "logsigmoid" if name == "log_sigmoid" else name
    # The user's own function may have any name.
    return name if any(getattr(space, public, None) is target for space in _NAMESPACES) else ""


def arguments_of(node: Node, *required: str, **optional: Any) -> dict[str, Any] | None:
    """The arguments by name, or None if the call does not fit this signature, as with `out=`."""
    names = [*required, *optional]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(names) or not set(required) <= given.keys() <= set(names):
        return None
    return optional | given


def value_of(node: Node) -> Tensor:
    return node.meta["example_value"]


def suit_our_kernels(*nodes: Any) -> bool:
    """Whether all are plain float tensors on one device, for which we have kernels of our own."""
    for node in nodes:
        value: Any = node.meta.get("example_value") if isinstance(node, Node) else None
        if not (
            type(value) in torch_private.TRACED_TENSORS
            and value.layout == torch.strided
            and not value.is_nested
            and value.dtype in floats_beside(torch.float32)
            and value.device == value_of(nodes[0]).device
            and not free_unbacked_symbols(value)  # our checks compare sizes
        ):
            return False
    device, settings = value_of(nodes[0]).device, choice.settings()
    if settings.backend != "auto":
        return device.type != "meta"
    native = device.type in ("cpu", "cuda", "xpu")
    return native and choice.backend_for(device, False, settings) != "reference"


def laid_out_alike(first: Node, second: Node) -> bool:
    a, b = value_of(first), value_of(second)
    return statically_known_true(sym_eq((*a.shape, *a.stride()), (*b.shape, *b.stride())))


def is_written(node: Node) -> bool:
    """Whether the graph writes to the tensor or to a view of it, at any point."""
    value = value_of(node)
    return value.is_inference() or torch_private.was_written(value)
