"""What the low-precision operators share: how operands cross a schema, their types, and results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .._core import checks
from .._core.checks import FLOATS, INTEGERS
from .._core.formats import E4M3, E5M2, FORMATS
from .._core.qtensor import PARTS, QTensor, flatten, schema, unflatten
from .._runtime.problems import Operand
from .quantize.api import quantize
from .quantize.blocks import as_qtensor, new_blocks
from .registry import composite, save_for_backward

BYTES = (torch.int8, torch.uint8, E4M3, E5M2)
_OUT_FORMATS = tuple(name for name, known in FORMATS.items() if known.microscaled)
WIDTH = len(PARTS) + 1  # an operand's tensors, and its layout
# Whether a call with these types belongs to the operators for floats.
all_floats = frozenset((*FLOATS, None)).issuperset


def data_of(operand: Any) -> Any:
    return operand.data if isinstance(operand, QTensor) else operand


def is_float(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.dtype in FLOATS


def as_float(operand: Operand, dtype: torch.dtype) -> Tensor:
    """The values of activations. Weights stay packed."""
    return operand.dequantize(dtype) if isinstance(operand, QTensor) else operand.to(dtype)


def taking_operands(count: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a schema that begins with `count` operands, each taken apart."""
    starts, end = range(0, count * WIDTH, WIDTH), count * WIDTH
    return lambda *args: function(*[unflatten(*args[i : i + WIDTH]) for i in starts], *args[end:])


def composite_of_parts(
    name: str, operands: Sequence[str], rest: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """`composite`, for a function that begins with operands. `rest` is the rest of its schema."""
    count, parts = len(operands), ", ".join(map(schema, operands))
    operator = composite(f"_{name}_of_parts({parts}, {rest}")(taking_operands(count, function))

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or has_torch_function(args):
            return operator(
                *[part for each in args[:count] for part in flatten(each)], *args[count:]
            )
        return function(*args)

    return call


def public_schema(*names: str) -> str:
    """QTensor's own arguments, as keywords that begin with each operand's name."""
    return ", ".join(
        f"Tensor? {name}_scale=None, Tensor? {name}_zero_point=None, str? {name}_format=None, "
        f"int[]? {name}_block=None, Tensor? {name}_tensor_scale=None, SymInt[]? {name}_shape=None"
        for name in names
    )


def from_keywords(name: str, data: Tensor, keywords: dict[str, Any]) -> Operand:
    """Takes one operand's share of `public_schema` out of `keywords`."""
    own = {
        key.removeprefix(f"{name}_"): keywords.pop(key)
        for key in (f"{name}_{part}" for part in (*PARTS[1:], "format", "block", "shape"))
        if key in keywords
    }
    return QTensor(data, **own) if any(value is not None for value in own.values()) else data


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
    floats = check_operands(operands)
    results = terms_types = floats if torch.float64 in floats else (*floats, *BYTES, torch.int32)
    if is_float(a) and is_float(b):
        checks.check_product_types((first, second), data_of(a), data_of(b), None, None)
        results = [dtype for dtype in results if dtype != torch.int32]
        terms_types = [dtype for dtype in results if dtype in floats or dtype == out_dtype]
    for name, term in terms.items():
        if term is not None:
            checks.check_dtype(name, term.dtype, terms_types)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, results)
    return out_dtype or default_dtype(a, b)


def check_out_format(out_format: object, **others: object) -> None:
    """`others` would each decide something that the format does."""
    if out_format is None:
        return
    if out_format not in _OUT_FORMATS:
        error = ValueError if isinstance(out_format, str) else TypeError
        raise error(
            f"out_format must be one of {', '.join(_OUT_FORMATS)}; got {out_format!r}. "
            "For the other formats, call quantize on the result"
        )
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"{name} must be None with out_format, which sets the type and scales")


def new_results(
    a: Operand,
    b: Operand,
    shape: Sequence[int],
    dtype: torch.dtype,
    out_format: str | None,
    keep: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A Gemm's out and out_scales, and if `keep` its pre_activation."""
    like = data_of(a)
    if out_format is not None:
        _check_not_scalar(shape)
        if dtype == torch.float64:
            raise TypeError("out_format quantizes a float32 result, but an operand is float64")
        out, scales = new_blocks(like, shape, out_format, FORMATS[out_format].block)
        return out, scales, None
    out = like.new_empty(shape, dtype=dtype)
    if not keep:
        return out, None, None
    for operand in filter(is_float, (a, b)):
        dtype = torch.promote_types(dtype, data_of(operand).dtype)
    return out, None, like.new_empty(shape, dtype=dtype)


def has_two_levels(out_format: object, tensor_scale: object, **others: object) -> bool:
    """A tensor scale depends on the whole result, so no epilogue can apply it."""
    checks.check_flag("tensor_scale", tensor_scale)
    check_out_format(out_format, **others)
    return out_format == "nvfp4" and bool(tensor_scale)


def in_two_levels(result: Tensor) -> QTensor:
    """`result` is in float32."""
    if result.requires_grad:
        check_float_result(None, "nvfp4")
    _check_not_scalar(result.shape)
    return quantize(result, "nvfp4")


def _check_not_scalar(shape: Sequence[int]) -> None:
    if not shape:
        raise ValueError("out_format needs a result with one or more dimensions; got a scalar")


def as_quantized(results: Sequence[Tensor], out_format: str, cols: int) -> QTensor:
    return as_qtensor(results, out_format, FORMATS[out_format].block, cols)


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


def save_operands(ctx: Any, parts: Sequence[Any], *tensors: Tensor | None) -> None:
    """`parts` are those of operands that were taken apart."""
    ctx.layouts = parts[WIDTH - 1 :: WIDTH]
    own = [part for index, part in enumerate(parts, 1) if index % WIDTH]
    save_for_backward(ctx, *own, *tensors)


def restored(ctx: Any, saved: Sequence[Any]) -> list[Any]:
    """The saved operands, and then the other tensors."""
    step = len(PARTS)
    operands = [
        unflatten(*saved[i * step : (i + 1) * step], layout) for i, layout in enumerate(ctx.layouts)
    ]
    return [*operands, *saved[len(operands) * step :]]
