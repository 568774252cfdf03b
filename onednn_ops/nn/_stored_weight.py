"""A packed weight as plain tensors and a header. docs/checkpoints.md defines this form."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOATS
from .._core.formats import FORMATS, Block, check_block, count_blocks, find_format
from .._core.qtensor import PARTS, QTensor
from ._factored import checked
from ._packed_weight import Encoding, PackedWeight, contents_of, from_qtensor, parts_of, wrap

VERSION = 2  # a weight without a factor is written as version 1
HEADER, FACTOR = "_extra_state", "factor"
_FLOAT_SCALES = (torch.float32, torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


class _Header(NamedTuple):
    format: str
    block: Block
    columns: int
    dtype: torch.dtype
    version: int

    def encode(self) -> Tensor:
        text = json.dumps(self._asdict(), default=dtype_name)
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _decode(header: Tensor, name: str) -> _Header:
    try:
        fields = json.loads(bytes(header.tolist()))
        if fields["version"] in (1, VERSION):
            find_format(fields["format"])
            block, columns = check_block(fields["block"]), fields["columns"].__index__()
            return _Header(
                fields["format"], block, columns, DTYPES[fields["dtype"]], fields["version"]
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a packed weight's header: {error!r}") from error
    raise ValueError(unknown_version(name, fields["version"], VERSION))


def unknown_version(name: str, found: object, known: int) -> str:
    return (
        f"{name} has format version {found!r}, but this onednn_ops reads version {known}. "
        "A newer one needs a newer onednn_ops"
    )


def _stored_tensors(
    header: _Header, leading: tuple[int, ...]
) -> dict[str, tuple[list[int], tuple[torch.dtype, ...]]]:
    """Each tensor's shape and its possible types. `leading` is the weight's shape but the last."""
    known, (*batch, rows) = FORMATS[header.format], leading
    width = count_blocks(header.columns, 2 if known.packed else 1)
    grid = [*batch, *map(count_blocks, (rows, header.columns), header.block)]
    stored: dict[str, tuple[list[int], tuple[torch.dtype, ...]]] = {
        "data": ([*leading, width], (torch.int8 if known.element == torch.int8 else torch.uint8,)),
        "scale": (grid, (torch.uint8,) if known.microscaled else _FLOAT_SCALES),
    }
    if known.affine:
        stored["zero_point"] = grid, (torch.uint8,)
    if header.format == "nvfp4" and header.version == 1:
        stored["tensor_scale"] = [*batch, 1, 1], (torch.float32,)
    return stored


def keys_in(state: Mapping[str, Any], key: str) -> list[str]:
    """Those of the tensors that stand for the weight `key`."""
    return [f"{key}.{name}" for name in (*PARTS, FACTOR, HEADER) if f"{key}.{name}" in state]


def read(
    state: Mapping[str, Any], key: str, shape: Sequence[int], transposed: bool
) -> PackedWeight:
    """Checks a stored weight, and takes its tensors without a copy. `shape` is the module's."""

    def entry(name: str) -> Tensor:
        if not isinstance(state.get(f"{key}.{name}"), Tensor):
            raise ValueError(f"the tensor {key}.{name} is missing")
        return state[f"{key}.{name}"]

    header, data = _decode(entry(HEADER), f"{key}.{HEADER}"), entry("data")
    if data.dim() < 2:
        raise ValueError(f"{key}.data must have two or more dimensions; got {data.dim()}")
    tensors = {}
    for name, (wanted, dtypes) in _stored_tensors(header, data.shape[:-1]).items():
        tensor = tensors[name] = data if name == "data" else entry(name)
        if list(tensor.shape) != wanted or tensor.dtype not in dtypes:
            raise ValueError(
                f"{key}.{name} must be {wanted} in {' or '.join(map(str, dtypes))} for "
                f"{header.format}; got {list(tensor.shape)} in {tensor.dtype}"
            )
    known, unpacked = FORMATS[header.format], [*data.shape[:-1], header.columns]
    tensors["data"] = data if known.packed else data.view(known.element)
    quantized: Any = QTensor(**tensors, format=header.format, block=header.block, shape=unpacked)
    if header.version > 1:
        quantized = checked(quantized, entry(FACTOR))
    is_flat = unpacked == [shape[0], math.prod(shape[1:])]  # an InnerProduct's
    return from_qtensor(quantized, header.dtype, shape if is_flat else None, transposed)


def write(weight: PackedWeight, key: str) -> dict[str, Tensor]:
    is_factored = weight.encoding.is_factored
    header = _Header(
        weight.format,
        weight.block,
        contents_of(weight).shape[-1],
        weight.dtype,
        VERSION if is_factored else 1,
    )
    names = *PARTS[:3], FACTOR if is_factored else PARTS[3], HEADER
    named = zip(names, (*parts_of(weight), header.encode()), strict=True)
    return {f"{key}.{name}": tensor for name, tensor in named if tensor is not None}


class PickledAsModule(torch.nn.Module):
    """A packed weight in an older pickle, where it is a submodule with buffers."""

    def as_tensor(self, transposed: bool) -> PackedWeight:
        state = vars(self)
        *leading, _ = state["_buffers"]["data"].shape
        *batch, rows = leading
        shape = (*batch, state["_columns"], rows) if transposed else (*leading, state["_columns"])
        encoding = Encoding(state["_layout"], state["_types"], transposed)
        return wrap([state["_buffers"][name] for name in PARTS], encoding, state["dtype"], shape)
