"""Finds the modules whose parent reads their weight itself, from the bytecode of its class.

A packed weight would be dequantized at each such read, or reach a kernel that wants its address.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch.nn import Module

_KNOWN_WHEN_PACKED = ("dtype", "device", "shape")


def _children_read_in(code: CodeType) -> Iterator[str]:
    """Each x in `.x.weight`, unless a packed weight would do there."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for child, attribute, then in zip(names, names[1:], names[2:], strict=False):
        if attribute == "weight" and then not in _KNOWN_WHEN_PACKED:
            yield child
    for constant in code.co_consts:  # comprehensions, lambdas and inner functions
        if isinstance(constant, CodeType):
            yield from _children_read_in(constant)


@functools.cache
def _children_read_by(parent: type) -> frozenset[str]:
    found = {child for base in parent.__bases__ for child in _children_read_by(base)}
    for name, member in vars(parent).items():
        function = member.fget if isinstance(member, property) else member
        method = inspect.unwrap(function) if inspect.isfunction(function) else None
        if inspect.isfunction(method) and "init" not in name and "reset" not in name:
            found.update(_children_read_in(method.__code__))
    return frozenset(found)


def weight_readers(model: Module) -> dict[Module, str]:
    """For each such module, the name of its parent's class."""
    parents: dict[Module, type] = {parent: type(parent) for parent in model.modules()}
    return {
        child: kind.__name__
        for parent, kind in parents.items()
        for name, child in parent.named_children()
        if name in _children_read_by(kind) and name != "base_layer"  # PEFT reads it only to merge
    }
