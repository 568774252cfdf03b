"""Sees a tensor of any rank as a matrix, or a stack of them, by merging its dimensions.

A *part* lists the dimensions that become one, outermost first. None of them has size 1.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod

from torch import Tensor

from ..._runtime.problems import Copy, Steps

Part = Sequence[int]


def in_memory_order(tensor: Tensor, dims: Iterable[int] | None = None) -> list[int]:
    shape, strides = tensor.shape, tensor.stride()
    dims = range(len(shape)) if dims is None else dims
    return sorted((dim for dim in dims if shape[dim] != 1), key=lambda dim: -strides[dim])


def size_of(tensor: Tensor, *parts: Part) -> int:
    shape = tensor.shape
    return prod(shape[dim] for part in parts for dim in part)


def merges(tensor: Tensor, *parts: Part) -> bool:
    """Whether `merged` can be a view."""
    shape, strides = tensor.shape, tensor.stride()
    return size_of(tensor, *parts) == 0 or all(
        strides[outer] == shape[inner] * strides[inner]
        for part in parts
        for outer, inner in pairwise(part)
    )


def merged(tensor: Tensor, *parts: Part) -> Tensor:
    *groups, rows, cols = (size_of(tensor, part) for part in parts)
    *group_strides, row_stride, col_stride = (tensor.stride(p[-1]) if p else 0 for p in parts)
    # Engines tell a matrix's layout from its strides, so a lone row or column needs likely ones.
    if cols == 1:
        col_stride = 1 if rows == 1 else rows * row_stride
    if rows == 1:
        row_stride = cols * col_stride
    return tensor.as_strided((*groups, rows, cols), (*group_strides, row_stride, col_stride))


def with_dense_rows(result: Tensor) -> Tensor:
    """Rows of one element are dense whatever their stride, but a kernel expects it to be 1."""
    return result.as_strided(result.shape, (*result.stride()[:-1], 1))


def stored_parts(tensor: Tensor, *parts: Part) -> list[Part]:
    """Leaves out those along which the tensor is only repeated."""
    return [part for part in parts if any(tensor.stride(dim) for dim in part)]


def workspace_for(tensor: Tensor, *parts: Part) -> Copy:
    """The copy to new memory in which the parts lie one within the other."""
    sizes, strides, elements = [1] * tensor.dim(), [0] * tensor.dim(), 1
    for dim in reversed([dim for part in stored_parts(tensor, *parts) for dim in part]):
        sizes[dim], strides[dim] = tensor.shape[dim], elements
        elements *= sizes[dim]
    workspace = tensor.new_empty(elements).as_strided(sizes, strides)
    return Copy(workspace, tensor.as_strided(sizes, tensor.stride()))


def merged_input(tensor: Tensor, *parts: Part) -> Steps:
    """`merged`, after a copy if it needs one."""
    if not merges(tensor, *parts):
        # A copy that does not also transpose is several times as fast.
        strides = tensor.stride()
        matrix = sorted(parts[-2:], key=lambda part: -min((strides[d] for d in part), default=0))
        copy = workspace_for(tensor, *parts[:-2], *matrix)
        yield copy
        tensor = copy.out.expand(tensor.shape)
    return merged(tensor, *parts)
