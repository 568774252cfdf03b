from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.eltwise import Eltwise, as_arguments, resolve_optional
from ..._core.qtensor import QTensor
from ..._runtime.problems import Operand
from .. import operands
from ..registry import autocast, composite
from . import quantized as grouped_gemm_quantized
from .autograd import product


@composite(
    "grouped_gemm(Tensor x, Tensor weight, Tensor offsets, Tensor? bias=None, *, "
    "str? activation=None, float? alpha=None, float? beta=None, ScalarType? out_dtype=None) "
    "-> Tensor"
)
def _grouped_gemm(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if not operands.all_floats((x.dtype, weight.dtype, out_dtype)):
        inputs = x, weight, offsets, bias
        return grouped_gemm_quantized.operator(*inputs, activation, alpha, beta, out_dtype, None)[0]
    eltwise = resolve_optional(activation, alpha, beta)
    x, weight = autocast(x, weight)
    return product("grouped_gemm", x, weight, offsets, bias, out_dtype, eltwise)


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
    if operands.has_two_levels(out_format, tensor_scale, out_dtype=out_dtype):
        return operands.in_two_levels(
            grouped_gemm(x, weight, offsets, bias, activation=activation, out_dtype=torch.float32)
        )
    quantized = isinstance(x, QTensor) or isinstance(weight, QTensor)
    tensors: Any = x, weight
    rows, stack = map(operands.data_of, tensors) if quantized else tensors
    checks.check_python_types(
        {"x": rows, "weight": stack, "offsets": offsets}, {"bias": bias}, out_dtype
    )
    name, alpha, beta = as_arguments(activation)
    if quantized or out_format is not None:
        inputs = x, weight, offsets, bias
        results = grouped_gemm_quantized.operator(*inputs, name, alpha, beta, out_dtype, out_format)
        if out_format is None:
            return results[0]
        return operands.as_quantized(results, out_format, weight.shape[2])
    return _grouped_gemm(rows, stack, offsets, bias, name, alpha, beta, out_dtype)
