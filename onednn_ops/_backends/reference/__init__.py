"""The `reference` backend: plain PyTorch, which is also the specification.

It reads the offsets on the host, so on a GPU it syncs.
"""

from . import moe, prelu, product, quantize
from .base import solve

__all__ = ["moe", "prelu", "product", "quantize", "solve"]
