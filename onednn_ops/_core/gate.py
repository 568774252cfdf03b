"""How a gated expert makes one value of two."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .eltwise import FLOAT32_MAX

LAYOUTS = ("none", "halves", "interleaved")  # in the order of the C ABI


class Gating(NamedTuple):
    """A gate with its defaults filled in."""

    layout: str = "none"
    limit: float = math.inf
    linear_offset: float = 0.0


NO_GATE = Gating()


def resolve(layout: str, limit: float | None, linear_offset: float) -> Gating:
    if layout not in LAYOUTS:
        raise ValueError(f"gate must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    if layout == "none" and (limit is not None or linear_offset):
        raise ValueError("limit and linear_offset belong to a gate, but gate is 'none'")
    if limit is not None and not limit > 0:
        raise ValueError(f"Gate's limit must be above 0, or None; got {limit}")
    if not abs(linear_offset) <= FLOAT32_MAX:
        raise ValueError(f"Gate's linear_offset must be finite in float32; got {linear_offset}")
    return Gating(layout, math.inf if limit is None else float(limit), float(linear_offset))


@dataclass(frozen=True)
class Gate:
    """An expert's hidden value is `activation(g) * (u + linear_offset)`.

    g and u are the two halves of the first product's result, or with `interleaved` its even and
    odd columns. `limit` clamps g from above, and u on both sides.
    """

    interleaved: bool = False
    limit: float | None = None
    linear_offset: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"Gate's interleaved must be True or False; got {self.interleaved!r}")
        if not (self.limit is None or isinstance(self.limit, (int, float))):
            raise TypeError(f"Gate's limit must be a number or None; got {self.limit!r}")
        if not isinstance(self.linear_offset, (int, float)):
            raise TypeError(f"Gate's linear_offset must be a number; got {self.linear_offset!r}")
        resolve(*as_arguments(self))


Gate.__module__ = "onednn_ops"  # the name in pickles


def as_arguments(gate: Gate | None) -> tuple[str, float | None, float]:
    """The `gate`, `limit` and `linear_offset` of the public operator's schema."""
    if gate is None:
        return "none", None, 0.0
    if not isinstance(gate, Gate):
        raise TypeError(f"gate must be a Gate, or None for ungated experts; got {gate!r}")
    return "interleaved" if gate.interleaved else "halves", gate.limit, gate.linear_offset
