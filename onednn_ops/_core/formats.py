"""The quantized formats, and the values of the types that torch cannot compute with."""

from typing import NamedTuple

import torch
from torch import Tensor

# Tensors of these three types are held as uint8: torch has no kernels for the 4-bit ones, and
# Inductor on the CPU refuses e8m0.
E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
UINT4: torch.dtype = torch.uint4  # type: ignore[attr-defined]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALL = -1  # as a block size
Block = tuple[int, int]


class Format(NamedTuple):
    element: torch.dtype
    scale: torch.dtype
    block: Block

    @property
    def packed(self) -> bool:
        return self.element in (E2M1, UINT4)

    @property
    def affine(self) -> bool:
        """Whether its elements are unsigned, so that `quantize` gives them a zero point."""
        return self.element in (UINT4, torch.uint8)

    @property
    def microscaled(self) -> bool:
        """Whether the scale's type and the default block are part of the format's definition."""
        return self.scale in (E8M0, E4M3)


FORMATS = {
    "mxfp8": Format(E4M3, E8M0, (1, 32)),
    "mxfp8_e5m2": Format(E5M2, E8M0, (1, 32)),
    "mxfp4": Format(E2M1, E8M0, (1, 32)),
    "nvfp4": Format(E2M1, E4M3, (1, 16)),
    "fp8": Format(E4M3, torch.float32, (1, ALL)),
    "fp8_e5m2": Format(E5M2, torch.float32, (1, ALL)),
    "int8": Format(torch.int8, torch.float32, (1, ALL)),
    "int4": Format(UINT4, torch.bfloat16, (1, 32)),
    "uint8": Format(torch.uint8, torch.float32, (1, ALL)),
}
NAMES = (None, *FORMATS)  # in the order of the C ABI


def find_format(name: object, argument: str = "format") -> Format:
    if isinstance(name, str) and name in FORMATS:
        return FORMATS[name]
    error = ValueError if isinstance(name, str) else TypeError
    raise error(f"{argument} must be one of {', '.join(FORMATS)}; got {name!r}")


def stored_type(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype in (E2M1, UINT4, E8M0) else dtype


def check_block(block: object) -> Block:
    if not (
        isinstance(block, (tuple, list))
        and len(block) == 2
        and all(isinstance(size, int) and not isinstance(size, bool) for size in block)
    ):
        raise TypeError(f"block must be two integers, (rows, columns); got {block!r}")
    if not all(size == ALL or 0 < size < 2**63 for size in block):
        raise ValueError(f"block's sizes must be above 0, or -1 for all; got {tuple(block)}")
    return block[0], block[1]


def count_blocks(size: int, block: int) -> int:
    return 1 if block == ALL else (size + block - 1) // block


def spread(per_block: Tensor, block: Block, shape: torch.Size) -> Tensor:
    """Repeats each block's value for its elements. The result broadcasts against `shape`."""
    for dim in (-1, -2):
        if per_block.dim() >= -dim and block[dim] > 1 and per_block.shape[dim] > 1:
            per_block = per_block.repeat_interleave(block[dim], dim).narrow(dim, 0, shape[dim])
    return per_block


def unpack_nibbles(packed: Tensor, dim: int, size: int) -> Tensor:
    """`dim` is negative."""
    return torch.stack([packed & 15, packed >> 4], dim).flatten(dim - 1, dim).narrow(dim, 0, size)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Along the last dimension, the low nibble first."""
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def widen_e2m1(codes: Tensor) -> Tensor:
    bits = codes.int()
    # Zero and 0.5, and then the normal values, whose bits need only float32's bias.
    normal = (((bits & 7) << 22) + (126 << 23)).view(torch.float32)
    magnitude = torch.where((bits & 6) == 0, (bits & 1).float() / 2, normal)
    return torch.where(bits >= 8, -magnitude, magnitude)


def widen_e8m0(codes: Tensor) -> Tensor:
    bits = codes.int() << 23
    # The top mantissa bit makes 2^-127 of zero, and NaN of infinity.
    return torch.where((codes == 0) | (codes == 255), bits | 1 << 22, bits).view(torch.float32)
