"""The private operators of a grouped product. Their callers have checked the arguments."""

import torch
from torch import Tensor

from .._backends.choice import is_set
from .._backends.problems import EltwiseBackward, GroupSums, Plan, Product, dense
from .._checks import Shaped
from . import limits
from .registry import native


def check_offsets(operator: str, a: Shaped, b: Shaped, offsets: Tensor | None, *_: object) -> None:
    """On a GPU, reading the offsets would sync with the host, so the kernels clamp them."""
    if offsets is None:
        return
    name = "offs" if operator.startswith("grouped_mm") else "offsets"
    limits.check_count(name, offsets.numel(), "groups", limits.MOST_GROUPS)
    if not (offsets.is_cpu or is_set("ONEDNN_OPS_CHECK")):
        return
    size, ends = a.shape[0 if len(b.shape) == 3 else 1], offsets.tolist()
    if (bounded := [0, *ends, size]) == sorted(bounded):
        return
    group = next(i for i, end in enumerate(ends) if not bounded[i] <= end <= size)
    raise ValueError(
        f"{name} holds each group's end, so it must start at 0 or more, never decrease, "
        f"and stay within the {size} that the groups divide; {name}[{group}] is {ends[group]}"
        + (f", after {ends[group - 1]}" if group else "")
    )


@native(
    "_product(str operator, Tensor a, Tensor b, Tensor? offsets, Tensor? bias, "
    "ScalarType out_dtype, str algorithm, float alpha, float beta, "
    "ScalarType? pre_activation_dtype) -> Tensor[]",
    check_values=lambda *arguments: check_offsets(*arguments),
)
def product(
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
) -> Plan:
    """The product and, if its type is given, the pre-activation.

    The operands' ranks say which dimension is ragged, as in problems.Ragged.
    """
    shape: tuple[int, ...] = a.shape[-2], b.shape[-1]
    if offsets is None:
        shape = a.shape[0], *shape
    elif b.dim() == 2:
        shape = offsets.shape[0], *shape
    out = a.new_empty(shape, dtype=out_dtype)
    kept = None if pre_activation_dtype is None else a.new_empty(shape, dtype=pre_activation_dtype)
    yield [out] if kept is None else [out, kept]

    if offsets is not None:
        offsets = yield from dense(offsets)
    bias = None if bias is None else bias.unsqueeze(1)
    yield Product(out, a, b, offsets, bias, kept, (algorithm, alpha, beta))


_ELTWISE_ARGUMENTS = "pre_activation, Tensor grad, str algorithm, float alpha, float beta"


@native(f"_eltwise_backward(Tensor {_ELTWISE_ARGUMENTS}) -> Tensor[]", "eltwise_backward")
def eltwise_backward(
    pre_activation: Tensor, grad: Tensor, algorithm: str, alpha: float, beta: float
) -> Plan:
    out = pre_activation.new_empty(pre_activation.shape)
    yield [out]
    yield EltwiseBackward(out, grad, pre_activation, (algorithm, alpha, beta))


@native(f"_eltwise_backward_in_place(Tensor(a!) {_ELTWISE_ARGUMENTS}) -> ()", "eltwise_backward")
def eltwise_backward_in_place(
    pre_activation: Tensor, grad: Tensor, algorithm: str, alpha: float, beta: float
) -> Plan:
    yield []
    yield EltwiseBackward(pre_activation, grad, pre_activation, (algorithm, alpha, beta))


@native(
    "_group_sums(Tensor rows, Tensor offsets, ScalarType out_dtype) -> Tensor[]", "bias_backward"
)
def group_sums(rows: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Plan:
    out = rows.new_empty((offsets.shape[0], rows.shape[1]), dtype=out_dtype)
    yield [out]
    yield GroupSums(out, rows, (yield from dense(offsets)))
