"""The fused modules of `intel_extension_for_pytorch.llm.modules`, under their names.

It does not need IPEX: `from onednn_ops.integrations.ipex import LinearSilu` replaces that import.
"""

from ._ipex_linear import (
    Linear2SiluMul,
    LinearAdd,
    LinearAddAdd,
    LinearGelu,
    LinearMul,
    LinearNewGelu,
    LinearRelu,
    LinearSilu,
    LinearSiluMul,
)
from ._ipex_moe import GatedMLPMOE

__all__ = [
    "GatedMLPMOE",
    "Linear2SiluMul",
    "LinearAdd",
    "LinearAddAdd",
    "LinearGelu",
    "LinearMul",
    "LinearNewGelu",
    "LinearRelu",
    "LinearSilu",
    "LinearSiluMul",
]
