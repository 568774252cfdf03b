"""The private operators of grouped_gemm and grouped_mm: one call forward, and one backward.

The operands' ranks say which dimension the groups divide, as in problems.Ragged.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Activation
from ..._runtime.problems import EltwiseBackward, Gemm, GroupSums, Operand, Plan, copied, dense
from .. import limits, operands, results
from ..native import Gemms, Native, Wanted


class _Form(NamedTuple):
    names: dict[str, str]
    check_shapes: Callable[..., None]


FORMS = {
    "grouped_gemm": _Form(
        {"a": "x", "b": "weight", "offsets": "offsets"}, checks.check_grouped_shapes
    ),
    "grouped_mm": _Form(
        {"a": "mat_a", "b": "mat_b", "offsets": "offs"}, checks.check_grouped_mm_shapes
    ),
}


class Options(NamedTuple):
    operator: str  # one of FORMS
    algorithm: str = ""
    alpha: float = 0.0
    beta: float = 0.0
    out_dtype: torch.dtype | None = None
    out_format: str | None = None

    @property
    def activation(self) -> Activation:
        return Activation(self.algorithm, self.alpha, self.beta)


def check_offsets(name: str, a: Operand, b: Operand, offsets: Tensor | None) -> None:
    """On a GPU, reading the offsets would sync with the host, so there the kernels clamp them."""
    if offsets is None:
        return
    size, ends = a.shape[0 if len(b.shape) == 3 else 1], offsets.tolist()
    if (bounded := [0, *ends, size]) == sorted(bounded):
        return
    group = next(i for i, end in enumerate(ends) if not bounded[i] <= end <= size)
    raise ValueError(
        f"{name} holds each group's end, so it must start at 0 or more, never decrease, "
        f"and stay within the {size} that the groups divide; {name}[{group}] is {ends[group]}"
        + (f", after {ends[group - 1]}" if group else "")
    )


def _forward(
    a: Operand,
    b: Operand,
    offsets: Tensor | None,
    bias: Tensor | None,
    options: Options,
    training: bool,
) -> Plan:
    """The result; then its scales with `out_format`, or for training any pre-activation."""
    names, check_shapes = FORMS[options.operator]
    check_shapes(a, b, offsets, bias)
    dtype = operands.check_types({names["a"]: a, names["b"]: b}, {"bias": bias}, options.out_dtype)
    results.check_out_format(options.out_format, out_dtype=options.out_dtype)
    shape: tuple[int, ...] = a.shape[-2], b.shape[-1]
    if offsets is None:
        shape = a.shape[0], *shape
    elif len(b.shape) == 2:
        shape = offsets.shape[0], *shape
    keep = training and bool(options.algorithm)
    out, out_scales, kept = results.allocate(a, b, shape, dtype, options.out_format, keep)
    yield [result for result in (out, out_scales, kept) if result is not None]

    if offsets is not None:
        limits.check_count(names["offsets"], offsets.numel(), "groups", limits.MAX_GROUPS)
        offsets = yield from dense(offsets)
    bias = None if bias is None else bias.unsqueeze(1)
    gemm = Gemm(out, a, b, offsets, bias, kept, options.activation)
    yield gemm._replace(out_format=options.out_format, out_scales=out_scales)


def new_gradient(like: Tensor, transposed: bool | None = None) -> Tensor:
    """By default it is stored as `like` is, which spares autograd a transposing copy."""
    if transposed is None:
        transposed = like.stride(-2) == 1 and like.stride(-1) != 1
    if not transposed:
        return like.new_empty(like.shape)
    *groups, rows, cols = like.shape
    return like.new_empty_strided(like.shape, (*[rows * cols] * len(groups), 1, rows))


def weight_gradient(out: Tensor, a: Tensor, b: Tensor, offsets: Tensor | None) -> Gemm:
    """out = a @ b for each group, where `out` is from `new_gradient`."""
    return Gemm(out, a, b, offsets) if out.stride(-1) == 1 else Gemm(out.mT, b.mT, a.mT, offsets)


def _backward(
    grad: Tensor,
    a: Operand,
    b: Operand,
    offsets: Tensor | None,
    bias: Tensor | None,
    pre_activation: Tensor | None,
    options: Options,
    wanted: Wanted,
    on_gpu: bool,
    overwrite: bool = False,
) -> Plan:
    """The wanted gradients of a, b and bias. For either of the first, a is float."""
    x, weight, divides_k = operands.data_of(a), operands.data_of(b), len(b.shape) == 2
    grad_a = new_gradient(x, divides_k) if wanted[0] else None
    grad_b = new_gradient(weight, False if divides_k else None) if wanted[1] else None
    grad_bias = bias.new_empty(bias.shape) if wanted[3] and bias is not None else None
    yield [gradient for gradient in (grad_a, grad_b, grad_bias) if gradient is not None]

    if offsets is not None:
        offsets = yield from dense(offsets)
    if pre_activation is not None:
        in_place = overwrite and pre_activation.is_contiguous()
        inner = pre_activation if in_place else pre_activation.new_empty(pre_activation.shape)
        yield EltwiseBackward(inner, grad, pre_activation, options.activation)
        grad = inner
    if grad_bias is not None:
        yield GroupSums(grad_bias, grad, offsets)
    if on_gpu and grad.dtype != x.dtype and any(wanted[:2]):  # as matrix hardware needs
        grad = yield from copied(grad, x.dtype)
    if grad_a is not None:
        # Groups that divide a's columns divide the rows of its transpose.
        yield (
            Gemm(grad_a.mT, b, grad.mT, offsets) if divides_k else Gemm(grad_a, grad, b.mT, offsets)
        )
    if grad_b is not None:
        yield (
            Gemm(grad_b, x.mT, grad, offsets)
            if divides_k
            else weight_gradient(grad_b, x.mT, grad, offsets)
        )


def _gemm_of(a: Operand, b: Operand) -> Gemms:
    return [(prod(a.shape[:-1]), b.shape[-1], a.shape[-1])]


forward = Native(
    "grouped",
    _forward,
    "b",
    lambda options: (options.operator, FORMS[options.operator].names),
    lambda a, b, *_: _gemm_of(a, b),
    lambda a, b, offsets, _, options, *rest: check_offsets(
        FORMS[options.operator].names["offsets"], a, b, offsets
    ),
    checks_on_cpu=True,
)
backward = Native(
    "grouped_backward",
    _backward,
    "b",
    lambda options: (f"{options.operator}_backward", FORMS[options.operator].names),
    lambda _, a, b, *rest: _gemm_of(a, b) * sum(rest[-2][:2]),
)
