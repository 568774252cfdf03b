"""oneDNN's operators for PyTorch, from C++ and SYCL kernels of our own."""

from . import nn
from ._eltwise import Eltwise
from ._gate import Gate
from ._ops.grouped_gemm import grouped_gemm
from ._ops.grouped_mm import grouped_mm
from ._ops.moe import moe
from ._ops.prelu import prelu, prelu_backward

__all__ = ["Eltwise", "Gate", "grouped_gemm", "grouped_mm", "moe", "nn", "prelu", "prelu_backward"]
__version__ = "0.1.0"
