"""How a router turns logits into a choice of experts and their weights."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from .checks import check_flag
from .eltwise import FLOAT32_MAX

_SCORINGS = ("softmax", "sigmoid")
# The kernels make one pass over the experts for each choice.
MAX_TOP_K = 1024


class Scoring(NamedTuple):
    top_k: int
    sigmoid: bool
    renormalize: bool
    groups: int
    top_groups: int
    scale: float


def _check_name(scoring: object) -> None:
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring must be one of {', '.join(_SCORINGS)}; got {scoring!r}")


def check_python_types(
    top_k: object,
    scoring: object,
    renormalize: object,
    groups: object,
    top_groups: object,
    scale: object,
) -> None:
    for name, count in ("top_k", top_k), ("groups", groups), ("top_groups", top_groups):
        is_absent = count is None and name != "top_k"
        if not is_absent and (isinstance(count, bool) or not isinstance(count, int)):
            raise TypeError(f"{name} must be an integer; got {count!r}")
    _check_name(scoring)
    check_flag("renormalize", renormalize)
    if not isinstance(scale, (float, int)):
        raise TypeError(f"scale must be a number; got {type(scale).__name__}")


def resolve(
    experts: int,
    top_k: int,
    scoring: str,
    renormalize: bool,
    groups: int | None,
    top_groups: int | None,
    scale: float,
) -> Scoring:
    _check_name(scoring)
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to experts={experts}; got {top_k}")
    if top_k > MAX_TOP_K or (top_groups or 0) > MAX_TOP_K:
        raise ValueError(
            f"top_k and top_groups must be at most {MAX_TOP_K}; got {top_k} and {top_groups}"
        )
    if not abs(scale) <= FLOAT32_MAX:
        raise ValueError(f"scale must be finite in float32; got {scale}")
    if groups is None or top_groups is None:
        if groups is not None or top_groups is not None:
            raise ValueError(f"groups and top_groups go together; got {groups} and {top_groups}")
        groups = top_groups = 1
    if groups < 1 or experts % groups:
        raise ValueError(f"groups must divide the {experts} experts; got {groups}")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be from 1 to groups={groups}; got {top_groups}")
    if top_k > top_groups * (experts // groups):
        raise ValueError(
            f"top_k={top_k} is more than the {top_groups * (experts // groups)} experts of "
            f"top_groups={top_groups} groups"
        )
    return Scoring(top_k, scoring == "sigmoid", renormalize, groups, top_groups, float(scale))


def shares(logits: Tensor, sigmoid: bool) -> Tensor:
    """The scores over their sum. Their logarithms cannot all underflow, as sigmoids can."""
    return (logsigmoid(logits) if sigmoid else logits).softmax(-1)
