"""optimize: which of a model's modules to swap and to quantize, and the log of it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch.nn import Linear, Module

from .._core.formats import find_format
from .._core.progress import progress
from ..nn._packed import PackedWeight
from ..nn._quantized import pack
from . import swap

_Model = TypeVar("_Model", bound=Module)
LOG = logging.getLogger("onednn_ops")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _checked_patterns(skip: object) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold patterns of module names; got {pattern!r}")
    return [str(pattern) for pattern in patterns]


def _routers(model: Module) -> set[Module]:
    """A rounding there sends a token to another expert. No flag marks one, so names must do."""
    found: set[Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        beside_experts = any(
            "expert" in f"{name} {type(child).__name__}".lower() for name, child in children.items()
        )
        counts = [getattr(child, "num_experts", None) for child in children.values()]
        for name, child in children.items():
            by_name = "router" in f"{name} {type(child).__name__}".lower()
            by_size = isinstance(child, Linear) and child.out_features in counts
            if by_name or (beside_experts and (by_size or name.endswith(("gate", "gating")))):
                found.update(child.modules())
    return found


def _log(outcomes: dict[str, list[str]]) -> None:
    for outcome, names in outcomes.items():
        alike = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) or "the model" for name in names)
        LOG.info("%s: %s (%d in all)", outcome, ", ".join(alike), len(names))


def _warn_unless_quantized(model: Module, format: str, outcomes: Iterable[str]) -> None:
    if not any(isinstance(m, PackedWeight) and m.format == format for m in model.modules()):
        why = "; ".join(outcomes) or "the model has no linear layers or experts"
        LOG.warning("no weight was quantized to %s: %s", format, why)


def optimize(model: _Model, *, weights: str | None = None, skip: Sequence[str] = ()) -> _Model:
    """Moves torch's `Linear` and `PReLU` and transformers' experts onto our kernels, in place.

    The modules and their parameters stay the same objects. The logger "onednn_ops" says, at level
    INFO, what was changed, what was left, and why.

    Args:
        weights: One of `quantize`'s formats. Weights are then packed and frozen, a layer at a time.
            Routers and tied weights stay in float.
        skip: Shell-style patterns for modules to leave alone, with all that they hold. A pattern
            may match any run of a name's dotted parts: "lm_head", "layers.0", "*_proj".
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if weights is not None:
        find_format(weights, "weights")
    named = list(model.named_modules(remove_duplicate=False))
    skipped: dict[Module, str] = {}
    for pattern in _checked_patterns(skip):
        matching = {module: pattern for name, module in named if _matches(name, pattern)}
        if not matching:
            LOG.warning("skip's pattern %r matches no module", pattern)
        skipped |= matching

    routers, needed_in_float = _routers(model), swap.weight_users(model)

    def why_it_stays_float(module: Module, kind: swap.Kind) -> str | None:
        if kind.quantized is None:
            return "it has no quantized form"
        return "it is a router" if module in routers else needed_in_float(module, kind)

    outcomes, to_quantize = defaultdict(list), []
    for name, module in model.named_modules():
        if (kind := swap.kind_of(module)) is None:
            continue
        present = getattr(module, kind.weights[0], None)
        if module in skipped:
            outcome = f"left {kind.label}, as skip has {skipped[module]!r}"
        elif reason := swap.why_it_stays(module, kind):
            outcome = f"left {kind.label}, as {reason}"
        elif isinstance(present, PackedWeight):
            outcome = f"left {kind.label}, as it is already {present.format}"
        elif weights is not None and not (reason := why_it_stays_float(module, kind)):
            outcome = f"quantized {kind.label} to {weights}"
            to_quantize.append((name, module, kind))
        elif isinstance(module, kind.ours):
            outcome = f"left {kind.label}, as {reason or 'it is already on our kernels'}"
        else:
            swap.swap(module, kind)
            outcome = f"swapped {kind.label}" + (
                f" but kept it float, as {reason}" if reason else ""
            )
        outcomes[outcome].append(name)

    for _, module, kind in progress(to_quantize, lambda item: f"{weights} {item[0]}"):
        packed = {w: pack(swap.float_weight(module, w), str(weights)) for w in kind.weights}
        swap.swap(module, kind, packed)
    _log(outcomes)
    if weights is not None:
        _warn_unless_quantized(model, weights, outcomes)
    return model
