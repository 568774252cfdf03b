"""`load`: from_pretrained with our quantizer, after checks that transformers does not make."""

import math
import os
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from .. import offloading
from ..offloading import budget
from ..policy import Weights
from . import files, manifest, models, schemes
from .files import FLOATS
from .quantizer import OnednnOpsConfig


class _Unread(NamedTuple):
    """transformers reads a tensor by indexing it. It cannot open every folder that we can."""

    tensors: files.Tensors
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:  # type: ignore[override]
        return self.tensors[self.name][index]


def _published_dtype(config: Any, tensors: files.Tensors, settings: Any) -> torch.dtype:
    """The configuration's, unless it is wider than the file's, or absent as in gpt-oss."""
    layouts = schemes.scheme_for(settings).layouts if settings else ()
    scales = tuple(suffix for layout in layouts for suffix in layout.parts["scale"])
    entries = [tensors.describe(name) for name in tensors if not name.endswith(scales)]
    sizes = {math.prod(shape): FLOATS[dtype] for dtype, shape in entries if dtype in FLOATS}
    stored = sizes[max(sizes)] if sizes else torch.float32
    fits = config.dtype in FLOATS.values() and config.dtype.itemsize <= stored.itemsize
    return config.dtype if fits else stored


def load(
    name: str | os.PathLike[str],
    weights: Weights,
    dtype: Any,
    device: Any,
    memory: Any,
    options: dict[str, Any],
) -> Any:
    quantization = OnednnOpsConfig(
        weights, block=options.pop("block", None), skip=options.pop("skip", ())
    )
    if options.pop("trust_remote_code", False):
        raise ValueError("trust_remote_code must be False: load never runs a checkpoint's own code")
    # By default, transformers fetches kernels from the hub for a model on a GPU, and runs them.
    options.setdefault("use_kernels", "kernel_config" in options)
    if device is not None and "device_map" in options:
        raise ValueError("device and device_map both say where the model goes: pass only one")
    if device is None and memory is not None:
        raise ValueError("memory is a budget on a card: pass device too")
    streamed: list[str] = []
    if device is not None:
        device = budget.check_device(device)
        limit = budget.parse(memory)

        def choose(model: Any, size_of: Any) -> tuple[torch.device, list[str]]:
            chosen = budget.choose_streamed(model, device, limit, size_of)
            streamed.extend(name for name, module in model.named_modules() if module in chosen)
            return device, streamed

        quantization.choose_placement = choose
    source = files.Source(name, options)
    with files.unchanged(source.folder / files.CONFIG), ExitStack() as open_files:
        config, options = models.read_config(source.folder, options)
        quantization.stored = schemes.find_settings(config, source.folder)
        source.fetch_weights()
        paths = files.weight_files(source.folder)
        tensors = files.Tensors(paths, open_files)
        models.check_size(config, tensors)
        is_ours = manifest.read(tensors) is not None
        if dtype in (None, "auto"):
            stored = quantization.stored
            dtype = config.dtype if is_ours else _published_dtype(config, tensors, stored)
        generation = models.read_generation_config(config, source.folder)
        quantization.files = list(map(str, paths))
        with files.blaming(source.folder / files.CONFIG, unless_about=source.folder):
            model, report = models.class_of(config).from_pretrained(
                None,
                config=config,
                state_dict={key: _Unread(tensors, key) for key in tensors},
                quantization_config=quantization,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **({"generation_config": generation} if generation else {}) | options,
            )
    if report["missing_keys"]:
        raise tensors.missing(*report["missing_keys"])
    if report["mismatched_keys"]:
        raise tensors.misshapen(*min(report["mismatched_keys"]))
    if is_ours and report["unexpected_keys"]:
        extra = min(report["unexpected_keys"])
        raise tensors.error(f"{files.CONFIG}'s model has no place for the tensor {extra}")
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if device is None:
        return model
    return offloading.place(model, device, list(map(model.get_submodule, streamed)))
