"""Turns a low-precision product with any batch dimensions into Gemms of two or three.

Blocks and packed elements tie an operand to its last two dimensions, so contraction.py's freedom
to reorder them does not apply. The second operand, as a rule a weight, is never copied.
"""

from collections.abc import Iterator
from itertools import combinations, product
from operator import itemgetter

from torch import Tensor

from ..._core.qtensor import QTensor, flatten, layout_of, unflatten_qtensor
from ..._runtime.problems import Gemm, Problem, map_tensors, tensors_in
from .merging import Part, merged_input, merges, size_of, with_dense_rows


def _expanded(tensor: Tensor, out: Tensor, dims: Part) -> Tensor:
    return tensor.expand([out.shape[dim] if dim in dims else -1 for dim in range(out.dim())])


def _row_dims(p: Gemm, batch: Part) -> list[int]:
    """The rows, after those batch dimensions that can join them because b is the same."""
    dims = [p.out.dim() - 2]
    packed_rows = isinstance(p.a, QTensor) and layout_of(p.a).packed_dim == -2
    if packed_rows or any(t.shape[-2] not in (1, p.out.shape[-2]) for t in tensors_in(p.a)):
        return dims
    while batch and all(t.shape[batch[-1]] == 1 for t in tensors_in(p.b)):
        *batch, dim = batch
        dims.insert(0, dim)
    return dims


def _with_values_for_each_row(p: Gemm, rows: Part) -> Gemm:
    def spread(tensor: Tensor) -> Tensor:
        return tensor if size_of(tensor, rows) == 1 else _expanded(tensor, p.out, rows)

    p = map_tensors(spread, p._replace(b=None))._replace(b=p.b)  # type: ignore[arg-type]
    if not isinstance(p.a, QTensor):
        return p
    layout = layout_of(p.a)._replace(scale_rows=1, zero_point_rows=1)
    return p._replace(a=unflatten_qtensor(*flatten(p.a)[:-1], layout))


def _group_dims(p: Gemm, batch: Part) -> Part:
    """The largest run of batch dimensions that every tensor can step through with one stride."""
    runs = [batch[begin:end] for begin, end in combinations(range(len(batch) + 1), 2)]
    viable = (run for run in runs if all(merges(tensor, run) for tensor in tensors_in(p)))
    return max(viable, key=lambda run: size_of(p.out, run), default=[])


def _merged(p: Gemm, groups: Part, rows: Part) -> Iterator[Problem]:
    merged = []
    for tensor in tensors_in(p):
        parts = [*([groups] if groups else []), rows, [tensor.dim() - 1]]
        stored = [[dim for dim in part if tensor.shape[dim] != 1] for part in parts]
        merged.append((yield from merged_input(tensor, *stored)))
    p = map_tensors(lambda _: merged.pop(0), p)
    results = "out", "pre_activation", "out_scales"
    yield p._replace(**{name: map_tensors(with_dense_rows, getattr(p, name)) for name in results})


def over_batches(p: Gemm) -> Iterator[Problem]:
    """The problems that compute `p`, whose tensors broadcast as in `torch.matmul`.

    Its results are contiguous, and they and its operands have two or more dimensions.
    """
    if not p.out.numel():
        return
    out = p.out
    p = map_tensors(lambda tensor: tensor[(None,) * (out.dim() - tensor.dim())], p)
    batch = [dim for dim, size in enumerate(out.shape[:-2]) if size != 1]
    rows = _row_dims(p, batch)
    if len(rows) > 1:
        p = _with_values_for_each_row(p, rows)
    batch = [dim for dim in batch if dim not in rows]
    p = map_tensors(lambda tensor: _expanded(tensor, out, batch), p)
    groups = _group_dims(p, batch)
    outer = [dim for dim in batch if dim not in groups]
    for position in product(*(range(out.shape[dim]) for dim in outer)):
        index = [slice(None)] * out.dim()
        for dim, at in zip(outer, position, strict=True):
            index[dim] = slice(at, at + 1)
        share = map_tensors(itemgetter(tuple(index)), p)
        yield from _merged(share, groups, rows)
