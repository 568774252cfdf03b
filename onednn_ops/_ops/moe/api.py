"""The fused mixture-of-experts layer: its checks, its autograd, and the public function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends import line_elements
from ..._core import checks, eltwise, lora
from ..._core import gate as gates
from ..._core.eltwise import Eltwise
from ..._core.gate import Gate
from ..._core.lora import Lora
from ..._runtime.problems import Operand
from .. import operands
from ..autograd import Family
from ..native import Wanted
from ..registry import autocast, composite, composite_of_parts, from_keywords, keyword_schema
from ..shortcut import shortcut
from . import plan
from .plan import Options

_PLAIN_GATE = Gate()


def _backward(
    grad: Tensor,
    inputs: Sequence[Any],
    kept: Sequence[Tensor],
    options: Options,
    wanted: Wanted,
    overwrite: bool,
) -> Sequence[Tensor]:
    x, _, *parameters = inputs
    return plan.backward(grad, x, *parameters, *kept, options, (wanted[0], *wanted[2:]), overwrite)


def _check_differentiable(
    x: Tensor, ids: Tensor, weights: Tensor, up: Operand, down: Operand, *_: Any
) -> None:
    operands.check_frozen(up=up, down=down)


def _drop_ids(tensors: list[Any], *_: Any) -> None:
    """The backward pass reads the routing that was made from them."""
    tensors[1] = None


_MOE = Family("Moe", plan.forward, _backward, _check_differentiable, _drop_ids)


def _apply(
    x: Operand,
    up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    beta: float | None = None,
    gate: str = "halves",
    limit: float | None = None,
    linear_offset: float = 0.0,
    up_lora_a: Tensor | None = None,
    up_lora_b: Tensor | None = None,
    up_lora_scale: float = 1.0,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
    down_lora_scale: float = 1.0,
) -> Tensor:
    """Every entry comes here."""
    gating = gates.resolve(gate, limit, linear_offset)
    factors = up_lora_a, up_lora_b, down_lora_a, down_lora_b
    is_adapted = any(factor is not None for factor in factors)
    adapting = (up_lora_scale, down_lora_scale, line_elements(x.device)) if is_adapted else ()
    options = Options(*eltwise.resolve(activation, alpha, beta), *gating, *adapting)
    x, up, down = autocast(x, up, down)
    if not operands.is_float(x):
        operands.check_operands({"x": x, "up": up, "down": down})
        if torch.is_grad_enabled():
            operands.check_frozen(x=x)
        dtype = operands.default_dtype(x, up)
        x = operands.as_float(x, dtype if dtype in checks.FLOATS else torch.float32)
    elif operands.is_float(up) and operands.is_float(down):
        for name, weight in ("up", up), ("down", down):
            checks.check_product_types(
                ("x", name), operands.data_of(x), operands.data_of(weight), None, None
            )
    return _MOE((x, expert_ids, expert_weights, up, down, up_bias, down_bias, *factors), options)[0]


_LORAS = ", ".join(
    f"Tensor? {name}_a=None, Tensor? {name}_b=None, float {name}_scale=1.0"
    for name in ("up_lora", "down_lora")
)
_SHARED = (
    "(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor up, Tensor down, *, "
    "Tensor? up_bias=None, Tensor? down_bias=None, str activation='silu', float? alpha=None, "
    f"float? beta=None, str gate='halves', float? limit=None, float linear_offset=0.0, {_LORAS}"
)


@composite(f"moe{_SHARED}) -> Tensor")
def _plain(
    x: Operand,
    ids: Tensor,
    weights: Tensor,
    up: Operand,
    down: Operand,
    *others: Any,
    **keywords: Any,
) -> Tensor:
    return _apply(x, up, down, ids, weights, *others, **keywords)


@composite(f"moe_quantized{_SHARED}, {keyword_schema('x', 'up', 'down')}) -> Tensor")
def _quantized(
    x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, **keywords: Any
) -> Tensor:
    named = {"x": x, "up": up, "down": down}.items()
    rows, first, second = (from_keywords(name, data, keywords) for name, data in named)
    return _apply(rows, first, second, ids, weights, **keywords)


_general = composite_of_parts(
    "moe",
    ("x", "up", "down"),
    "Tensor expert_ids, Tensor expert_weights, Tensor? up_bias, Tensor? down_bias, str activation, "
    f"float? alpha, float? beta, str gate, float? limit, float linear_offset, {_LORAS}) -> Tensor",
    _apply,
)


def _call(
    x: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Eltwise | str | None,
    gate: Gate | None,
    *loras: Any,
) -> Tensor:
    required = {
        "x": operands.data_of(x),
        "expert_ids": expert_ids,
        "expert_weights": expert_weights,
        "up": operands.data_of(up),
        "down": operands.data_of(down),
    }
    checks.check_python_types(required, {"up_bias": up_bias, "down_bias": down_bias}, None)
    name, alpha, beta = eltwise.as_arguments(activation)
    rest = (
        up_bias,
        down_bias,
        "linear" if name is None else name,
        alpha,
        beta,
        *gates.as_arguments(gate),
        *loras,
    )
    if isinstance(x, Tensor) and isinstance(up, Tensor) and isinstance(down, Tensor):
        return _plain(x, expert_ids, expert_weights, up, down, *rest)
    return _general(x, up, down, expert_ids, expert_weights, *rest)


_repeatable_call = shortcut(operands=7, keyed_by=3)(_call)


def moe(
    x: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Eltwise | str | None = "silu",
    gate: Gate | None = _PLAIN_GATE,
    up_lora: Lora | None = None,
    down_lora: Lora | None = None,
) -> Tensor:
    """For each token, the sum over its experts e of `weight * (down[e] @ hidden + down_bias[e])`.

    `hidden` is `activation(g) * u`, where g and u are the halves of `up[e] @ x + up_bias[e]`.

    Args:
        x: `[T,H]`; float32, bfloat16, float16 or float64. A QTensor is dequantized first.
        expert_ids: `[T,top_k]`, int32 or int64. An id outside `[0, E)` is skipped.
        expert_weights: `[T,top_k]`. It may be float32 beside 16-bit data, as may the biases.
        up: `[E,2I,H]`, or `[E,I,H]` without a gate. Transposed views are read in place.
        down: `[E,H,I]`. Each of the two has x's type, or is int8, uint8, fp8 or a QTensor.
        up_bias: `[E,2I]`, or `[E,I]` without a gate.
        down_bias: `[E,H]`.
        activation: An `Eltwise` or a name.
        gate: How g and u are laid out and clamped. With None, `hidden` is the activation alone.
        up_lora, down_lora: Low-rank adapters on the two weights. No summed weight is formed.

    Returns:
        `[T,H]` in x's type.
    """
    arguments = x, expert_ids, expert_weights, up, down, up_bias, down_bias, activation, gate
    if up_lora is None and down_lora is None:
        return _repeatable_call(*arguments)
    loras = *lora.as_arguments("up_lora", up_lora), *lora.as_arguments("down_lora", down_lora)
    return _call(*arguments, *loras)
