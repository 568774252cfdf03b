"""The activations and the gate, each beside its derivative."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.eltwise import Activation
from ..._core.gate import Gating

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


def activate(x: Tensor, activation: Activation, like: Tensor, derivative: bool = False) -> Tensor:
    """In float64 if `like` is, and otherwise in float32, whose thresholds the kernels have."""
    algorithm, alpha, beta = activation
    if not algorithm:
        return torch.ones_like(x) if derivative else x
    return _ELTWISE[algorithm][derivative](
        x if like.dtype == torch.float64 else x.float(), alpha, beta
    )


def split(z: Tensor, gate: Gating) -> tuple[Tensor, ...]:
    """Views of g and u."""
    return (z[..., ::2], z[..., 1::2]) if gate.layout == "interleaved" else z.tensor_split(2, -1)


def activate_gated(z: Tensor, activation: Activation, gate: Gating, like: Tensor) -> Tensor:
    layout, limit, linear_offset = gate
    if layout == "none":
        return activate(z, activation, like)
    g, u = split(z, gate)
    return activate(g.clamp(max=limit), activation, like) * (u.clamp(-limit, limit) + linear_offset)


def gated_gradient(
    z: Tensor, grad: Tensor, activation: Activation, gate: Gating, like: Tensor
) -> Tensor:
    layout, limit, linear_offset = gate
    if layout == "none":
        return grad * activate(z, activation, like, derivative=True)
    (g, u), result = split(z, gate), torch.empty_like(z)
    grad_g, grad_u = split(result, gate)
    slope = activate(g.clamp(max=limit), activation, like, derivative=True)
    grad_g.copy_(torch.where(g > limit, 0, grad * (u.clamp(-limit, limit) + linear_offset) * slope))
    value = activate(g.clamp(max=limit), activation, like)
    grad_u.copy_(torch.where(u.abs() > limit, 0, grad * value))
    return result
