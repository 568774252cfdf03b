"""Joins a file's matrices, one for each expert and projection, into one parameter.

Only one expert is in memory at a time, beside the result.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import ALL
from ..._core.qtensor import QTensor, flatten
from ...nn._factored import Factored
from . import forms
from .files import Tensors
from .forms import Matrix
from .places import Piece


def _in_order(
    tensors: Tensors, pieces: list[Piece], experts: int, name_of: Callable[[str], str]
) -> list[list[Piece]]:
    """Each expert's parts."""
    present = {(piece.expert, piece.part): piece for piece in pieces}
    examples, parts = {piece.part: piece.stem for piece in pieces}, range(pieces[0].parts)
    for expert in range(experts):
        for part in (part for part in parts if (expert, part) not in present):
            if part not in examples:
                raise tensors.error(f"the projection that goes with {pieces[0].stem} is missing")
            stem = re.sub(r"(.*\.)\d+\.", rf"\g<1>{expert}.", examples[part], count=1)
            raise tensors.missing(name_of(stem))
    for piece in pieces:
        if piece.expert not in range(experts):
            name = name_of(piece.stem)
            raise tensors.error(f"{name} is beyond the model's {experts} experts", name)
    return [[present[expert, part] for part in parts] for expert in range(experts)]


def _concatenated(parts: list[Any], dtype: torch.dtype) -> Matrix:
    """An expert's gate and up."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) == 2:
        parts = forms.in_one_form(parts[0], parts[1], dtype)
    else:
        parts = [forms.as_floats(part, dtype) for part in parts]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if isinstance(parts[0], QTensor) and parts[0].tensor_scale is not None:
        scales = [part.tensor_scale for part in parts]
        if not torch.equal(*scales):
            parts = [forms.with_factor_like(scales[0], part, None) for part in parts]
    # No block may lie across the two. Kernels apply one scale for each row to the sums.
    cores = [part.core if isinstance(part, Factored) else part for part in parts]
    rows, (side, cols) = cores[0].shape[0], cores[0].block
    side = math.gcd(rows, rows if side == ALL else side) if cols != ALL else 1
    *tensors, tensor_scales, layouts = zip(
        *(flatten(forms.in_blocks_of((side, cols), core)) for core in cores), strict=True
    )
    joined = [None if each[0] is None else torch.cat(each) for each in tensors]
    factors = [part.factor for part in parts if isinstance(part, Factored)]
    if factors and not factors[0].is_floating_point() and torch.equal(*factors):
        del factors[1]
    return forms.from_parts(
        *joined, tensor_scales[0], torch.cat(factors) if factors else None, layouts[0]
    )


def _room_for(count: int, matrix: Matrix) -> Matrix:
    """Zeros, since a change of form reads it all, and a factor's values are indices."""
    *parts, layout = forms.parts_of(matrix)
    return forms.from_parts(
        *[t if t is None else t.new_zeros(count, *t.shape) for t in parts], layout
    )


def _put(
    stack: Matrix | None, count: int, index: int, matrix: Matrix, dtype: torch.dtype
) -> Matrix:
    stack, matrix = forms.in_one_form(
        _room_for(count, matrix) if stack is None else stack, matrix, dtype
    )
    for whole, part in zip(forms.parts_of(stack)[:-1], forms.parts_of(matrix), strict=False):
        if whole is not None:
            whole[index] = part
    return stack


def join(
    tensors: Tensors,
    pieces: list[Piece],
    shape: torch.Size,
    read: Callable[[Piece], Any],
    dtype: torch.dtype,
    name_of: Callable[[str], str] = str,
    finish: Callable[[Any], Matrix] = lambda matrix: matrix,
) -> Any:
    """`finish` sees each expert's whole matrix. `name_of` makes a tensor's name of a stem.

    Matrices that no one format holds become floats of `dtype`.
    """

    def checked(piece: Piece, wanted: Any) -> Any:
        if (matrix := read(piece)).shape != wanted:
            raise tensors.misshapen(name_of(piece.stem), matrix.shape, wanted)
        return matrix

    def expert(parts: list[Piece]) -> Matrix:
        wanted = shape[1] // len(parts), *shape[2:]
        return finish(_concatenated([checked(piece, wanted) for piece in parts], dtype))

    if pieces[0].expert is None:
        return finish(checked(pieces[0], shape))
    stack = None
    for index, parts in enumerate(_in_order(tensors, pieces, shape[0], name_of)):
        stack = _put(stack, shape[0], index, expert(parts), dtype)
    return stack
