"""gemm, linear and inner_product: their autograd, their operators and their public functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import FLOAT32_MAX, Eltwise, as_arguments, resolve_optional
from ..._core.qtensor import QTensor
from ..._runtime.problems import Operand
from .. import operands
from ..registry import (
    autocast,
    backward_owns,
    composite,
    first_order,
    in_their_places,
    input_to_save,
    needs_autograd,
    save_for_backward,
)
from ..shortcut import apply_function, shortcut
from . import plan as dense_native
from . import quantized as dense_quantized
from .forms import FORMS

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
        a = input_to_save(a, ctx.needs_input_grad[1], epilogue[1])
        save_for_backward(ctx, a, b, bias, residual, *kept)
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
        in_place = kept is not None and backward_owns(ctx, kept)
        run = dense_native.backward_in_place if in_place else dense_native.backward
        tensors = grad, a, b, bias, residual, kept
        gradients = run(f"{name}_backward", *tensors, *epilogue, wanted[:4], not grad.is_cpu)
        return in_their_places(gradients, wanted)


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
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
        activation: str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if not operands.all_floats((a.dtype, b.dtype, out_dtype)):
            inputs = a, b, bias, residual, None, None
            options = residual_scale, activation, alpha, beta, out_dtype, None
            return dense_quantized.OPERATORS[name](*inputs, *options)[0]
        epilogue = residual_scale, *resolve_optional(activation, alpha, beta)
        a, b, bias = autocast(a, b, bias)
        if needs_autograd(a, b, bias, residual):
            return apply_function(_Dense, a, b, bias, residual, (name, epilogue, out_dtype))
        return forward(a, b, bias, residual, *epilogue, out_dtype, False)[0]

    return operator


_OPERATORS = {name: _register(name) for name in FORMS}


def _as_out_scale(value: object, device: torch.device) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, (float, int)):
        raise TypeError(f"out_scale must be a number or a tensor; got {type(value).__name__}")
    if not 2.0**-149 <= abs(value) <= FLOAT32_MAX:
        raise ValueError(f"out_scale must be finite and not 0 in float32; got {value}")
    return torch.full((), value, dtype=torch.float32, device=device)


def _as_out_zero_point(value: object, device: torch.device) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, int):
        raise TypeError(
            f"out_zero_point must be an integer or a tensor; got {type(value).__name__}"
        )
    if not -(2**31) <= value < 2**31:
        raise ValueError(f"out_zero_point must fit int32; got {value}")
    return torch.full((), value, dtype=torch.int32, device=device)


@shortcut(operands=4)
def _call(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    residual: Tensor | None,
    name: str,
    residual_scale: float,
    activation: Eltwise | str | None,
    out_dtype: torch.dtype | None,
    out_scale: Tensor | float | None,
    out_zero_point: Tensor | int | None,
    out_format: str | None,
    tensor_scale: bool,
) -> Any:
    others = {"out_dtype": out_dtype, "out_scale": out_scale, "out_zero_point": out_zero_point}
    if operands.has_two_levels(out_format, tensor_scale, **others):
        product = a, b, bias, residual, name, residual_scale, activation
        return operands.in_two_levels(_call(*product, torch.float32, None, None, None, True))
    first, second = FORMS[name].names
    quantized = isinstance(a, QTensor) or isinstance(b, QTensor)
    data: dict[str, object] = (
        {first: operands.data_of(a), second: operands.data_of(b)}
        if quantized
        else {first: a, second: b}
    )
    checks.check_python_types(data, {"bias": bias, "residual": residual}, out_dtype)
    if not isinstance(residual_scale, (float, int)):
        raise TypeError(f"residual_scale must be a number; got {type(residual_scale).__name__}")
    activation, alpha, beta = as_arguments(activation)
    if quantized or not (out_scale is None and out_zero_point is None and out_format is None):
        device = a.device
        scaling = _as_out_scale(out_scale, device), _as_out_zero_point(out_zero_point, device)
        inputs = a, b, bias, residual, *scaling
        options = residual_scale, activation, alpha, beta, out_dtype, out_format
        results = dense_quantized.OPERATORS[name](*inputs, *options)
        if out_format is None:
            return results[0]
        return operands.as_quantized(results, out_format, FORMS[name].result_shape(a, b)[-1])
    return _OPERATORS[name](
        a, b, bias, residual, residual_scale, activation, alpha, beta, out_dtype
    )


def gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
    out_format: str | None = None,
    tensor_scale: bool = True,
) -> Any:
    """`activation(a @ b + bias + residual_scale * residual) / out_scale + out_zero_point`.

    Args:
        a: `[...,M,K]` or `[K]`; float32, bfloat16, float16, float64, int8, uint8, fp8 or a
            QTensor.
        b: `[...,K,N]` or `[K]`. Two float tensors must have one type. Batch dimensions
            broadcast as in `torch.matmul`, and a transposed view is read in place.
        bias: Broadcasts to the result. It may be float32 beside 16-bit operands.
        residual: Likewise.
        residual_scale: Multiplies the residual.
        activation: An `Eltwise` or a name such as `"gelu"`.
        out_dtype: By default a's float type; int32 for integers without scales, whose sums are
            exact; and otherwise float32. Integer and fp8 results saturate.
        out_scale: A number, or a float tensor of one value.
        out_zero_point: An integer, or an integer tensor of one value.
        out_format: mxfp8, mxfp8_e5m2, mxfp4 or nvfp4. The result is then a QTensor, as
            `quantize(float32 result, out_format, tensor_scale=tensor_scale)` would give.
        tensor_scale: Whether nvfp4 also has a float32 scale for each matrix. Without one, the
            float32 result is never stored, but small values vanish.

    Returns:
        `[...,M,N]`, contiguous, without the M or N of a 1-D operand.
    """
    return _call(
        a,
        b,
        bias,
        residual,
        "gemm",
        residual_scale,
        activation,
        out_dtype,
        out_scale,
        out_zero_point,
        out_format,
        tensor_scale,
    )


def linear(
    x: Operand,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
    out_format: str | None = None,
    tensor_scale: bool = True,
) -> Any:
    """`gemm(x, weight.T, ...)`: x `[...,K]` and weight `[N,K]` give `[...,N]`."""
    return _call(
        x,
        weight,
        bias,
        residual,
        "linear",
        residual_scale,
        activation,
        out_dtype,
        out_scale,
        out_zero_point,
        out_format,
        tensor_scale,
    )


def inner_product(
    x: Operand,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
    out_format: str | None = None,
    tensor_scale: bool = True,
) -> Any:
    """`linear(x.flatten(1), weight.flatten(1), ...)`: `[M,C,*S]` and `[N,C,*S]` give `[M,N]`.

    Both have 2 to 5 dimensions, in any memory order. Where their orders agree, as when both are
    channels-last, neither is copied. Otherwise the smaller one is.
    """
    return _call(
        x,
        weight,
        bias,
        residual,
        "inner_product",
        residual_scale,
        activation,
        out_dtype,
        out_scale,
        out_zero_point,
        out_format,
        tensor_scale,
    )
