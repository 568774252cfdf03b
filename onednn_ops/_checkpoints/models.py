"""What loading and saving need of transformers: configurations, and models without weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from .files import CONFIG, GENERATION_CONFIG, read_json


def read_config(folder: Path) -> Any:
    path = folder / CONFIG
    kind = read_json(path).get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: transformers {transformers.__version__} has no model_type {kind!r}, and a "
            "checkpoint's own code is never run"
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if class_of(config) is None:
        raise ValueError(
            f"{path}: transformers has none of the architectures {config.architectures}"
        )
    return config


def read_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate() and (folder / GENERATION_CONFIG).exists():
        settings = read_json(folder / GENERATION_CONFIG)
        model.generation_config = transformers.GenerationConfig.from_dict(settings)


def class_of(config: Any) -> Any:
    if not config.architectures:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    found = getattr(transformers, config.architectures[0], None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def take_quantization(config: Any) -> Any:
    """Removes `quantization_config`, or transformers would bring quantized modules of its own."""
    found = [
        vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())
    ]
    return found[0] or found[1]


def skeleton(config: Any) -> Any:
    """The model, on the meta device."""
    with torch.device("meta"), meta_device_safe_creation_ops():
        return class_of(config)._from_config(copy.deepcopy(config))
