"""An XMX engine's kernel variants, as its library lists them."""

import ctypes
import functools
from itertools import count, takewhile
from typing import NamedTuple

import torch

from ..._runtime import abi, library
from . import intel, runtime


class Variant(NamedTuple):
    family: str
    shape: str
    dtype: torch.dtype  # what dpas multiplies
    a_dense_k: bool
    b_dense_k: bool


@functools.cache
def variants(engine: str) -> list[Variant]:
    """In the order of their bits."""
    function = library.load(runtime.name_of(engine)).functions["onednn_ops_variant"]
    function.restype = ctypes.POINTER(abi.Variant)
    shapes = {code: name for name, code in abi.SHAPES.items()}
    types = {code: dtype for dtype, code in abi.TYPES.items()}
    return [
        Variant(
            abi.FAMILIES[v.family], shapes[v.shape], types[v.type], v.a_dense_k > 0, v.b_dense_k > 0
        )
        for v in (pointer.contents for pointer in takewhile(bool, map(function, count())))
    ]


def refused(engine: str, device: torch.device) -> int:
    """The bits of those that the device cannot run."""
    families = intel.refused_families(intel.card_of(device))
    return sum(1 << bit for bit, v in enumerate(variants(engine)) if v.family in families)
