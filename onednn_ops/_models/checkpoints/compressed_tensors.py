"""Writes the layout of the compressed-tensors library, which vLLM and transformers read."""

from typing import Any

import torch
from torch import Tensor

from ..._core.formats import ALL, E4M3, pack_nibbles
from ..._core.qtensor import QTensor, flatten

METHOD = "compressed-tensors"
# Our formats that it has: its name for their layout, their bits, and their kind of number.
_FORMATS = {
    "int4": ("pack-quantized", 4, "int"),
    "int8": ("pack-quantized", 8, "int"),
    "fp8": ("float-quantized", 8, "float"),
    "mxfp8": ("mxfp8-quantized", 8, "float"),
    "mxfp4": ("mxfp4-pack-quantized", 4, "float"),
    "nvfp4": ("nvfp4-pack-quantized", 4, "float"),
}


def scheme_of(matrix: QTensor) -> dict[str, Any] | None:
    """A config group without its targets, or None if the layout cannot express the matrices."""
    (n, k), (rows, cols) = matrix.shape[-2:], matrix.block
    rows, cols = n if rows == ALL else min(rows, n), k if cols == ALL else min(cols, k)
    if matrix.format not in _FORMATS or not n * k or n % rows or k % cols or k % 8:
        return None
    layout, bits, kind = _FORMATS[matrix.format]
    weights: dict[str, Any] = {
        "num_bits": bits,
        "type": kind,
        "symmetric": matrix.zero_point is None,
    }
    if matrix.format in ("mxfp8", "mxfp4", "nvfp4"):
        is_mx = matrix.format != "nvfp4"
        if (rows, cols) != (1, 32 if is_mx else 16):
            return None
        weights |= {"strategy": "group" if is_mx else "tensor_group", "group_size": cols}
        weights |= {"scale_dtype": str(torch.uint8 if is_mx else E4M3)}
    elif rows > 1:
        if matrix.format != "fp8":
            return None
        weights |= {"strategy": "block", "block_structure": [rows, cols]}
    else:
        weights |= (
            {"strategy": "channel"} if cols == k else {"strategy": "group", "group_size": cols}
        )
    return {"format": layout, "weights": weights}


def holds_zero_points(weight: QTensor) -> bool:
    """Its zero points have four bits, and AutoRound's may be 16."""
    return weight.zero_point is None or not (weight.zero_point > 15).any()


def write(matrix: QTensor, stem: str) -> dict[str, Tensor]:
    data, scale, zero_point, tensor_scale, _ = flatten(matrix)
    if matrix.format in ("int4", "int8"):  # it stores each signed integer plus 8 or 128
        unsigned = data.view(torch.uint8) ^ 128 if matrix.format == "int8" else data
        tensors = {
            "_packed": unsigned.contiguous().view(torch.int32),
            "_shape": torch.tensor(matrix.shape),
        }
    else:
        tensors = {"" if data.dtype == E4M3 else "_packed": data}
    if zero_point is not None:  # eight rows a word
        columns = torch.nn.functional.pad(zero_point.T, (0, -len(zero_point) % 8))
        octets = pack_nibbles(columns).flatten()
        tensors["_zero_point"] = octets.view(torch.int32).view(len(columns), -1).T
    if tensor_scale is not None:
        tensors["_global_scale"] = 1 / tensor_scale.view(1)
    return {
        f"{stem}.weight{suffix}": tensor for suffix, tensor in (tensors | {"_scale": scale}).items()
    }
