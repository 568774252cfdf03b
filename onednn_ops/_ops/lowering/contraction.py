"""Turns a product of tensors of any rank, broadcast and in any memory order, into one Gemm.

The tensors line up from their last dimensions, as in broadcasting, and a dimension that the result
lacks is summed over. So a dense product and the gradients of both its operands are each one
contraction, and a broadcast operand's gradient is summed inside the kernel.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from torch import Tensor

from ..._runtime.problems import Copy, Gemm, Problem
from . import merging
from .merging import Part, in_memory_order, merged_input, merges, size_of

_CALL_COST = 1 << 18  # starting a copy takes about as long as moving this many elements
_THIN = 64  # a group with fewer rows spends its time reading the other operand


class _Division(NamedTuple):
    """Which dimensions become each of the Gemm's four."""

    groups: Part
    rows: Part
    cols: Part
    k: Part

    def parts(self, field: str) -> tuple[Part, ...]:
        """Those of one of the Gemm's tensors."""
        matrix = {"a": (self.rows, self.k), "b": (self.k, self.cols)}
        groups = (self.groups,) if self.groups else ()
        return *groups, *matrix.get(field, (self.rows, self.cols))


_RESULTS = ("out", "pre_activation")


def _is_direct(field: str, tensor: Tensor, division: _Division) -> bool:
    """Whether the kernel can use the tensor where it is."""
    if not merges(tensor, *division.parts(field)):
        return False
    inner = [tensor.stride(part[-1]) for part in (division.rows, division.cols) if part]
    return field not in _RESULTS or len(inner) < 2 or 1 in inner


def _cost(tensors: dict[str, Tensor], division: _Division) -> int:
    """The elements that are moved, beyond those that any division must."""
    cost = 0
    for field, tensor in tensors.items():
        parts = division.parts(field)
        elements = size_of(tensor, *merging.stored_parts(tensor, *parts))
        if not _is_direct(field, tensor, division):
            cost += _CALL_COST + 2 * elements
        elif field in ("a", "b"):
            if 1 not in (tensor.stride(part[-1]) for part in parts[-2:] if part):
                cost += _CALL_COST + 2 * elements  # an engine will copy it into dense lines
            sharing = [dim for dim in division.groups if not tensor.stride(dim)]
            if size_of(tensor, division.cols if field == "a" else division.rows) < _THIN:
                cost += (size_of(tensor, sharing) - 1) * size_of(tensor, *parts[-2:])
    return cost


def _divisions(tensors: dict[str, Tensor], rows: Part, cols: Part, k: Part) -> Iterator[_Division]:
    """Those worth comparing, with the fewest groups first. Outer rows or columns may be groups."""
    out, a, b = tensors["out"], tensors["a"], tensors["b"]
    kept = in_memory_order(out, (dim for dim in range(out.dim()) if dim not in k))
    orders = dict.fromkeys(tuple(in_memory_order(t, kept)) for t in (out, a, b))
    k_orders = dict.fromkeys(tuple(in_memory_order(t, k)) for t in (a, b))
    for outer_rows, outer_cols, order, summed in product(
        range(len(rows) or 1), range(len(cols) or 1), orders, k_orders
    ):
        m = [dim for dim in order if dim in rows][outer_rows:]
        n = [dim for dim in order if dim in cols][outer_cols:]
        yield _Division([dim for dim in order if dim not in m + n], m, n, summed)


def _padded(tensor: Tensor, rank: int) -> Sequence[int]:
    return (1,) * (rank - tensor.dim()) + tuple(tensor.shape)


def contract(p: Gemm) -> Iterator[Problem]:
    """The problems that compute `p`, whose tensors line up as described above."""
    if not p.out.numel():
        return
    given = {field: value for field, value in p._asdict().items() if isinstance(value, Tensor)}
    rank = max(tensor.dim() for tensor in given.values())
    out_shape, a_shape, b_shape = (_padded(given[field], rank) for field in ("out", "a", "b"))
    shape = [m if n == 1 else n for m, n in zip(a_shape, b_shape, strict=True)]
    tensors = {field: tensor.expand(shape) for field, tensor in given.items()}

    rows, cols, k = [], [], []
    for dim in (dim for dim, size in enumerate(shape) if size != 1):
        if out_shape[dim] == 1:
            k.append(dim)
        elif a_shape[dim] == 1:
            cols.append(dim)
        elif not tensors["b"].stride(dim):
            rows.append(dim)
    division = min(_divisions(tensors, rows, cols, k), key=lambda d: _cost(tensors, d))

    matrices, copies_back = {}, []
    for field, tensor in tensors.items():
        parts = division.parts(field)
        if field in _RESULTS and not _is_direct(field, tensor, division):
            copy = merging.workspace_for(tensor, *parts)
            copies_back.append(Copy(copy.source, copy.out))
            tensor = copy.out.expand(shape)
        matrices[field] = yield from merged_input(tensor, *parts)

    # Results need dense rows. A single row runs faster than a single column.
    row_stride, col_stride = matrices["out"].stride()[-2:]
    if col_stride != 1 if division.cols else row_stride == 1:
        matrices = {field: matrix.mT for field, matrix in matrices.items()}
        matrices["a"], matrices["b"] = matrices["b"], matrices["a"]
    for field in matrices.keys() & _RESULTS:
        matrices[field] = merging.with_dense_rows(matrices[field])
    yield p._replace(**matrices)  # type: ignore[arg-type]
    yield from copies_back
