"""Flattens the `[rows,C,*S]` operands of a low-precision inner product into matrices."""

import torch
from torch import Tensor

from ..._core.formats import ALL, E2M1, E4M3, Block, spread, unpack_nibbles, widen_e2m1, widen_e8m0
from ..._core.qtensor import QTensor, element_type, flatten, layout_of, unflatten_qtensor
from ..._runtime.problems import Operand, with_data
from ..operands import data_of


def _is_per_row(values: Tensor | None, rank: int) -> bool:
    return values is None or all(size == 1 for size in values.shape[1 - rank :])


def _flat_blocks(
    values: Tensor | None, block: Block, shape: torch.Size
) -> tuple[Tensor | None, int]:
    """The values for a matrix, and how many columns share each."""
    if values is None:
        return None, ALL
    values = values[(None,) * (len(shape) - values.dim())]
    if _is_per_row(values, len(shape)):
        return values.flatten(1), ALL
    if values.shape[-1] == 1:
        width = max(int(shape[-1]), 1)
    else:  # a short block in the middle of a row would shift all those after it
        width = 1 if shape[-1] % block[1] else block[1]
    values = spread(values, (block[0], block[1] if width == 1 else 1), shape)
    return values.expand(-1, *shape[1:-1], shape[-1] // width).flatten(1), width


def _flattened(operand: Operand) -> Operand:
    if not isinstance(operand, QTensor):
        return operand.flatten(1)
    data, scale, zero_point, tensor_scale, _ = flatten(operand)
    layout, shape = layout_of(operand), operand.shape
    if layout.packed_dim == -2 or layout.padding:  # the nibbles do not follow one another
        data = unpack_nibbles(data, layout.packed_dim, shape[layout.packed_dim])
        data = widen_e2m1(data).to(E4M3) if element_type(operand) == E2M1 else data
        layout = layout._replace(format=0, packed_dim=0, padding=0)
    if tensor_scale is not None and tensor_scale.numel() != 1:  # a matrix has only one
        if scale is not None:
            tensor_scale = tensor_scale * (
                widen_e8m0(scale) if layout.e8m0_scale else scale.float()
            )
        scale, tensor_scale, layout = tensor_scale, None, layout._replace(e8m0_scale=0)
    scale, scale_cols = _flat_blocks(scale, layout.scale_block, shape)
    zero_point, zero_point_cols = _flat_blocks(zero_point, layout.zero_point_block, shape)
    tensor_scale, _ = _flat_blocks(tensor_scale, (ALL, ALL), shape)
    layout = layout._replace(
        scale_rows=1, scale_cols=scale_cols, zero_point_rows=1, zero_point_cols=zero_point_cols
    )
    return unflatten_qtensor(data.flatten(1), scale, zero_point, tensor_scale, layout)


def _may_be_reordered(operand: Operand) -> bool:
    if not isinstance(operand, QTensor):
        return True
    rank, parts = len(operand.shape), flatten(operand)[1:-1]
    return not layout_of(operand).packed_dim and all(_is_per_row(part, rank) for part in parts)


def as_matrices(x: Operand, weight: Operand) -> tuple[Operand, Operand]:
    """A weight that is contiguous or channels-last is read in place."""
    if data_of(weight).stride(1) == 1 and _may_be_reordered(x) and _may_be_reordered(weight):
        x, weight = (with_data(each, data_of(each).movedim(1, -1)) for each in (x, weight))
    return _flattened(x), _flattened(weight)
