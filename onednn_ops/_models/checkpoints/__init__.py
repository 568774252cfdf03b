"""save and load. transformers, safetensors and huggingface_hub are imported only when they run."""

import os
from pathlib import Path
from typing import Any

import torch

from ...integrations._transformers_version import require_transformers


def _check_path(name: str, path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{name} must be a string or a path; got {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError(f"{name} must not be empty")


def save(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a transformers model, quantized or not, for `load` to give back bit for bit.

    It replaces the checkpoint that the folder holds, which stays whole if saving fails. Other
    files, such as a tokenizer's, are left alone.
    """
    _check_path("folder", folder)
    require_transformers("onednn_ops.save")
    from . import own

    own.save(model, Path(folder).expanduser())


def load(folder_or_hub_id: str | os.PathLike[str]) -> Any:
    """A transformers model, on the CPU and in eval mode, whose quantized weights stay packed.

    A checkpoint from `save` comes back as it was. A published one, in float, MXFP4, FP8 blocks,
    GPTQ or AWQ, comes back optimized. Only safetensors and JSON are read, and no remote code runs.
    """
    _check_path("folder_or_hub_id", folder_or_hub_id)
    require_transformers("onednn_ops.load")
    from . import files, models, own, published, schemes

    source = files.Source(folder_or_hub_id)
    config = models.read_config(source.folder)
    scheme = schemes.find(config, source.folder)  # it may refuse, and so spare a download
    with source.tensors() as tensors:
        if own.wrote(tensors):
            model = own.load(config, tensors)
        else:
            model = published.load(config, tensors, scheme)
    models.read_generation_config(model, source.folder)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_hub_id)
    return model.eval()
