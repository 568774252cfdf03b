"""oneDNN's operators for PyTorch, from C++ and SYCL kernels of our own."""

from . import nn
from ._checkpoints import load, save
from ._eltwise import Eltwise
from ._gate import Gate
from ._ops.dense import gemm, inner_product, linear
from ._ops.grouped_gemm import grouped_gemm
from ._ops.grouped_mm import grouped_mm
from ._ops.inner_product_backward import inner_product_backward_data, inner_product_backward_weights
from ._ops.moe import moe
from ._ops.prelu import prelu, prelu_backward
from ._ops.quantize import quantize
from ._optimize import optimize
from ._qtensor import QTensor

__all__ = [
    "Eltwise",
    "Gate",
    "QTensor",
    "gemm",
    "grouped_gemm",
    "grouped_mm",
    "inner_product",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "linear",
    "load",
    "moe",
    "nn",
    "optimize",
    "prelu",
    "prelu_backward",
    "quantize",
    "save",
]
__version__ = "0.1.0"
