"""Our own checkpoints: a model's state dict under its own names, and a manifest beside it."""

import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from torch import Tensor

from ..._core.checks import FLOATS
from ...integrations import _transformers_experts as hf
from ...nn._packed import DTYPES, HEADER, PackedWeight, dtype_name, unknown_version
from .. import swap
from ..optimize import optimize
from . import files, models
from .files import Tensors
from .replacing import replacing_checkpoint

VERSION = 1
NAME = "onednn_ops"  # the manifest's key in the file's metadata, and the quant_method


class _Manifest(NamedTuple):
    """What neither the configuration nor the tensors say."""

    optimized: list[str]  # the modules that are on our kernels
    tied: dict[str, str]  # for a tensor that is left out, the name that it is stored under
    buffers: dict[str, torch.dtype]  # those float ones that are computed, and not stored


def _is_optimized(module: Any) -> bool:
    kind = swap.kind_of(module)
    return kind is not None and (isinstance(module, kind.ours) or hf.is_on_our_kernels(module))


def _unstored_buffers(model: Any) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    buffers = model.named_buffers(remove_duplicate=False)
    return {name: buffer for name, buffer in buffers if name not in stored}


def _set(model: Any, name: str, tensor: Tensor) -> None:
    setattr(*models.owner_of(model, name), tensor)


def _config_to_save(model: Any) -> Any:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model; got {type(model).__name__}. For another, pass "
            "its state_dict() to safetensors"
        )
    config = copy.deepcopy(model.config)
    models.take_quantization(config)
    stock = next(c for c in type(model).__mro__ if c.__module__.startswith("transformers."))
    config.architectures, config.dtype = [stock.__name__], model.dtype
    if stock is transformers.PreTrainedModel or models.class_of(config) is None:
        raise TypeError(f"model is a {type(model).__name__}, which transformers does not export")
    return config


def _check_loadable(model: Any, config: Any, packed: list[str]) -> None:
    """A checkpoint that cannot be loaded must not replace one that can."""
    wanted, present = models.skeleton(config).state_dict(), model.state_dict()
    if empty := [name for name, tensor in present.items() if tensor.is_meta]:
        raise ValueError(f"model's {empty[0]} is on the meta device, so it has no values to save")
    shapes = {name: t.shape for name, t in present.items() if name.rpartition(".")[0] not in packed}
    for name in packed:
        *batch, rows, columns = model.get_submodule(name).shape
        transposed = getattr(models.owner_of(model, name)[0], "is_transposed", False)
        shapes[name] = (*batch, columns, rows) if transposed else (*batch, rows, columns)
    for name in sorted(shapes.keys() | wanted.keys()):
        if name not in wanted or shapes.get(name) != wanted[name].shape:
            raise ValueError(
                f"model's {name} differs from what its config describes, so load could not rebuild "
                "it. Merge adapters first, or pass state_dict() to safetensors"
            )


def _tensors_to_save(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Those to store, and the manifest's `tied`."""
    tensors, tied, first_names = {}, {}, dict[int, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (
            isinstance(tensor, torch.nn.Parameter)
            and first_names.setdefault(id(tensor), name) != name
        ):
            tied[name] = first_names[id(tensor)]
        else:
            tensors[name] = tensor.detach().contiguous()
    storages = set()
    for name, tensor in tensors.items():  # safetensors refuses those that share memory
        if (storage := tensor.untyped_storage().data_ptr()) in storages:
            tensors[name] = tensor.clone()
        storages.add(storage)
    return tensors, tied


def save(model: Any, folder: Path) -> None:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    config = _config_to_save(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = [name for name, module in modules.items() if isinstance(module, PackedWeight)]
    _check_loadable(model, config, packed)
    if packed:
        config.quantization_config = {"quant_method": NAME}

    tensors, tied = _tensors_to_save(model)
    optimized = [name for name, module in modules.items() if _is_optimized(module)]
    buffers = {name: b.dtype for name, b in _unstored_buffers(model).items() if b.dtype in FLOATS}
    manifest = {"version": VERSION, **_Manifest(optimized, tied, buffers)._asdict()}
    with replacing_checkpoint(folder) as new:
        config.to_json_file(new / files.CONFIG)
        if model.can_generate():
            model.generation_config.to_json_file(new / files.GENERATION_CONFIG)
        metadata = {"format": "pt", NAME: json.dumps(manifest, default=dtype_name)}
        safetensors.torch.save_file(tensors, new / files.WEIGHTS, metadata)


def wrote(tensors: Tensors) -> bool:
    """Packed weights without a manifest come from `save_pretrained`, or from a tool's rewrite."""
    return NAME in tensors.metadata or any(name.endswith(".data") for name in tensors)


def _read_manifest(tensors: Tensors, model: Any) -> _Manifest:
    if NAME not in tensors.metadata:
        optimize(model)
        tied = {name: to for name, to in model.all_tied_weights_keys.items() if name not in tensors}
        return _Manifest([], tied, {})
    try:
        fields = json.loads(tensors.metadata[NAME])
        if fields["version"] == VERSION:
            tied = {name: str(source) for name, source in fields["tied"].items()}
            buffers = {name: DTYPES[dtype] for name, dtype in fields["buffers"].items()}
            return _Manifest(list(map(str, fields["optimized"])), tied, buffers)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise tensors.error(f"its manifest is damaged: {error!r}") from error
    raise tensors.error(unknown_version("it", fields["version"], VERSION))


def _load_packed(tensors: Tensors, module: Any, prefix: str, kind: swap.Kind) -> None:
    for name in kind.weights if kind.quantized else ():
        stem = f"{prefix}.{name}"
        if f"{stem}.data" in tensors or f"{stem}.{HEADER}" in tensors:
            try:
                weight = PackedWeight.from_state(tensors, f"{stem}.")
            except ValueError as error:
                raise tensors.error(str(error), f"{stem}.data") from error
            if weight.shape != (wanted := swap.float_weight(module, name).shape):
                raise tensors.misshapen(stem, weight.shape, wanted)
            swap.swap(module, kind, {name: weight})


def load(config: Any, tensors: Tensors) -> Any:
    """from_pretrained would cast some tensors, and take some names for a publisher's."""
    model = models.skeleton_for(config, tensors)
    manifest = _read_manifest(tensors, model)
    with files.blaming(tensors.folder / files.CONFIG):
        for name, buffer in _unstored_buffers(model).items():
            _set(model, name, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()  # computes those buffers; the parameters are still meta
    for name, buffer in _unstored_buffers(model).items():
        if name in manifest.buffers:
            _set(model, name, buffer.to(manifest.buffers[name]))

    floats, optimized = model.state_dict(keep_vars=True), set(manifest.optimized)
    for name, module in list(model.named_modules()):
        if kind := swap.kind_of(module):
            _load_packed(tensors, module, name, kind)
            if name in optimized:
                swap.swap(module, kind)

    expected = model.state_dict().keys()
    sources = {name: manifest.tied.get(name, name) for name in floats if name in expected}
    if missing := [source for source in sources.values() if source not in tensors]:
        raise tensors.missing(*missing)
    if extra := [name for name in tensors if name not in expected]:
        raise tensors.error(f"{files.CONFIG}'s model has no place for the tensor {extra[0]}")
    read: dict[str, Tensor] = {}
    for name, source in sources.items():
        if source not in read:
            read[source] = tensors[source]
            if floats[name].is_floating_point() and not read[source].is_floating_point():
                raise tensors.mistyped(source)
            if isinstance(floats[name], torch.nn.Parameter):
                read[source] = torch.nn.Parameter(read[source], floats[name].requires_grad)
        if read[source].shape != floats[name].shape:
            raise tensors.misshapen(name, read[source].shape, floats[name].shape)
        _set(model, name, read[source])
    return model
