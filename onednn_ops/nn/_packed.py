"""A quantized weight as a module, and its stored form. docs/checkpoints.md defines that form."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOATS, check_dtype
from .._core.formats import ALL, FORMATS, UINT4, Block, check_block, count_blocks, find_format
from .._core.qtensor import PARTS, QTensor, flatten, unflatten_qtensor

VERSION = 1
HEADER = "_extra_state"  # torch's name, which its distributed checkpoints know
_HEADER_BYTES = 128  # loaders that fill a state dict in place need a size that does not vary
_FLOAT_SCALES = (torch.float32, torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


class _Header(NamedTuple):
    format: str
    block: Block
    columns: int
    dtype: torch.dtype

    def encode(self) -> Tensor:
        text = json.dumps({"version": VERSION, **self._asdict()}, default=dtype_name)
        return torch.tensor(
            list(text.encode().ljust(_HEADER_BYTES)), dtype=torch.uint8, device="cpu"
        )


def _decode(header: Tensor, name: str) -> _Header:
    try:
        fields = json.loads(bytes(header.tolist()))
        if fields["version"] == VERSION:
            find_format(fields["format"])
            block, columns = check_block(fields["block"]), fields["columns"].__index__()
            return _Header(fields["format"], block, columns, DTYPES[fields["dtype"]])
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
    if known.element == UINT4:
        stored["zero_point"] = grid, (torch.uint8,)
    if header.format == "nvfp4":
        stored["tensor_scale"] = [*batch, 1, 1], (torch.float32,)
    return stored


def _as_stored(tensor: Tensor | None) -> Tensor | None:
    """pickle, gloo and Inductor each refuse some of the 8-bit float types."""
    if tensor is None or not (tensor.is_floating_point() and tensor.itemsize == 1):
        return tensor
    return tensor.view(torch.uint8)


class PackedWeight(torch.nn.Module):
    """A frozen weight `[..., out, in]` in one of `quantize`'s formats.

    It takes the place of a float parameter, whose `shape`, `device` and `dtype` it answers for.
    `dtype` follows `.to()`, which only ever moves the packed tensors.
    """

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None
    tensor_scale: Tensor | None
    requires_grad = False

    def __init__(self, quantized: QTensor, dtype: torch.dtype) -> None:
        """`quantized` is laid out as `quantize` lays it out."""
        super().__init__()
        check_dtype("dtype", dtype, FLOATS)
        *tensors, self._layout = flatten(quantized)
        for name, tensor in zip(PARTS, tensors, strict=True):
            self.register_buffer(name, _as_stored(tensor))
        self._types = tuple(
            None if _as_stored(tensor) is tensor else tensor.dtype for tensor in tensors[:2]
        )
        self.format, self.block = str(quantized.format), quantized.block
        self.dtype, self._columns = dtype, quantized.shape[-1]

    @classmethod
    def from_state(cls, state: Mapping[str, Any], prefix: str = "") -> "PackedWeight":
        """Checks a stored weight, and takes its tensors without a copy."""

        def entry(name: str) -> Tensor:
            if not isinstance(state.get(prefix + name), Tensor):
                raise ValueError(f"the tensor {prefix}{name} is missing")
            return state[prefix + name]

        header, data = _decode(entry(HEADER), prefix + HEADER), entry("data")
        if data.dim() < 2:
            raise ValueError(f"{prefix}data must have two or more dimensions; got {data.dim()}")
        tensors = {}
        for name, (shape, dtypes) in _stored_tensors(header, data.shape[:-1]).items():
            tensor = tensors[name] = entry(name)
            if list(tensor.shape) != shape or tensor.dtype not in dtypes:
                raise ValueError(
                    f"{prefix}{name} must be {shape} in {' or '.join(map(str, dtypes))} for "
                    f"{header.format}; got {list(tensor.shape)} in {tensor.dtype}"
                )
        known, shape = FORMATS[header.format], [*data.shape[:-1], header.columns]
        tensors["data"] = data if known.packed else data.view(known.element)
        quantized = QTensor(**tensors, format=header.format, block=header.block, shape=shape)
        return cls(quantized, header.dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.data.shape[:-1], self._columns])

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.buffers())

    def qtensor(self) -> QTensor:
        """The weight as an operand. It shares this module's memory."""
        buffers: dict[str, Any] = self._buffers  # far quicker than the attributes
        data, scale = buffers["data"], buffers["scale"]
        data_type, scale_type = self._types
        return unflatten_qtensor(
            data if data_type is None else data.view(data_type),
            scale if scale_type is None else scale.view(scale_type),
            buffers["zero_point"],
            buffers["tensor_scale"],
            self._layout,
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.qtensor().dequantize(dtype)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, format={self.format!r}, block={self.block}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        dtype = fn(self.data.new_empty(0, dtype=self.dtype)).dtype
        self.dtype = dtype if dtype in FLOATS else self.dtype
        return super()._apply(without_cast, recurse)

    def get_extra_state(self) -> Tensor:
        return _Header(self.format, self.block, self._columns, self.dtype).encode()

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has compared it with ours, before any tensor was written."""

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # Elements mean nothing beside another weight's scales, so it is all of them or none.
        if any(prefix + name in state for name in (HEADER, *PARTS)):
            try:
                stored = self.from_state(state, prefix)
                if stored._description() != self._description():
                    raise ValueError(
                        f"{prefix[:-1]} has {stored.extra_repr()} in the state dict, but "
                        f"{self.extra_repr()} in the module"
                    )
            except ValueError as error:
                rest[-1].append(str(error))
                return
            if stored.scale.dtype != self.scale.dtype:  # a copy would round them
                self.scale = torch.empty_like(self.scale, dtype=stored.scale.dtype)
            if metadata.get("assign_to_params_buffers"):
                self.dtype = stored.dtype
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _description(self) -> tuple[object, ...]:
        """A block that covers its dimension is the same whatever its size."""
        sides = zip(self.block, self.shape[-2:], strict=True)
        return self.format, self.shape, [ALL if side >= size else side for side, size in sides]


def replace_parameter(module: torch.nn.Module, name: str, weight: PackedWeight) -> None:
    delattr(module, name)
    module.add_module(name, weight.train(module.training))
