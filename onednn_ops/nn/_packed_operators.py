"""What torch's operators do with a packed weight.

Those that move, copy or divide it keep it packed. A matrix product runs our kernel. Any other
reads the dequantized values, and if it writes them, they are requantized.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.checks import FLOATS
from .._core.formats import ALL
from .._core.qtensor import QTensor
from .._ops.dense.api import gemm
from ._packed_weight import (
    REMEDY,
    PackedWeight,
    Wrapper,
    contents_of,
    describe,
    divides_by_rows,
    like,
    map_parts,
    parts_of,
    qtensor_of,
    requantized,
    rows_of,
    set_parts,
)

aten = torch.ops.aten
_Step = tuple[Any, tuple[Any, ...], int | None]  # a view operator, its arguments, and which result
_HANDLERS: dict[Any, Callable[..., Any]] = {}


class View(Wrapper):
    """A view that cannot stay packed. It is dequantized when it is read, and refuses a write."""

    weight: PackedWeight
    steps: tuple[_Step, ...]

    @staticmethod
    def of(weight: PackedWeight, steps: tuple[_Step, ...]) -> "View":
        meta = _follow(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), steps)
        layout = {"strides": meta.stride(), "storage_offset": meta.storage_offset()}
        view = torch_private.new_wrapper(
            View, meta.shape, dtype=meta.dtype, device=weight.device, **layout
        )
        view.weight, view.steps = weight, steps
        return view

    def plain(self) -> Tensor:
        return _follow(self.weight.plain(), self.steps)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["weight"], self.steps

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], steps: Any, *_: Any) -> "View":
        return View.of(parts["weight"], steps)


def _follow(tensor: Tensor, steps: tuple[_Step, ...]) -> Tensor:
    for operator, args, index in steps:
        tensor = operator(tensor, *args) if index is None else operator(tensor, *args)[index]
    return tensor


def _as_view(operator: Any, source: Any, *args: Any) -> Any:
    weight, steps = (source.weight, source.steps) if isinstance(source, View) else (source, ())
    meta = _follow(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), steps)
    result = operator(meta, *args)
    if isinstance(result, list):
        return [View.of(weight, (*steps, (operator, args, i))) for i in range(len(result))]
    layout = result.shape, result.stride(), result.storage_offset(), result.dtype
    if result.is_contiguous() and (layout[0], *layout[2:]) == (weight.shape, 0, weight.dtype):
        return like(weight, parts_of(weight))
    return View.of(weight, (*steps, (operator, args, None)))


def _handles(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A handler returns NotImplemented for what it leaves to the general rules."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(operators, handler))
        return handler

    return register


def _of_weight(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`_handles`, for calls whose first argument is a whole packed weight."""
    return lambda handler: _handles(*operators)(
        lambda first, *args, **kwargs: (
            handler(first, *args, **kwargs) if isinstance(first, PackedWeight) else NotImplemented
        )
    )


@_of_weight(aten._to_copy.default, aten.clone.default)
def _copy(weight: PackedWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if dtype not in (None, *FLOATS):
        return NotImplemented
    moved = {"device": device, "non_blocking": options.get("non_blocking", False), "copy": True}
    return like(weight, map_parts(lambda part: part.to(**moved), weight), dtype)


@_of_weight(aten.empty_like.default)
def _empty_like(weight: PackedWeight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """Only `Module.to_empty` and loaders name a device. Others want room for floats."""
    if device is None or dtype not in (None, *FLOATS):
        return torch.empty(
            weight.shape, dtype=dtype or weight.dtype, device=device or weight.device
        )
    return like(
        weight, map_parts(lambda part: torch.zeros_like(part, device=device), weight), dtype
    )


@_of_weight(aten.new_zeros.default)
def _new_zeros(weight: PackedWeight, shape: list[int], **options: Any) -> Any:
    """FSDP2 makes room for a shard so."""
    is_same_kind = options.get("dtype") is None and options.get("device") is None
    if not (is_same_kind and shape[1:] == list(weight.shape[1:]) and divides_by_rows(weight)):
        return NotImplemented
    share = rows_of(weight, slice(0, 0))
    parts = map_parts(lambda part: part.new_zeros(shape[0], *part.shape[1:]), share)
    if share.encoding.is_share and parts[3] is not None:
        parts[3] = parts[3].new_zeros(1, 1)
    return like(share, parts)


@_of_weight(aten._pin_memory.default)
def _pin_memory(weight: PackedWeight, *_: Any) -> Any:
    return like(weight, map_parts(Tensor.pin_memory, weight))


@_of_weight(aten.is_pinned.default)
def _is_pinned(weight: PackedWeight, *_: Any) -> Any:
    return parts_of(weight)[0].is_pinned()


@_of_weight(aten.slice.Tensor)
def _slice(
    weight: PackedWeight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    rows = range(len(weight))[start:end:step]
    if dim % weight.dim() or step != 1 or len(rows) == len(weight) or not divides_by_rows(weight):
        return NotImplemented
    return rows_of(weight, slice(start, end))


@_of_weight(aten.split.Tensor)
def _split(weight: PackedWeight, size: int, dim: int = 0) -> Any:
    if dim % weight.dim() or not len(weight) or not divides_by_rows(weight):
        return NotImplemented
    return [rows_of(weight, slice(start, start + size)) for start in range(0, len(weight), size)]


@_of_weight(aten.select.int)
def _select(weight: PackedWeight, dim: int, index: int) -> Any:
    is_matrix = parts_of(weight)[0].dim() == 2
    return NotImplemented if dim % weight.dim() or is_matrix else rows_of(weight, index)


def stored_as(weight: PackedWeight) -> tuple[Any, ...]:
    """A block that covers its dimension is the same whatever its size."""
    sides = zip(weight.block, contents_of(weight).shape[-2:], strict=True)
    blocks = [ALL if side >= size else side for side, size in sides]
    factor = parts_of(weight)[3].shape[-2:] if weight.encoding.is_factored else None
    return weight.format, weight.shape, blocks, weight.encoding.transposed, factor


@_of_weight(aten.copy_.default)
def _copy_into(weight: PackedWeight, source: Tensor, non_blocking: bool = False) -> Any:
    if isinstance(source, PackedWeight) and weight.encoding.is_share != source.encoding.is_share:
        source = rows_of(source, slice(None)) if weight.encoding.is_share else source
    if not (isinstance(source, PackedWeight) and stored_as(source) == stored_as(weight)):
        return NotImplemented
    shared, new = parts_of(weight)[3], parts_of(source)[3]
    is_set = weight.encoding.is_share and shared is not None and not shared.is_meta and shared.any()
    if is_set and not torch.equal(shared, new.to(shared.device)):
        raise RuntimeError(f"these rows of {describe(weight)} share a tensor scale; {REMEDY}")
    parts = list(parts_of(weight))
    if parts[1].dtype != parts_of(source)[1].dtype:  # a copy would round the scales
        parts[1] = torch.empty_like(parts[1], dtype=parts_of(source)[1].dtype)
        set_parts(weight, parts, weight.encoding)
    return _overwrite(weight, source)


def _overwrite(weight: PackedWeight, source: PackedWeight) -> PackedWeight:
    if weight.encoding.is_factored != source.encoding.is_factored:
        raise RuntimeError(f"{describe(weight)} cannot be requantized in place; {REMEDY}")
    for old, new in zip(parts_of(weight), parts_of(source), strict=True):
        if old is not None:
            old.copy_(new)
    return weight


def _as_operand(tensor: Any) -> QTensor | None:
    """For a packed weight, or its transpose."""
    weight, flips = tensor, 0
    if isinstance(tensor, View):
        weight, flips = tensor.weight, 1
        transposed = torch.empty(weight.shape, device="meta").mT
        same = tensor.shape == transposed.shape and tensor.stride() == transposed.stride()
        if not same or tensor.dtype != weight.dtype:
            return None
    if not isinstance(weight, PackedWeight) or parts_of(weight)[0].dim() != weight.dim():
        return None
    return qtensor_of(weight).mT if flips != weight.encoding.transposed else qtensor_of(weight)


@_handles(aten.mm.default, aten.bmm.default, aten.matmul.default)
def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    weight = _as_operand(b)
    if weight is None or isinstance(a, Wrapper) or a.dtype != b.dtype:
        return NotImplemented
    return gemm(a, weight, bias)


@_handles(aten.addmm.default)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_plain = beta == alpha == 1 and not isinstance(bias, Wrapper)
    return _multiply(a, b, bias) if is_plain else NotImplemented


@_handles(aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Only inference mode gets here. Otherwise torch has made a transpose and a product of it."""
    return _multiply(x, weight.t(), bias) if weight.dim() == 2 else NotImplemented


def _broadcast(operator: Any, tensors: list[Any], *args: Any) -> Any:
    """Sends the packed bytes, and of a view those of its whole weight."""
    (tensor,) = tensors
    for part in parts_of(tensor.weight if isinstance(tensor, View) else tensor):
        if part is not None:
            _, work = operator([part], *args)
            if work is not None:
                work.wait()
    return tensors, work


def _on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = torch_private.written_by(operator, args, kwargs)
    targets: dict[int, Any] = {id(t): t for t in written if isinstance(t, Wrapper)}
    changes_layout = torch.Tag.inplace_view in operator.tags
    if any(changes_layout or isinstance(target, View) for target in targets.values()):
        raise RuntimeError(f"{operator} cannot change part of a packed weight; {REMEDY}")
    values: dict[int, Tensor] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, Wrapper) and id(value) not in values:
            values[id(value)] = value.plain()
        return values.get(id(value), value)

    result = operator(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})
    for key, target in targets.items():
        # Quantizing is not idempotent, and DDP and Trainer write back what they have read.
        if target.is_meta or not torch.equal(values[key], target.plain()):
            _overwrite(target, requantized(target, values[key]))
        result = target if result is values[key] else result
    return result


def _handle(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator.namespace == "c10d":  # their schemas do not say what they write
        if operator.overloadpacket.__name__ != "broadcast_":
            raise RuntimeError(f"{operator} cannot take a packed weight: pass its dequantize()")
        return _broadcast(operator, *args)
    is_view = operator.is_view and isinstance(args[0], Wrapper)
    # A view is an inference tensor only if its source is one.
    with (
        torch.inference_mode(False)
        if is_view and _made_outside(args[0])
        else contextlib.nullcontext()
    ):
        result = _HANDLERS[operator](*args, **kwargs) if operator in _HANDLERS else NotImplemented
        if result is NotImplemented:  # inference mode does not take composite operators apart
            result = operator.decompose(*args, **kwargs) if operator.is_view else NotImplemented
        if result is NotImplemented and is_view:
            result = _as_view(operator, *args)
    return _on_values(operator, args, kwargs) if result is NotImplemented else result


def _made_outside(tensor: Tensor) -> bool:
    return torch.is_inference_mode_enabled() and not tensor.is_inference()


Wrapper.handle = _handle
