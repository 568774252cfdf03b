"""Modules over the operators."""

from ._grouped_linear import GroupedLinear

__all__ = ["GroupedLinear"]
