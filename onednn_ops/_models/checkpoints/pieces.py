"""Joins a publisher's quantized matrices, one for each expert and projection, into one weight."""

import math
import re
from typing import Any, NamedTuple

import torch

from ..._core.formats import ALL, spread
from ..._core.qtensor import QTensor, flatten, unflatten_qtensor
from .files import Tensors
from .schemes import Scheme


class Piece(NamedTuple):
    """A quantized matrix of the file, and its place in a parameter of the model."""

    stem: str
    expert: int | None = None  # None where it is the whole parameter
    part: int = 0  # gate and up are two parts of an expert's rows
    parts: int = 1


def _with_rows_in_blocks_of(rows: int, matrix: QTensor) -> QTensor:
    """`rows` divides the present block's. Only a scale has blocks of several rows."""
    block, scale = matrix.block, matrix.scale
    if rows == block[0] or scale is None:
        return matrix
    by_row = spread(scale, (block[0], 1), matrix.shape).expand(matrix.shape[0], -1)
    return QTensor(matrix.data, by_row[::rows], format=matrix.format, block=(rows, block[1]))


def _stack(tensors: Tensors, scheme: Scheme, pieces: list[Piece], shape: torch.Size) -> QTensor:
    """Joins the experts' matrices, of which only one is in memory at a time."""
    experts, parts = shape[0], pieces[0].parts
    rows, stacked = shape[1] // parts, list[Any]()
    for piece in pieces:
        matrix, first = scheme.read(tensors, piece.stem), piece.stem + scheme.suffixes[0]
        if matrix.shape != (rows, shape[2]):
            raise tensors.misshapen(first, matrix.shape, (rows, shape[2]))
        if piece.expert not in range(experts):
            raise tensors.error(f"{first} is beyond the model's {experts} experts", first)
        if parts > 1:  # no block may lie across gate and up
            side = rows if matrix.block[0] == ALL else matrix.block[0]
            matrix = _with_rows_in_blocks_of(math.gcd(rows, side), matrix)
        *sources, layout = flatten(matrix)
        stacked = stacked or [
            None if t is None else t.new_empty(experts, parts, *t.shape) for t in sources
        ]
        for whole, source in zip(stacked, sources, strict=True):
            if whole is not None and whole.dtype != source.dtype:
                raise tensors.error(f"{piece.stem}'s scales differ in type from the others'", first)
            if whole is not None:
                whole[piece.expert, piece.part] = source
    return unflatten_qtensor(*[None if t is None else t.flatten(1, 2) for t in stacked], layout)


def _check_complete(tensors: Tensors, scheme: Scheme, pieces: list[Piece], experts: int) -> None:
    present = {(piece.expert, piece.part) for piece in pieces}
    examples = {piece.part: piece.stem for piece in pieces}
    for expert in range(experts):
        for part in range(pieces[0].parts):
            if (expert, part) in present:
                continue
            if part not in examples:
                raise tensors.error(f"the projection that goes with {pieces[0].stem} is missing")
            stem = re.sub(r"(.*\.)\d+\.", rf"\g<1>{expert}.", examples[part], count=1)
            raise tensors.missing(stem + scheme.suffixes[0])


def read_packed(
    tensors: Tensors, scheme: Scheme, pieces: list[Piece], shape: torch.Size
) -> QTensor:
    if pieces[0].expert is not None:
        _check_complete(tensors, scheme, pieces, shape[0])
        return _stack(tensors, scheme, pieces, shape)
    matrix = scheme.read(tensors, pieces[0].stem)
    if matrix.shape != shape:
        raise tensors.misshapen(pieces[0].stem + scheme.suffixes[0], matrix.shape, shape)
    return matrix
