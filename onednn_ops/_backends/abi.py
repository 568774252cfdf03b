"""The structs of csrc/onednn_ops.h, and how each problem fills its own."""

from ctypes import Structure, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .._eltwise import ALGORITHMS, Activation
from . import problems

VERSION = 1
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}
ALGORITHM_CODES = {name: code for code, name in enumerate(["", *ALGORITHMS])}
ENGINES = {"auto": 0, "portable": 1, "hopper": 2, "xe": 3, "xe_hpg": 4}
SHAPES = {"auto": 0, "decode": 1, "medium": 2, "large": 3}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "group_stride row_stride col_stride"),
        ("type", c_int32),
    )


class Groups(Structure):
    _fields_ = (("ends", c_void_p), ("count", c_int64), ("type", c_int32))


class Eltwise(Structure):
    _fields_ = (("algorithm", c_int32), *_fields(c_float, "alpha beta"))


class Product(Structure):
    _fields_ = (
        *_fields(Matrix, "a b bias out pre_activation"),
        ("groups", Groups),
        *_fields(c_int64, "m n k"),
        ("ragged", c_int32),
        ("activation", Eltwise),
    )


class EltwiseBackward(Structure):
    _fields_ = (
        *_fields(Matrix, "grad pre_activation out"),
        *_fields(c_int64, "rows cols"),
        ("activation", Eltwise),
    )


class GroupSums(Structure):
    _fields_ = (*_fields(Matrix, "in out"), ("groups", Groups), *_fields(c_int64, "rows cols"))


class Context(Structure):
    _fields_ = (
        *_fields(c_void_p, "stream tile_counter"),
        ("ran", c_char_p),
        *_fields(c_uint64, "trusted variant"),
        *_fields(c_int32, "device threads engine shape"),
    )


def _matrix(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return ()
    strides = tensor.stride()
    if len(strides) == 2:
        return (tensor.data_ptr(), 0, *strides, TYPES[tensor.dtype])
    return (tensor.data_ptr(), *strides, TYPES[tensor.dtype])


def _row_for_each_group(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return ()
    return tensor.data_ptr(), tensor.stride(0), 0, tensor.stride(1), TYPES[tensor.dtype]


def _groups(offsets: Tensor) -> tuple[int, ...]:
    return offsets.data_ptr(), offsets.numel(), TYPES[offsets.dtype]


def _eltwise(activation: Activation) -> tuple[int, float, float]:
    return ALGORITHM_CODES[activation[0]], activation[1], activation[2]


def encode(problem: problems.Problem) -> tuple[str, Structure]:
    """The function that solves a problem, and its argument."""
    if isinstance(problem, problems.Product):
        out, a, b, offsets, bias, pre_activation, activation = problem
        return "onednn_ops_product", Product(
            _matrix(a),
            _matrix(b),
            _row_for_each_group(bias),
            _matrix(out),
            _matrix(pre_activation),
            (None, out.shape[0]) if offsets is None else _groups(offsets),
            *out.shape[-2:],
            a.shape[-1],
            problem.ragged,
            _eltwise(activation),
        )
    if isinstance(problem, problems.EltwiseBackward):
        out, grad, inputs, activation = problem
        return "onednn_ops_eltwise_backward", EltwiseBackward(
            _matrix(grad), _matrix(inputs), _matrix(out), *out.shape, _eltwise(activation)
        )
    out, rows, ends = problem
    return "onednn_ops_group_sums", GroupSums(
        _matrix(rows), _matrix(out), _groups(ends), *rows.shape
    )
