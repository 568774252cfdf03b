"""Where transformers would put a file's tensors, by its rules for each family's names."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]
# Quantizers give each expert linear layers of its own, even where a family is published stacked.
_OWN_LAYER = re.compile(r"(.*\.experts)\.([0-9]+)\.(gate|up|down)_proj\.weight")


class Piece(NamedTuple):
    """A matrix of the file, and its place in a parameter of the model."""

    stem: str
    expert: int | None = None  # None where it is the whole parameter
    part: int = 0  # gate and up are two parts of an expert's rows
    parts: int = 1
    flips: str = "never"  # whether transformers transposes it: "always", or "if misshapen"


class Place(NamedTuple):
    target: str  # a name that the model may lack
    piece: Piece | None  # None where transformers does more than to rename, stack or transpose


class Places:
    def __init__(self, model: Any, transforms: Sequence[Any] | None = None) -> None:
        if transforms is None:
            transforms = get_model_conversion_mapping(model)
        self.state, self._prefix = model.state_dict(keep_vars=True), model.base_model_prefix
        self._renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]

    def _rename(self, name: str, *transforms: list[Any]) -> tuple[str, str | None]:
        return loading.rename_source_key(name, *transforms, self._prefix, self.state)

    def find(self, name: str) -> Place:
        """`name` is a float tensor's, or that of the weight which quantized ones stand for."""
        target, pattern = self._rename(name, self._renamings, self._converters)
        if target not in self.state:
            if name in self.state:
                return Place(name, Piece(name))
            return self._in_a_stack(name) or Place(target, None)
        if pattern is None:
            return Place(target, Piece(name))
        converter = next(c for c in reversed(self._converters) if pattern in c.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps == [("Transpose", None)]:
            (step,), rank = converter.operations, self.state[target].dim()
            flips = "if misshapen" if getattr(step, "check_dims", False) else "always"
            swaps_last_two = {step.dim0 % rank, step.dim1 % rank} == {rank - 2, rank - 1}
            return Place(target, Piece(name, flips=flips) if swaps_last_two else None)
        numbers, sources = re.findall(r"\.([0-9]+)(?=\.)", name), converter.source_patterns
        if steps != _STACKING[: len(steps)] or not numbers:
            return Place(target, None)
        return Place(target, Piece(name, int(numbers[-1]), sources.index(pattern), len(sources)))

    def _in_a_stack(self, name: str) -> Place | None:
        if not (found := _OWN_LAYER.fullmatch(name)):
            return None
        stack = "down_proj" if found[3] == "down" else "gate_up_proj"
        target = self._rename(f"{found[1]}.{stack}", self._renamings, [])[0]
        # gpt-oss, whose experts have biases, interleaves gate and up.
        if target not in self.state or f"{target}_bias" in self.state:
            return None
        part, parts = int(found[3] == "up"), 1 if found[3] == "down" else 2
        return Place(target, Piece(name, int(found[2]), part, parts))
