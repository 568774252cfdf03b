"""The self-test's products for each variant of the XMX engines.

Their operands are exact in 16 bits, and their sums in any order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..._core import eltwise as _eltwise
from ..._core import gate as _gate
from ..._core.formats import E4M3, E5M2, E8M0
from ..._core.qtensor import QTensor
from ..._runtime.problems import GateBackward, Gemm, Operand, Problem
from .xmx_variants import Variant

DEFAULT_GATE = _gate.resolve(*_gate.as_arguments(_gate.Gate()))
# An empty group, unused rows, more than one tile each way, and odd ends: Max 1100 cards are
# reported to mishandle odd heights in paired loads (intel/intel-xpu-backend-for-triton#7965).
_ENDS, _RAGGED, _SIDE, _K = [5, 5, 270, 281], 288, 272, 104


class ThroughGate(NamedTuple):
    """A GEMM, and the GateBackward after it. All their results are columns of `out`."""

    out: Tensor
    gemm: Gemm
    backward: GateBackward
    gate: _gate.Gating


Sample = Gemm | ThroughGate


def steps_of(sample: Sample) -> list[Problem]:
    if isinstance(sample, Gemm):
        return [sample]
    out, cols = sample.out, sample.gemm.out.shape[1]
    # Those of the rows that no slot has would stay unset.
    out.zero_()
    backward = sample.backward._replace(
        gate=sample.gate,
        grad_pre_activation=out[:, : 2 * cols],
        weighted=out[:, 2 * cols : 3 * cols],
        grad_weights=out[:, -1:],
    )
    return [sample.gemm, backward]


def _with_default_gate(sample: Gemm) -> Gemm:
    """SwiGLU, as `moe` has it unless it is told otherwise."""
    out = sample.out[..., ::2].contiguous()
    return sample._replace(
        out=out, activation=_eltwise.resolve("silu", None, None), gate=DEFAULT_GATE
    )


def _with_small_sums(plain: Gemm) -> Gemm:
    a = torch.zeros_like(cast(Tensor, plain.a))
    a[:, :: a.shape[1] - 1] = cast(Tensor, plain.a)[:, :2].sign()
    return plain._replace(a=a)


def _with_epilogues(plain: Gemm, bias: Tensor, as_in_moe: bool) -> Iterator[Gemm]:
    if plain.out.itemsize == 2:  # a gate's sums may wait there
        plain = _with_small_sums(plain)
    finished = plain._replace(bias=bias, activation=_eltwise.Activation("relu"))
    yield finished
    halved = finished.out[..., ::2].contiguous()
    yield finished._replace(out=halved, gate=_gate.Gating("interleaved", 64, 1))
    if as_in_moe:
        yield _with_default_gate(finished)


def _bytes(*shape: int) -> Tensor:
    """No generator is used, so the random state stays."""
    index = torch.arange(math.prod(shape), device="cpu")
    return ((index * index // 7 + index) % 257).to(torch.uint8).view(shape)


def _floats(dtype: torch.dtype, *shape: int) -> Tensor:
    return (_bytes(*shape) % 11).to(dtype) - 5


def _scales(dtype: torch.dtype, block: int, *shape: int, least: int = 4) -> Tensor:
    steps = _bytes(*shape[:-1], -(-shape[-1] // block)) % 3
    return (
        (steps + (127 + least)).view(E8M0) if dtype == E8M0 else (2**steps * 2.0**least).to(dtype)
    )


def _fp8(dtype: torch.dtype, *shape: int) -> Tensor:
    """The least codes, with the subnormal ones."""
    return (_bytes(*shape) & 0x8F).view(dtype)


def _weights(*shape: int) -> Iterator[QTensor]:
    """Each type of element and of scale, in blocks along the last dimension."""
    nibbles, block = _bytes(*shape[:-1], shape[-1] // 2), (1, 32)
    scale = _scales(torch.bfloat16, 32, *shape)
    points = _bytes(*scale.shape)
    yield QTensor(nibbles, scale, points % 16, format="int4", block=block)
    yield QTensor(nibbles, _scales(E4M3, 16, *shape), format="nvfp4")
    yield QTensor(_fp8(E4M3, *shape), _scales(E8M0, 32, *shape), block=block)
    yield QTensor(_fp8(E5M2, *shape), scale.half(), block=block)
    yield QTensor(_bytes(*shape).view(torch.int8), scale.float(), block=block)
    # These lie across their blocks, so they are read an element at a time.
    yield QTensor(_bytes(*shape).mT.contiguous().mT, scale, points, block=block)


def _pairs(
    dtype: torch.dtype, rows: int, groups: int, k: int, cols: int, dense_n: bool
) -> Iterator[tuple[Operand, Operand]]:
    shape = (groups, k, cols) if dense_n else (groups, cols, k)
    if dtype == torch.int8:
        a, b = _bytes(rows, k), _bytes(*shape) if dense_n else _bytes(*shape).mT
        yield QTensor(a, None, _bytes(rows, 1)), QTensor(b, None, _bytes(groups, 1, cols))
        yield a.view(dtype), b.view(dtype)
        return
    for weight in _weights(*shape):
        yield _floats(dtype, rows, k), weight if dense_n else weight.mT
    plain = _floats(dtype, *shape)
    yield _fp8(E4M3, rows, k), plain if dense_n else plain.mT


def _low_precision_samples(
    dtype: torch.dtype, decode: bool, dense_n: bool, device: torch.device
) -> Iterator[Gemm]:
    """`dtype` is what dpas multiplies. k ends within a step, after more than one."""
    k = 544 if decode else 96

    def products(ends: list[int], cols: int) -> Iterator[Gemm]:
        rows, offsets = ends[-1] + 7, torch.tensor(ends, dtype=torch.int32, device=device)
        out = torch.empty(rows, cols, dtype=torch.float32, device=device)
        for a, b in _pairs(dtype, rows, len(ends), k, cols, dense_n):
            yield Gemm(out, a.to(device), b.to(device), offsets)

    yield from products([11], 48)
    if dtype != torch.int8:  # a gate takes float rows
        yield _with_default_gate(next(products([11], 96)))
    # Odd ends, an empty group, unused rows, and more than one tile each way.
    many = next(products([5, 5, 18], 80) if decode else products([5, 5, 270], 272))
    yield many
    if dtype != torch.int8:
        yield many._replace(out=many.out.to(dtype), a=cast(Tensor, many.a) / 64)
    rows, cols = many.out.shape
    out, scales = (many.out.new_empty(rows, n, dtype=torch.uint8) for n in (cols, -(-cols // 32)))
    bias = _floats(torch.float32, 3, 1, cols).to(device)
    yield many._replace(out=out, bias=bias, out_format="mxfp8", out_scales=scales)


def _packed_weights(*shape: int) -> Iterator[Operand]:
    """One for each loop of csrc/sycl/gemm/xmx/dequantize.hpp. Their sums stay within float16."""
    nibbles = _bytes(*shape[:-1], shape[-1] // 2)

    def scales(dtype: torch.dtype, block: int) -> Tensor:
        return _scales(dtype, block, *shape, least=-2)

    for block, kind in (32, torch.bfloat16), (128, torch.float16):
        points = _bytes(*shape[:-1], -(-shape[-1] // block)) % 16
        yield QTensor(nibbles, scales(kind, block), points, format="int4", block=(1, block))
    yield QTensor(nibbles, scales(E8M0, 32), format="mxfp4")
    yield QTensor(nibbles, scales(E4M3, 16), format="nvfp4")
    yield QTensor(_bytes(*shape).view(torch.int8), scales(torch.float32, shape[-1]) / 16)
    yield QTensor(_fp8(E4M3, *shape), scales(torch.float32, 64), block=(1, 64))
    for element in E4M3, E5M2:
        yield QTensor(_fp8(element, *shape))
        yield QTensor(_fp8(element, *shape), scales(E8M0, 32), block=(1, 32))


def _packed_samples(dtype: torch.dtype, shape: str, device: torch.device) -> Iterator[Gemm]:
    """k gives the parts of a split unequal shares, and one of them none."""
    k, is_decode = 320, shape == "decode"

    def product(ends: list[int], weight: Operand) -> Gemm:
        rows, offsets = ends[-1] + 3, torch.tensor(ends, dtype=torch.int32, device=device)
        out = torch.empty(rows, weight.shape[1], dtype=dtype, device=device)
        return Gemm(out, (_floats(dtype, rows, k) / 8).to(device), weight.to(device).mT, offsets)

    for weight in *_packed_weights(1, 48, k), *[_floats(dtype, 1, 48, k)] * is_decode:
        yield product([11], weight)
    # Odd ends, an empty group, unused rows, and more than one tile each way.
    ends = [1, 1, {"decode": 12, "medium": 38}.get(shape, 262)]
    many = product(ends, next(_packed_weights(3, 272, k)))
    yield from _with_epilogues(many, _floats(dtype, 3, 1, 272).to(device), True)
    if is_decode:
        yield many._replace(a_rows=(_bytes(len(many.out)) % 7).int().to(device))


def _small_integers(shape: tuple[int, ...], like: Tensor, dense_rows: bool) -> Tensor:
    """Their sums are exact in any order. No generator is used, so the random state stays."""
    index = torch.arange(torch.Size(shape).numel(), device="cpu")
    values = ((index * index // 7 + index) % 11 - 5).to(like.dtype).to(like.device)
    return values.view(shape) if dense_rows else values.view(*shape[:-2], shape[-1], shape[-2]).mT


def _float_sample(variant: Variant, device: torch.device, side: int = _SIDE) -> Gemm:
    groups, like = len(_ENDS), torch.empty(0, dtype=variant.dtype, device=device)
    offsets: Tensor | None = torch.tensor(_ENDS, dtype=torch.int32, device=device)
    shapes: tuple[tuple[int, ...], ...]
    if variant.a_dense_k:
        shapes = (_RAGGED, _K), (groups, _K, side), (_RAGGED, side)
    elif not variant.b_dense_k:
        shapes = (side, _RAGGED), (_RAGGED, _K), (groups, side, _K)
    else:
        shapes = (groups, side, _K), (groups, _K, _K), (groups, side, _K)
        offsets = None
    a = _small_integers(shapes[0], like, variant.a_dense_k)
    b = _small_integers(shapes[1], like, not variant.b_dense_k)
    return Gemm(a.new_empty(shapes[2]), a, b, offsets)


def _with_residual(gemm: Gemm) -> Gemm:
    return gemm._replace(residual=_small_integers(gemm.out.shape, gemm.out, True))


def _gate_samples(gemm: Gemm) -> Iterator[ThroughGate]:
    """Each gate is 0, or so large that its logistic is 1. So every step is exact."""
    gemm, (rows, cols), device = _with_small_sums(gemm), gemm.out.shape, gemm.out.device
    slots = torch.arange(rows, dtype=torch.int32, device=device).flip(0)
    backward = GateBackward(
        torch.empty(rows, dtype=torch.float32, device=device),
        (_bytes(rows, 2 * cols) % 3).to(gemm.out) / 2,
        gemm.out,
        _floats(torch.float32, rows, 1).to(device),
        gemm.tensors[0],
        *(None, None, None, None),
        cast(Tensor, gemm.offsets),
        slots.where(slots < _ENDS[-1], -1),
        _eltwise.Activation("swish", 128),
        DEFAULT_GATE,
        torch.empty(rows, cols, dtype=torch.float32, device=device),
    )
    out = gemm.out.new_empty(rows, 4 * cols)
    yield ThroughGate(out, gemm, backward, DEFAULT_GATE)
    yield ThroughGate(out, _with_residual(gemm), backward, _gate.Gating("interleaved", 0.75, 1))


def samples_for(variant: Variant, device: torch.device) -> Iterator[Sample]:
    family, shape, dtype, a_dense_k, b_dense_k = variant
    if family == "packed":
        yield from _packed_samples(dtype, shape, device)
    elif family == "low_precision":
        yield from _low_precision_samples(dtype, shape == "decode", not b_dense_k, device)
    elif family == "through_gate":
        yield from _gate_samples(_float_sample(variant, device, 288))
    else:
        plain = _float_sample(variant, device)
        bias = _small_integers((len(_ENDS), 1, plain.out.shape[-1]), plain.out, True)
        yield plain
        if family == "general":
            yield from _with_epilogues(plain._replace(out=plain.out.float()), bias, a_dense_k)
        elif a_dense_k:
            yield from _with_epilogues(plain, bias, True)
            yield _with_default_gate(_with_residual(_with_small_sums(plain)))
