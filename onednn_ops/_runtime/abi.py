"""The structs and constants of csrc/onednn_ops.h."""

from ctypes import Structure, Union, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

import torch

from .._core.eltwise import ALGORITHMS
from .._core.formats import E2M1, E4M3, E5M2, E8M0, UINT4

VERSION = 5
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}
TYPES |= {torch.int8: 5, torch.uint8: 6, E4M3: 7, E5M2: 8, E8M0: 9, E2M1: 10, UINT4: 11}
ALGORITHM_CODES = {name: code for code, name in enumerate(["", *ALGORITHMS])}
ENGINES = {"auto": 0, "portable": 1, "hopper": 2, "xe": 3, "xe_hpg": 4}
SHAPES = {"auto": 0, "decode": 1, "medium": 2, "large": 3}
FAMILIES = ("general", "fused", "through_gate", "packed", "low_precision")
COLS_OF_TERM = 16


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "group_stride row_stride col_stride"),
        ("type", c_int32),
    )


class Blocks(Structure):
    _fields_ = (("values", Matrix), *_fields(c_int64, "rows cols"))


class Scaling(Structure):
    _fields_ = _fields(Blocks, "zero_point scale")


class Groups(Structure):
    _fields_ = (("ends", c_void_p), *_fields(c_int64, "count step"), ("type", c_int32))


class Eltwise(Structure):
    _fields_ = (("algorithm", c_int32), *_fields(c_float, "alpha beta"))


class Gate(Structure):
    _fields_ = (("layout", c_int32), *_fields(c_float, "limit linear_offset"))


class Gemm(Structure):
    _fields_ = (
        *_fields(Matrix, "a b bias residual out pre_activation"),
        ("groups", Groups),
        *_fields(c_void_p, "a_rows tile_counter"),
        *_fields(c_int64, "m n k"),
        ("ragged", c_int32),
        ("residual_scale", c_float),
        ("activation", Eltwise),
        ("gate", Gate),
        *_fields(c_int32, "low_precision arithmetic exact out_format"),
        *_fields(Scaling, "a_scaling b_scaling"),
        ("sum_scales", Matrix * 4),
        *_fields(Matrix, "out_scale out_zero_point out_scales"),
    )


class EltwiseBackward(Structure):
    _fields_ = (
        *_fields(Matrix, "grad pre_activation out"),
        *_fields(c_int64, "rows cols"),
        ("activation", Eltwise),
    )


class GroupSums(Structure):
    _fields_ = (
        *_fields(Matrix, "in out"),
        ("groups", Groups),
        ("row_weights", c_void_p),
        *_fields(c_int64, "rows cols"),
    )


class SortSlots(Structure):
    _fields_ = (
        ("ids", Matrix),
        *_fields(c_void_p, "ends row_of_slot token_of_row counts"),
        *_fields(c_int32, "tokens top_k experts chunks"),
    )


class Gather(Structure):
    _fields_ = (
        *_fields(Matrix, "in out"),
        ("in_rows", c_void_p),
        *_fields(c_int64, "rows cols"),
        ("scaling", Scaling),
    )


class Permute(Structure):
    _fields_ = (
        *_fields(Matrix, "in out"),
        ("row_of_slot", c_void_p),
        *_fields(c_int64, "tokens top_k cols"),
    )


class Combine(Structure):
    _fields_ = (
        *_fields(Matrix, "in weights out"),
        ("row_of_slot", c_void_p),
        *_fields(c_int64, "tokens top_k cols"),
    )


class GateBackward(Structure):
    _fields_ = (
        *_fields(Matrix, "pre_activation grad weights grad_out down_bias"),
        *_fields(Matrix, "grad_pre_activation weighted grad_weights"),
        ("groups", Groups),
        *_fields(c_void_p, "row_of_slot row_weights"),
        *_fields(c_int64, "tokens top_k cols out_cols"),
        ("activation", Eltwise),
        ("gate", Gate),
        ("terms", c_void_p),
    )


class Router(Structure):
    _fields_ = (
        ("logits", Matrix),
        ("ids", c_void_p),
        ("tokens", c_int64),
        *_fields(c_int32, "experts top_k sigmoid renormalize"),
        ("scale", c_float),
    )


class Route(Structure):
    _fields_ = (
        ("router", Router),
        ("bias", Matrix),
        *_fields(c_void_p, "weights ranks"),
        *_fields(c_int32, "groups top_groups"),
    )


class RouteBackward(Structure):
    _fields_ = (("router", Router), *_fields(Matrix, "grad out"))


class PreluOffsets(Structure):
    _fields_ = _fields(c_int64, "x weight grad out sums")


class PreluAxis(Structure):
    _fields_ = (("size", c_int64), ("strides", PreluOffsets))


class Prelu(Structure):
    _fields_ = (
        *_fields(Matrix, "x weight grad out sums"),
        *_fields(PreluAxis * 2, "inner_groups inner_rows"),
        *_fields(c_int64, "groups rows cols chunks"),
        ("cols_share", c_int32),
    )


class Quantize(Structure):
    _fields_ = (
        ("in", Matrix),
        *_fields(c_void_p, "data scale zero_point tensor_scale ranges"),
        *_fields(c_int64, "groups rows cols block_rows block_cols row_blocks col_blocks"),
        *_fields(c_int32, "format ceil parts"),
    )


class QuantizeStatic(Structure):
    _fields_ = (
        *_fields(Matrix, "in out"),
        ("scaling", Scaling),
        *_fields(c_int64, "groups rows cols"),
    )


# In the order of their kinds.
PROBLEMS: dict[str, type[Structure]] = {
    "gemm": Gemm,
    "eltwise_backward": EltwiseBackward,
    "group_sums": GroupSums,
    "sort_slots": SortSlots,
    "gather": Gather,
    "permute": Permute,
    "combine": Combine,
    "gate_backward": GateBackward,
    "route": Route,
    "route_backward": RouteBackward,
    "prelu": Prelu,
    "quantize": Quantize,
    "quantize_static": QuantizeStatic,
}


class Problem(Union):
    _fields_ = tuple(PROBLEMS.items())


class Step(Structure):
    _fields_ = (("problem", Problem), *_fields(c_int32, "kind shape"))


class Patch(Structure):
    _fields_ = (("factor", c_int64), *_fields(c_int32, "at bytes argument"))


class Program(Structure):
    _fields_ = (
        *_fields(c_void_p, "steps patches"),
        *_fields(c_int32, "step_count patch_count"),
    )


class Variant(Structure):
    _fields_ = tuple(_fields(c_int32, "family shape type a_dense_k b_dense_k"))


class Context(Structure):
    _fields_ = (
        *_fields(c_void_p, "stream xmx_gemm"),
        ("ran", c_char_p),
        *_fields(c_uint64, "tested trusted untested"),
        *_fields(c_int32, "device threads engine"),
    )
