"""The layout of the compressed-tensors library, which vLLM and transformers read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import ALL, E4M3, count_blocks, unpack_nibbles
from ..._core.qtensor import QTensor, flatten
from .files import Tensors
from .schemes import FLOAT_SCALES, Scheme, checked_read, transposed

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
        octets = (columns[:, ::2] | columns[:, 1::2] << 4).flatten()
        tensors["_zero_point"] = octets.view(torch.int32).view(len(columns), -1).T
    if tensor_scale is not None:
        tensors["_global_scale"] = 1 / tensor_scale.view(1)
    return {
        f"{stem}.weight{suffix}": tensor for suffix, tensor in (tensors | {"_scale": scale}).items()
    }


class CompressedTensors(Scheme):
    """Reads what `write` writes. The tensors' types and shapes say which format that is."""

    suffixes = tuple(
        f".weight{end}"
        for end in ("_scale", "_packed", "", "_shape", "_zero_point", "_global_scale")
    )
    float_suffix = ".weight"

    def __init__(
        self, settings: dict[str, Any], tensor_scales: Mapping[str, float] | None = None
    ) -> None:
        """A reciprocal's reciprocal may differ in its last bit, so `tensor_scales` come first."""
        self._tensor_scales = tensor_scales or {}

    def read(self, tensors: Tensors, stem: str) -> QTensor:
        def read(end: str, dtypes: Any, shape: Any = (None, None)) -> Tensor:
            return checked_read(tensors, f"{stem}.weight{end}", dtypes, shape)

        def block_of(scale: Tensor, *shape: int) -> tuple[int, int]:
            if any(
                not count or size % count for size, count in zip(shape, scale.shape, strict=True)
            ):
                raise tensors.misshapen(
                    f"{stem}.weight_scale", scale.shape, "a divisor of each size"
                )
            rows, cols = (size // count for size, count in zip(shape, scale.shape, strict=True))
            return rows, ALL if scale.shape[1] == 1 and cols != 32 else cols

        if f"{stem}.weight_packed" not in tensors:
            data, scale = read("", [E4M3]), read("_scale", [*FLOAT_SCALES, torch.uint8])
            if scale.dtype == torch.uint8:
                return QTensor(data, scale, format="mxfp8")
            return QTensor(data, scale, format="fp8", block=block_of(scale, *data.shape))
        data = read("_packed", [torch.int32, torch.uint8])
        if data.dtype == torch.uint8:
            is_mx = f"{stem}.weight_global_scale" not in tensors
            n, k = len(data), 2 * data.shape[1]
            if is_mx:
                return QTensor(
                    data, read("_scale", [torch.uint8], [n, count_blocks(k, 32)]), format="mxfp4"
                )
            tensor_scale = 1 / read("_global_scale", [torch.float32], [1]).view(1, 1)
            if stem in self._tensor_scales:
                tensor_scale.fill_(self._tensor_scales[stem])
            scale = read("_scale", [E4M3], [n, count_blocks(k, 16)])
            return QTensor(data, scale, format="nvfp4", tensor_scale=tensor_scale)

        n, k = read("_shape", [torch.int64], [2]).tolist()
        data, scale = data.view(torch.uint8), read("_scale", FLOAT_SCALES, [n, None])
        if data.shape == (n, k):
            return QTensor(
                (data ^ 128).view(torch.int8), scale, format="int8", block=block_of(scale, n, k)
            )
        if data.shape != (n, k / 2):
            raise tensors.misshapen(
                f"{stem}.weight_packed", [len(data), data.shape[1] // 4], [n, k // 8]
            )
        words = read("_zero_point", [torch.int32], [count_blocks(n, 8), scale.shape[1]])
        columns = transposed(words).view(torch.uint8)
        zero_point = transposed(unpack_nibbles(columns, -1, n))
        return QTensor(data, scale, zero_point, format="int4", block=block_of(scale, n, k))
