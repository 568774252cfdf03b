"""save and load. transformers, safetensors and huggingface_hub are imported only when they run."""

import os
from typing import Any

import torch

from ..policy import Weights
from ..transformers_version import require_transformers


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
    from . import saving

    saving.save(model, folder)


def load(
    source: str | os.PathLike[str],
    *,
    weights: Weights = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    memory: int | str | None = None,
    **options: Any,
) -> Any:
    """A transformers model, in eval mode, whose quantized weights stay packed.

    A checkpoint from `save` comes back as it was. A published one comes back optimized. Only
    safetensors and JSON are read, and no remote code runs.

    Args:
        source: A folder or a hub id.
        weights: As for `optimize`. Each float weight is quantized as it is read.
        dtype: The model's float type. By default it is the checkpoint's.
        device: Where the model goes. By default that is the CPU. Experts that do not fit a card
            stay in host memory, as after `offload`.
        memory: As for `offload`.
        options: `optimize`'s `block` and `skip`, and those of `from_pretrained`, such as
            `revision`, `token`, `device_map` and `attn_implementation`.
    """
    _check_path("source", source)
    require_transformers("onednn_ops.load")
    from . import loading

    return loading.load(source, weights, dtype, device, memory, options)
