"""Operands: tensors and QTensors, treated alike. A plain tensor is an operand without scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.checks import FLOATS, INTEGERS
from .._core.eltwise import FLOAT32_MAX
from .._core.formats import ALL, E4M3, E5M2, count_blocks
from .._core.qtensor import PARTS, QTensor, flatten, layout_of, unflatten_qtensor
from .._runtime.problems import Operand

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
BYTES = (torch.int8, torch.uint8, E4M3, E5M2)
# For each operand: None, or its first tensor's place; for a QTensor also which other parts
# it has, and its layout.
Structure = tuple[Any, ...]


def split(operands: Sequence[Any]) -> tuple[Structure, list[Tensor]]:
    """The tensors of some operands, and all that `join` needs besides."""
    structure: list[Any] = []
    tensors: list[Tensor] = []
    for operand in operands:
        if operand is None:
            structure.append(None)
        elif type(operand) in PLAIN_TYPES or not isinstance(operand, QTensor):
            structure.append((len(tensors),))
            tensors.append(operand)
        else:
            data, scale, zero_point, tensor_scale, layout = flatten(operand)
            present = scale is not None, zero_point is not None, tensor_scale is not None
            structure.append((len(tensors), present, layout))
            tensors.append(data)
            for part in scale, zero_point, tensor_scale:
                if part is not None:
                    tensors.append(part)
    return tuple(structure), tensors


def join(structure: Structure, tensors: Sequence[Any]) -> list[Any]:
    operands = []
    for places in structure:
        if places is None or len(places) == 1:
            operands.append(places and tensors[places[0]])
        else:
            place, present, layout = places
            parts = [tensors[place]]
            for is_present in present:
                place += is_present
                parts.append(tensors[place] if is_present else None)
            operands.append(unflatten_qtensor(*parts, layout))
    return operands


def check_parts(name: str, operand: Operand | None) -> None:
    """A QTensor was checked when it was made, but a write to `.data` can resize its tensors."""
    if not isinstance(operand, QTensor):
        return
    layout, shape = layout_of(operand), operand.shape
    blocks = layout.scale_block, layout.zero_point_block, (ALL, ALL)
    for part, tensor, block in zip(PARTS[1:], flatten(operand)[1:], blocks, strict=False):
        wanted = [*shape[:-2], *map(count_blocks, shape[-2:], block[-len(shape) :])]
        sizes = () if tensor is None else tensor.shape
        pairs = zip(reversed(sizes), reversed(wanted), strict=False)
        if len(sizes) > len(wanted) or any(size != 1 and size != count for size, count in pairs):
            raise ValueError(f"{name}'s {part} must have shape {wanted}; got {list(sizes)}")


def data_of(operand: Any) -> Any:
    return operand.data if isinstance(operand, QTensor) else operand


def is_float(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.dtype in FLOATS


def as_float(operand: Operand, dtype: torch.dtype) -> Tensor:
    """The values of activations. Weights stay packed."""
    return operand.dequantize(dtype) if isinstance(operand, QTensor) else operand.to(dtype)


def as_scale(name: str, value: object, device: torch.device) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, (float, int)):
        raise TypeError(f"{name} must be a number or a tensor; got {type(value).__name__}")
    if not 2.0**-149 <= abs(value) <= FLOAT32_MAX:
        raise ValueError(f"{name} must be finite and not 0 in float32; got {value}")
    return torch.full((), value, dtype=torch.float32, device=device)


def as_zero_point(
    name: str, value: object, device: torch.device, dtype: torch.dtype
) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer or a tensor; got {type(value).__name__}")
    if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise ValueError(f"{name} must fit {str(dtype).removeprefix('torch.')}; got {value}")
    return torch.full((), value, dtype=dtype, device=device)


def default_dtype(a: Operand, b: Operand) -> torch.dtype:
    def is_bare_integer(operand: Operand) -> bool:
        data, scale, _, tensor_scale, _ = flatten(operand)
        return data.dtype in INTEGERS and scale is None and tensor_scale is None

    first, second = data_of(a).dtype, data_of(b).dtype
    if first in FLOATS:
        return first
    if second == torch.float64 or (second in FLOATS and is_bare_integer(a)):
        return second
    return torch.int32 if is_bare_integer(a) and is_bare_integer(b) else torch.float32


def check_operands(operands: dict[str, Operand]) -> Sequence[torch.dtype]:
    """Returns the float types that may stand beside them."""
    wide = any(data_of(operand).dtype == torch.float64 for operand in operands.values())
    floats = checks.floats_beside(torch.float64 if wide else torch.float32)
    for name, operand in operands.items():
        data, scale, *_ = flatten(operand)
        checks.check_dtype(name, data.dtype, (*floats, *BYTES))
        if not wide and scale is not None and scale.dtype == torch.float64:
            raise TypeError(
                f"{name}'s scale is torch.float64, which goes only with float64 operands; "
                "convert it with .float()"
            )
    return floats


def check_types(
    operands: dict[str, Operand], terms: dict[str, Tensor | None], out_dtype: torch.dtype | None
) -> torch.dtype:
    """Returns the result's type. `terms` are added to the sums."""
    (first, a), (second, b) = operands.items()
    if is_float(a) and is_float(b):
        checks.check_product_types((first, second), data_of(a), data_of(b), None, None)
    floats = check_operands(operands)
    results = terms_types = floats if torch.float64 in floats else (*floats, *BYTES, torch.int32)
    if is_float(a) and is_float(b):
        results = [dtype for dtype in results if dtype != torch.int32]
        terms_types = [dtype for dtype in results if dtype in floats or dtype == out_dtype]
    for name, term in terms.items():
        if term is not None:
            checks.check_dtype(name, term.dtype, terms_types)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, results)
    return out_dtype or default_dtype(a, b)


def check_frozen(**inputs: Operand | None) -> None:
    """Only plain float tensors get gradients. The others must not seem to get a zero."""
    for name, value in inputs.items():
        if value is None or is_float(value):
            continue
        for part, tensor in zip(PARTS, flatten(value), strict=False):
            if tensor is not None and tensor.requires_grad:
                what = f"{name}'s {part}" if isinstance(value, QTensor) else name
                raise RuntimeError(
                    f"{what} requires grad, but QTensors and fp8 tensors are frozen: detach it, "
                    "or train it through dequantize() or float()"
                )


def check_float_result(out_dtype: torch.dtype | None, out_format: str | None) -> None:
    """A type that no result can have is left to the plan, which says so."""
    if out_format is not None or out_dtype in (*BYTES, *INTEGERS):
        raise RuntimeError(
            f"an input requires grad, but no gradient passes through a result in "
            f"{out_format or out_dtype}: ask for a float one, or use torch.no_grad()"
        )


def beside_learning_weight(a: Operand, weight: Any, learns: bool) -> Operand:
    """A weight's gradient is a GEMM of floats, so quantized activations are dequantized for it."""
    if not learns or is_float(a):
        return a
    return as_float(a, torch.promote_types(weight.dtype, torch.float32))
