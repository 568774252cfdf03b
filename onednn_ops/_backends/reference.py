"""The `reference` backend: plain PyTorch, which is also the specification.

It reads the offsets on the host, so on a GPU it syncs.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._eltwise import Activation
from .problems import EltwiseBackward, GroupSums, Problem, Product, for_each_group, spans

_Formula = Callable[[Tensor, float, float], Tensor]


def _gelu_tanh_derivative(x: Tensor, _a: float, _b: float) -> Tensor:
    c = math.sqrt(2 / math.pi)
    t = torch.tanh(c * (x + 0.044715 * x**3))
    return (1 + t) / 2 + x * (1 - t * t) * c * (1 + 0.134145 * x * x) / 2


def _softplus(x: Tensor) -> Tensor:
    return -F.logsigmoid(-x)


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(-x / math.sqrt(2)) / 2


def _where(condition: Tensor, like: Tensor, true: float, false: float) -> Tensor:
    return torch.full_like(like, false).masked_fill_(condition, true)


# Each algorithm and its derivative, of x, alpha and beta.
_ELTWISE: dict[str, tuple[_Formula, _Formula]] = {
    "relu": (
        lambda x, a, b: F.leaky_relu(x, a) if a else x.relu(),
        lambda x, a, b: _where(x > 0, x, 1, a),
    ),
    "tanh": (lambda x, a, b: x.tanh(), lambda x, a, b: 1 - x.tanh() ** 2),
    "elu": (lambda x, a, b: F.elu(x, a), lambda x, a, b: torch.where(x > 0, 1, a * x.exp())),
    "square": (lambda x, a, b: x * x, lambda x, a, b: 2 * x),
    "abs": (lambda x, a, b: x.abs(), lambda x, a, b: x.sign()),
    "sqrt": (lambda x, a, b: x.sqrt(), lambda x, a, b: 0.5 / x.sqrt()),
    "linear": (lambda x, a, b: a * x + b, lambda x, a, b: torch.full_like(x, a)),
    "soft_relu": (lambda x, a, b: _softplus(a * x) / a, lambda x, a, b: (a * x).sigmoid()),
    "logistic": (lambda x, a, b: x.sigmoid(), lambda x, a, b: x.sigmoid() * (-x).sigmoid()),
    "exp": (lambda x, a, b: x.exp(), lambda x, a, b: x.exp()),
    "gelu_tanh": (lambda x, a, b: F.gelu(x, approximate="tanh"), _gelu_tanh_derivative),
    "swish": (
        lambda x, a, b: x * (a * x).sigmoid(),
        lambda x, a, b: (a * x).sigmoid() * (1 + a * x * (-a * x).sigmoid()),
    ),
    "log": (lambda x, a, b: x.log(), lambda x, a, b: 1 / x),
    "clip": (lambda x, a, b: x.clamp(a, b), lambda x, a, b: _where((x > a) & (x <= b), x, 1, 0)),
    "clip_v2": (lambda x, a, b: x.clamp(a, b), lambda x, a, b: _where((x > a) & (x < b), x, 1, 0)),
    "pow": (
        lambda x, a, b: a * x ** x.new_tensor(b),
        lambda x, a, b: a * b * x ** x.new_tensor(b - 1) if b else torch.zeros_like(x),
    ),
    "gelu_erf": (
        lambda x, a, b: x * _normal_cdf(x),
        lambda x, a, b: _normal_cdf(x) + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi),
    ),
    "round": (lambda x, a, b: x.round(), lambda x, a, b: torch.zeros_like(x)),
    "mish": (
        lambda x, a, b: x * _softplus(x).tanh(),
        lambda x, a, b: (t := _softplus(x).tanh()) + x * x.sigmoid() * (1 - t * t),
    ),
    "hardswish": (
        lambda x, a, b: x * (a * x + b).clamp(0, 1),
        lambda x, a, b: torch.where((v := a * x + b) <= 0, 0, torch.where(v >= 1, 1, v + a * x)),
    ),
    "hardsigmoid": (
        lambda x, a, b: (a * x + b).clamp(0, 1),
        lambda x, a, b: _where(((v := a * x + b) > 0) & (v < 1), x, a, 0),
    ),
}


def _eltwise(x: Tensor, activation: Activation, out: Tensor, *, derivative: bool) -> Tensor:
    algorithm, alpha, beta = activation
    if out.dtype != torch.float64:  # a formula's thresholds are float32's
        x = x.float()
    return _ELTWISE[algorithm][derivative](x, alpha, beta)


def _wide(tensor: Tensor) -> Tensor:
    # float64 is beyond the reach of torch's TF32 flags, but not every device has it.
    has_float64 = tensor.device.type in ("cpu", "cuda") or tensor.dtype == torch.float64
    return tensor.double() if has_float64 else tensor.float()


def _product(p: Product) -> None:
    p.out.zero_()
    if p.pre_activation is not None:
        p.pre_activation.zero_()
    for group, (where, a, b) in enumerate(for_each_group(p)):
        if len(a) == 0:
            continue
        value = _wide(a) @ _wide(b)
        if p.bias is not None:
            value += p.bias[group]
        if p.pre_activation is not None:
            p.pre_activation[where] = value
        if p.activation[0]:
            value = _eltwise(value, p.activation, p.a, derivative=False)
        p.out[where] = value


def _eltwise_backward(p: EltwiseBackward) -> None:
    p.out.copy_(p.grad * _eltwise(p.pre_activation, p.activation, p.out, derivative=True))


def _group_sums(p: GroupSums) -> None:
    for group, rows in enumerate(spans(p.offsets, len(p.rows))):
        p.out[group] = _wide(p.rows[rows]).sum(0)


def solve(problem: Problem, engine: str) -> str:
    with torch.no_grad(), torch._C._DisableAutocast():
        if isinstance(problem, Product):
            _product(problem)
        elif isinstance(problem, EltwiseBackward):
            _eltwise_backward(problem)
        else:
            _group_sums(problem)
    return "torch"
