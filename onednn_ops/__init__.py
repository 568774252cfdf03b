"""oneDNN's operators for PyTorch, from C++ and SYCL kernels of our own."""

from . import nn
from ._eltwise import Eltwise
from ._ops.grouped_gemm import grouped_gemm
from ._ops.grouped_mm import grouped_mm

__all__ = ["Eltwise", "grouped_gemm", "grouped_mm", "nn"]
__version__ = "0.1.0"
