"""Argument checks that the operators share. They read no values, so fake tensors pass them too."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .eltwise import FLOAT32_MAX

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32)
ZERO_POINTS = (torch.uint8, torch.int8, torch.int32, torch.int64)
INDICES = (torch.int32, torch.int64)


class Shaped(Protocol):
    """A tensor or a QTensor."""

    @property
    def shape(self) -> torch.Size: ...


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a tensor; got {type(value).__name__}")


def check_python_types(
    required: dict[str, object], optional: dict[str, object], out_dtype: object
) -> None:
    """The dispatcher would refuse these too, but with a RuntimeError about the schema."""
    for name, value in required.items():
        if not isinstance(value, Tensor):
            raise _not_a_tensor(name, value)
    for name, value in optional.items():
        if value is not None and not isinstance(value, Tensor):
            raise _not_a_tensor(name, value)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype or None; got {out_dtype!r}")


def check_placement(**tensors: Tensor | None) -> None:
    """All are dense, and on the device of the first."""
    first_name, first = next(iter(tensors.items()))
    assert first is not None
    device = first.device
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {device}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def check_dtype(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}; got {dtype}")


def check_shape(name: str, tensor: Shaped, x: Shaped | None = None, /, **sizes: int | None) -> None:
    """`sizes` names each dimension in turn, with the size that it must have or None for any.

    Where they come from the input `x`, that is as likely to be the wrong one.
    """
    shape = tensor.shape
    if len(shape) == len(sizes):
        for size, wanted in zip(shape, sizes.values(), strict=True):
            if wanted is not None and size != wanted:
                break
        else:
            return
    expected = ", ".join(dim if size is None else f"{dim}={size}" for dim, size in sizes.items())
    source = "" if x is None else f", and x has shape {list(x.shape)}"
    raise ValueError(f"{name} must have shape [{expected}]; got {list(shape)}{source}")


def check_grouped_shapes(x: Shaped, weight: Shaped, offsets: Tensor, bias: Tensor | None) -> None:
    check_shape("x", x, T=None, K=None)
    check_shape("weight", weight, x, G=None, K=x.shape[1], N=None)
    check_shape("offsets", offsets, G=weight.shape[0])
    check_dtype("offsets", offsets.dtype, INDICES)
    if bias is not None:
        check_shape("bias", bias, G=weight.shape[0], N=weight.shape[2])


def check_grouped_mm_shapes(
    mat_a: Tensor, mat_b: Tensor, offs: Tensor | None, bias: Tensor | None
) -> None:
    for name, matrix in ("mat_a", mat_a), ("mat_b", mat_b):
        if matrix.dim() not in (2, 3):
            raise ValueError(f"{name} must be 2-D or 3-D; got shape {list(matrix.shape)}")
    groups = mat_a.shape[0] if mat_a.dim() == 3 else None
    if mat_b.dim() == 3:
        check_shape("mat_b", mat_b, G=groups, K=mat_a.shape[-1], N=None)
        groups = mat_b.shape[0]
    else:
        check_shape("mat_b", mat_b, K=mat_a.shape[-1], N=None)

    if mat_a.dim() == mat_b.dim() == 3:
        if offs is not None:
            raise ValueError("offs must be None when mat_a and mat_b are both 3-D")
    elif offs is None:
        raise ValueError("offs is needed when mat_a or mat_b is 2-D")
    else:
        check_shape("offs", offs, G=groups)
        check_dtype("offs", offs.dtype, INDICES)

    if bias is not None:
        if (mat_a.dim(), mat_b.dim()) != (2, 3):
            raise ValueError("bias needs a 2-D mat_a and a 3-D mat_b")
        check_shape("bias", bias, G=groups, N=mat_b.shape[2])


def check_terms(shape: Sequence[int], residual_scale: float, **terms: Tensor | None) -> None:
    """A dense product's epilogue, whose tensors broadcast to the result's `shape`."""
    for name, term in terms.items():
        if term is None:
            continue
        pairs = zip(reversed(term.shape), reversed(shape), strict=False)
        if term.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
            raise ValueError(
                f"{name} must broadcast to the result's shape {list(shape)}, each size being the "
                f"result's, 1 or missing; got {list(term.shape)}"
            )
    if not abs(residual_scale) <= FLOAT32_MAX:
        raise ValueError(f"residual_scale must be finite in float32; got {residual_scale}")


def floats_beside(dtype: torch.dtype) -> Sequence[torch.dtype]:
    """float64 has a backend of its own, and mixes with nothing."""
    return FLOATS[3:] if dtype == torch.float64 else FLOATS[:3]


def check_product_types(
    names: tuple[str, str], a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    check_dtype(names[0], a.dtype, FLOATS)
    if b.dtype != a.dtype:
        raise TypeError(f"{names[1]} must have {names[0]}'s type, {a.dtype}; got {b.dtype}")
    beside = floats_beside(a.dtype)
    if bias is not None:
        check_dtype("bias", bias.dtype, beside)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, beside)
