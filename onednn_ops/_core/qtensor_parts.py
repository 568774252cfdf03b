"""Checks the tensors that a QTensor is made of, and finds their packing and blocks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from . import formats as _formats
from .checks import FLOATS, check_dtype
from .formats import ALL, E2M1, E4M3, E5M2, E8M0, Block, Format, count_blocks

_ELEMENTS = (*FLOATS, E4M3, E5M2, torch.int8, torch.uint8)
_SCALES = (*FLOATS, E4M3, E8M0)


def viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def checked_data(data: Tensor, name: str | None, known: Format | None) -> Tensor:
    if data.dim() == 0:
        raise ValueError("data must have one or more dimensions; got a scalar")
    if known is None:
        if data.dtype == E2M1:
            raise TypeError("4-bit data needs its format: mxfp4 or nvfp4")
        check_dtype("data", data.dtype, _ELEMENTS)
        return data
    stored = _formats.stored_type(known.element)
    if data.dtype == E2M1 and known.element == E2M1:
        return data.view(stored)
    check_dtype(f"{name}'s data", data.dtype, (stored,))
    return data


def checked_scale(
    scale: Tensor | None, name: str | None, known: Format | None
) -> tuple[Tensor | None, bool]:
    """The scale as it is held, and whether it is e8m0."""
    if known is not None and known.microscaled:
        if scale is None:
            raise ValueError(f"{name} needs a scale")
        check_dtype(f"{name}'s scale", scale.dtype, (known.scale, torch.uint8))
        dtype = known.scale
    elif scale is None:
        return None, False
    else:
        check_dtype("scale", scale.dtype, _SCALES)
        dtype = scale.dtype
    return viewed(scale, _formats.stored_type(dtype)), dtype == E8M0


def unpacked_shape(data: Tensor, packed_dim: int, padding: int) -> torch.Size:
    if not packed_dim:
        return data.shape
    sizes = list(data.shape)
    dim = -1 if packed_dim == -1 else -2  # torch 2.8 cannot assign at a symbolic index
    sizes[dim] = 2 * sizes[dim] - padding
    # A plan may see sizes that torch.Size cannot hold.
    return torch.Size(sizes) if isinstance(data.shape, torch.Size) else tuple(sizes)


def find_packing(data: Tensor, shape: Sequence[int] | None, packed: bool) -> tuple[int, int]:
    """Layout's packed_dim and padding."""
    if shape is None:
        return -1 if packed else 0, 0
    if not isinstance(shape, (tuple, list)) or not all(
        isinstance(size, (int, torch.SymInt)) for size in shape
    ):
        raise TypeError(f"shape must be a sequence of integers; got {shape!r}")
    dims = [-1, -2][: data.dim()] if packed else [0]
    for dim in dims:
        for padding in [0, 1] if packed and data.shape[dim] > 0 else [0]:
            if list(shape) == list(unpacked_shape(data, dim, padding)):
                return dim, padding
    expected = " or ".join(str(list(unpacked_shape(data, dim, 0))) for dim in dims)
    odd = ", or one less in the packed dimension" if packed else ""
    raise ValueError(
        f"shape must be {expected}{odd}, for data of shape {list(data.shape)}; got {list(shape)}"
    )


def _block_size(size: int, count: int, likely: Iterable[int], strict: bool) -> int | None:
    """The size of each of `count` blocks that tile `size` elements."""
    for block in likely:
        if count_blocks(size, block) == count:
            return block
    if count == 1:
        return ALL
    if not strict and 0 < count <= size and size % count == 0:
        return int(size // count)
    return None


def is_ambiguous(tensor: Tensor, shape: Sequence[int]) -> bool:
    """A vector that does not broadcast could be meant for either dimension of a matrix."""
    if tensor.dim() != 1 or len(shape) == 1:
        return False
    return bool(tensor.shape[0] != 1 and tensor.shape[0] != shape[-1])


def find_block(
    name: str,
    tensor: Tensor | None,
    shape: torch.Size,
    given: Block | None,
    known: Format | None,
    strict: bool,
) -> Block:
    """With `strict`, a block that is given or that the format defines is the only one allowed."""
    if tensor is None:
        return ALL, ALL
    if is_ambiguous(tensor, shape):
        count = tensor.shape[0]
        raise ValueError(
            f"{name} of shape [{count}] does not broadcast against data of shape {list(shape)}: "
            f"give it the shape [{count}, 1] for rows, or [1, {count}] for blocks of columns"
        )
    if given is not None:
        candidates = [given]
    elif known is not None and known.block[1] != ALL:
        candidates = [known.block, (known.block[1], known.block[0])]
    else:
        candidates = []
    strict = strict and (given is not None or (known is not None and known.microscaled))

    sizes, counts = [1, *shape], [1] * (1 + len(shape) - tensor.dim()) + list(tensor.shape)
    if tensor.dim() <= len(shape) and all(
        count == 1 or count == size for count, size in zip(counts[:-2], sizes[:-2], strict=True)
    ):
        for block in candidates:
            if all(count_blocks(sizes[dim], block[dim]) == counts[dim] for dim in (-2, -1)):
                return block
        for block in candidates or [(1, 1)]:
            rows = _block_size(sizes[-2], counts[-2], [block[0]], strict)
            cols = _block_size(sizes[-1], counts[-1], [block[1]], strict)
            if rows is not None and cols is not None:
                return rows, cols

    block = candidates[0] if candidates else (1, 1)
    tiled = [*sizes[:-2], count_blocks(sizes[-2], block[0]), count_blocks(sizes[-1], block[1])][1:]
    reason = f"for blocks of {block}" if candidates else "for one value an element"
    others = "" if strict else ", or in the last two a size that divides the data's"
    raise ValueError(
        f"{name} of shape {list(tensor.shape)} does not tile data of shape {list(shape)}: expected "
        f"{tiled} {reason}. Any dimension may be 1{others}; other blocks need block=(rows, columns)"
    )


def checked_tensor_scale(tensor_scale: Tensor | None, shape: torch.Size) -> Tensor | None:
    """It is held in a shape that broadcasts."""
    if tensor_scale is None:
        return None
    check_dtype("tensor_scale", tensor_scale.dtype, (torch.float32,))
    expected = [*shape[:-2], 1, 1][-len(shape) :]
    pairs = zip(reversed(tensor_scale.shape), reversed(expected))  # noqa: B905, for torch 2.8
    if tensor_scale.dim() <= len(shape) and all(size == 1 or size == full for size, full in pairs):
        return tensor_scale
    if tensor_scale.shape == shape[:-2]:
        return tensor_scale[..., None, None]
    raise ValueError(
        f"tensor_scale must be one value, or one for each matrix: expected {expected} or "
        f"{list(shape[:-2])} for data of shape {list(shape)}; got {list(tensor_scale.shape)}"
    )
