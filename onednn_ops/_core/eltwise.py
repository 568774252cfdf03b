"""The activations: oneDNN's eltwise algorithms, and torch's names for them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Each algorithm with the (alpha, beta) that give torch's function, in the order of the C ABI.
ALGORITHMS: dict[str, tuple[float, float]] = {
    "relu": (0.0, 0.0),
    "tanh": (0.0, 0.0),
    "elu": (1.0, 0.0),
    "square": (0.0, 0.0),
    "abs": (0.0, 0.0),
    "sqrt": (0.0, 0.0),
    "linear": (1.0, 0.0),
    "soft_relu": (1.0, 0.0),
    "logistic": (0.0, 0.0),
    "exp": (0.0, 0.0),
    "gelu_tanh": (0.0, 0.0),
    "swish": (1.0, 0.0),
    "log": (0.0, 0.0),
    "clip": (-math.inf, math.inf),
    "clip_v2": (-1.0, 1.0),
    "pow": (1.0, 1.0),
    "gelu_erf": (0.0, 0.0),
    "round": (0.0, 0.0),
    "mish": (0.0, 0.0),
    "hardswish": (1 / 6, 0.5),
    "hardsigmoid": (1 / 6, 0.5),
}

_NAMES: dict[str, tuple[str, float, float]] = {
    **{name: (name, *defaults) for name, defaults in ALGORITHMS.items()},
    "clamp": ("clip", -math.inf, math.inf),
    "gelu": ("gelu_erf", 0.0, 0.0),
    "hardtanh": ("clip_v2", -1.0, 1.0),
    "leaky_relu": ("relu", 0.01, 0.0),
    "logsigmoid": ("soft_relu", -1.0, 0.0),
    "quick_gelu": ("swish", 1.702, 0.0),
    "relu6": ("clip_v2", 0.0, 6.0),
    "sigmoid": ("logistic", 0.0, 0.0),
    "silu": ("swish", 1.0, 0.0),
    "softplus": ("soft_relu", 1.0, 0.0),
}

FLOAT32_MAX = 3.4028234663852886e38


class Activation(NamedTuple):
    """An activation with its defaults filled in."""

    algorithm: str = ""  # none
    alpha: float = 0.0
    beta: float = 0.0


NO_ACTIVATION = Activation()


def resolve(name: str, alpha: float | None, beta: float | None) -> Activation:
    if name not in _NAMES:
        raise ValueError(f"activation must be one of {', '.join(sorted(_NAMES))}; got {name!r}")
    algorithm, default_alpha, default_beta = _NAMES[name]
    alpha = default_alpha if alpha is None else float(alpha)
    beta = default_beta if beta is None else float(beta)
    if algorithm in ("clip", "clip_v2"):
        if not alpha <= beta:
            raise ValueError(f"activation {name} needs alpha <= beta; got {alpha} and {beta}")
    elif not (abs(alpha) <= FLOAT32_MAX and abs(beta) <= FLOAT32_MAX):
        raise ValueError(
            f"activation {name} needs alpha and beta finite in float32; got {alpha} and {beta}"
        )
    if algorithm == "soft_relu" and alpha == 0:
        raise ValueError(f"activation {name} divides by alpha, which therefore must not be 0")
    return Activation(algorithm, alpha, beta)


@dataclass(frozen=True)
class Eltwise:
    """An activation: one of oneDNN's 21 algorithms, or torch's name for one.

    A parameter that is left out gives torch's function, and one that is given has oneDNN's
    meaning: `Eltwise("swish")` is SiLU, and `Eltwise("swish", 1.702)` is `x * sigmoid(1.702 * x)`.
    """

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"Eltwise's name must be a string; got {type(self.name).__name__}")
        for label, value in ("alpha", self.alpha), ("beta", self.beta):
            if value is not None and not isinstance(value, (int, float)):
                raise TypeError(f"Eltwise's {label} must be a number; got {type(value).__name__}")
        resolve(self.name, self.alpha, self.beta)


Eltwise.__module__ = "onednn_ops"  # the name in pickles


def as_arguments(activation: Eltwise | str | None) -> tuple[str | None, float | None, float | None]:
    """The `activation`, `alpha` and `beta` of a public operator's schema."""
    if isinstance(activation, Eltwise):
        return activation.name, activation.alpha, activation.beta
    if activation is None or isinstance(activation, str):
        return activation, None, None
    raise TypeError(
        f"activation must be an Eltwise, a name such as 'silu', or None; got {activation!r}"
    )


def resolve_optional(name: str | None, alpha: float | None, beta: float | None) -> Activation:
    if name is not None:
        return resolve(name, alpha, beta)
    if alpha is not None or beta is not None:
        raise ValueError("alpha and beta belong to an activation, but activation is None")
    return NO_ACTIVATION
