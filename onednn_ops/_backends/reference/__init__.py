"""The `reference` backend: plain PyTorch, which is also the specification.

It reads the offsets on the host, so on a GPU it syncs.
"""

from . import gemm, moe, prelu, quantize, route
from .base import solve

__all__ = ["gemm", "moe", "prelu", "quantize", "route", "solve"]
