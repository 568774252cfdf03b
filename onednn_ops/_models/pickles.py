"""Lets pickled modules load whose files name a Python module that has since moved."""

import sys
from types import ModuleType
from typing import Any

from .._core import eltwise, gate
from ..nn._stored_weight import PickledAsModule
from . import swap, transformers_experts

_packed: Any = ModuleType("onednn_ops.nn._packed")
_packed.PackedWeight = PickledAsModule
_MOVED = {
    "onednn_ops.nn._packed": _packed,
    "onednn_ops.integrations._transformers_experts": transformers_experts,
    "onednn_ops._eltwise": eltwise,
    "onednn_ops._gate": gate,
    "onednn_ops._swap": swap,
}
sys.modules.update(_MOVED)
