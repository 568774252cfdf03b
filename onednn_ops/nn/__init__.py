"""Modules over the operators."""

from ._experts import Experts
from ._grouped_linear import GroupedLinear
from ._inner_product import InnerProduct
from ._linear import Linear
from ._moe import MoE
from ._prelu import PReLU
from ._quantized import QuantizedExperts, QuantizedGroupedLinear, QuantizedLinear
from ._router import Routing

__all__ = [
    "Experts",
    "GroupedLinear",
    "InnerProduct",
    "Linear",
    "MoE",
    "PReLU",
    "QuantizedExperts",
    "QuantizedGroupedLinear",
    "QuantizedLinear",
    "Routing",
]
