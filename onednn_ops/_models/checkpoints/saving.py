"""Writes a transformers model in compressed-tensors' layout if that holds it, or else in ours."""

import copy
import json
import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..._core.checks import FLOATS
from ..._core.qtensor import flatten, unflatten
from ...nn import _stored_weight
from ...nn._linear import AnyLinear
from ...nn._packed_weight import PackedWeight, operand_of
from .. import swap
from .. import transformers_experts as hf
from . import compressed_tensors, files, manifest, models
from .places import Piece, Places
from .replacing import replacing_checkpoint

_SHARD_SIZE = "5GB"
_Layout = dict[str, list[Piece]]  # each tensor's matrices, under a publisher's names


def _config_to_save(model: Any) -> Any:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model; got {type(model).__name__}. For another, pass "
            "its state_dict() to torch.save"
        )
    config = copy.deepcopy(model.config)
    models.take_quantization(config)
    stock = next(c for c in type(model).__mro__ if c.__module__.startswith("transformers."))
    config.architectures, config.dtype = [stock.__name__], model.dtype
    if stock is transformers.PreTrainedModel or models.class_of(config) is None:
        raise TypeError(f"model is a {type(model).__name__}, which transformers does not export")
    return config


def _as_read_back(config: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(Path(folder) / files.CONFIG)
        return type(config).from_json_file(Path(folder) / files.CONFIG)


def _check_comes_back(model: Any, skeleton: Any, state: Mapping[str, Tensor]) -> None:
    """A checkpoint that cannot be loaded as it was must not replace one that can."""

    def refuse(name: str) -> None:
        raise ValueError(
            f"model's {name} differs from what its config describes, so load could not rebuild "
            "it. Merge adapters first, or pass state_dict() to torch.save"
        )

    wanted = skeleton.state_dict()
    for name, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"model's {name} is on the meta device, so it has no values to save")
        if type(tensor) not in (Tensor, torch.nn.Parameter, PackedWeight):
            raise ValueError(
                f"model's {name} is a {type(tensor).__name__}: gather or convert it first"
            )
    for name in sorted(state.keys() | wanted.keys()):
        if name not in wanted or name not in state or state[name].shape != wanted[name].shape:
            refuse(name)
    present = dict(model.named_modules(remove_duplicate=False))
    for name, stock in skeleton.named_modules(remove_duplicate=False):
        module = present.get(name)
        is_fused = isinstance(module, AnyLinear) and module.activation is not None
        if is_fused or not isinstance(module, type(stock)):
            refuse(name)


def _without_ties(model: Any, state: dict[str, Tensor]) -> dict[str, str]:
    """Takes the tied tensors out of `state`, and returns the manifest's `tied`."""
    tied, first_names = {}, dict[int, str]()
    derived = model.all_tied_weights_keys  # transformers expects these to be the absent ones
    parameters = model.named_parameters(remove_duplicate=False)
    for name, parameter in sorted(parameters, key=lambda item: item[0] in derived):
        if first_names.setdefault(id(parameter), name) != name:
            tied[name] = first_names[id(parameter)]
            del state[name]
    return tied


def _publishers_layout(skeleton: Any, state: Mapping[str, Tensor]) -> _Layout | None:
    """None if the family's files hold a tensor that is more than renamed or unstacked."""
    places, layout = Places(skeleton), defaultdict(list)
    for name in revert_weight_conversion(
        skeleton, {name: places.state[name].detach() for name in state}
    ):
        target, piece = places.find(name)
        if piece is None or piece.flips != "never" or target not in state:
            return None
        layout[target].append(piece)
    return layout if layout.keys() == state.keys() else None


def _fits_as_experts(weight: PackedWeight, piece: Piece) -> bool:
    # transformers ignores an expert's global scale, and takes a lone e8m0 scale for a number.
    is_misread = weight.format == "nvfp4" or (weight.format == "mxfp8" and weight.shape[2] == 32)
    rows = weight.block[0]
    splits = rows > 0 and weight.shape[1] // piece.parts % rows == 0  # between gate and up
    return splits and not is_misread and ".experts." in piece.stem


def _compressed_settings(skeleton: Any, state: Mapping[str, Tensor], layout: _Layout) -> Any:
    """None unless transformers, which knows only one scheme for experts, reads it or raises."""
    dense: dict[str, list[str]] = defaultdict(list)
    of_experts = set()
    for target, pieces in layout.items():
        weight, is_stack = state[target], pieces[0].expert is not None
        if not isinstance(weight, PackedWeight):
            of_experts |= {"floats"} if is_stack else set()
            continue
        if weight.encoding.is_factored or not compressed_tensors.holds_zero_points(
            weight.qtensor()
        ):
            return None
        scheme = compressed_tensors.scheme_of(_matrix(weight, pieces[0]))
        is_matrices = weight.dim() == 2 + is_stack and not weight.encoding.transposed
        if scheme is None or not is_matrices or not pieces[0].stem.endswith(".weight"):
            return None
        if is_stack:
            if not _fits_as_experts(weight, pieces[0]):
                return None
            of_experts.add(json.dumps(scheme))
        else:
            names = dict.fromkeys([pieces[0].stem, target])
            dense[json.dumps(scheme)] += [name.removesuffix(".weight") for name in names]
    if len(of_experts) > 1 or "floats" in of_experts:
        return None
    groups = [
        json.loads(scheme) | {"targets": [r"re:.*\.experts\.\d+\..*"]} for scheme in of_experts
    ]
    groups += [json.loads(scheme) | {"targets": names} for scheme, names in dense.items()]
    layouts = {group["format"] for group in groups}
    floats = [
        n
        for n, t in state.items()
        if n.endswith(".weight") and t.dim() == 2 and not isinstance(t, PackedWeight)
    ]
    ignored = {name.removesuffix(".weight") for n in floats for name in (n, layout[n][0].stem)}
    ignored |= {name.removesuffix(".weight") for name in skeleton.all_tied_weights_keys}
    return {
        "quant_method": compressed_tensors.METHOD,
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }


def _matrix(tensor: Tensor, piece: Piece) -> Any:
    if piece.expert is None:
        return operand_of(tensor)
    *parts, layout = flatten(operand_of(tensor))

    def share(part: Tensor) -> Tensor:
        rows = part[piece.expert]
        return rows.chunk(piece.parts)[piece.part] if len(rows) >= piece.parts else rows

    return unflatten(*[None if part is None else share(part) for part in parts], layout)


def _as_stored(name: str, tensor: Tensor, layout: _Layout | None) -> dict[str, Tensor]:
    if not isinstance(tensor, PackedWeight):
        return (
            {piece.stem: _matrix(tensor, piece) for piece in layout[name]}
            if layout
            else {name: tensor}
        )
    if layout is None:
        # The empty one has the wrong shape, so a transformers that lacks our quantizer raises.
        return _stored_weight.write(tensor, name) | {name: torch.empty(0, dtype=tensor.dtype)}
    stems = [(piece.stem.removesuffix(".weight"), _matrix(tensor, piece)) for piece in layout[name]]
    return {
        key: t
        for stem, matrix in stems
        for key, t in compressed_tensors.write(matrix, stem).items()
    }


def _is_optimized(module: Any) -> bool:
    kind = swap.kind_of(module)
    return kind is not None and (isinstance(module, kind.ours) or hf.is_on_our_kernels(module))


def _manifest(
    model: Any, tied: dict[str, str], state: Mapping[str, Tensor], layout: _Layout | None
) -> manifest.Manifest:
    modules, buffers = (
        model.named_modules(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    nvfp4 = {
        n: t
        for n, t in state.items()
        if layout and isinstance(t, PackedWeight) and t.format == "nvfp4"
    }
    return manifest.Manifest(
        [name for name, module in modules if _is_optimized(module)],
        tied,
        {name: b.dtype for name, b in buffers if name not in state and b.dtype in FLOATS},
        uuid.uuid4().hex,
        {
            layout[name][0].stem.removesuffix(".weight"): flatten(weight.qtensor())[3].item()  # type: ignore[index]
            for name, weight in nvfp4.items()
        },
    )


def _state_of(model: Any) -> dict[str, Tensor]:
    if any(parameter.is_meta for parameter in model.parameters()) and hasattr(
        model, "hf_device_map"
    ):
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        return get_state_dict_offloaded_model(model)
    return model.state_dict()


def save(
    model: Any,
    folder: str | os.PathLike[str],
    state: Mapping[str, Tensor] | None = None,
    shard_size: int | str | None = None,
) -> None:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    config = _config_to_save(model)
    state = dict(state or _state_of(model))
    skeleton = models.skeleton(_as_read_back(config))
    _check_comes_back(model, skeleton, state)
    tied, layout, settings = _without_ties(model, state), None, None
    if any(isinstance(tensor, PackedWeight) for tensor in state.values()):
        # Others restore only the ties that the configuration names.
        layout = (
            _publishers_layout(skeleton, state)
            if tied.keys() <= skeleton.all_tied_weights_keys.keys()
            else None
        )
        settings = layout and _compressed_settings(skeleton, state, layout)
        layout, settings = (
            (layout, settings) if settings else (None, {"quant_method": manifest.NAME})
        )
    own = _manifest(model, tied, state, layout)
    if settings:
        config.quantization_config = settings | {manifest.NAME: own.id}
    # Trainer resumes a shard at a time, so all of a weight's tensors lie in one.
    shards = huggingface_hub.split_state_dict_into_shards_factory(
        state,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_size or _SHARD_SIZE,
    )

    with replacing_checkpoint(Path(folder).expanduser(), skeleton) as (new, needs_index):
        config.to_json_file(new / files.CONFIG)
        if model.can_generate():
            model.generation_config.to_json_file(new / files.GENERATION_CONFIG)
        index, total = dict[str, str](), 0
        for shard, names in shards.filename_to_tensors.items():
            stored = {
                k: t for name in names for k, t in _as_stored(name, state[name], layout).items()
            }
            safetensors.torch.save_file(_apart(stored), new / shard, own.encode())
            index |= dict.fromkeys(stored, shard)
            total += sum(tensor.nbytes for tensor in stored.values())
        if shards.is_sharded or needs_index:
            listed = {"metadata": {"total_size": total}, "weight_map": index}
            (new / files.INDEX).write_text(json.dumps(listed, indent=2) + "\n")


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes contiguous tensors that do not overlap."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.to("cpu", copy=True) if storage in seen else tensor).contiguous()
        seen.add(storage)
    return result
