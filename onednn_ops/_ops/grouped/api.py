"""grouped_gemm and grouped_mm: their autograd, their operators and their public functions."""

from collections.abc import Sequence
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
from . import plan
from .plan import Options


def _backward(
    grad: Tensor,
    inputs: Sequence[Any],
    kept: Sequence[Tensor],
    options: Options,
    wanted: Wanted,
    overwrite: bool,
) -> Sequence[Tensor]:
    a, b, offsets, bias = inputs
    a = operands.beside_learning_weight(a, b, wanted[1])
    tensors = grad, a, b, offsets, bias, kept[0] if kept else None
    return plan.backward(*tensors, options, wanted, not grad.is_cpu, overwrite)


def _check_differentiable(
    x: Operand, weight: Operand, offsets: Tensor | None, bias: Tensor | None, options: Options
) -> None:
    operands.check_frozen(x=x, weight=weight, bias=bias)
    dtype = options.out_dtype or operands.default_dtype(x, weight)
    operands.check_float_result(dtype, options.out_format)


_GROUPED = Family("Grouped", plan.forward, _backward, _check_differentiable)


def _apply(
    x: Operand,
    weight: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
) -> list[Tensor]:
    """Every entry of grouped_gemm comes here."""
    eltwise = resolve_optional(activation, alpha, beta)
    options = Options("grouped_gemm", *eltwise, out_dtype, out_format)
    return list(_GROUPED((*autocast(x, weight), offsets, bias), options))


_SHARED = (
    "(Tensor x, Tensor weight, Tensor offsets, Tensor? bias=None, *, str? activation=None, "
    "float? alpha=None, float? beta=None, ScalarType? out_dtype=None"
)


@composite(f"grouped_gemm{_SHARED}) -> Tensor")
def _plain(*args: Any, **keywords: Any) -> Tensor:
    return _apply(*args, **keywords)[0]


@composite(
    f"grouped_gemm_quantized{_SHARED}, str? out_format=None, {keyword_schema('x', 'weight')}) "
    "-> Tensor[]"
)
def _quantized(x: Tensor, weight: Tensor, *others: Any, **keywords: Any) -> list[Tensor]:
    rows, stack = from_keywords("x", x, keywords), from_keywords("weight", weight, keywords)
    return _apply(rows, stack, *others, **keywords)


_general = composite_of_parts(
    "grouped_gemm",
    ("x", "weight"),
    "Tensor offsets, Tensor? bias, str? activation, float? alpha, float? beta, "
    "ScalarType? out_dtype, str? out_format) -> Tensor[]",
    _apply,
)


@shortcut(operands=4, keyed_by=1)
def _call(
    x: Operand,
    weight: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    activation: Eltwise | str | None,
    out_dtype: torch.dtype | None,
    out_format: str | None,
    tensor_scale: bool,
) -> Any:
    if results.has_two_levels(out_format, tensor_scale, out_dtype=out_dtype):
        return results.in_two_levels(
            _call(x, weight, offsets, bias, activation, torch.float32, None, True)
        )
    data = {"x": operands.data_of(x), "weight": operands.data_of(weight), "offsets": offsets}
    checks.check_python_types(data, {"bias": bias}, out_dtype)
    args = x, weight, offsets, bias, *as_arguments(activation), out_dtype
    if out_format is not None:
        return results.as_quantized(_general(*args, out_format), out_format, weight.shape[2])
    are_tensors = isinstance(x, Tensor) and isinstance(weight, Tensor)
    return _plain(*args) if are_tensors else _general(*args, None)[0]


def grouped_gemm(
    x: Operand,
    weight: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    tensor_scale: bool = True,
) -> Any:
    """`activation(x[rows of g] @ weight[g] + bias[g])` for every group g.

    Args:
        x: `[T,K]`, the groups' rows one after another, in any type that `gemm` takes.
        weight: `[G,K,N]`, likewise. It is read in place, so pass `w.mT` for a `[G,N,K]` one.
        offsets: `[G]`, int32 or int64. Each group's end row: sizes 3, 0, 2 give 3, 3, 5.
        bias: `[G,N]`.
        activation: An `Eltwise` or a name such as `"silu"`.
        out_dtype: The result's type, by default as in `gemm`. Sums are rounded once.
        out_format: Makes the result a QTensor, as in `gemm`.
        tensor_scale: Likewise. One serves all the groups.

    Returns:
        `[T,N]`. Rows past the last offset are zeros.
    """
    return _call(x, weight, offsets, bias, activation, out_dtype, out_format, tensor_scale)


@composite(
    "grouped_mm(Tensor mat_a, Tensor mat_b, *, Tensor? offs=None, Tensor? bias=None, "
    "ScalarType? out_dtype=None) -> Tensor"
)
def _grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    mat_a, mat_b = autocast(mat_a, mat_b)
    checks.check_product_types(("mat_a", "mat_b"), mat_a, mat_b, bias, out_dtype)  # floats alone
    options = Options("grouped_mm", out_dtype=out_dtype)
    if mat_a.dim() <= mat_b.dim():
        return _GROUPED((mat_a, mat_b, offs, bias), options)[0]
    # Ragged columns are the ragged rows of the transpose, whose errors would swap the two names.
    checks.check_placement(mat_a=mat_a, mat_b=mat_b, offs=offs, bias=bias)
    checks.check_grouped_mm_shapes(mat_a, mat_b, offs, bias)
    return _GROUPED((mat_b.mT, mat_a.mT, offs, None), options)[0].mT.contiguous()


@shortcut(operands=4, keyed_by=1)
def _call_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    required = {"mat_a": mat_a, "mat_b": mat_b}
    checks.check_python_types({**required}, {"offs": offs, "bias": bias}, out_dtype)
    return _grouped_mm(mat_a, mat_b, offs, bias, out_dtype)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`, for any size, stride and alignment.

    | `mat_a`   | `mat_b`   | `offs` divides | Result    |
    |-----------|-----------|----------------|-----------|
    | `[M,K]`   | `[G,K,N]` | M              | `[M,N]`   |
    | `[M,K]`   | `[K,N]`   | K              | `[G,M,N]` |
    | `[G,M,K]` | `[K,N]`   | N              | `[M,N]`   |
    | `[G,M,K]` | `[G,K,N]` | must be None   | `[G,M,N]` |

    `offs` is `[G]`, int32 or int64, and holds each group's end. Results past the last end are
    zeros. `bias` is `[G,N]`, for the first case only.
    """
    return _call_grouped_mm(mat_a, mat_b, offs, bias, out_dtype)
