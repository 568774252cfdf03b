"""The product, and the gradients of its epilogue."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..._core.formats import count_blocks
from ..._core.qtensor import QTensor
from ..._runtime.problems import EltwiseBackward, Gemm, GroupSums, Operand, Ragged
from ..._runtime.scaling import is_exact, is_low_precision
from . import recipes
from .base import solve, wide
from .eltwise import activate, activate_gated


def spans(offsets: Tensor, size: int) -> list[slice]:
    """Each group's share, clamped as the kernels clamp it. This reads the offsets on the host."""
    ends = accumulate((min(end, size) for end in offsets.tolist()), max, initial=0)
    return [slice(begin, end) for begin, end in pairwise(ends)]


def dense_products(p: Gemm) -> Iterator[Gemm]:
    """The same work without offsets or a gather. It zeroes the rows past the last group."""
    whole_a, whole_b = p.tensors
    if p.offsets is None:
        yield p
        return

    def share(tensor: Tensor | None, group: int) -> Tensor | None:
        return tensor if tensor is None else tensor[group]

    by_rows = p.ragged == Ragged.ROWS
    parts = spans(p.offsets, len(p.out if by_rows else whole_b))
    for group, part in enumerate(parts):
        where = part if by_rows else group
        if by_rows:
            a = whole_a[part] if p.a_rows is None else whole_a.index_select(0, p.a_rows[part])
            b = whole_b[group]
        else:
            a, b = whole_a[:, part], whole_b[part]
        kept = None if p.pre_activation is None else p.pre_activation[where]
        residual = None if p.residual is None else p.residual[where]
        if len(a):
            ending = share(p.bias, group), kept, p.activation, residual, p.residual_scale
            yield Gemm(p.out[where], a, b, None, *ending, gate=p.gate)
    for result in (p.out, p.pre_activation) if by_rows else ():
        if result is not None:
            result[parts[-1].stop if parts else 0 :].zero_()


def finish(p: Gemm, value: Tensor) -> None:
    """Stores a dense product's pre-activation and result."""
    if p.pre_activation is not None:
        p.pre_activation.copy_(value)
    p.out.copy_(activate_gated(value, p.activation, p.gate, p.out))


def _values(operand: Operand) -> Tensor:
    if isinstance(operand, QTensor):
        return operand.dequantize(wide(operand.data.new_empty(0)).dtype)
    return operand


def _sums(p: Gemm) -> Tensor:
    a, b = map(wide, p.tensors)
    value = a @ b
    if p.bias is not None:
        value = value + wide(p.bias)
    if p.residual is not None:
        value = value + p.residual_scale * wide(p.residual)
    return value


def _store_low_precision(p: Gemm, result: Tensor) -> None:
    if p.out_scale is not None:
        result = result / p.out_scale.to(result.dtype)
    if p.out_zero_point is not None:
        result = result + p.out_zero_point.to(result.dtype)
    if p.out_format is not None:
        assert p.out_scales is not None
        quantized = recipes.quantize(result.float(), p.out_format)
        p.out.view(torch.uint8).copy_(quantized.data.view(torch.uint8))
        p.out_scales.view(torch.uint8).copy_(quantized.scale.view(torch.uint8))
    elif p.out.is_floating_point() and p.out.itemsize > 1:
        p.out.copy_(result)
    else:
        p.out.copy_(recipes.narrow(result, p.out.dtype))


@solve.register
def _gemm(problem: Gemm) -> None:
    if not is_low_precision(problem):
        for p in dense_products(problem):
            finish(p, _sums(p))
        return
    a, b, out = _values(problem.a), _values(problem.b), problem.out
    cols = b.shape[-1] if problem.out_format else out.shape[-1]
    # Steps after the sums are float32, but the sums of integers are exact.
    dtype = torch.float64 if out.dtype == torch.float64 else torch.float32
    result = out.new_empty(*out.shape[:-1], cols, dtype=dtype)
    if is_exact(problem):
        result = wide(result)
    for p in dense_products(problem._replace(out=result, a=a, b=b)):
        finish(p, _sums(p))
    if is_exact(problem):
        out.copy_(result.long())  # it wraps, as the kernels do
    else:
        _store_low_precision(problem, result)


@solve.register
def _eltwise_backward(p: EltwiseBackward) -> None:
    p.out.copy_(p.grad * activate(p.pre_activation, p.activation, p.out, derivative=True))


@solve.register
def _group_sums(p: GroupSums) -> None:
    if p.offsets is None:
        step = count_blocks(len(p.rows), len(p.out))
        parts = [slice(group * step, (group + 1) * step) for group in range(len(p.out))]
    else:
        parts = spans(p.offsets, len(p.rows))
    for out, part in zip(p.out, parts, strict=True):
        rows = wide(p.rows[part])
        out.copy_((rows if p.row_weights is None else rows * p.row_weights[part, None]).sum(0))
