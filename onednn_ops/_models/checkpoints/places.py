"""Where transformers would put a file's tensors, by its rules for each family's names."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]


class Piece(NamedTuple):
    """A matrix of the file, and its place in a parameter of the model."""

    stem: str
    expert: int | None = None  # None where it is the whole parameter
    part: int = 0  # gate and up are two parts of an expert's rows
    parts: int = 1


class Place(NamedTuple):
    target: str  # a name that the model may lack
    piece: Piece | None  # None where transformers does more than to rename and stack


class Places:
    def __init__(self, model: Any, transforms: Sequence[Any] | None = None) -> None:
        if transforms is None:
            transforms = get_model_conversion_mapping(model)
        self.state, self._prefix = model.state_dict(keep_vars=True), model.base_model_prefix
        self._renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]

    def _rename(self, name: str, *transforms: list[Any]) -> tuple[str, str | None]:
        return loading.rename_source_key(name, *transforms, self._prefix, self.state)

    def find(self, name: str, stem: str | None = None) -> Place:
        """`name` is a float tensor's, or that of the float weight which `stem` stands for."""
        stem = stem or name
        target, pattern = self._rename(name, self._renamings, self._converters)
        if target not in self.state and name in self.state:
            return Place(name, Piece(stem))
        if pattern is None:
            return Place(target, Piece(stem))
        converter = next(c for c in reversed(self._converters) if pattern in c.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        numbers, sources = re.findall(r"\.([0-9]+)(?=\.)", name), converter.source_patterns
        if steps != _STACKING[: len(steps)] or not numbers:
            return Place(target, None)
        return Place(target, Piece(stem, int(numbers[-1]), sources.index(pattern), len(sources)))
