"""optimize and dequantize, and the log of what they did."""

import importlib.util
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module, Parameter

from .._core.progress import progress
from ..nn._packed_weight import PackedWeight
from . import accelerate_hooks, pretrained, swap
from .policy import Decision, Policy, Weights, passed_over

Model = TypeVar("Model", bound=Module)
LOG = logging.getLogger("onednn_ops")


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _alike(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) or "the model" for name in names))


def _outcome(decision: Decision, was_ours: bool) -> str:
    label, reason = decision.kind.label, decision.reason
    if decision.format:
        return f"quantized {label} to {decision.format}"
    if was_ours or not decision.swaps:
        return f"left {label}, as {reason or 'it is already on our kernels'}"
    return f"swapped {label}" + (f" but kept it float, as {reason}" if reason else "")


def report(
    model: Module, policy: Policy, decisions: Mapping[str, Decision], were_ours: Iterable[str] = ()
) -> None:
    for argument, pattern in policy.unused_patterns(model):
        LOG.warning("the pattern %r in %s matches no module", pattern, argument)
    outcomes, ours = defaultdict(list), set(were_ours)
    for name, decision in decisions.items():
        outcomes[_outcome(decision, name in ours)].append(name)
    for outcome, names in outcomes.items():
        LOG.info("%s: %s (%d in all)", outcome, _alike(names), len(names))
    if policy.weights is None:
        return
    wanted = policy.weights.values() if isinstance(policy.weights, dict) else [policy.weights]
    present = {p.format for p in model.parameters() if isinstance(p, PackedWeight)}
    for format in dict.fromkeys(f for f in wanted if f and f not in present):
        why = "; ".join(outcomes) or "the model has no linear layers or experts"
        LOG.warning("no weight was quantized to %s: %s", format, why)
    left = defaultdict(list)
    for name, reason in passed_over(model, policy, decisions).items():
        left[reason].append(name)
    for reason, names in left.items():
        LOG.warning("large weights stay float, as %s: %s", reason, _alike(names))


def join_peft() -> None:
    """A program that has imported neither library should not wait seconds for them."""
    if sys.modules.keys() & {"peft", "transformers"} and importlib.util.find_spec("peft"):
        try:
            from . import peft_layers  # noqa: F401
        except Exception as error:  # a broken PEFT must not stop a program that never uses it
            LOG.warning("PEFT cannot use moe's adapters, or merge into float weights: %s", error)


def optimize(
    model: Model,
    *,
    weights: Weights = None,
    block: Sequence[int] | None = None,
    skip: Sequence[str] = (),
) -> Model:
    """Moves torch's `Linear` and `PReLU` and transformers' experts onto our kernels, in place.

    The modules and their float parameters stay the same objects. The logger "onednn_ops" says, at
    level INFO, what was changed, what was left, and why.

    Args:
        weights: One of `quantize`'s formats. Weights are then packed and frozen, a layer at a time.
            Heads, routers, adapters and tied weights stay float. Beside experts in 4 bits, other
            layers get `int8`. Or a mapping from patterns, as in `skip`, to a format or None, where
            the first match wins. A pattern that ends in a head's or a router's name quantizes it.
        block: `quantize`'s, for the formats that `weights` names.
        skip: Shell-style patterns for modules to leave alone, with all that they hold. A pattern
            may match any run of a name's dotted parts: "lm_head", "layers.0", "*_proj".
    """
    check_model(model)
    policy = Policy(weights, block, skip)
    decisions, offloaded = policy.decide(model), accelerate_hooks.offloaded_weights(model)
    modules = dict(model.named_modules())
    were_ours = [name for name, d in decisions.items() if isinstance(modules[name], d.kind.ours)]
    for name, decision in decisions.items():
        places = [offloaded.get((modules[name], weight), ...) for weight in decision.kind.weights]
        if decision.format and None in places:
            decisions[name] = Decision(
                decision.kind, True, reason="they are on a disk", is_meant=False
            )
        if decision.swaps and name not in were_ours:
            swap.swap(modules[name], decision.kind)

    to_pack = [(name, d, d.format) for name, d in decisions.items() if d.format]
    for name, decision, format in progress(to_pack, lambda item: f"{item[2]} {item[0]}"):
        module, kind = modules[name], decision.kind
        packed = {
            w: kind.pack(_values(module, w, offloaded), format, decision.block)
            for w in kind.weights
        }
        for weight, value in packed.items():
            _replace(module, weight, value, offloaded)
        swap.swap(module, kind, quantized=True)
    pretrained.follow_weights(model)
    join_peft()
    report(model, policy, decisions, were_ours)
    return model


def _values(module: Module, name: str, offloaded: Mapping[Any, Any]) -> Any:
    place = offloaded.get((module, name))
    return place[0][place[1]] if place else getattr(module, name)


def _replace(module: Module, name: str, value: Tensor, offloaded: Mapping[Any, Any]) -> None:
    if place := offloaded.get((module, name)):
        place[0][place[1]], value = value, value.to("meta")
    setattr(module, name, Parameter(value, not isinstance(value, PackedWeight)))


def dequantize(model: Model) -> Model:
    """Makes each packed weight a float parameter of its type that requires grad, in place."""
    check_model(model)
    offloaded = accelerate_hooks.offloaded_weights(model)
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        names = [name for name, parameter in own if isinstance(parameter, PackedWeight)]
        for name in names:
            _replace(module, name, _values(module, name, offloaded).plain(), offloaded)
        if names and (kind := swap.kind_of(module)):
            swap.swap(module, kind)
    pretrained.follow_weights(model)
    return model
