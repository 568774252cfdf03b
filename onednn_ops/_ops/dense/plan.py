"""The private operators of gemm, linear and inner_product: one call forward, and one backward."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Activation
from ..._runtime.problems import EltwiseBackward, Gemm, Plan, Problem, Steps, copied
from ..lowering.broadcast_sum import broadcast_sum
from ..lowering.contraction import contract
from ..lowering.merging import merged, merged_input, with_dense_rows
from ..registry import native
from .forms import FORMS, Form


def _lined_up(form: Form, a: Tensor, like_result: Tensor) -> Tensor:
    return like_result[(..., *[None] * form.summed_rank(a))]


def _plan_forward(
    form: Form,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_scale: float,
    algorithm: str,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    keep: bool,
) -> Plan:
    """The result and, if `keep`, the pre-activation."""
    shape = form.result_shape(a, b)
    checks.check_product_types(form.names, a, b, bias, out_dtype)
    checks.check_terms(shape, residual_scale, bias=bias, residual=residual)
    if residual is not None:
        checks.check_dtype("residual", residual.dtype, checks.floats_beside(a.dtype))
    out = a.new_empty(shape, dtype=out_dtype)
    kept = a.new_empty(shape, dtype=torch.promote_types(a.dtype, out.dtype)) if keep else None
    yield [out] if kept is None else [out, kept]

    out_, bias, kept, residual = (
        None if t is None else _lined_up(form, a, t) for t in (out, bias, kept, residual)
    )
    assert out_ is not None
    activation = algorithm, alpha, beta
    yield from contract(
        Gemm(out_, *form.line_up(a, b), None, bias, kept, activation, residual, residual_scale)
    )


_EPILOGUE = "float residual_scale, str algorithm, float alpha, float beta"

# One plan under three schemas, so that errors and profiles have each operator's own names.
FORWARD = {
    name: native(
        f"_{name}(Tensor {form.names[0]}, Tensor {form.names[1]}, Tensor? bias, Tensor? residual, "
        f"{_EPILOGUE}, ScalarType? out_dtype, bool keep) -> Tensor[]",
        name,
    )(functools.partial(_plan_forward, form))
    for name, form in FORMS.items()
}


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
    return (yield from copied(grad, dtype)) if on_gpu and not suits else grad


def operand_gradients(
    form: Form, grad: Tensor, a: Tensor, b: Tensor, grad_a: Tensor | None, grad_b: Tensor | None
) -> Iterator[Problem]:
    """An operand whose values are not needed may be stood in for by its gradient."""
    grad = _lined_up(form, a, grad)
    if grad_a is not None:
        out, other = form.line_up(grad_a, b)
        yield from contract(Gemm(out, grad, other))
    if grad_b is not None:
        other, out = form.line_up(a, grad_b)
        yield from contract(Gemm(out, grad, other))


def _plan_backward(
    name: str,
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    pre_activation: Tensor | None,
    residual_scale: float,
    algorithm: str,
    alpha: float,
    beta: float,
    wanted: Sequence[bool],
    on_gpu: bool,
    overwrite: bool = False,
) -> Plan:
    """The `wanted` gradients among those of a, b, bias and residual."""
    gradients = [
        torch.empty_like(tensor) if needed and tensor is not None else None
        for tensor, needed in zip((a, b, bias, residual), wanted, strict=True)
    ]
    yield [gradient for gradient in gradients if gradient is not None]
    grad_a, grad_b, grad_bias, grad_residual = gradients

    if pre_activation is not None:
        if (
            grad_residual is not None
            and residual_scale == 1
            and _alike(grad_residual, pre_activation)
        ):
            inner, grad_residual = grad_residual, None
        elif overwrite and pre_activation.is_contiguous():
            inner = pre_activation
        else:
            inner = pre_activation.new_empty(pre_activation.shape)
        yield from _through_activation(inner, grad, pre_activation, (algorithm, alpha, beta))
        grad = inner
    if grad_bias is not None:
        yield from broadcast_sum(grad_bias, grad)
    if grad_residual is not None:
        yield from broadcast_sum(grad_residual, grad, residual_scale)
    if grad_a is not None or grad_b is not None:
        grad = yield from _as_operand(grad, a.dtype, on_gpu)
        form = FORMS[name.removesuffix("_backward")]
        yield from operand_gradients(form, grad, a, b, grad_a, grad_b)


def _alike(gradient: Tensor, result: Tensor) -> bool:
    same = gradient.shape == result.shape and gradient.dtype == result.dtype
    return same and gradient.is_contiguous()


_BACKWARD = (
    "(str name, Tensor grad, Tensor a, Tensor b, Tensor? bias, Tensor? residual, "
    f"Tensor{{}}? pre_activation, {_EPILOGUE}, bool[] wanted, bool on_gpu) -> Tensor[]"
)
backward = native("_dense_backward" + _BACKWARD.format(""))(_plan_backward)
# It leaves the pre-activation's gradient in its place, which saves a tensor of the result's size.
backward_in_place = native("_dense_backward_in_place" + _BACKWARD.format("(a!)"))(
    lambda *arguments: _plan_backward(*arguments, overwrite=True)  # type: ignore[misc]
)
