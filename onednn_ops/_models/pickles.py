"""Lets pickled modules load whose files name a Python module that has since moved."""

import sys

from .._core import eltwise, gate
from . import swap

_MOVED = {"onednn_ops._eltwise": eltwise, "onednn_ops._gate": gate, "onednn_ops._swap": swap}
sys.modules.update(_MOVED)
