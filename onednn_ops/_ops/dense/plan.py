"""The private operators of gemm, linear and inner_product: one call forward, and one backward."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Activation
from ..._runtime.problems import (
    EltwiseBackward,
    Gemm,
    Operand,
    Plan,
    Problem,
    Steps,
    copied,
    map_tensors,
)
from .. import operands, results
from ..lowering.batches import over_batches
from ..lowering.broadcast_sum import broadcast_sum, scaled
from ..lowering.contraction import contract
from ..lowering.merging import merged, merged_input, with_dense_rows
from ..native import Gemms, Native, Wanted
from .forms import FORMS, Form, like_matrices, matrices


class Options(NamedTuple):
    operator: str  # one of FORMS
    residual_scale: float
    algorithm: str
    alpha: float
    beta: float
    out_dtype: torch.dtype | None
    out_format: str | None

    @property
    def activation(self) -> Activation:
        return Activation(self.algorithm, self.alpha, self.beta)


def is_low_precision(a: Operand, b: Operand, *out_scaling: Tensor | None, options: Options) -> bool:
    """Such a GEMM is tied to its operands' last two dimensions, by their blocks or the result's."""
    floats = operands.is_float(a) and operands.is_float(b)
    plain_result = options.out_dtype in (None, *checks.FLOATS) and options.out_format is None
    return not (floats and plain_result and all(value is None for value in out_scaling))


def _check_out_scaling(scale: Tensor | None, zero_point: Tensor | None, dtype: torch.dtype) -> None:
    for name, value in ("out_scale", scale), ("out_zero_point", zero_point):
        if value is not None and value.numel() != 1:
            raise ValueError(f"{name} must be one value; got shape {list(value.shape)}")
    if scale is not None:
        allowed = checks.FLOATS if dtype == torch.float64 else checks.floats_beside(dtype)
        checks.check_dtype("out_scale", scale.dtype, allowed)
    if zero_point is not None:
        checks.check_dtype("out_zero_point", zero_point.dtype, checks.ZERO_POINTS)


def _lined_up(form: Form, a: Tensor, like_result: Tensor) -> Tensor:
    return like_result[(..., *[None] * form.summed_rank(a))]


def _forward(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    out_zero_point: Tensor | None,
    options: Options,
    training: bool,
) -> Plan:
    """The result; then its scales with `out_format`, or for training any pre-activation."""
    form, out_format = FORMS[options.operator], options.out_format
    shape, terms = form.result_shape(a, b), {"bias": bias, "residual": residual}
    dtype = operands.check_types(
        dict(zip(form.names, (a, b), strict=True)), terms, options.out_dtype
    )
    scaling = {"out_scale": out_scale, "out_zero_point": out_zero_point}
    results.check_out_format(out_format, out_dtype=options.out_dtype, **scaling)
    checks.check_terms(shape, options.residual_scale, **terms)
    _check_out_scaling(out_scale, out_zero_point, dtype)
    keep = training and bool(options.algorithm)
    out, out_scales, kept = results.allocate(a, b, shape, dtype, out_format, keep)
    yield [result for result in (out, out_scales, kept) if result is not None]

    tensors = {"out": out, "out_scales": out_scales, "pre_activation": kept, **terms}
    epilogue: dict[str, Any] = {
        "activation": options.activation,
        "residual_scale": options.residual_scale,
    }

    def gemm(a: Operand, b: Operand, view: Any) -> Gemm:
        views = {name: map_tensors(view, tensor) for name, tensor in tensors.items()}
        return Gemm(a=a, b=b, out_format=out_format, **views | epilogue)

    if not is_low_precision(a, b, out_scale, out_zero_point, options=options):
        x, weight = operands.data_of(a), operands.data_of(b)
        yield from contract(gemm(*form.line_up(x, weight), lambda t: _lined_up(form, x, t)))
        return

    if out_zero_point is not None and out_zero_point.dtype == torch.int64:
        scaling["out_zero_point"] = yield from copied(out_zero_point, torch.float32)
    epilogue |= {name: map_tensors(lambda t: t.view(()), value) for name, value in scaling.items()}
    left, right = matrices(options.operator, a, b)
    if len(b.shape) > 1:
        yield from over_batches(gemm(left, right, lambda t: like_matrices(t, a, b)))
    else:  # the result's blocks lie along M, so that must be a row
        yield from over_batches(gemm(right.mT, left.mT, lambda t: _as_row(like_matrices(t, a, b))))


def _as_row(column: Tensor) -> Tensor:
    return column[None] if column.dim() == 1 else column.mT


def _through_activation(
    out: Tensor, grad: Tensor, pre_activation: Tensor, activation: Activation
) -> Iterator[Problem]:
    dims = [dim for dim, size in enumerate(grad.shape) if size != 1]
    parts = dims[:-1], dims[-1:]
    grad = yield from merged_input(grad, *parts)
    pre_activation = yield from merged_input(pre_activation, *parts)
    yield EltwiseBackward(with_dense_rows(merged(out, *parts)), grad, pre_activation, activation)


def _as_operand(grad: Tensor, dtype: torch.dtype, on_gpu: bool) -> Steps:
    """Matrix hardware multiplies operands of one type, and loads dense lines."""
    suits = grad.dtype == dtype and 1 in grad.stride()
    if suits or not on_gpu:
        return grad
    if grad.dim() != 2 or grad.stride(1) != 1:
        return (yield from copied(grad, dtype))
    rounded = grad.new_empty(grad.shape, dtype=dtype)
    yield scaled(rounded, grad, 1.0)  # a copy would return to Python
    return rounded


def operand_gradients(
    form: Form, grad: Tensor, a: Tensor, b: Tensor, grad_a: Tensor | None, grad_b: Tensor | None
) -> Iterator[Problem]:
    """For float operands. One whose values are not needed may be stood in for by its gradient."""
    grad = _lined_up(form, a, grad)
    if grad_a is not None:
        out, other = form.line_up(grad_a, b)
        yield from contract(Gemm(out, grad, other))
    if grad_b is not None:
        other, out = form.line_up(a, grad_b)
        yield from contract(Gemm(out, grad, other))


def _through_quantized_weight(
    name: str, grad_a: Tensor, grad: Tensor, b: Operand
) -> Iterator[Problem]:
    """grad_a is contiguous. It is summed over the batches along which a was broadcast."""
    out, right = matrices(name, grad_a, b)
    out, grad = operands.data_of(out), like_matrices(grad, grad_a, b)
    shape = *grad.shape[:-1], out.shape[-1]
    if prod(shape) == out.numel():
        yield from over_batches(Gemm(out.view(shape), grad, right.mT))
        return
    terms = out.new_empty(shape, dtype=torch.promote_types(out.dtype, torch.float32))
    yield from over_batches(Gemm(terms, grad, right.mT))
    yield from broadcast_sum(out, terms)


def _backward(
    grad: Tensor,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    residual: Tensor | None,
    pre_activation: Tensor | None,
    options: Options,
    wanted: Wanted,
    on_gpu: bool,
    overwrite: bool = False,
) -> Plan:
    """The wanted gradients of a, b, bias and residual. For either of the first, a is float."""
    x, weight = operands.data_of(a), operands.data_of(b)
    layouts = [torch.preserve_format] * 4
    if not operands.is_float(b):
        layouts[0] = torch.contiguous_format
    gradients = [
        torch.empty_like(tensor, memory_format=layout) if needed and tensor is not None else None
        for tensor, needed, layout in zip((x, weight, bias, residual), wanted, layouts, strict=True)
    ]
    yield [gradient for gradient in gradients if gradient is not None]
    grad_a, grad_b, grad_bias, grad_residual = gradients

    if pre_activation is not None:
        unscaled = grad_residual is not None and options.residual_scale == 1
        if grad_residual is not None and unscaled and _alike(grad_residual, pre_activation):
            inner, grad_residual = grad_residual, None
        elif overwrite and pre_activation.is_contiguous():
            inner = pre_activation
        else:
            inner = pre_activation.new_empty(pre_activation.shape)
        yield from _through_activation(inner, grad, pre_activation, options.activation)
        grad = inner
    if grad_bias is not None:
        yield from broadcast_sum(grad_bias, grad)
    if grad_residual is not None:
        yield from broadcast_sum(grad_residual, grad, options.residual_scale)
    if grad_a is None and grad_b is None:
        return
    grad = yield from _as_operand(grad, x.dtype, on_gpu)
    if grad_a is None or operands.is_float(b):
        yield from operand_gradients(FORMS[options.operator], grad, x, weight, grad_a, grad_b)
    else:
        yield from _through_quantized_weight(options.operator, grad_a, grad, b)


def _alike(gradient: Tensor, result: Tensor) -> bool:
    same = gradient.shape == result.shape and gradient.dtype == result.dtype
    return same and gradient.is_contiguous()


def _gemm_of(a: Operand, b: Operand, options: Options) -> Gemms:
    shape = FORMS[options.operator].result_shape(a, b)
    k = prod(a.shape[1:]) if options.operator == "inner_product" else a.shape[-1]
    return [(prod(shape[:-1]), prod(shape[-1:]), k)]


def _public_names(options: Options, suffix: str = "") -> tuple[str, dict[str, str]]:
    return options.operator + suffix, dict(zip("ab", FORMS[options.operator].names, strict=True))


forward = Native(
    "dense", _forward, "b", _public_names, lambda a, b, *rest: _gemm_of(a, b, rest[-2])
)
backward = Native(
    "dense_backward",
    _backward,
    "b",
    lambda options: _public_names(options, "_backward"),
    lambda _, a, b, *rest: _gemm_of(a, b, rest[-3]) * sum(rest[-2][:2]),
)
