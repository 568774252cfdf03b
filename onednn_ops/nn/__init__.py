"""Modules over the operators."""

from ._experts import Experts
from ._grouped_linear import GroupedLinear
from ._moe import MoE
from ._router import Routing

__all__ = ["Experts", "GroupedLinear", "MoE", "Routing"]
