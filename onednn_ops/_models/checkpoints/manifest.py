"""What our checkpoints say of themselves, in each file's metadata and in the configuration."""

import json
from typing import Any, NamedTuple

import torch

from ...nn._stored_weight import DTYPES, dtype_name, unknown_version
from .files import Tensors

VERSION = 2
NAME = "onednn_ops"  # the manifest's key, the quant_method, and our key in another's settings


class Manifest(NamedTuple):
    """What neither the configuration nor the tensors say, by the names of the model's modules."""

    optimized: list[str] | None  # the modules that are on our kernels; None for all that can be
    tied: dict[str, str]  # for a tensor that is left out, the name that it is stored under
    buffers: dict[str, torch.dtype]  # those float ones that are computed, and not stored
    id: str | None = None  # of one save; the configuration of packed weights has it too
    tensor_scales: dict[str, float] = {}  # noqa: RUF012  (where the file holds their reciprocals)

    def encode(self) -> dict[str, str]:
        fields = {"version": VERSION, **self._asdict()}
        return {"format": "pt", NAME: json.dumps(fields, default=dtype_name)}


def read(tensors: Tensors) -> Manifest | None:
    """None for a publisher's checkpoint."""
    texts = {metadata.get(NAME) for metadata in tensors.metadata}
    if len(texts) > 1:
        raise tensors.error("its shards come from different saves")
    (text,) = texts
    if text is None:  # packed weights without one come from a tool's rewrite
        return Manifest(None, {}, {}) if any(name.endswith(".data") for name in tensors) else None
    try:
        fields: Any = json.loads(text)
        if fields["version"] in (1, VERSION):
            return Manifest(
                list(map(str, fields["optimized"])),
                {name: str(source) for name, source in fields["tied"].items()},
                {name: DTYPES[dtype] for name, dtype in fields["buffers"].items()},
                fields.get("id"),
                {stem: float(scale) for stem, scale in fields.get("tensor_scales", {}).items()},
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise tensors.error(f"its manifest is damaged: {error!r}") from error
    raise tensors.error(unknown_version("it", fields["version"], VERSION))
