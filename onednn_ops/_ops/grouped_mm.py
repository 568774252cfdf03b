import torch
from torch import Tensor

from .. import _checks as checks
from .product import product
from .registry import autocast, composite


def _check_shapes(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None, bias: Tensor | None) -> None:
    for name, matrix in ("mat_a", mat_a), ("mat_b", mat_b):
        if matrix.dim() not in (2, 3):
            raise ValueError(f"{name} must be 2-D or 3-D; got shape {list(matrix.shape)}")
    groups = mat_a.shape[0] if mat_a.dim() == 3 else None
    if mat_b.dim() == 3:
        checks.check_shape("mat_b", mat_b, G=groups, K=mat_a.shape[-1], N=None)
        groups = mat_b.shape[0]
    else:
        checks.check_shape("mat_b", mat_b, K=mat_a.shape[-1], N=None)

    if mat_a.dim() == mat_b.dim() == 3:
        if offs is not None:
            raise ValueError("offs must be None when mat_a and mat_b are both 3-D")
    elif offs is None:
        raise ValueError("offs is needed when mat_a or mat_b is 2-D")
    else:
        checks.check_shape("offs", offs, G=groups)
        checks.check_dtype("offs", offs.dtype, checks.INDICES)

    if bias is not None:
        if (mat_a.dim(), mat_b.dim()) != (2, 3):
            raise ValueError("bias needs a 2-D mat_a and a 3-D mat_b")
        checks.check_shape("bias", bias, G=groups, N=mat_b.shape[2])


@composite(
    "grouped_mm(Tensor mat_a, Tensor mat_b, *, Tensor? offs=None, Tensor? bias=None, "
    "ScalarType? out_dtype=None) -> Tensor"
)
def _grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    checks.check_placement(mat_a=mat_a, mat_b=mat_b, offs=offs, bias=bias)
    _check_shapes(mat_a, mat_b, offs, bias)
    mat_a, mat_b = autocast(mat_a, mat_b)
    checks.check_product_types(("mat_a", "mat_b"), mat_a, mat_b, bias, out_dtype)
    if mat_a.dim() > mat_b.dim():  # ragged columns are the ragged rows of the transpose
        return product("grouped_mm", mat_b.mT, mat_a.mT, offs, None, out_dtype).mT.contiguous()
    return product("grouped_mm", mat_a, mat_b, offs, bias, out_dtype)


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
    checks.check_python_types(
        {"mat_a": mat_a, "mat_b": mat_b}, {"offs": offs, "bias": bias}, out_dtype
    )
    return _grouped_mm(mat_a, mat_b, offs=offs, bias=bias, out_dtype=out_dtype)
