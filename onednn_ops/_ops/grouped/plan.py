"""The private operators of a grouped product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends.choice import is_set
from ..._core import checks
from ..._core.checks import Shaped
from ..._runtime.problems import EltwiseBackward, Gemm, GroupSums, Plan, Steps, dense
from .. import limits
from ..registry import native


def check_offsets(name: str, a: Shaped, b: Shaped, offsets: Tensor | None) -> None:
    """On a GPU, reading the offsets would sync with the host, so the kernels clamp them."""
    if offsets is None or not (offsets.is_cpu or is_set("ONEDNN_OPS_CHECK")):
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


def dense_offsets(name: str, offsets: Tensor) -> Steps:
    limits.check_count(name, offsets.numel(), "groups", limits.MAX_GROUPS)
    return (yield from dense(offsets))


def _plan_product(
    offsets_name: str,
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str = "",
    alpha: float = 0.0,
    beta: float = 0.0,
    keep: bool = False,
) -> Plan:
    """The product and, if `keep`, the pre-activation.

    The operands' ranks say which dimension is ragged, as in problems.Ragged.
    """
    shape: tuple[int, ...] = a.shape[-2], b.shape[-1]
    if offsets is None:
        shape = a.shape[0], *shape
    elif b.dim() == 2:
        shape = offsets.shape[0], *shape
    out = a.new_empty(shape, dtype=out_dtype)
    kept = a.new_empty(shape, dtype=torch.promote_types(a.dtype, out.dtype)) if keep else None
    yield [out] if kept is None else [out, kept]

    if offsets is not None:
        offsets = yield from dense_offsets(offsets_name, offsets)
    bias = None if bias is None else bias.unsqueeze(1)
    yield Gemm(out, a, b, offsets, bias, kept, (algorithm, alpha, beta))


def _forward(
    name: str, names: tuple[str, str, str], check_shapes: Callable[..., None]
) -> Callable[..., list[Tensor]]:
    """A public operator's forward pass. Its checks are in the plan, so a repeated call skips them.

    `names` are those of the operands and the offsets. `check_shapes` takes these and the bias.
    """
    first, second, ends = names

    def plan(
        a: Tensor,
        b: Tensor,
        offsets: Tensor | None,
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        *options: Any,
    ) -> Plan:
        check_shapes(a, b, offsets, bias)
        checks.check_product_types((first, second), a, b, bias, out_dtype)
        return _plan_product(ends, a, b, offsets, bias, out_dtype, *options)

    return native(
        f"_{name}(Tensor {first}, Tensor {second}, Tensor? {ends}, Tensor? bias, "
        "ScalarType? out_dtype, str algorithm, float alpha, float beta, bool keep) -> Tensor[]",
        name,
        lambda a, b, offsets, *_: check_offsets(ends, a, b, offsets),
    )(plan)


FORWARD = {
    name: _forward(name, names, check_shapes)
    for name, names, check_shapes in (
        ("grouped_gemm", ("x", "weight", "offsets"), checks.check_grouped_shapes),
        ("grouped_mm", ("mat_a", "mat_b", "offs"), checks.check_grouped_mm_shapes),
    )
}


@native(
    "_product(str operator, Tensor a, Tensor b, Tensor? offsets, ScalarType out_dtype) -> Tensor[]",
    check_values=lambda _, a, b, offsets, out_dtype: check_offsets("offsets", a, b, offsets),
)
def product(
    operator: str, a: Tensor, b: Tensor, offsets: Tensor | None, out_dtype: torch.dtype
) -> Plan:
    """One of a backward pass."""
    return _plan_product("offsets", a, b, offsets, None, out_dtype)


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
