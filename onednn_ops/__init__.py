"""oneDNN's operators for PyTorch, from C++ and SYCL kernels of our own."""

from . import nn
from ._core.eltwise import Eltwise
from ._core.gate import Gate
from ._core.lora import Lora
from ._core.qtensor import QTensor
from ._models import pickles as _pickles  # noqa: F401
from ._models.checkpoints import load, save
from ._models.offloading import offload
from ._models.optimize import dequantize, optimize
from ._ops.dense.api import gemm, inner_product, linear
from ._ops.dense.inner_product_backward import (
    inner_product_backward_data,
    inner_product_backward_weights,
)
from ._ops.grouped.api import grouped_gemm, grouped_mm
from ._ops.moe.api import moe
from ._ops.prelu.api import prelu, prelu_backward
from ._ops.quantize.api import quantize
from ._ops.route.api import route

__all__ = [
    "Eltwise",
    "Gate",
    "Lora",
    "QTensor",
    "dequantize",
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
    "offload",
    "optimize",
    "prelu",
    "prelu_backward",
    "quantize",
    "route",
    "save",
]
__version__ = "0.2.0"
