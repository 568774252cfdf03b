"""Tokens and their routing with any leading sizes, as the MoE modules take them."""

from torch import Tensor

from .._core.checks import FLOATS, check_dtype, check_python_types


def check_tokens(x: Tensor, hidden: int) -> None:
    check_python_types({"x": x}, {}, None)
    check_dtype("x", x.dtype, FLOATS)
    if x.dim() == 0 or x.shape[-1] != hidden:
        raise ValueError(f"x must have shape [..., hidden={hidden}]; got {list(x.shape)}")


def check_routing(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    routing = {"expert_ids": expert_ids, "expert_weights": expert_weights}
    check_python_types({**routing}, {}, None)
    for name, tensor in routing.items():
        if tensor.dim() != x.dim() or tensor.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"{name} must have shape [..., top_k] with x's leading sizes, "
                f"{list(x.shape[:-1])}; got {list(tensor.shape)}"
            )


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0) if tensor.dim() == 1 else tensor.flatten(0, -2)
