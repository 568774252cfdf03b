"""Writes problems into the C structs. In a struct's values, a tensor stands for its address."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._core.eltwise import Activation
from .._core.formats import FORMATS, NAMES, count_blocks
from .._core.gate import LAYOUTS, Gating
from . import abi, problems, scaling
from .rows import Size

# The buffer that holds a tensor, and the tensor's offset there in bytes.
Locate = Callable[[Tensor], tuple[int, int]]
_Values = tuple[Any, ...]
_KINDS = {struct.__name__: kind for kind, struct in enumerate(abi.PROBLEMS.values())}


def _matrix(tensor: Tensor | None) -> _Values | None:
    if tensor is None:
        return None
    return tensor, *(0, 0, 0, *tensor.stride())[-3:], abi.TYPES[tensor.dtype]


def _broadcast(tensor: Tensor | None, dtype: torch.dtype | None = None) -> _Values | None:
    if tensor is None:
        return None
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    strides = (stride if size > 1 else 0 for size, stride in sizes_and_strides)
    return tensor, *(0, 0, 0, *strides)[-3:], abi.TYPES[dtype or tensor.dtype]


def _elements(data: Tensor, dtype: torch.dtype, packed_dim: int = 0) -> _Values:
    """For a tensor that holds `dtype` as bytes. It must be dense along `packed_dim`."""
    strides = [0, 0, 0, *(stride * (2 if packed_dim else 1) for stride in data.stride())][-3:]
    if packed_dim:
        strides[packed_dim] = 1
    return data, *strides, abi.TYPES[dtype]


def _block_values(blocks: scaling.Blocks | None) -> _Values | None:
    if blocks is None:
        return None
    return _broadcast(blocks.values, blocks.dtype)


def _scaling(operand: scaling.Split) -> _Values:
    whole = 1 << 62  # a power of two, which a kernel shifts by

    def sizes(blocks: scaling.Blocks) -> list[int]:
        counts = (1, 1, *blocks.values.shape)[-2:]
        return [
            whole if count == 1 else size for count, size in zip(counts, blocks.block, strict=True)
        ]

    return tuple(
        blocks and (_block_values(blocks), *sizes(blocks))
        for blocks in (operand.zero_point, operand.scale)
    )


def _groups(offsets: Tensor | None, count: int) -> _Values:
    if offsets is None:
        return None, count, 0, None
    return offsets, len(offsets), 0, abi.TYPES[offsets.dtype]


def _eltwise(activation: Activation) -> _Values:
    return abi.ALGORITHM_CODES[activation[0]], *activation[1:]


def _gate(gate: Gating) -> _Values:
    return LAYOUTS.index(gate.layout), *gate[1:]


@functools.singledispatch
def _values(problem: problems.Problem) -> _Values:
    raise NotImplementedError(type(problem))


@_values.register
def _gemm(p: problems.Gemm) -> _Values:
    a, b = scaling.split_operands(p)
    out = _matrix(p.out)
    if p.out_format:
        known = FORMATS[p.out_format]
        out = _elements(p.out, known.element, -1 if known.packed else 0)
    sum_scales = a.sum_scale, a.tensor_scale, b.sum_scale, b.tensor_scale
    return (
        *(_elements(*a[:3]), _elements(*b[:3])),
        *map(_broadcast, (p.bias, p.residual)),
        *(out, _matrix(p.pre_activation)),
        _groups(p.offsets, prod(p.out.shape[:-2])),
        *(p.a_rows, p.tile_counter),
        *(p.out.shape[-2], p.b.shape[-1], p.a.shape[-1]),
        *(p.ragged, p.residual_scale, _eltwise(p.activation), _gate(p.gate)),
        *(scaling.is_low_precision(p), abi.TYPES[scaling.arithmetic(p)], scaling.is_exact(p)),
        *(NAMES.index(p.out_format), _scaling(a), _scaling(b)),
        tuple(map(_block_values, sum_scales)),
        *(_broadcast(p.out_scale), _broadcast(p.out_zero_point), _matrix(p.out_scales)),
    )


@_values.register
def _eltwise_backward(p: problems.EltwiseBackward) -> _Values:
    return *map(_matrix, (p.grad, p.pre_activation, p.out)), *p.out.shape, _eltwise(p.activation)


@_values.register
def _group_sums(p: problems.GroupSums) -> _Values:
    groups = _groups(p.offsets, p.out.shape[0])
    return _matrix(p.rows), _matrix(p.out), groups, p.row_weights, *p.rows.shape


@_values.register
def _sort_slots(p: problems.SortSlots) -> _Values:
    parts, chunks = p.parts(), 1 if p.counts is None else len(p.counts)
    return _matrix(p.ids), *parts, p.counts, *p.ids.shape, len(parts[0]), chunks


@_values.register
def _gather(p: problems.Gather) -> _Values:
    source = scaling.split(p.source, -1)
    return _elements(*source[:3]), _matrix(p.out), p.source_rows, *p.out.shape, _scaling(source)


@_values.register
def _permute(p: problems.Permute) -> _Values:
    return _matrix(p.tokens), _matrix(p.out), p.row_of_slot, *p.row_of_slot.shape, p.out.shape[1]


@_values.register
def _combine(p: problems.Combine) -> _Values:
    matrices = map(_matrix, (p.rows, p.weights, p.out))
    return *matrices, p.row_of_slot, *p.row_of_slot.shape, p.out.shape[1]


@_values.register
def _gate_backward(p: problems.GateBackward) -> _Values:
    cols = p.pre_activation.shape[1] // (1 if p.gate.layout == "none" else 2)
    return (
        *map(_matrix, (p.pre_activation, p.grad, p.weights, p.grad_out, p.down_bias)),
        *map(_matrix, (p.grad_pre_activation, p.weighted, p.grad_weights)),
        *(_groups(p.offsets, 0), p.row_of_slot, p.out),
        *(*p.weights.shape, cols, p.grad_out.shape[1], _eltwise(p.activation), _gate(p.gate)),
        p.terms,
    )


def _router(p: problems.Route | problems.RouteBackward) -> _Values:
    top_k, sigmoid, renormalize, _, _, scale = p.scoring
    return _matrix(p.logits), p.ids, *p.logits.shape, top_k, sigmoid, renormalize, scale


@_values.register
def _route(p: problems.Route) -> _Values:
    return _router(p), _matrix(p.bias), p.out, p.ranks, p.scoring.groups, p.scoring.top_groups


@_values.register
def _route_backward(p: problems.RouteBackward) -> _Values:
    return _router(p), _matrix(p.grad), _matrix(p.out)


@_values.register
def _prelu(p: problems.Prelu) -> _Values:
    tensors, shape = (p.x, p.weight, p.grad, p.scaled, p.sums), p.x.shape

    def axis(dim: int) -> Any:
        return shape[dim], tuple(t.stride(dim) if t is not None else 0 for t in tensors)

    return (
        *(_broadcast(None if t is None else t[:, 0, 0, :, 0, 0]) for t in tensors),
        *((axis(1), axis(2)), (axis(4), axis(5))),
        *(prod(shape[:3]), prod(shape[3:6]), shape[6], p.chunks, p.weight.shape[6] == 1),
    )


@_values.register
def _quantize(p: problems.Quantize) -> _Values:
    return (
        *(_matrix(p.x), p.data, p.out, p.zero_point, p.tensor_scale, p.ranges),
        *(*p.x.shape, *p.block_sizes, *map(count_blocks, p.x.shape[1:], p.block)),
        *(NAMES.index(p.format), p.ceil, 1 if p.ranges is None else p.ranges.shape[1]),
    )


@_values.register
def _quantize_static(p: problems.QuantizeStatic) -> _Values:
    return _matrix(p.x.data), _matrix(p.out), _scaling(scaling.split(p.x, None)), *p.out.shape


class Encoded:
    """Problems as a C program. Each call gives it its rows and its buffers' addresses."""

    def __init__(
        self, steps: Sequence[problems.Problem], locate: Locate, shapes: Sequence[int] = ()
    ) -> None:
        self.steps = (abi.Step * len(steps))()
        self._locate = locate
        self._found: list[abi.Patch] = []
        for index, (step, problem) in enumerate(zip(self.steps, steps, strict=True)):
            step.kind, step.shape = _KINDS[type(problem).__name__], shapes[index] if shapes else 0
            self._fill(getattr(step.problem, list(abi.PROBLEMS)[step.kind]), _values(problem))
        self._patches = (abi.Patch * len(self._found))(*self._found)
        tables = ctypes.addressof(self.steps), ctypes.addressof(self._patches)
        self.program = ctypes.byref(abi.Program(*tables, len(steps), len(self._found)))
        del self._locate  # it holds the plan's tensors

    def _fill(self, struct: Any, values: _Values) -> None:
        if isinstance(struct, ctypes.Array):
            for element, its_values in zip(struct, values, strict=True):
                if its_values is not None:
                    self._fill(element, its_values)
            return
        for (name, _), value in zip(struct._fields_, values, strict=True):
            if isinstance(value, tuple):
                self._fill(getattr(struct, name), value)
            elif value is not None:
                if isinstance(value, Tensor):
                    buffer, value = self._locate(value)
                    self._patch(struct, name, 1 + buffer, 1)
                if isinstance(value, Size):
                    self._patch(struct, name, 0, value.slope)
                    value = value.base
                setattr(struct, name, value)

    def _patch(self, struct: Any, name: str, argument: int, factor: int) -> None:
        field = getattr(type(struct), name)
        at = ctypes.addressof(struct) - ctypes.addressof(self.steps) + field.offset
        self._found.append(abi.Patch(factor, at, field.size, argument))
