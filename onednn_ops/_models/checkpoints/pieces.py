"""Joins a file's matrices, one for each expert and projection, into one parameter.

Only one expert is in memory at a time, beside the result.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import ALL, spread
from ..._core.qtensor import QTensor, flatten, unflatten
from ..._runtime.problems import Operand
from .files import Tensors
from .places import Piece

Read = Callable[[str], Any]  # from a stem to its tensor or QTensor


def _in_order(
    tensors: Tensors, pieces: list[Piece], experts: int, suffix: str
) -> list[list[Piece]]:
    """Each expert's parts."""
    present = {(piece.expert, piece.part): piece for piece in pieces}
    examples, parts = {piece.part: piece.stem for piece in pieces}, range(pieces[0].parts)
    for expert in range(experts):
        for part in (part for part in parts if (expert, part) not in present):
            if part not in examples:
                raise tensors.error(f"the projection that goes with {pieces[0].stem} is missing")
            stem = re.sub(r"(.*\.)\d+\.", rf"\g<1>{expert}.", examples[part], count=1)
            raise tensors.missing(stem + suffix)
    for piece in pieces:
        if piece.expert not in range(experts):
            name = piece.stem + suffix
            raise tensors.error(f"{name} is beyond the model's {experts} experts", name)
    return [[present[expert, part] for part in parts] for expert in range(experts)]


def _with_rows_in_blocks_of(rows: int, matrix: QTensor) -> QTensor:
    """`rows` divides the present block's. Only a scale has blocks of several rows."""
    block, scale = matrix.block, matrix.scale
    if rows == block[0] or scale is None:
        return matrix
    by_row = spread(scale, (block[0], 1), matrix.shape).expand(matrix.shape[0], -1)
    return QTensor(matrix.data, by_row[::rows], format=matrix.format, block=(rows, block[1]))


def _concatenated(parts: list[Any]) -> Operand:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    # No block may lie across gate and up.
    rows, side = parts[0].shape[0], parts[0].block[0]
    side = rows if side == ALL else math.gcd(rows, side)
    *tensors, layouts = zip(
        *(flatten(_with_rows_in_blocks_of(side, p)) for p in parts), strict=True
    )
    return unflatten(
        *[None if each[0] is None else torch.cat(each) for each in tensors], layouts[0]
    )


def _stacked(matrices: Iterable[Operand], count: int) -> Operand:
    stacks: list[Any] = []
    for index, matrix in enumerate(matrices):
        *sources, layout = flatten(matrix)
        stacks = stacks or [None if t is None else t.new_empty(count, *t.shape) for t in sources]
        for stack, source in zip(stacks, sources, strict=True):
            if stack is not None:
                stack[index] = source
    return unflatten(*stacks, layout)


def join(
    tensors: Tensors,
    pieces: list[Piece],
    shape: torch.Size,
    read: Read,
    suffix: str = "",
    finish: Callable[[Any], Operand] = lambda matrix: matrix,
) -> Any:
    """`finish` sees each expert's whole matrix. `suffix` makes a tensor's name of a stem."""
    kinds: set[Any] = set()

    def checked(piece: Piece, wanted: Any) -> Any:
        matrix, name = read(piece.stem), piece.stem + suffix
        if matrix.shape != wanted:
            raise tensors.misshapen(name, matrix.shape, wanted)
        *parts, layout = flatten(matrix)
        kinds.add((layout, *[getattr(part, "dtype", None) for part in parts]))
        if len(kinds) > 1:
            raise tensors.error(f"{piece.stem} differs in type from the other experts", name)
        return matrix

    def experts() -> Iterator[Operand]:
        for parts in _in_order(tensors, pieces, shape[0], suffix):
            wanted = shape[1] // len(parts), *shape[2:]
            yield finish(_concatenated([checked(piece, wanted) for piece in parts]))

    return (
        finish(checked(pieces[0], shape))
        if pieces[0].expert is None
        else _stacked(experts(), shape[0])
    )
