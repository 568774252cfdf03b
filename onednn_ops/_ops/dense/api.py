"""gemm, linear and inner_product: their autograd, their operators and their public functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Eltwise, as_arguments, resolve_optional
from ..._runtime.problems import Operand
from .. import operands, results
from ..autograd import Family
from ..native import Wanted
from ..registry import autocast, composite, composite_of_parts, from_keywords, keyword_schema
from ..shortcut import shortcut
from . import features, plan
from .forms import FORMS
from .plan import Options


def _backward(
    grad: Tensor,
    inputs: Sequence[Any],
    kept: Sequence[Tensor],
    options: Options,
    wanted: Wanted,
    overwrite: bool,
) -> Sequence[Tensor]:
    a, b, bias, residual, out_scale, _ = inputs
    if out_scale is not None:
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) / out_scale.view(())
    a = operands.beside_learning_weight(a, b, wanted[1])
    tensors = grad, a, b, bias, residual, kept[0] if kept else None
    return plan.backward(*tensors, options, wanted[:4], not grad.is_cpu, overwrite)


def _check_differentiable(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    out_zero_point: Tensor | None,
    options: Options,
) -> None:
    first, second = FORMS[options.operator].names
    operands.check_frozen(**{first: a, second: b}, bias=bias, residual=residual)
    operands.check_float_result(
        options.out_dtype or operands.default_dtype(a, b), options.out_format
    )
    if out_scale is not None and out_scale.requires_grad:
        raise RuntimeError(
            "out_scale requires grad, but gets none: divide the result by it instead"
        )


_DENSE = Family("Dense", plan.forward, _backward, _check_differentiable)


def _apply(
    name: str,
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_scale: Tensor | None = None,
    out_zero_point: Tensor | None = None,
    residual_scale: float = 1.0,
    activation: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
) -> list[Tensor]:
    """Every entry comes here."""
    eltwise = resolve_optional(activation, alpha, beta)
    options = Options(name, residual_scale, *eltwise, out_dtype, out_format)
    a, b, bias = autocast(a, b, bias)
    has_features = name == "inner_product" and len(a.shape) > 2
    if has_features and plan.is_low_precision(a, b, out_scale, out_zero_point, options=options):
        FORMS[name].result_shape(a, b)
        a, b = features.as_matrices(a, b)
    return list(_DENSE((a, b, bias, residual, out_scale, out_zero_point), options))


def _register(name: str) -> tuple[Callable[..., Tensor], Callable[..., list[Tensor]]]:
    """Returns the entries for plain tensors, and for all else."""
    first, second = FORMS[name].names
    shared = (
        f"(Tensor {first}, Tensor {second}, Tensor? bias=None, *, Tensor? residual=None, "
        "float residual_scale=1.0, str? activation=None, float? alpha=None, float? beta=None, "
        "ScalarType? out_dtype=None"
    )

    @composite(f"{name}{shared}) -> Tensor")
    def plain(a: Tensor, b: Tensor, *others: Any, **keywords: Any) -> Tensor:
        return _apply(name, a, b, *others, **keywords)[0]

    @composite(
        f"{name}_quantized{shared}, Tensor? out_scale=None, Tensor? out_zero_point=None, "
        f"str? out_format=None, {keyword_schema(first, second)}) -> Tensor[]"
    )
    def _(a: Tensor, b: Tensor, bias: Tensor | None = None, **keywords: Any) -> list[Tensor]:
        left, right = from_keywords(first, a, keywords), from_keywords(second, b, keywords)
        return _apply(name, left, right, bias, **keywords)

    rest = (
        "Tensor? bias, Tensor? residual, Tensor? out_scale, Tensor? out_zero_point, "
        "float residual_scale, str? activation, float? alpha, float? beta, ScalarType? out_dtype, "
        "str? out_format) -> Tensor[]"
    )
    return plain, composite_of_parts(name, (first, second), rest, functools.partial(_apply, name))


_ENTRIES = {name: _register(name) for name in FORMS}


# Its callers spell out every argument, since unpacking a tuple would slow a tiny call.
@shortcut(operands=6, keyed_by=1)
def _call(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    residual: Tensor | None,
    out_scale: Tensor | float | None,
    out_zero_point: Tensor | int | None,
    name: str,
    residual_scale: float,
    activation: Eltwise | str | None,
    out_dtype: torch.dtype | None,
    out_format: str | None,
    tensor_scale: bool,
) -> Any:
    others = {"out_dtype": out_dtype, "out_scale": out_scale, "out_zero_point": out_zero_point}
    if results.has_two_levels(out_format, tensor_scale, **others):
        product = a, b, bias, residual, None, None, name, residual_scale, activation
        return results.in_two_levels(_call(*product, torch.float32, None, True))
    (first, second), (plain, general) = FORMS[name].names, _ENTRIES[name]
    data = {first: operands.data_of(a), second: operands.data_of(b)}
    checks.check_python_types(data, {"bias": bias, "residual": residual}, out_dtype)
    if not isinstance(residual_scale, (float, int)):
        raise TypeError(f"residual_scale must be a number; got {type(residual_scale).__name__}")
    activation, alpha, beta = as_arguments(activation)
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    if are_tensors and out_scale is None and out_zero_point is None and out_format is None:
        options = {"residual_scale": residual_scale, "out_dtype": out_dtype}
        return plain(
            a, b, bias, residual=residual, activation=activation, alpha=alpha, beta=beta, **options
        )
    scaling = (
        operands.as_scale("out_scale", out_scale, a.device),
        operands.as_zero_point("out_zero_point", out_zero_point, a.device, torch.int32),
    )
    out = general(
        a,
        b,
        bias,
        residual,
        *scaling,
        residual_scale,
        activation,
        alpha,
        beta,
        out_dtype,
        out_format,
    )
    if out_format is None:
        return out[0]
    return results.as_quantized(out, out_format, FORMS[name].result_shape(a, b)[-1])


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
        a, b, bias, residual, out_scale, out_zero_point,
        "gemm", residual_scale, activation, out_dtype, out_format, tensor_scale,
    )  # fmt: skip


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
        x, weight, bias, residual, out_scale, out_zero_point,
        "linear", residual_scale, activation, out_dtype, out_format, tensor_scale,
    )  # fmt: skip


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
        x, weight, bias, residual, out_scale, out_zero_point,
        "inner_product", residual_scale, activation, out_dtype, out_format, tensor_scale,
    )  # fmt: skip
