"""How gemm, linear and inner_product each read their operands' dimensions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._core.checks import Shaped, check_shape
from ..._runtime.problems import Operand, with_data
from ..operands import data_of


class Form(NamedTuple):
    names: tuple[str, str]
    result_shape: Callable[[Shaped, Shaped], Sequence[int]]  # it checks the operands' shapes
    # Views of the operands that line up as contraction.py needs, with the summed dimensions last.
    line_up: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    summed_rank: Callable[[Tensor], int] = lambda a: 1


def _gemm_shape(a: Shaped, b: Shaped) -> Sequence[int]:
    if not len(a.shape):
        raise ValueError("a must have shape [..., M, K] or [K]; got []")
    k = a.shape[-1]
    if not len(b.shape) or b.shape[max(len(b.shape) - 2, 0)] != k:
        raise ValueError(f"b must have shape [..., K={k}, N] or [K={k}]; got {list(b.shape)}")
    rank = max(len(a.shape), len(b.shape))
    a_batch, b_batch = ((1,) * (rank - max(len(t.shape), 2)) + tuple(t.shape[:-2]) for t in (a, b))
    batch = []
    for a_size, b_size in zip(a_batch, b_batch, strict=True):
        if a_size != 1 and b_size != 1 and a_size != b_size:
            raise ValueError(
                "the batch dimensions of a and b must broadcast, each pair being equal, or one of "
                f"them 1 or missing; got {list(a.shape[:-2])} and {list(b.shape[:-2])}"
            )
        batch.append(b_size if a_size == 1 else a_size)
    return *batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ())


def _line_up_gemm(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if b.dim() == 1:
        return a, b
    return (a, b.mT) if a.dim() == 1 else (a.unsqueeze(-2), b.mT.unsqueeze(-3))


def _linear_shape(x: Shaped, weight: Shaped) -> Sequence[int]:
    if not len(x.shape):
        raise ValueError("x must have shape [..., K]; got []")
    check_shape("weight", weight, x, N=None, K=x.shape[-1])
    return *x.shape[:-1], weight.shape[0]


def check_features(name: str, first: str, tensor: Shaped) -> None:
    if not 2 <= len(tensor.shape) <= 5:
        raise ValueError(
            f"{name} must have shape [{first}, C, *S], with 2 to 5 dimensions; "
            f"got {list(tensor.shape)}"
        )


def _inner_product_shape(x: Shaped, weight: Shaped) -> Sequence[int]:
    check_features("x", "M", x)
    names = "C", *"DHW"[5 - len(x.shape) :]
    check_shape("weight", weight, x, N=None, **dict(zip(names, x.shape[1:], strict=True)))
    return x.shape[0], weight.shape[0]


FORMS = {
    "gemm": Form(("a", "b"), _gemm_shape, _line_up_gemm),
    "linear": Form(("x", "weight"), _linear_shape, lambda x, w: (x.unsqueeze(-2), w)),
    "inner_product": Form(
        ("x", "weight"),
        _inner_product_shape,
        lambda x, w: (x.unsqueeze(1), w),
        lambda x: x.dim() - 1,
    ),
}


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
