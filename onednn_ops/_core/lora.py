"""A low-rank adapter on a stack of weights."""

from typing import Any, NamedTuple

from torch import Tensor

from . import checks


class Lora(NamedTuple):
    """Expert e's weight `[N,K]` acts as `weight[e] + scale * b[e] @ a[e]`.

    a is `[E,r,K]` and b is `[E,N,r]`, with any strides. They may be float32 beside 16-bit data.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


Lora.__module__ = "onednn_ops"  # the name in pickles


def as_arguments(name: str, lora: Any) -> tuple[Tensor | None, Tensor | None, float]:
    """As the public operator's schema has them."""
    if lora is None:
        return None, None, 1.0
    if not isinstance(lora, Lora):
        raise TypeError(f"{name} must be a Lora or None; got {type(lora).__name__}")
    checks.check_python_types({f"{name}_a": lora.a, f"{name}_b": lora.b}, {}, None)
    if not isinstance(lora.scale, (int, float)):
        raise TypeError(f"{name}_scale must be a number; got {type(lora.scale).__name__}")
    return lora.a, lora.b, float(lora.scale)
