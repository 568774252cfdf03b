"""Decides which of a model's modules are quantized, and to what."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch.nn import Embedding, Linear, Module, Parameter
from torch.nn.parameter import is_lazy

from .._core.formats import FORMATS, Block, check_block, find_format
from ..nn._packed_weight import PackedWeight
from . import swap
from .weight_readers import weight_readers

Weights = str | Mapping[str, str | None] | None
_HEADS = ("lm_head", "score", "classifier", "qa_outputs", "head")


class Decision(NamedTuple):
    kind: swap.Kind
    swaps: bool = False
    format: str | None = None
    block: Block | None = None
    reason: str | None = None  # why it is not swapped, or else why it stays float
    is_meant: bool = True  # whether that reason is the user's wish, or a default


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class Policy:
    """`optimize`'s arguments."""

    def __init__(self, weights: Weights, block: Sequence[int] | None, skip: Any) -> None:
        is_many = isinstance(skip, Iterable) and not isinstance(skip, str)
        self.skip: list[str] = list(skip) if is_many else [skip]
        for pattern in self.skip:
            if not isinstance(pattern, str):
                raise TypeError(f"skip must hold patterns of module names; got {pattern!r}")
        if isinstance(weights, Mapping):
            for pattern, format in weights.items():
                if not isinstance(pattern, str):
                    raise TypeError(
                        f"weights' keys must be patterns of module names; got {pattern!r}"
                    )
                if format is not None:
                    find_format(format, f"weights[{pattern!r}]")
        elif weights is not None:
            find_format(weights, "weights")
        if block is not None and weights is None:
            raise ValueError("block belongs to a format, but weights is None")
        self.weights = dict(weights) if isinstance(weights, Mapping) else weights
        self.block = None if block is None else check_block(block)

    def unused_patterns(self, model: Module) -> list[tuple[str, str]]:
        """Each with its argument's name."""
        names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        patterns = [("skip", pattern) for pattern in self.skip]
        patterns += [("weights", p) for p in self.weights] if isinstance(self.weights, dict) else []
        return [pair for pair in patterns if not any(_matches(name, pair[1]) for name in names)]

    def wants(self, name: str) -> bool:
        """Whether the arguments give a format to the module of that name."""
        formats = self.weights if isinstance(self.weights, dict) else {"*": self.weights}
        format = next((f for pattern, f in formats.items() if _matches(name, pattern)), None)
        return format is not None and not any(_matches(name, pattern) for pattern in self.skip)

    def decide(self, model: Module) -> dict[str, Decision]:
        """For each module that has a counterpart here, by its first name."""
        aliases: dict[Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            aliases.setdefault(module, []).append(name)
        kinds = {module: kind for module in aliases if (kind := swap.kind_of(module))}
        experts = {m for m, kind in kinds.items() if _is_experts(aliases[m][0], kind)}
        by_default, adapters, needs_floats = (
            _float_by_default(model),
            _adapters(model),
            weight_users(model),
        )

        def first_match(patterns: Iterable[str], module: Module) -> str | None:
            return next(
                (p for p in patterns for name in aliases[module] if _matches(name, p)), None
            )

        def decide(module: Module, kind: swap.Kind) -> Decision:
            present = getattr(module, kind.weights[0], None)
            if (skipped := first_match(self.skip, module)) is not None:
                return Decision(kind, reason=f"skip has {skipped!r}")
            if reason := swap.why_it_stays(module, kind):
                return Decision(kind, reason=reason, is_meant=False)
            if isinstance(present, PackedWeight):
                return Decision(kind, reason=f"it is already {present.format}")
            format, block, is_named = self.weights, self.block, False
            if isinstance(format, dict):
                pattern = first_match(format, module)
                format = None if pattern is None else format[pattern]
                is_named = pattern is not None and pattern.rpartition(".")[2] != "*"
                is_named = is_named and any(
                    fnmatchcase(f".{n}", f"*.{pattern}") for n in aliases[module]
                )
            elif format and FORMATS[format].packed and experts and module not in experts:
                format, block = "int8", None  # it costs little size, and halves the error
            if format is None:
                return Decision(kind, True)
            if kind.quantized is None:
                return Decision(kind, True, reason="it has no quantized form")
            if module in adapters:
                return Decision(kind, True, reason="it is an adapter")
            if reason := needs_floats(module, kind):
                return Decision(kind, True, reason=reason, is_meant=module in by_default)
            if module in by_default and not is_named:
                return Decision(kind, True, reason=by_default[module])
            return Decision(kind, True, format, block)

        return {aliases[module][0]: decide(module, kind) for module, kind in kinds.items()}


def _is_experts(name: str, kind: swap.Kind) -> bool:
    """Some models have a list of experts, each with linear layers of its own."""
    return kind.label in ("experts", "Experts", "GroupedLinear") or _matches(name, "experts")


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


def _heads(model: Module) -> set[Module]:
    """By name, and in a transformers model all that lies beside its base model."""
    found: set[Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        base = children.get(getattr(type(parent), "base_model_prefix", ""))
        for name, child in children.items():
            holds_a_model = (
                any(hasattr(type(m), "base_model_prefix") for m in child.modules())
                if base
                else False
            )
            if name in _HEADS or (base is not None and not holds_a_model):
                found.update(child.modules())
    return found


def _float_by_default(model: Module) -> dict[Module, str]:
    heads = dict.fromkeys(_heads(model), "it is a head")
    return heads | dict.fromkeys(_routers(model), "it is a router")


def _adapters(model: Module) -> set[Module]:
    """PEFT's layers name the children that hold them."""
    return {
        module
        for parent in model.modules()
        for name, child in parent.named_children()
        if name in getattr(type(parent), "adapter_layer_names", ())
        for module in child.modules()
    }


def weight_users(model: Module) -> Any:
    """Gives a function that says who else needs a module's weights as float parameters."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    # While transformers loads a model, it has not tied them yet.
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if any(parameter.is_meta for parameter in parameters.values()):
        owners.update(
            id(parameters[name]) for pair in ties.items() for name in pair if name in parameters
        )
    readers = weight_readers(model)

    def why_it_stays_float(module: Module, kind: swap.Kind) -> str | None:
        weights = [getattr(module, name) for name in kind.weights]
        if not all(isinstance(weight, Parameter) for weight in weights):
            return "its weight is not a parameter"
        if any(owners[id(weight)] > 1 for weight in weights):
            return "its weight is tied"
        return f"{readers[module]} reads its weight" if module in readers else None

    return why_it_stays_float


def passed_over(model: Module, policy: Policy, decisions: Mapping[str, Decision]) -> dict[str, str]:
    """The large weights that stay float though nobody chose that, each with the reason."""
    least = min(sum(p.numel() for p in model.parameters() if not is_lazy(p)) // 100, 1 << 22)
    meant, found = {*_float_by_default(model), *_adapters(model)}, {}
    for name, module in model.named_modules():
        decision = decisions.get(name)
        is_meant = module in meant or isinstance(module, Embedding) or not policy.wants(name)
        if is_meant or (decision and decision.is_meant):
            continue
        for own, parameter in module.named_parameters(name, recurse=False):
            is_matrix = not is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
            if is_matrix and parameter.numel() >= least and not isinstance(parameter, PackedWeight):
                reason = decision and decision.reason
                found[own] = reason or f"{type(module).__name__} has no quantized form"
    return found
