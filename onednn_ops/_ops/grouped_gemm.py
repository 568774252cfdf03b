import torch
from torch import Tensor

from .._eltwise import NO_ACTIVATION, Eltwise, as_arguments, resolve
from . import checks
from .product import product
from .registry import autocast, composite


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
    *,
    activation: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    checks.check_placement(x=x, weight=weight, offsets=offsets, bias=bias)
    checks.check_shape("x", x, T=None, K=None)
    checks.check_shape("weight", weight, G=None, K=x.shape[1], N=None)
    checks.check_shape("offsets", offsets, G=weight.shape[0])
    checks.check_dtype("offsets", offsets.dtype, checks.INDICES)
    if bias is not None:
        checks.check_shape("bias", bias, G=weight.shape[0], N=weight.shape[2])
    if activation is None and not (alpha is None and beta is None):
        raise ValueError("alpha and beta belong to an activation, but activation is None")
    eltwise = NO_ACTIVATION if activation is None else resolve(activation, alpha, beta)

    x, weight = autocast(x, weight)
    checks.check_product_types(("x", "weight"), x, weight, bias, out_dtype)
    return product("grouped_gemm", x, weight, offsets, bias, out_dtype, eltwise)


def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Eltwise | str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(x[rows of g] @ weight[g] + bias[g])` for every group g.

    Args:
        x: `[T,K]`, the groups' rows one after another; float32, bfloat16, float16 or float64.
        weight: `[G,K,N]` in x's type. It is read in place, so pass `w.mT` for a `[G,N,K]` one.
        offsets: `[G]`, int32 or int64. Each group's end row: sizes 3, 0, 2 give 3, 3, 5.
        bias: `[G,N]`.
        activation: An `Eltwise` or a name such as `"silu"`.
        out_dtype: The result's type, by default x's. Sums are float32 and are rounded once.

    Returns:
        `[T,N]`. Rows past the last offset are zeros.
    """
    checks.check_python_types(
        {"x": x, "weight": weight, "offsets": offsets}, {"bias": bias}, out_dtype
    )
    name, alpha, beta = as_arguments(activation)
    return _grouped_gemm(
        x, weight, offsets, bias, activation=name, alpha=alpha, beta=beta, out_dtype=out_dtype
    )
