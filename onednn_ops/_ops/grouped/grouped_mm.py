import torch
from torch import Tensor

from ..._core import checks
from ..registry import autocast, composite
from .autograd import product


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
    mat_a, mat_b = autocast(mat_a, mat_b)
    if mat_a.dim() <= mat_b.dim():
        return product("grouped_mm", mat_a, mat_b, offs, bias, out_dtype)
    # Ragged columns are the ragged rows of the transpose, whose errors would swap the two names.
    checks.check_placement(mat_a=mat_a, mat_b=mat_b, offs=offs, bias=bias)
    checks.check_grouped_mm_shapes(mat_a, mat_b, offs, bias)
    checks.check_product_types(("mat_a", "mat_b"), mat_a, mat_b, bias, out_dtype)
    return product("grouped_mm", mat_b.mT, mat_a.mT, offs, None, out_dtype).mT.contiguous()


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
