"""A quantized weight as a frozen Parameter with the float weight's shape and type.

Its values are the dequantized ones. A write requantizes, and a matrix product runs our kernels.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks, torch_private
from .._core.formats import ALL, NAMES, Block, spread
from .._core.qtensor import Layout, QTensor, flatten, unflatten_qtensor
from .._ops.quantize.api import quantize
from ._factored import Factored, checked

PARTS = ("_codes", "_scale", "_zero_point", "_outer")
REMEDY = "call onednn_ops.dequantize(model) first, or assign the whole weight to its .data"


class Encoding(NamedTuple):
    """All that a packed weight is, but its tensors, its shape and its type."""

    layout: tuple[int, ...]
    types: tuple[torch.dtype | None, ...]  # of the codes and the scale, if held as bytes
    transposed: bool = False  # the float weight is [..., in, out]
    is_share: bool = False  # these rows' scales also serve rows that are not here
    is_factored: bool = False  # see _factored.py


class Wrapper(Tensor):
    """A tensor without memory of its own. _packed_operators.py says what torch's operators do."""

    handle: Callable[..., Any]
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Wrapper.handle(operator, args, kwargs or {})

    def plain(self) -> Tensor:
        """As a plain tensor."""
        raise NotImplementedError

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()


class PackedWeight(Wrapper):
    """A weight in one of `quantize`'s formats."""

    _codes: Tensor
    _scale: Tensor
    _zero_point: Tensor | None
    _outer: Tensor | None  # what serves a whole matrix: nvfp4's tensor scale, or a factor
    encoding: Encoding
    _flattened: tuple[list[str], Any]  # a compiled call asks each weight for this, twice

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """As `Parameter`'s, since accelerate makes a parameter by calling the old one's class."""
        return torch.nn.Parameter(data, requires_grad and not isinstance(data, cls))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def format(self) -> str:
        return str(NAMES[self.encoding.layout[0]])

    @property
    def block(self) -> Block:
        return Layout(*self.encoding.layout).scale_block

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in parts_of(self) if part is not None)

    def qtensor(self) -> QTensor:
        """The weight as an operand, `[..., out, in]` however its module lays it out.

        That of an act-order weight holds floats, as does that of nvfp4 with two tensor scales.
        """
        return qtensor_of(self)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values of `qtensor()`."""
        return contents_of(self).dequantize(dtype)

    def plain(self) -> Tensor:
        values = self.dequantize(self.dtype)
        return (values.mT if self.encoding.transposed else values).contiguous().view(self.shape)

    @property
    def data(self) -> "PackedWeight":
        return like(self, parts_of(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, PackedWeight) and value.shape == self.shape:
            new = value
        elif value.shape == self.shape and value.is_floating_point():
            new = requantized(self, value.detach())
        else:
            raise ValueError(
                f"a packed weight of shape {list(self.shape)} cannot become {value.dtype} of "
                f"{list(value.shape)}: call onednn_ops.dequantize(model) first"
            )
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        set_parts(self, parts_of(new), new.encoding)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        """An optimizer's steps would be rounded away. Unfreezing a whole model is harmless."""
        if value:
            _note_frozen()

    def requires_grad_(self, requires_grad: bool = True) -> "PackedWeight":
        self.requires_grad = requires_grad
        return self

    def share_memory_(self) -> "PackedWeight":
        map_parts(Tensor.share_memory_, self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("scale", "zero_point", "tensor_scale", "encoding", *PARTS):
            raise AttributeError(f"a packed weight's {name} cannot be replaced; {REMEDY}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({describe(self)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        contents = contents_of(self)
        core, *factor = contents if isinstance(contents, Factored) else (contents,)
        return _rebuild, (
            core,
            self.dtype,
            self.shape,
            self.encoding.transposed,
            is_parameter,
            *factor,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = like(self, map_parts(Tensor.clone, self))
        return torch.nn.Parameter(copy, False) if isinstance(self, torch.nn.Parameter) else copy

    # torch.compile, torch.export and Module.to

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self._flattened

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, shape: Any, _: Any) -> Tensor:
        return wrap([parts.get(name) for name in PARTS], context[0], context[1], shape)

    # FSDP2 gathers the packed bytes

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: Any, stride: Any, module: Any, policy: Any
    ) -> Any:
        rows = -(-shape[0] // mesh.size())
        parts = [part for part in _by_rows(self) if part is not None]
        if shape[0] % mesh.size() == 0:
            return tuple(parts), (shape, False)
        # FSDP2 takes an uneven shard only as one tensor of the padded weight's shape.
        lines = torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)
        room = self.shape[1:].numel()
        kind = next(
            t
            for t in (torch.uint8, torch.int16, torch.int64)
            if room * t.itemsize >= lines.shape[1]
        )
        padded = lines.new_zeros(rows, room * kind.itemsize)
        padded[: len(lines), : lines.shape[1]] = lines
        return (padded.view(kind).view(rows, *shape[1:]),), (shape, True)

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        shape, is_padded = metadata
        own = [part for part in _by_rows(self) if part is not None]
        if is_padded:
            lines = gathered[0][: shape[0]].flatten(1).view(torch.uint8)
            widths = [part.shape[1:].numel() * part.itemsize for part in own]
            pieces = zip(lines[:, : sum(widths)].split(widths, 1), own, strict=True)
            gathered = [
                line.clone(memory_format=torch.contiguous_format)
                .view(part.dtype)
                .view(-1, *part.shape[1:])
                for line, part in pieces
            ]
        new = iter(gathered)
        parts = [None if part is None else next(new) for part in parts_of(self)]
        if self._codes.dim() == 2 and parts[3] is not None:
            parts[3] = parts[3][:1]
        if out is None:
            return wrap(parts, self.encoding._replace(is_share=False), dtype, shape), gathered
        if is_padded:  # or else FSDP2 has gathered into the memory that `out` already has
            for old, part in zip(parts_of(getattr(out, "_local_tensor", out)), parts, strict=True):
                if old is not None and part is not None:
                    old.data.copy_(part)  # `data`, since a backward pass may have saved it
        return None


@functools.cache
def _note_frozen() -> None:
    logging.getLogger("onednn_ops").warning(
        "packed weights stay frozen; to train one, call onednn_ops.dequantize on its module"
    )


def parts_of(weight: PackedWeight) -> tuple[Any, ...]:
    return weight._codes, weight._scale, weight._zero_point, weight._outer


def map_parts(function: Callable[[Tensor], Tensor], weight: PackedWeight) -> list[Any]:
    return [None if part is None else function(part) for part in parts_of(weight)]


def set_parts(weight: PackedWeight, parts: Sequence[Any], encoding: Encoding) -> None:
    named = dict(zip(PARTS, parts, strict=True))
    flattened = [name for name in PARTS if named[name] is not None], (encoding, weight.dtype)
    vars(weight).update(named, encoding=encoding, _flattened=flattened)


def wrap(parts: Sequence[Any], encoding: Encoding, dtype: torch.dtype, shape: Any) -> PackedWeight:
    weight = torch_private.new_wrapper(PackedWeight, shape, dtype=dtype, device=parts[0].device)
    set_parts(weight, parts, encoding)
    return weight


def like(
    weight: PackedWeight, parts: Sequence[Any], dtype: torch.dtype | None = None
) -> PackedWeight:
    """With other tensors, which may have another number of rows."""
    shape = parts[0].shape[0], *weight.shape[1:]
    return wrap(parts, weight.encoding, dtype or weight.dtype, shape)


def contents_of(weight: PackedWeight) -> QTensor | Factored:
    """A function, because Dynamo does not trace a tensor's own methods."""
    layout, (codes_type, scale_type), _, _, is_factored = weight.encoding
    codes, scale, outer = weight._codes, weight._scale, weight._outer
    core = unflatten_qtensor(
        codes if codes_type is None else codes.view(codes_type),
        scale if scale_type is None else scale.view(scale_type),
        weight._zero_point,
        None if is_factored else outer,
        layout,
    )
    return Factored(core, outer) if is_factored and outer is not None else core


def qtensor_of(weight: PackedWeight) -> QTensor:
    """A caller that does not know factors gets such a weight's values."""
    contents = contents_of(weight)
    return QTensor(contents.dequantize()) if isinstance(contents, Factored) else contents


def operand_of(weight: Tensor) -> Any:
    return qtensor_of(weight) if isinstance(weight, PackedWeight) else weight


def describe(weight: PackedWeight) -> str:
    return f"shape={list(weight.shape)}, format={weight.format!r}, block={weight.block}" + (
        ", factored" if weight.encoding.is_factored else ""
    )


def from_qtensor(
    quantized: QTensor | Factored, dtype: torch.dtype, shape: Any = None, transposed: bool = False
) -> PackedWeight:
    """`quantized` is laid out as `quantize` lays it out. `shape` is the float weight's."""
    checks.check_dtype("dtype", dtype, checks.FLOATS)
    quantized, factor = quantized if isinstance(quantized, Factored) else (quantized, None)
    *tensors, layout = flatten(quantized)
    tensors[3] = tensors[3] if factor is None else factor
    # pickle, gloo and Inductor each refuse some of the 8-bit float types.
    types = tuple(
        t.dtype if t.is_floating_point() and t.itemsize == 1 else None for t in tensors[:2]
    )
    tensors[:2] = [
        t.view(torch.uint8) if kind else t for t, kind in zip(tensors, types, strict=False)
    ]
    shape = shape or (quantized.mT if transposed else quantized).shape
    return wrap(
        tensors, Encoding(layout, types, transposed, False, factor is not None), dtype, shape
    )


def pack(
    weight: Tensor,
    format: str,
    block: Sequence[int] | None = None,
    transposed: bool = False,
    flat: bool = False,
) -> PackedWeight:
    """With `flat`, all the dimensions after the first are inputs."""
    matrix = weight.detach().flatten(1) if flat else weight.detach()
    quantized = quantize(matrix.mT if transposed else matrix, format, block=block)
    return from_qtensor(quantized, weight.dtype, weight.shape, transposed)


def requantized(weight: PackedWeight, values: Tensor) -> PackedWeight:
    if weight.encoding.is_share:
        raise RuntimeError(
            f"these rows of a packed weight share their scales with others; {REMEDY}"
        )
    if isinstance(values, Wrapper):
        values = values.plain()
    is_flat = weight._codes.dim() < weight.dim()
    return pack(values, weight.format, weight.block, weight.encoding.transposed, is_flat)


def divides_by_rows(weight: PackedWeight) -> bool:
    """A lone matrix's factor serves all its rows."""
    return weight._codes.dim() > 2 or not weight.encoding.is_factored


def _by_rows(weight: PackedWeight) -> list[Any]:
    """The parts, each with one entry for each index of the first dimension."""
    codes, scale, zero_point, tensor_scale = parts_of(weight)
    if codes.dim() == 2:
        scale, zero_point, tensor_scale = (
            None
            if t is None
            else spread(t, (rows, 1), codes.shape).expand(len(codes), -1).contiguous()
            for t, rows in (
                (scale, weight.block[0]),
                (zero_point, weight.block[0]),
                (tensor_scale, ALL),
            )
        )
    return [codes, scale, zero_point, tensor_scale]


def rows_of(weight: PackedWeight, index: slice | int) -> PackedWeight:
    """`weight[index]`, as a view. An integer takes one matrix of a stack."""
    parts: list[Any] = [None if part is None else part[index] for part in _by_rows(weight)]
    encoding = weight.encoding
    if weight._codes.dim() == 2:
        layout = Layout(*encoding.layout)
        shares = encoding.is_share or layout.scale_rows != 1 or parts[3] is not None
        by_rows = layout._replace(scale_rows=1, zero_point_rows=ALL if parts[2] is None else 1)
        encoding, parts[3] = (
            Encoding(tuple(by_rows), encoding.types, False, shares),
            weight._outer,
        )
    rows = (len(parts[0]),) if isinstance(index, slice) else ()
    return wrap(parts, encoding, weight.dtype, (*rows, *weight.shape[1:]))


def _rebuild(
    quantized: QTensor,
    dtype: torch.dtype,
    shape: Any,
    transposed: bool,
    is_parameter: bool,
    factor: Tensor | None = None,
) -> Tensor:
    """Saved files name this function."""
    matrix = quantized.mT if transposed else quantized
    if tuple(shape) != matrix.shape and (shape[0], math.prod(shape[1:])) != matrix.shape:
        raise ValueError(f"a packed weight of shape {list(shape)} cannot hold {quantized}")
    weight = from_qtensor(
        quantized if factor is None else checked(quantized, factor), dtype, shape, transposed
    )
    return torch.nn.Parameter(weight, False) if is_parameter else weight


torch.serialization.add_safe_globals([_rebuild])
