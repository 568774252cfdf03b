"""What loading and saving need of transformers: configurations, and models without weights."""

import copy
import math
import re
import threading
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules import module as hooks
from transformers.core_model_loading import build_glob_alternation
from transformers.initialization import meta_device_safe_creation_ops

from .files import CONFIG, GENERATION_CONFIG, Tensors, blaming, read_json

# A configuration's class makes lists of these lengths, before any weight can be compared with it.
_MAX_COUNTS = {
    re.compile(r"(num_\w*|n_|(en|de)coder_)layers?|depths?"): 4096,
    re.compile(r"\w*(labels|experts)"): 2**20,
}
# Beyond these, a model is refused while it is built. A nearer miss names the wrong tensor.
_SLACK, _MODULES_FOR_A_TENSOR, _SPARE_MODULES, _SPARE_BUFFER_VALUES = 4, 16, 2000, 2**27


def _check_counts(settings: dict[str, Any], path: Path) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_counts(value, path)
        for pattern, most in _MAX_COUNTS.items():
            for count in value if isinstance(value, list) else [value]:
                if isinstance(count, int) and count > most and pattern.fullmatch(key):
                    raise ValueError(f"{path}: {key} is {count}, but the limit is {most}")


def read_config(folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Also returns those `options` that are not the configuration's."""
    path = folder / CONFIG
    settings = read_json(path)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: transformers {transformers.__version__} has no model_type {kind!r}, and a "
            "checkpoint's own code is never run"
        )
    _check_counts(settings, path)
    with blaming(path):
        config, others = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **options
        )
    if class_of(config) is None:
        raise ValueError(
            f"{path}: transformers has none of the architectures {config.architectures}"
        )
    return config, {name: value for name, value in others.items() if name in options}


def read_generation_config(config: Any, folder: Path) -> Any:
    if not class_of(config).can_generate():
        return None
    path, read = folder / GENERATION_CONFIG, transformers.GenerationConfig.from_dict
    if not path.exists():  # older checkpoints keep the settings where the model's config drops them
        path, read = folder / CONFIG, transformers.GenerationConfig.from_model_config
    settings = read_json(path)
    with blaming(path):
        return read(settings)


def class_of(config: Any) -> Any:
    if not config.architectures:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not isinstance(config.architectures, (list, tuple)):
        return None
    found = getattr(transformers, str(config.architectures[0]), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def take_quantization(config: Any) -> Any:
    """Removes `quantization_config`, or transformers would bring quantized modules of its own."""
    found = [
        vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())
    ]
    return found[0] or found[1]


def owner_of(model: Any, name: str) -> tuple[Any, str]:
    """The module that holds the tensor `name`, and the attribute that it is under."""
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner), attribute


def skeleton(config: Any) -> Any:
    """The model, on the meta device."""
    with torch.device("meta"), meta_device_safe_creation_ops():
        return class_of(config)._from_config(copy.deepcopy(config))


def dtype_for(model: Any, name: str, like: torch.Tensor) -> torch.dtype:
    """The type in which transformers would load a tensor. It keeps a few in float32."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        if build_glob_alternation([pattern])[0].search(name):
            return dtype
    return like.dtype


def check_size(config: Any, tensors: Tensors) -> None:
    """Refuses a model far larger than the checkpoint, before time or memory goes into either."""
    packing, thread = {"U8": 2, "I32": 8}, threading.get_ident()
    held = sum(
        math.prod(shape) * packing.get(dtype, 1) for dtype, shape in map(tensors.describe, tensors)
    )
    left = {
        "modules": _MODULES_FOR_A_TENSOR * len(tensors) + _SPARE_MODULES,
        "parameters": _SLACK * held,
        "buffers": _SLACK * held + _SPARE_BUFFER_VALUES,
    }

    def count(kind: str, module: Any, name: str, new: Any) -> None:
        if new is not None and threading.get_ident() == thread:  # the hooks are the whole process's
            left[kind] -= 1 if kind == "modules" else new.numel()
            if left[kind] < 0:
                raise tensors.error(
                    f"it holds {held} values, but {CONFIG}'s model needs far more {kind}"
                )

    with (
        blaming(tensors.folder / CONFIG, unless_about=tensors.folder),
        hooks.register_module_module_registration_hook(partial(count, "modules")),
        hooks.register_module_parameter_registration_hook(partial(count, "parameters")),
        hooks.register_module_buffer_registration_hook(partial(count, "buffers")),
    ):
        skeleton(config)
