"""Loads a publisher's checkpoint.

transformers loads the float tensors, by its own rules for each family's names. In place of each
quantized weight it gets a stand-in that takes no memory, which the packed weight then replaces.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..._core.progress import progress
from ..._core.qtensor import QTensor
from ...nn._packed import PackedWeight
from .. import swap
from ..optimize import LOG, optimize
from . import models
from .files import Tensors
from .pieces import Piece, read_packed
from .schemes import Scheme

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]


class _Unread:
    """transformers reads it by `[...]`. safetensors' own slices would hold a tensor twice."""

    def __init__(self, read: Callable[..., Tensor], *arguments: Any) -> None:
        self._read = functools.partial(read, *arguments)

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def _model_dtype(config: Any, tensors: Tensors, scheme: Scheme | None) -> torch.dtype:
    """The configuration's, unless it is wider than the file's, or absent as in gpt-oss."""
    scales = () if scheme is None else scheme.suffixes[1:]
    entries = [tensors.describe(name) for name in tensors if not name.endswith(scales)]
    sizes = {math.prod(shape): _FLOATS[dtype] for dtype, shape in entries if dtype in _FLOATS}
    stored = sizes[max(sizes)] if sizes else torch.float32
    fits = config.dtype in _FLOATS.values() and config.dtype.itemsize <= stored.itemsize
    return config.dtype if fits else stored


class _Place(NamedTuple):
    """Where transformers would put a tensor of the file."""

    target: str  # a name that the model may lack
    steps: list[tuple[str, Any]]  # each conversion on the way, with its dimension
    part: int = 0
    parts: int = 1


def _place_finder(skeleton: Any) -> Callable[[str], _Place]:
    transforms, state = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    converter_of = {pattern: c for c in converters for pattern in c.source_patterns}

    def find(name: str) -> _Place:
        prefix = skeleton.base_model_prefix
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            return _Place(name, [])
        if pattern is None:
            return _Place(target, [])
        sources, steps = converter_of[pattern].source_patterns, converter_of[pattern].operations
        named = [(type(step).__name__, getattr(step, "dim", None)) for step in steps]
        return _Place(target, named, sources.index(pattern), len(sources))

    return find


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\.([0-9]+)(?=\.)", name)]


def _find_pieces(
    skeleton: Any, scheme: Scheme, stems: set[str]
) -> tuple[dict[str, list[Piece]], dict[str, str]]:
    """The pieces of each parameter that can stay packed; and for each other stem, why not."""
    place_of, state = _place_finder(skeleton), skeleton.state_dict()
    needed_in_float = swap.weight_users(skeleton)

    def why_not(target: str, steps: list[tuple[str, Any]]) -> str | None:
        module, attribute = models.owner_of(skeleton, target)
        kind = swap.kind_of(module)
        if kind is None or kind.quantized is None or attribute not in kind.weights:
            return f"{type(module).__name__} has no quantized form"
        transposed = getattr(module, "is_transposed", False) and (steps or scheme.is_as_in_module)
        if transposed or steps != _STACKING[: len(steps)]:
            return "transformers rearranges it"
        return swap.why_it_stays(module, kind) or needed_in_float(module, kind)

    pieces, others = defaultdict(list), {}
    for stem in sorted(stems):
        name = stem + scheme.float_suffix
        target, steps, part, parts = place_of(name)
        if target not in state:
            others[stem] = ""  # transformers knows which of these deserve a warning
        elif reason := why_not(target, steps):
            others[stem] = reason
        elif not steps:
            pieces[target].append(Piece(stem))
        else:
            pieces[target].append(Piece(stem, _numbers_in(name)[-1], part, parts))
    return pieces, others


def _read_quantized(
    skeleton: Any, tensors: Tensors, scheme: Scheme, state: dict[str, Any]
) -> dict[str, QTensor]:
    """Also puts what transformers should see in place of their tensors in `state`."""
    stems, dtype = scheme.stems(tensors), skeleton.config.dtype
    pieces, others = _find_pieces(skeleton, scheme, stems)
    for stem in stems:
        for suffix in scheme.suffixes:
            state.pop(stem + suffix, None)
    for stem, reason in others.items():
        if reason:
            LOG.warning("expanded %s to floats, as %s", stem, reason)
        state[stem + scheme.float_suffix] = _Unread(
            lambda s: scheme.read(tensors, s).dequantize(), stem
        )

    # Repacking needs room for a copy, so the largest go first, while there is most.
    targets = sorted(pieces, key=lambda name: -skeleton.get_parameter(name).numel())
    packed = {}
    for target in progress(targets, str):
        module, attribute = models.owner_of(skeleton, target)
        shape = swap.float_weight(module, attribute).shape
        packed[target] = read_packed(tensors, scheme, pieces[target], shape)
        state[target] = torch.zeros((), dtype=dtype).expand(getattr(module, attribute).shape)
        for bias in (f"{piece.stem}.bias" for piece in pieces[target]):
            # AutoGPTQ writes zeros for a layer that has no bias.
            if getattr(module, "bias", None) is None and bias in state and not tensors[bias].any():
                del state[bias]
    return packed


def _check_floats(skeleton: Any, tensors: Tensors, names: Iterable[str]) -> None:
    """transformers casts any type to floats, and stacks experts whatever their numbers."""
    place_of, wanted, stacks = _place_finder(skeleton), skeleton.state_dict(), defaultdict(list)
    for name in names:
        target, steps, part, _ = place_of(name)
        dtype = tensors.describe(name)[0]
        if dtype.startswith("F8_"):
            raise tensors.error(f"{name} is fp8, but the checkpoint names no scheme for it", name)
        if target not in wanted:
            continue
        if wanted[target].is_floating_point() and dtype not in (*_FLOATS, "F64"):
            raise tensors.mistyped(name)
        if steps[:1] == _STACKING[:1]:
            stacks[target, part].append(name)
    for stack in stacks.values():
        in_turn = list(range(len(stack)))
        if in_turn not in map(sorted, zip(*map(_numbers_in, stack), strict=False)):
            raise tensors.error(f"an expert is missing among the tensors like {min(stack)}")


def load(config: Any, tensors: Tensors, scheme: Scheme | None) -> Any:
    config.dtype = _model_dtype(config, tensors, scheme)
    state = {name: _Unread(tensors.__getitem__, name) for name in tensors}
    skeleton, as_stored = models.skeleton_for(config, tensors), dict(state)
    packed = {} if scheme is None else _read_quantized(skeleton, tensors, scheme, state)
    _check_floats(skeleton, tensors, [n for n in tensors if state.get(n) is as_stored[n]])

    try:
        model, report = models.class_of(config).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=config.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except RuntimeError as error:
        raise tensors.error(f"a tensor is missing or has the wrong shape: {error}") from error
    if report["missing_keys"]:
        raise tensors.missing(*report["missing_keys"])
    if report["mismatched_keys"]:
        raise tensors.misshapen(*min(report["mismatched_keys"]))

    for target, matrix in packed.items():
        module, attribute = models.owner_of(model, target)
        kind, dtype = swap.kind_of(module), getattr(module, attribute).dtype
        assert kind is not None
        swap.swap(module, kind, {attribute: PackedWeight(matrix, dtype)})
    return optimize(model)
