"""QTensor: quantized elements together with their scales.

An operator's schema cannot name a QTensor. `flatten` gives four tensors and a `Layout`, which is a
tuple of integers, for the arguments that `schema` declares. `unflatten` undoes it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import formats as _formats
from .checks import FLOATS, ZERO_POINTS, check_dtype, check_placement, check_python_types
from .formats import ALL, E2M1, E8M0, FORMATS, NAMES, Block
from .qtensor_parts import (
    checked_data,
    checked_scale,
    checked_tensor_scale,
    find_block,
    find_packing,
    is_ambiguous,
    unpacked_shape,
    viewed,
)
from .torch_private import pytree

PARTS = ("data", "scale", "zero_point", "tensor_scale")


class Layout(NamedTuple):
    """What a QTensor's tensors do not say. It holds no size, so it suits dynamic shapes."""

    format: int = 0  # an index into _formats.NAMES
    packed_dim: int = 0  # -1 or -2 for 4-bit elements
    padding: int = 0  # 1 where the last high nibble along packed_dim is unused
    e8m0_scale: int = 0  # 1 where the uint8 scale holds e8m0 codes
    # Block sizes along the last two dimensions. One may exceed its dimension, or be ALL.
    scale_rows: int = ALL
    scale_cols: int = ALL
    zero_point_rows: int = ALL
    zero_point_cols: int = ALL

    @property
    def scale_block(self) -> Block:
        return self.scale_rows, self.scale_cols

    @property
    def zero_point_block(self) -> Block:
        return self.zero_point_rows, self.zero_point_cols


class QTensor:
    """Stands for `(data - zero_point) * scale * tensor_scale`. It is immutable, and copies nothing.

    Args:
        data: float, fp8, int8 or uint8 elements. In a 4-bit format it is uint8, with two elements
            a byte and the low nibble first.
        scale: Broadcasts against the elements, or tiles their last two dimensions in blocks. A
            vector must broadcast. In an MX format or nvfp4 it may be given as bytes.
        zero_point: Integers, which broadcast or tile likewise.
        format: One of `quantize`'s. 4-bit data needs it.
        block: `(rows, columns)`, where -1 means all. Without it, blocks are the format's, or else
            divide their dimension evenly.
        tensor_scale: float32: one value, or one for each matrix.
        shape: The unpacked shape. 4-bit data is packed along whichever of its last two dimensions
            differs from this; by default, the last.
    """

    __slots__ = ("_data", "_layout", "_scale", "_tensor_scale", "_zero_point")

    def __init__(
        self,
        data: Tensor,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
        *,
        format: str | None = None,
        block: Sequence[int] | None = None,
        tensor_scale: Tensor | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        others = {"scale": scale, "zero_point": zero_point, "tensor_scale": tensor_scale}
        check_python_types({"data": data}, dict(others), None)
        check_placement(data=data, **others)
        known = None if format is None else _formats.find_format(format)
        given = None if block is None else _formats.check_block(block)

        data = checked_data(data, format, known)
        packed_dim, padding = find_packing(data, shape, known is not None and known.packed)
        unpacked = unpacked_shape(data, packed_dim, padding)
        scale, e8m0 = checked_scale(scale, format, known)
        scale_block = find_block("scale", scale, unpacked, given, known, strict=True)
        if zero_point is not None:
            check_dtype("zero_point", zero_point.dtype, ZERO_POINTS)
        # The zero point may have blocks of its own.
        likely = given if scale is None or given is not None else scale_block
        zero_block = find_block("zero_point", zero_point, unpacked, likely, None, scale is None)

        self._data, self._scale, self._zero_point = data, scale, zero_point
        self._tensor_scale = checked_tensor_scale(tensor_scale, unpacked)
        code = NAMES.index(format)
        self._layout = (code, packed_dim, padding, int(e8m0), *scale_block, *zero_block)

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def scale(self) -> Tensor | None:
        if self._scale is not None and layout_of(self).e8m0_scale:
            return self._scale.view(E8M0)
        return self._scale

    @property
    def zero_point(self) -> Tensor | None:
        return self._zero_point

    @property
    def tensor_scale(self) -> Tensor | None:
        return self._tensor_scale

    @property
    def format(self) -> str | None:
        return NAMES[layout_of(self).format]

    @property
    def block(self) -> Block:
        """The scale's block, or without a scale the zero point's."""
        layout = layout_of(self)
        return layout.zero_point_block if self._scale is None else layout.scale_block

    @property
    def shape(self) -> torch.Size:
        layout = layout_of(self)
        return unpacked_shape(self._data, layout.packed_dim, layout.padding)

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def mT(self) -> "QTensor":
        """A view with the last two dimensions swapped."""
        if self._data.dim() < 2:
            raise ValueError(f"mT needs two or more dimensions; got shape {list(self.shape)}")
        *tensors, old = flatten(self)
        layout = Layout(*old)
        new = (
            *(layout.format, -3 - layout.packed_dim if layout.packed_dim else 0),
            *(layout.padding, layout.e8m0_scale),
            *(layout.scale_cols, layout.scale_rows, layout.zero_point_cols, layout.zero_point_rows),
        )
        return unflatten_qtensor(*[_transposed(tensor) for tensor in tensors], new)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QTensor":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"QTensor.to takes a device; got {device!r}. dequantize takes a dtype")
        *tensors, layout = flatten(self)
        moved = [None if t is None else t.to(device, non_blocking=non_blocking) for t in tensors]
        return unflatten_qtensor(*moved, layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, worked out in float32 (or float64, if asked for) and rounded to `dtype`."""
        check_dtype("dtype", dtype, FLOATS)
        wide = torch.promote_types(dtype, torch.float32)
        layout, shape, values = layout_of(self), self.shape, self._data
        if layout.packed_dim:
            values = _formats.unpack_nibbles(values, layout.packed_dim, shape[layout.packed_dim])
        if element_type(self) == E2M1:
            values = _formats.widen_e2m1(values)
        values = values.to(wide, copy=True)
        if self._zero_point is not None:
            zero_point = self._zero_point.to(wide)
            values = values - _formats.spread(zero_point, layout.zero_point_block, shape)
        if self._scale is not None:
            scale = _formats.widen_e8m0(self._scale) if layout.e8m0_scale else self._scale
            values = values * _formats.spread(scale.to(wide), layout.scale_block, shape)
        if self._tensor_scale is not None:
            values = values * self._tensor_scale
        return values.to(dtype)

    def __repr__(self) -> str:
        kind = f"dtype={self._data.dtype}" if self.format is None else f"format={self.format!r}"
        return (
            f"QTensor(shape={list(self.shape)}, {kind}, block={self.block}, device='{self.device}')"
        )

    # The state is the constructor's arguments. pickle cannot load torch's fp8 tensors, so those
    # are saved as bytes beside their type.
    def __getstate__(self) -> dict[str, Any]:
        # Where one scale covers a dimension, the given block lives on in the zero point's alone.
        sides = zip(self.block, layout_of(self).zero_point_block, strict=True)
        block = tuple(other if side == ALL else side for side, other in sides)
        state: dict[str, Any] = {"format": self.format, "block": block, "shape": tuple(self.shape)}
        for name in PARTS:
            if (tensor := getattr(self, name)) is not None:
                saved = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
                state[name] = saved, tensor.dtype
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = {name: viewed(*state[name]) for name in PARTS if name in state}
        for name in saved.keys() & {"scale", "zero_point"}:
            if is_ambiguous(saved[name], state["shape"]):  # older files mean blocks of columns
                saved[name] = saved[name][None]
        QTensor.__init__(self, **{**state, **saved})


def schema(name: str) -> str:
    """Declares the arguments that `flatten` gives for one operand."""
    optional = ", ".join(f"Tensor? {name}_{part}" for part in PARTS[1:])
    return f"Tensor {name}, {optional}, int[] {name}_layout"


def flatten(operand: QTensor | Tensor) -> tuple[Any, ...]:
    """data, scale, zero_point, tensor_scale and the layout. A tensor's layout is empty.

    An e8m0 scale comes as uint8.
    """
    if not isinstance(operand, QTensor):
        return operand, None, None, None, ()
    return (
        operand._data,
        operand._scale,
        operand._zero_point,
        operand._tensor_scale,
        operand._layout,
    )


def unflatten_qtensor(*parts: Any) -> QTensor:
    """Undoes `flatten`, and checks nothing."""
    new = object.__new__(QTensor)
    new._data, new._scale, new._zero_point, new._tensor_scale, layout = parts
    new._layout = tuple(layout)
    return new


def unflatten(*parts: Any) -> QTensor | Tensor:
    """`unflatten_qtensor`, which also gives a plain tensor back."""
    return unflatten_qtensor(*parts) if parts[-1] else parts[0]


def layout_of(quantized: QTensor) -> Layout:
    return Layout(*quantized._layout)


def element_type(quantized: QTensor) -> torch.dtype:
    """data's type, or E2M1 or UINT4."""
    name = quantized.format
    return quantized.data.dtype if name is None else FORMATS[name].element


def scale_type(quantized: QTensor) -> torch.dtype | None:
    if quantized._scale is None:
        return None
    return E8M0 if layout_of(quantized).e8m0_scale else quantized._scale.dtype


def _transposed(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.dim() == 0:
        return tensor
    return tensor.unsqueeze(1) if tensor.dim() == 1 else tensor.mT


def _flatten_with_keys(quantized: QTensor) -> tuple[list[tuple[Any, Any]], Any]:
    *tensors, layout = flatten(quantized)
    present = {name: t for name, t in zip(PARTS, tensors, strict=True) if t is not None}
    leaves = [(pytree.GetAttrKey(f"_{name}"), tensor) for name, tensor in present.items()]
    return leaves, (tuple(present), layout)


def _flatten(quantized: QTensor) -> tuple[list[Any], Any]:
    leaves, context = _flatten_with_keys(quantized)
    return [tensor for _, tensor in leaves], context


def _unflatten(leaves: Iterable[Any], context: Any) -> QTensor:
    present = dict(zip(context[0], leaves, strict=True))
    return unflatten_qtensor(*[present.get(name) for name in PARTS], context[1])


if pytree:
    pytree.register_pytree_node(
        QTensor,
        _flatten,
        _unflatten,
        serialized_type_name="onednn_ops.QTensor",
        to_dumpable_context=list,
        from_dumpable_context=lambda context: tuple(map(tuple, context)),
        flatten_with_keys_fn=_flatten_with_keys,
    )
QTensor.__module__ = "onednn_ops"  # the name in saved files
torch.serialization.add_safe_globals([QTensor])
