"""oneDNN's operators for PyTorch, from C++ and SYCL kernels of our own."""

from . import nn
from ._eltwise import Eltwise
from ._gate import Gate
from ._ops.grouped_gemm import grouped_gemm
from ._ops.grouped_mm import grouped_mm
from ._ops.moe import moe
from ._ops.quantize import quantize
from ._qtensor import QTensor

__all__ = ["Eltwise", "Gate", "QTensor", "grouped_gemm", "grouped_mm", "moe", "nn", "quantize"]
__version__ = "0.1.0"
