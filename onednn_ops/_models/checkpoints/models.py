"""What loading and saving need of transformers: configurations, and models without weights."""

import copy
import math
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from .files import CONFIG, GENERATION_CONFIG, Tensors, blaming, read_json

# transformers builds each layer before any weight is read, so a wild count would never end.
_MAX_LAYERS = 4096
_LAYER_COUNT = re.compile(r"(num_\w*|n_|(en|de)coder_)layers?")


def _check_layer_counts(settings: dict[str, Any], path: Path) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_layer_counts(value, path)
        elif _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise ValueError(f"{path}: {key} is {value}, but the limit is {_MAX_LAYERS}")


def read_config(folder: Path) -> Any:
    path = folder / CONFIG
    settings = read_json(path)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: transformers {transformers.__version__} has no model_type {kind!r}, and a "
            "checkpoint's own code is never run"
        )
    _check_layer_counts(settings, path)
    with blaming(path):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if class_of(config) is None:
        raise ValueError(
            f"{path}: transformers has none of the architectures {config.architectures}"
        )
    return config


def read_generation_config(model: Any, folder: Path) -> None:
    if not model.can_generate():
        return
    path, read = folder / GENERATION_CONFIG, transformers.GenerationConfig.from_dict
    if not path.exists():  # older checkpoints keep the settings where the model's config drops them
        path, read = folder / CONFIG, transformers.GenerationConfig.from_model_config
    settings = read_json(path)
    with blaming(path):
        model.generation_config = read(settings)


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


def skeleton_for(config: Any, tensors: Tensors) -> Any:
    """It refuses a model far larger than the checkpoint, before memory is taken for either."""
    with blaming(tensors.folder / CONFIG):
        model = skeleton(config)
    packing = {"U8": 2, "I32": 8}
    entries = map(tensors.describe, tensors)
    held = sum(math.prod(shape) * packing.get(dtype, 1) for dtype, shape in entries)
    needed = sum(parameter.numel() for parameter in model.parameters())
    if needed > 4 * held:  # a smaller gap is better told by the tensor that is wrong
        raise tensors.error(f"it holds {held} values, but {CONFIG}'s model needs {needed}")
    return model
