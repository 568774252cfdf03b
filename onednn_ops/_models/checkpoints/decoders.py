"""Repacks one published matrix, without rounding, as `quantize` would have laid it out.

The tensors' types and shapes say what a matrix is. Its settings only settle what they leave open.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.formats import (
    ALL,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    Block,
    count_blocks,
    pack_nibbles,
    unpack_nibbles,
    widen_e8m0,
)
from ..._core.qtensor import QTensor
from ...nn._factored import Factored
from .files import Tensors

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_EXPONENTS = (torch.uint8, E8M0)  # each holds e8m0
_INDICES = (torch.int32, torch.int64)
_ROWS_AT_ONCE = 128  # unpacked, a whole matrix would take several times its memory
_AWQ_COLUMNS = 0, 2, 4, 6, 1, 3, 5, 7  # of a word's nibbles, from the lowest


class Hints(NamedTuple):
    """What a checkpoint's settings say of all its matrices."""

    blocks: frozenset[Block] = frozenset()
    # How GPTQ's words hold a zero point: as it is ("plain"), or less one. Then a 0 "wraps" alone,
    # or "borrows" from the next; or it is "clamped" to 1, and the highest code is one past the end.
    zero_points: str = "plain"
    asymmetric: bool = False  # every integer matrix has zero points
    act_order: bool = False  # every matrix of several groups has a g_idx
    tensor_scales: Mapping[str, float] = {}  # ours: a reciprocal's reciprocal may differ by a bit


class Stored(NamedTuple):
    """One matrix, or a stack. `names` has a name for each part, though the file may lack it."""

    tensors: Tensors
    names: Mapping[str, str]
    hints: Hints

    def has(self, part: str) -> bool:
        return part in self.names and self.tensors.lists(self.names[part])

    def error(self, part: str, cause: str) -> ValueError:
        return self.tensors.error(f"{self.names[part]} {cause}", self.names[part])

    def read(
        self, part: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | None] | None = None
    ) -> Tensor:
        """None stands for any size, or any shape."""
        if self.names[part] not in self.tensors:
            raise self.tensors.missing(self.names[part])
        tensor = self.tensors[self.names[part]]
        wanted = [None] * max(2 * (part == "codes"), tensor.dim()) if shape is None else shape
        fits = tensor.dim() == len(wanted) and all(
            size in (None, got) for size, got in zip(wanted, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype not in dtypes or not tensor.numel():
            sizes = ", ".join("any" if size is None else str(size) for size in wanted)
            types = " or ".join(map(str, dtypes))
            raise self.error(
                part, f"must be [{sizes}] in {types}; got {list(tensor.shape)} in {tensor.dtype}"
            )
        return tensor


def transposed(matrix: Tensor) -> Tensor:
    """`contiguous` would keep the strides of a dimension of size 1."""
    return matrix.mT.clone(memory_format=torch.contiguous_format)


def _block(stored: Stored, shape: Sequence[int], grid: Sequence[int]) -> Block:
    """Where the last block is short, only the settings tell its size."""
    sides = []
    for dim in -2, -1:
        size, count = shape[dim], grid[dim]
        named = {b[dim] for b in stored.hints.blocks if count_blocks(size, b[dim]) == count}
        if count == size:
            sides.append(1)
        elif count == 1:
            sides.append(32 if (dim, size) == (-1, 32) else ALL)
        elif len(named) == 1 or (not named and size % count == 0):
            sides.append(named.pop() if named else size // count)
        else:
            doubt = (
                f"blocks of {sorted(named)} all fit" if named else "no block of the settings fits"
            )
            raise stored.error("scale", f"has {count} scales for {size} weights, and {doubt}")
    return sides[0], sides[1]


def _grid(stored: Stored, part: str, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Scales or zero points with the weight's rank, however few dimensions the file gives them."""
    *stack, rows, _ = shape
    if values.numel() == 1:
        values = values.reshape([1] * len(shape))
    elif list(values.shape) in (stack, [*stack, rows]):
        values = values.view(*values.shape, *[1] * (len(shape) - values.dim()))
    elif not stack and values.dim() == 4:  # ModelOpt's blocks
        values = values.squeeze((1, 3))
    if values.dim() != len(shape) or list(values.shape[:-2]) not in (stack, [1] * len(stack)):
        raise stored.error(part, f"of shape {list(values.shape)} does not tile {list(shape)}")
    return values.expand(*stack, -1, -1).contiguous()


def _integers(
    codes: Tensor, bits: int, k: int, scale: Tensor, block: Block, zero_point: Tensor | None
) -> QTensor:
    """The codes are unsigned. Without a zero point, the middle one stands for 0."""
    if bits == 4:
        zero_point = (
            torch.full(scale.shape, 8, dtype=torch.uint8) if zero_point is None else zero_point
        )
        data, shape = codes[..., : count_blocks(k, 2)].contiguous(), (*codes.shape[:-1], k)
        return QTensor(data, scale, zero_point, format="int4", block=block, shape=shape)
    data = codes[..., :k].contiguous()
    if zero_point is None or (zero_point == 128).all():
        return QTensor((data ^ 128).view(torch.int8), scale.float(), format="int8", block=block)
    return QTensor(data, scale.float(), zero_point, format="uint8", block=block)


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    octets = words.contiguous().view(torch.uint8)
    return unpack_nibbles(octets, -1, count) if bits == 4 else octets[..., :count]


def _bits(stored: Stored, part: str, words: int, count: int) -> int:
    for bits in 4, 8:
        if count_blocks(count * bits, 32) == words:
            return bits
    raise stored.error(
        part, f"has {words} words for {count} values, but only 4 and 8 bits a value can be read"
    )


def _in_groups(
    stored: Stored, codes: Tensor, bits: int, k: int, scale: Tensor, zero_point: Tensor | None
) -> QTensor | Factored:
    """With act-order, the columns are sorted by their groups, in place."""
    count, columns = scale.shape[-1], None
    needs_groups = stored.hints.act_order and count > 1
    groups = stored.read("groups", _INDICES, [k]) if stored.has("groups") or needs_groups else None
    if groups is None or count == 1 or (groups == -1).all():  # -1 is compressed-tensors' for unset
        block = _block(stored, (*codes.shape[:-1], k), scale.shape)
    else:
        block, (in_order, order) = (1, max(int((groups == 0).sum()), 1)), groups.sort(stable=True)
        if (
            not torch.equal(in_order.long(), torch.arange(k) // block[1])
            or in_order[-1] != count - 1
        ):
            raise stored.error("groups", f"does not divide {k} weights into {count} equal groups")
        if not torch.equal(groups, in_order):
            columns = order.int()
            for rows in codes.split(_ROWS_AT_ONCE, -2):
                values = _unpacked(rows, bits, k).index_select(-1, columns)
                values = pack_nibbles(values) if bits == 4 else values
                rows[..., : values.shape[-1]] = values
    core = _integers(codes, bits, k, scale, block, zero_point)
    return core if columns is None else Factored(core, columns.repeat(*codes.shape[:-2], 1, 1))


def _gptq_zero_points(stored: Stored, words: Tensor, bits: int, n: int) -> Tensor:
    style, highest = stored.hints.zero_points, 2**bits - 1
    ones = 0x11111111 if bits == 4 else 0x01010101
    values = _unpacked(words + ones if style == "borrows" else words, bits, n)
    if style == "clamped" and (values == 255).any():
        raise stored.error("zero_point", "holds a zero point of 256, which does not fit a byte")
    return {"wraps": (values + 1) & highest, "clamped": values + 1}.get(style, values)


def gptq_or_awq(stored: Stored) -> QTensor | Factored:
    """GPTQ packs a column's weights into words, and AWQ a row's. Both pack zero points by rows."""
    words = stored.read("codes", [torch.int32], [None, None])
    scale = transposed(stored.read("scale", _FLOATS, [None, None]))
    n, count = scale.shape
    if n != words.shape[1]:
        return _awq(stored, words, scale)
    zero_words = stored.read("zero_point", [torch.int32], [count, None])
    bits = _bits(stored, "zero_point", zero_words.shape[1], n)
    zero_point = transposed(_gptq_zero_points(stored, zero_words, bits, n))
    codes, k = transposed(words).view(torch.uint8), len(words) * 32 // bits
    return _in_groups(stored, codes, bits, k, scale, zero_point)


def _awq(stored: Stored, words: Tensor, scale: Tensor) -> QTensor | Factored:
    (n, count), k = scale.shape, len(words)
    if n != 8 * words.shape[1]:
        raise stored.error("scale", f"has {n} outputs, which {stored.names['codes']} has not")
    zeros = _unpacked(stored.read("zero_point", [torch.int32], [count, n // 8]), 4, n)
    codes = torch.zeros(n, count_blocks(k, 2), dtype=torch.uint8)
    zero_point = torch.empty(scale.shape, dtype=torch.uint8)
    for place, column in enumerate(_AWQ_COLUMNS):
        nibbles = (words.view(torch.uint8)[:, place // 2 :: 4] >> 4 * (place % 2)) & 15
        nibbles[: k - 1 : 2] |= nibbles[1::2] << 4
        codes[column::8] = nibbles[::2].T
        zero_point[column::8] = zeros[:, place::8].T
    return _in_groups(stored, codes, 4, k, scale, zero_point)


def gpt_oss(stored: Stored) -> QTensor:
    blocks = stored.read("codes", [torch.uint8], [None, None, None, 16])
    scales = stored.read("scale", _EXPONENTS, blocks.shape[:-1])
    return QTensor(blocks.flatten(-2), scales, format="mxfp4")


def _fp4(stored: Stored, codes: Tensor) -> QTensor:
    scale = stored.read("scale", [*_EXPONENTS, E4M3], [*codes.shape[:-2], None, None])
    is_mx = scale.dtype != E4M3
    format, size = ("mxfp4", 32) if is_mx else ("nvfp4", 16)
    is_flipped = scale.shape[-2] != codes.shape[-2]  # ModelOpt packs [E, in, out] along `in`
    pair = (codes.mT, scale.mT) if is_flipped else (codes, scale)
    if pair[1].shape != (*pair[0].shape[:-1], count_blocks(2 * pair[0].shape[-1], size)):
        raise stored.error(
            "scale", f"of shape {list(scale.shape)} is not one for every {size} weights"
        )
    tensor_scale = None
    if not is_mx or stored.has("inverse_scale"):
        part = "inverse_scale" if "inverse_scale" in stored.names else "tensor_scale"
        if part not in stored.names or is_mx:
            raise stored.error("scale", f"has type {scale.dtype}, which its scheme does not use")
        tensor_scale = _grid(stored, part, stored.read(part, _FLOATS), (*codes.shape[:-2], 1, 1))
        if tensor_scale.shape[-2:] != (1, 1):
            raise stored.error(part, "must be one value for each matrix")
        tensor_scale = tensor_scale.float() ** (-1 if part == "inverse_scale" else 1)
        if exact := stored.hints.tensor_scales.get(
            stored.names["scale"].removesuffix(".weight_scale")
        ):
            tensor_scale.fill_(exact)
    quantized = QTensor(*pair, format=format, tensor_scale=tensor_scale)
    return quantized.mT if is_flipped else quantized


def _signed_zero_points(stored: Stored, scale: Tensor, bits: int) -> Tensor | None:
    """compressed-tensors packs them along the rows, but for older files and 8-bit elements."""
    if not (stored.has("zero_point") or stored.hints.asymmetric):
        return None
    values = stored.read("zero_point", [torch.int32, torch.int8])
    if values.dtype == torch.int8 and values.numel() == scale.numel():
        return (values.view(scale.shape).short() + 2 ** (bits - 1)).to(torch.uint8)
    *stack, n, count = scale.shape
    words = stored.read("zero_point", [torch.int32], [*stack, count_blocks(n * bits, 32), count])
    return transposed(_unpacked(transposed(words), bits, n))


def packed(stored: Stored) -> QTensor | Factored:
    """compressed-tensors' `weight_packed`: fp4 in bytes, or integers in words."""
    codes = stored.read("codes", [torch.int32, torch.uint8])
    if codes.dtype == torch.uint8:
        return _fp4(stored, codes)
    shape = stored.read("shape", _INDICES, [codes.dim()]).tolist()
    if shape[:-1] != list(codes.shape[:-1]):
        raise stored.error("shape", f"is {shape}, but the words have shape {list(codes.shape)}")
    bits = _bits(stored, "codes", codes.shape[-1], shape[-1])
    scale = _grid(stored, "scale", stored.read("scale", _FLOATS), shape)
    zero_point = _signed_zero_points(stored, scale, bits)
    return _in_groups(stored, codes.view(torch.uint8), bits, shape[-1], scale, zero_point)


def in_place(stored: Stored) -> QTensor | Factored:
    """The codes have the float weight's name: fp8, int8, or fp4 in bytes of any type."""
    codes = stored.read("codes", [E4M3, E5M2, torch.int8, torch.uint8, E2M1])
    scale = stored.read("scale", [*_FLOATS, *_EXPONENTS, E4M3])
    if codes.dtype == torch.int8 and scale.dtype in _FLOATS:
        if "zero_point" not in stored.names:  # DeepSeek's int8 is fp4
            raise stored.error("scale", f"must hold e8m0, as it scales fp4; got {scale.dtype}")
        scale = _grid(stored, "scale", scale, codes.shape)
        zero_point = _signed_zero_points(stored, scale, 8)
        return _in_groups(
            stored, codes.view(torch.uint8) ^ 128, 8, codes.shape[-1], scale, zero_point
        )
    if codes.dtype not in (E4M3, E5M2):
        return _fp4(stored, codes.view(torch.uint8))
    if stored.has("zero_point") and stored.tensors[stored.names["zero_point"]].float().any():
        raise stored.error("zero_point", "is not 0, as that of fp8 weights must be")
    scale = _grid(stored, "scale", stored.read("scale", [*_FLOATS, *_EXPONENTS]), codes.shape)
    block = _block(stored, codes.shape, scale.shape)
    format = "fp8" if codes.dtype == E4M3 else "fp8_e5m2"
    if scale.dtype in _EXPONENTS and block == (1, 32):
        return QTensor(codes, scale, format=f"mx{format}")
    scale = widen_e8m0(scale.view(torch.uint8)) if scale.dtype in _EXPONENTS else scale.float()
    return QTensor(codes, scale, format=format, block=block)
