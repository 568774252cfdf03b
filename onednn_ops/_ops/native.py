"""The private operators that call a backend. Their callers have checked the arguments."""

import torch
from torch import Tensor

from .. import _backends
from .._backends.problems import EltwiseBackward, GroupSums, Product
from .registry import native


def _empty_product(
    operator: str,
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    algorithm: str,
    alpha: float,
    beta: float,
    pre_activation_dtype: torch.dtype | None,
) -> list[Tensor]:
    shape: tuple[int, ...] = a.shape[-2], b.shape[-1]
    if offsets is None:
        shape = a.shape[0], *shape
    elif b.dim() == 2:
        shape = offsets.shape[0], *shape
    out = a.new_empty(shape, dtype=out_dtype)
    if pre_activation_dtype is None:
        return [out]
    return [out, a.new_empty(shape, dtype=pre_activation_dtype)]


def _product(
    operator: str,
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    algorithm: str,
    alpha: float,
    beta: float,
    pre_activation_dtype: torch.dtype | None,
) -> list[Tensor]:
    activation = algorithm, alpha, beta
    results = _empty_product(
        operator, a, b, offsets, bias, out_dtype, *activation, pre_activation_dtype
    )
    if offsets is not None:
        name = "offs" if operator.startswith("grouped_mm") else "offsets"
        _backends.check_offsets(name, offsets, a.shape[0 if b.dim() == 3 else 1])
        offsets = offsets.contiguous()
    pre_activation = None if pre_activation_dtype is None else results[1]
    _backends.solve(operator, Product(results[0], a, b, offsets, bias, pre_activation, activation))
    return results


# The operands' ranks say which dimension is ragged, as in problems.Ragged. The results are the
# product and, if its type is given, the pre-activation. `operator` is the name to report.
product = native(
    "_product(str operator, Tensor a, Tensor b, Tensor? offsets, Tensor? bias, "
    "ScalarType out_dtype, str algorithm, float alpha, float beta, "
    "ScalarType? pre_activation_dtype) -> Tensor[]",
    _product,
    _empty_product,
)


def _empty_eltwise_backward(pre_activation: Tensor, *_: object) -> Tensor:
    return pre_activation.new_empty(pre_activation.shape)


def _eltwise_backward_into(
    out: Tensor, pre_activation: Tensor, grad: Tensor, algorithm: str, alpha: float, beta: float
) -> Tensor:
    problem = EltwiseBackward(out, grad, pre_activation, (algorithm, alpha, beta))
    _backends.solve("eltwise_backward", problem)
    return out


def _eltwise_backward_in_place(pre_activation: Tensor, *arguments: object) -> None:
    _eltwise_backward_into(pre_activation, pre_activation, *arguments)  # type: ignore[arg-type]


_ELTWISE_ARGUMENTS = "pre_activation, Tensor grad, str algorithm, float alpha, float beta"
eltwise_backward = native(
    f"_eltwise_backward(Tensor {_ELTWISE_ARGUMENTS}) -> Tensor",
    lambda *arguments: _eltwise_backward_into(_empty_eltwise_backward(*arguments), *arguments),
    _empty_eltwise_backward,
)
eltwise_backward_in_place = native(
    f"_eltwise_backward_in_place(Tensor(a!) {_ELTWISE_ARGUMENTS}) -> ()",
    _eltwise_backward_in_place,
    lambda *_: None,
)


def _empty_group_sums(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    return rows.new_empty((offsets.shape[0], rows.shape[1]), dtype=out_dtype)


def _group_sums(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    out = _empty_group_sums(rows, offsets, out_dtype)
    _backends.solve("bias_backward", GroupSums(out, rows, offsets.contiguous()))
    return out


group_sums = native(
    "_group_sums(Tensor rows, Tensor offsets, ScalarType out_dtype) -> Tensor",
    _group_sums,
    _empty_group_sums,
)
