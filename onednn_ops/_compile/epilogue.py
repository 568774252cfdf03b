"""Finds the additions and the activation that follow a linear layer and can join its kernel."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from .._core.eltwise import Activation, resolve
from .nodes import arguments_of, is_written, laid_out_alike, name_of, suit_our_kernels, value_of

_Spelling = tuple[str, float | None, float | None]
_AS_THEY_ARE = "relu relu6 silu sigmoid tanh mish hardswish hardsigmoid"

# torch's function: its parameters with their defaults, and what they are in oneDNN's terms.
_ACTIVATIONS: dict[str, tuple[dict[str, Any], Callable[..., _Spelling | None]]] = {
    **{name: ({}, lambda name=name: (name, None, None)) for name in _AS_THEY_ARE.split()},
    "log_sigmoid": ({}, lambda: ("logsigmoid", None, None)),
    "gelu": (
        {"approximate": "none"},
        lambda approximate: ("gelu_tanh" if approximate == "tanh" else "gelu_erf", None, None),
    ),
    "leaky_relu": ({"negative_slope": 0.01}, lambda slope: ("relu", slope, None)),
    "elu": ({"alpha": 1.0}, lambda alpha: ("elu", alpha, None)),
    "hardtanh": ({"min_val": -1.0, "max_val": 1.0}, lambda low, high: ("hardtanh", low, high)),
    # Above its threshold torch's is the identity. From 20 on, float32 cannot tell the difference.
    "softplus": (
        {"beta": 1.0, "threshold": 20.0},
        lambda beta, threshold: ("softplus", beta, None) if threshold >= 20 else None,
    ),
}

# A product may be delayed past these: they write to nothing, and change no mode.
_HARMLESS = {
    *("linear", "onednn_ops::linear", "matmul", "add", "sub", "mul", "truediv"),
    *("getitem", "size", "view", "reshape", "expand", "unsqueeze", "transpose", "permute", "to"),
}


def _activation(node: Node) -> Activation | None:
    known = _ACTIVATIONS.get(name_of(node).removesuffix("_"))
    if known is None:
        return None
    parameters, spell = known
    arguments = arguments_of(node, "input", **parameters, inplace=False)
    if arguments is None or not isinstance(arguments["inplace"], bool):
        return None
    values = [arguments[name] for name in parameters]
    if not all(isinstance(value, (int, float, str)) for value in values):
        return None
    spelling = spell(*values)
    try:
        return None if spelling is None else resolve(*spelling)
    except ValueError:  # torch takes parameters that we do not, such as an infinite slope
        return None


def _is_idle_dropout(node: Node) -> bool:
    arguments = arguments_of(node, "input", p=0.5, training=True, inplace=False)
    if name_of(node) != "dropout" or arguments is None:
        return False
    return arguments["training"] is False or arguments["p"] == 0


def _addend(node: Node, product: Node) -> tuple[Node, float] | None:
    """What `node` adds to the product, and its factor."""
    name, arguments = name_of(node), arguments_of(node, "input", "other", alpha=1)
    if name not in ("add", "add_", "iadd") or arguments is None:
        return None
    first, second, alpha = arguments["input"], arguments["other"], arguments["alpha"]
    if second is product and name == "add" and alpha == 1:
        first, second = second, first
    if first is not product or second is product or not isinstance(alpha, (int, float)):
        return None
    if not (suit_our_kernels(product, second) and laid_out_alike(product, node)):
        return None
    # Our backward pass holds the addend, which torch's does not.
    return None if value_of(node).requires_grad and is_written(second) else (second, float(alpha))


def _only_user(node: Node) -> Node | None:
    if len(node.users) != 1:
        return None
    (user,) = node.users
    between = node.next
    while between is not user:
        if name_of(between) not in _HARMLESS or "out" in between.kwargs:
            return None
        between = between.next
    return user if suit_our_kernels(node, user) else None


def find_epilogue(product: Node, has_bias: bool) -> tuple[list[Node], dict[str, Any]]:
    """The nodes from the product on that one call can replace, and that call's further options."""
    chain = [product]
    options: dict[str, Any] = {}
    while user := _only_user(chain[-1]):
        if activation := _activation(user):
            options |= dict(zip(("activation", "alpha", "beta"), activation, strict=True))
            return [*chain, user], options
        if found := _addend(user, chain[-1]):
            addend, scale = found
            term = value_of(addend)
            # Autocast would narrow a bias, and leaves a residual as it is.
            like_bias = term.dim() == 1 and scale == 1 and term.dtype == value_of(product).dtype
            if like_bias and not has_bias:
                options["bias"], has_bias = addend, True
            elif "residual" not in options:
                options |= {"residual": addend, "residual_scale": scale}
            else:
                break
        elif not _is_idle_dropout(user):
            break
        chain.append(user)
    return chain, options
