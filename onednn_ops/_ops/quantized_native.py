"""The private operators of the low-precision dense and grouped products."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._core import checks
from .._core.qtensor import flatten, schema, unflatten
from .._runtime.problems import Gemm, Operand, Plan, copied, dense, with_data
from . import operands
from .dense.forms import FORMS
from .grouped.plan import check_offsets, dense_offsets
from .lowering.batches import over_batches
from .operands import WIDTH, data_of, taking_operands
from .registry import native

_ACTIVATION = "str algorithm, float alpha, float beta"
_RESULT = "ScalarType? out_dtype, str? out_format, bool keep) -> Tensor[]"


def matrices(name: str, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Views as `[...,M,K]` and `[...,K,N]`."""
    if len(a.shape) == 1:
        a = with_data(a, data_of(a)[None])
    if len(b.shape) == 1:
        return a, with_data(b, data_of(b)[None]).mT
    return a, b if name == "gemm" else b.mT


def like_matrices(like_result: Tensor, a: Operand, b: Operand) -> Tensor:
    """Restores the dimensions that the result of a 1-D operand lacks."""
    if len(b.shape) == 1:
        like_result = like_result.unsqueeze(-1)
    like_result = like_result[(None,) * (like_result.dim() == 0)]
    return like_result.unsqueeze(-2) if len(a.shape) == 1 else like_result


def _plan_dense(
    name: str,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    out_zero_point: Tensor | None,
    residual_scale: float,
    algorithm: str,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    out_format: str | None,
    keep: bool,
) -> Plan:
    """The result; then its scales with `out_format`, or the pre-activation if `keep`."""
    form = FORMS[name]
    shape = form.result_shape(a, b)
    named, terms = dict(zip(form.names, (a, b), strict=True)), {"bias": bias, "residual": residual}
    dtype = operands.check_types(named, terms, out_dtype)
    scaling = {"out_scale": out_scale, "out_zero_point": out_zero_point}
    operands.check_out_format(out_format, out_dtype=out_dtype, **scaling)
    checks.check_terms(shape, residual_scale, **terms)
    for option, value in scaling.items():
        if value is not None and value.numel() != 1:
            raise ValueError(f"{option} must be one value; got shape {list(value.shape)}")
    if out_scale is not None:
        allowed = checks.FLOATS if dtype == torch.float64 else checks.floats_beside(dtype)
        checks.check_dtype("out_scale", out_scale.dtype, allowed)
    if out_zero_point is not None:
        checks.check_dtype("out_zero_point", out_zero_point.dtype, checks.ZERO_POINTS)
    out, out_scales, kept = operands.new_results(a, b, shape, dtype, out_format, keep)
    yield [result for result in (out, out_scales, kept) if result is not None]

    if out_zero_point is not None and out_zero_point.dtype == torch.int64:
        scaling["out_zero_point"] = yield from copied(out_zero_point, torch.float32)
    tensors: dict[str, Any] = {"out": out, "out_scales": out_scales, "pre_activation": kept}
    tensors = tree_map_only(Tensor, lambda t: like_matrices(t, a, b), tensors | terms)
    left, right = matrices(name, a, b)
    if len(b.shape) == 1:  # the result's blocks lie along M, so that must be a row
        left, right = right.mT, left.mT
        tensors = tree_map_only(Tensor, lambda t: t[None] if t.dim() == 1 else t.mT, tensors)
    tensors |= tree_map_only(Tensor, lambda value: value.view(()), scaling)
    options = {"activation": (algorithm, alpha, beta), "residual_scale": residual_scale}
    yield from over_batches(Gemm(a=left, b=right, out_format=out_format, **tensors | options))


DENSE = {
    name: native(
        f"_{name}_quantized({schema(form.names[0])}, {schema(form.names[1])}, Tensor? bias, "
        "Tensor? residual, Tensor? out_scale, Tensor? out_zero_point, float residual_scale, "
        f"{_ACTIVATION}, {_RESULT}",
        name,
    )(taking_operands(2, functools.partial(_plan_dense, name)))
    for name, form in FORMS.items()
}


def _plan_grouped(
    x: Operand,
    weight: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    algorithm: str,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    out_format: str | None,
    keep: bool,
) -> Plan:
    """Its results are those of a dense product."""
    checks.check_grouped_shapes(x, weight, offsets, bias)
    dtype = operands.check_types({"x": x, "weight": weight}, {"bias": bias}, out_dtype)
    operands.check_out_format(out_format, out_dtype=out_dtype)
    shape = x.shape[0], weight.shape[2]
    out, out_scales, kept = operands.new_results(x, weight, shape, dtype, out_format, keep)
    yield [result for result in (out, out_scales, kept) if result is not None]

    offsets = yield from dense_offsets("offsets", offsets)
    bias = None if bias is None else bias.unsqueeze(1)
    p = Gemm(out, x, weight, offsets, bias, kept, (algorithm, alpha, beta))
    yield p._replace(out_format=out_format, out_scales=out_scales)


def _check_offsets(*arguments: Any) -> None:
    weight = arguments[WIDTH]  # its rank is all that counts
    check_offsets("offsets", unflatten(*arguments[:WIDTH]), weight, arguments[2 * WIDTH])


grouped = native(
    f"_grouped_gemm_quantized({schema('x')}, {schema('weight')}, Tensor offsets, Tensor? bias, "
    f"{_ACTIVATION}, {_RESULT}",
    "grouped_gemm",
    _check_offsets,
)(taking_operands(2, _plan_grouped))


def _plan_gradient(b: Operand, grad: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Plan:
    out = grad.new_empty(*grad.shape[:-1], b.shape[-1], dtype=dtype)
    yield [out]
    if offsets is None:
        yield from over_batches(Gemm(out, grad, b))
    else:
        yield Gemm(out, grad, b, (yield from dense(offsets)))


_gradient = native(
    f"_quantized_backward(str operator, {schema('b')}, Tensor grad, Tensor? offsets, "
    "ScalarType out_dtype) -> Tensor[]"
)(lambda _, *arguments: taking_operands(1, _plan_gradient)(*arguments))


def gradient(
    operator: str, grad: Tensor, b: Operand, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`grad @ b`, for each group. grad has all the batch dimensions."""
    return _gradient(operator, *flatten(b), grad, offsets, dtype)[0]
