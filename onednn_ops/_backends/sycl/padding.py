"""Brings a float GEMM of odd sizes to an XMX engine, whose loads take only whole vectors."""

from torch import Tensor

from ..._runtime.problems import Copy, Gemm, Problem, Ragged, Zero


def _whole(length: int) -> int:
    """In whole cache lines."""
    return -(-length // 32) * 32


def _enlarged(
    matrix: Tensor, rows: int, cols: int, dense_rows: bool = True, parts: int = 1
) -> tuple[Tensor, Copy]:
    """A workspace, and the matrix's copy into it. The columns' `parts` are padded one by one."""
    *outer, own_rows, own_cols = matrix.shape
    large = (
        matrix.new_empty(*outer, rows, cols)
        if dense_rows
        else matrix.new_empty(*outer, cols, rows).mT
    )
    place = large[..., :own_rows, :].unflatten(-1, (parts, -1))[..., : own_cols // parts]
    return large, Copy(place, matrix.unflatten(-1, (parts, -1)))


def padded(p: Gemm) -> tuple[list[Problem], Gemm, list[Problem]]:
    """The copies before, the GEMM on workspaces, and the copies after.

    Only dense dimensions grow. Along k the padding is zero; elsewhere its results are dropped.
    """
    a, b = p.tensors
    # The dimension that the groups divide can be neither dense nor padded.
    a_dense_k = p.ragged == Ragged.ROWS or (p.ragged == Ragged.NONE and a.stride(-1) == 1)
    b_dense_k = p.ragged != Ragged.K and b.stride(-1) != 1
    (m, k), n, halves = a.shape[-2:], b.shape[-1], 2 if p.gate.layout == "halves" else 1
    rows = m if a_dense_k else _whole(m)
    cols = n if b_dense_k else halves * _whole(n // halves)
    large_k = _whole(k) if a_dense_k or b_dense_k else k

    a, copy_a = _enlarged(a, rows, large_k, a_dense_k)
    b, copy_b = _enlarged(b, large_k, cols, not b_dense_k, halves)
    before: list[Problem] = [copy_a, copy_b, Zero(a[..., k:]), Zero(b[..., k:, :])]
    after: list[Problem] = []
    large = p._replace(a=a, b=b)
    if rows == m and cols == n:
        return before, large, after

    def term(matrix: Tensor | None) -> Tensor | None:
        if matrix is None:
            return None
        matrix = matrix[(None,) * (2 - matrix.dim())]
        own_rows, own_cols = matrix.shape[-2:]
        sizes = rows if own_rows > 1 else 1, cols if own_cols > 1 else 1
        matrix, copy = _enlarged(matrix, *sizes, parts=min(halves, own_cols))
        before.append(copy)
        return matrix

    def result(matrix: Tensor, cols: int, parts: int) -> Tensor:
        matrix, copy = _enlarged(matrix, rows, cols, parts=parts)
        after.append(Copy(copy.source, copy.out))
        return matrix

    large = large._replace(
        out=result(p.out, cols if p.gate.layout == "none" else cols // 2, 1),
        pre_activation=None if p.pre_activation is None else result(p.pre_activation, cols, halves),
        bias=term(p.bias),
        residual=term(p.residual),
    )
    return before, large, after
