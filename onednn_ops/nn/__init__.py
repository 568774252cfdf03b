"""Modules over the operators."""

from ._grouped_linear import GroupedLinear
from ._prelu import PReLU

__all__ = ["GroupedLinear", "PReLU"]
