"""Modules over the operators."""

from ._grouped_linear import GroupedLinear
from ._inner_product import InnerProduct
from ._linear import Linear

__all__ = ["GroupedLinear", "InnerProduct", "Linear"]
