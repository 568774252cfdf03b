"""gemm, linear and inner_product: their autograd, their operators and their public functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._eltwise import NO_ACTIVATION, Eltwise, as_arguments, resolve
from . import checks, dense_native
from .dense_forms import FORMS
from .registry import autocast, backward_owns, composite, first_order, needs_autograd

_Epilogue = tuple[float, str, float, float]  # residual_scale, and the activation


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        options: tuple[str, _Epilogue, torch.dtype | None],
    ) -> Tensor:
        name, epilogue, out_dtype = ctx.options = options
        out, *kept = dense_native.FORWARD[name](
            a, b, bias, residual, *epilogue, out_dtype, bool(epilogue[1])
        )
        ctx.save_for_backward(a, b, bias, residual, *kept)
        return out

    @staticmethod
    @first_order
    def backward(
        ctx: Any,
        grad: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        kept: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        name, epilogue, _ = ctx.options
        wanted = ctx.needs_input_grad
        in_place = kept is not None and backward_owns(kept)
        run = dense_native.backward_in_place if in_place else dense_native.backward
        tensors = grad, a, b, bias, residual, kept
        gradients = iter(run(f"{name}_backward", *tensors, *epilogue, wanted[:4], not grad.is_cpu))
        return tuple([next(gradients) if needed else None for needed in wanted])


def _register(name: str) -> Callable[..., Tensor]:
    (first, second), forward = FORMS[name].names, dense_native.FORWARD[name]

    @composite(
        f"{name}(Tensor {first}, Tensor {second}, Tensor? bias=None, *, Tensor? residual=None, "
        "float residual_scale=1.0, str? activation=None, float? alpha=None, float? beta=None, "
        "ScalarType? out_dtype=None) -> Tensor"
    )
    def operator(
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
        activation: str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if activation is not None:
            epilogue = residual_scale, *resolve(activation, alpha, beta)
        elif alpha is None and beta is None:
            epilogue = residual_scale, *NO_ACTIVATION
        else:
            raise ValueError("alpha and beta belong to an activation, but activation is None")
        a, b, bias = autocast(a, b, bias)
        if needs_autograd(a, b, bias, residual):
            return _Dense.apply(a, b, bias, residual, (name, epilogue, out_dtype))
        return forward(a, b, bias, residual, *epilogue, out_dtype, False)[0]

    return operator


_OPERATORS = {name: _register(name) for name in FORMS}


def _call(
    name: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_scale: float,
    activation: Eltwise | str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    first, second = FORMS[name].names
    checks.check_python_types(
        {first: a, second: b}, {"bias": bias, "residual": residual}, out_dtype
    )
    if not isinstance(residual_scale, (float, int)):
        raise TypeError(f"residual_scale must be a number; got {type(residual_scale).__name__}")
    activation, alpha, beta = as_arguments(activation)
    return _OPERATORS[name](
        a,
        b,
        bias,
        residual=residual,
        residual_scale=residual_scale,
        activation=activation,
        alpha=alpha,
        beta=beta,
        out_dtype=out_dtype,
    )


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(a @ b + bias + residual_scale * residual)`, in one kernel.

    Args:
        a: `[...,M,K]` or `[K]`; float32, bfloat16, float16 or float64.
        b: `[...,K,N]` or `[K]`, in a's type. Batch dimensions broadcast as in `torch.matmul`.
            Either operand may be a transposed view, which is read in place.
        bias: Broadcasts to the result. It may be float32 beside 16-bit operands.
        residual: Likewise.
        residual_scale: Multiplies the residual.
        activation: An `Eltwise` or a name such as `"gelu"`.
        out_dtype: The result's type, by default a's. Sums are float32 and are rounded once.

    Returns:
        `[...,M,N]`, contiguous, without the M or N of a 1-D operand.
    """
    return _call("gemm", a, b, bias, residual, residual_scale, activation, out_dtype)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm(x, weight.T, ...)`: x `[...,K]` and weight `[N,K]` give `[...,N]`."""
    return _call("linear", x, weight, bias, residual, residual_scale, activation, out_dtype)


def inner_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear(x.flatten(1), weight.flatten(1), ...)`: `[M,C,*S]` and `[N,C,*S]` give `[M,N]`.

    Both have 2 to 5 dimensions, in any memory order. Where their orders agree, as when both are
    channels-last, neither is copied. Otherwise the smaller one is.
    """
    return _call("inner_product", x, weight, bias, residual, residual_scale, activation, out_dtype)
