"""What `check` runs: for each line of its report, some small calls on seeded inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import (
    Gate,
    Lora,
    gemm,
    grouped_gemm,
    grouped_mm,
    inner_product,
    linear,
    moe,
    prelu,
    quantize,
    route,
)
from .._core.formats import FORMATS
from .._core.qtensor import QTensor, flatten


class Call(NamedTuple):
    """`function(*trained, *fixed)`. Where some inputs are trained, it returns one tensor."""

    function: Callable[..., Tensor | Sequence[Tensor]]
    trained: Sequence[Tensor]  # their gradients are compared too
    fixed: Sequence[Any] = ()  # tensors or QTensors
    tile_shape: str = "auto"


class Check(NamedTuple):
    calls: Callable[[torch.dtype], Iterator[Call]]
    multiplies: bool = True  # so a matrix engine has to take part
    exact: bool = False


# A tile shape to force, group sizes, K and N. No matrix engine takes the last.
_PRODUCTS = [
    ("decode", [1, 0, 2, 11], 264, 136),
    ("medium", [70, 0, 33], 72, 136),
    ("large", [260, 0, 65, 1], 200, 328),
    ("auto", [5, 20, 0], 37, 19),
]
_QUANTIZED_PRODUCTS = [
    ("decode", [1, 0, 5], 256, 128),
    ("large", [140, 0, 3], 128, 256),
    _PRODUCTS[-1],
]


def _weight(dtype: torch.dtype, *shape: int, transposed: bool = False) -> Tensor:
    """`[..., K, N]`, which keeps a variance of 1."""
    weight = (torch.randn(shape) / shape[-2] ** 0.5).to(dtype)
    return weight.mT.contiguous().mT if transposed else weight


def _grouped(function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Check:
    def calls(dtype: torch.dtype) -> Iterator[Call]:
        for (tile_shape, sizes, k, n), transposed in product(_PRODUCTS, (False, True)):
            x = torch.randn(sum(sizes) + 2, k, dtype=dtype)
            weight = _weight(dtype, len(sizes), k, n, transposed=transposed)
            yield Call(function, [x, weight], [torch.tensor(list(accumulate(sizes)))], tile_shape)

    return Check(calls)


def _gemm(dtype: torch.dtype) -> Iterator[Call]:
    def fused(a: Tensor, b: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return gemm(a, b, bias, residual=residual, residual_scale=0.5, activation="silu")

    for tile_shape, sizes, k, n in _PRODUCTS:
        a, bias, residual = (
            torch.randn(shape, dtype=dtype) for shape in ((2, max(sizes), k), (n,), (max(sizes), n))
        )
        yield Call(fused, [a, _weight(dtype, 2, k, n), bias, residual], (), tile_shape)


def _linear(dtype: torch.dtype) -> Iterator[Call]:
    for (tile_shape, sizes, k, n), activation in product(_PRODUCTS, (None, "gelu")):
        x, bias = torch.randn(sum(sizes), k, dtype=dtype), torch.randn(n, dtype=dtype)
        weight = _weight(dtype, k, n, transposed=True).T
        yield Call(partial(linear, activation=activation), [x, weight, bias], (), tile_shape)


def _inner_product(dtype: torch.dtype) -> Iterator[Call]:
    for orders in product((torch.contiguous_format, torch.channels_last), repeat=2):
        x, weight = (
            torch.randn(rows, 8, 3, 5, dtype=dtype).contiguous(memory_format=order)
            for rows, order in zip((33, 72), orders, strict=True)
        )
        yield Call(inner_product, [x, weight, torch.randn(72, dtype=dtype)])


def _prelu(dtype: torch.dtype) -> Iterator[Call]:
    x = torch.randn(9, 24, 17, 16, dtype=dtype)
    for data, slopes in product(
        (x, x.contiguous(memory_format=torch.channels_last)), ((1,), (24,), (9, 1, 17, 1))
    ):
        yield Call(prelu, [data, torch.randn(slopes, dtype=dtype)])


def _moe(dtype: torch.dtype) -> Iterator[Call]:
    def layer(gate: Gate | None, x: Tensor, weights: Tensor, *rest: Tensor) -> Tensor:
        up, down, up_bias, down_bias, ids = rest
        return moe(x, ids, weights, up, down, up_bias=up_bias, down_bias=down_bias, gate=gate)

    gates = Gate(), Gate(interleaved=True, linear_offset=1.0), Gate(), None
    for (tile_shape, sizes, hidden, inner), gate in zip(_PRODUCTS, gates, strict=True):
        tokens, experts, width = sum(sizes) // 2, len(sizes), inner if gate is None else 2 * inner
        x, weights, up_bias, down_bias = (
            torch.randn(shape, dtype=dtype)
            for shape in ((tokens, hidden), (tokens, 2), (experts, width), (experts, hidden))
        )
        up, down = (
            _weight(dtype, experts, *matrix, transposed=tile_shape != "medium").mT
            for matrix in ((hidden, width), (inner, hidden))
        )
        trained = x, weights, up, down, up_bias, down_bias
        ids = torch.randint(-1, experts, (tokens, 2))
        yield Call(partial(layer, gate), trained, [ids], tile_shape)


def _adapted_moe(dtype: torch.dtype) -> Iterator[Call]:
    def layer(x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        up_a, up_b, down_a, down_b, ids, up, down = rest
        up_lora, down_lora = Lora(up_a, up_b, 0.5), Lora(down_a, down_b, 0.5)
        return moe(x, ids, weights, up, down, up_lora=up_lora, down_lora=down_lora)

    for frozen in _quantized_moe(dtype, ["int4"]):
        factors = [
            _weight(dtype, experts, *matrix).mT
            for experts, n, k in (weight.shape for weight in frozen.fixed[1:])
            for matrix in ((k, 8), (8, n))
        ]
        yield frozen._replace(function=layer, trained=[*frozen.trained, *factors])


def _route(dtype: torch.dtype) -> Iterator[Call]:
    def weights(options: dict[str, Any], logits: Tensor, bias: Tensor | None = None) -> Tensor:
        return route(logits, 6, bias=bias, **options)[1]

    # No two of a token's logits are so close that a rounding could change the choice.
    logits = (torch.rand(41, 72).argsort(1) / 16 - 3).to(dtype)
    for scoring, renormalize in product(("softmax", "sigmoid"), (False, True)):
        yield Call(partial(weights, {"scoring": scoring, "renormalize": renormalize}), [logits])
    grouped = {"scoring": "sigmoid", "groups": 8, "top_groups": 3, "scale": 2.5}
    yield Call(partial(weights, grouped), [logits], [torch.randn(72) / 8])


def _as_bytes(result: Tensor | QTensor) -> list[Tensor]:
    parts = flatten(result)
    return [part.flatten().view(torch.uint8) for part in parts if isinstance(part, Tensor)]


def _quantize(dtype: torch.dtype) -> Iterator[Call]:
    def stored(format: str, options: dict[str, Any], x: Tensor) -> list[Tensor]:
        return _as_bytes(quantize(x, format, **options))

    for format, cols in product(FORMATS, (256, 37)):
        x = torch.randn(2, 19, cols) * torch.logspace(-3, 3, 19).unsqueeze(1)
        yield Call(partial(stored, format, {}), (), [x.to(dtype)])
    yield Call(partial(stored, "uint8", {"scale": 0.3, "zero_point": 7}), (), [x.to(dtype)])


def _quantized_weights(dtype: torch.dtype) -> Iterator[Call]:
    def layer(x: Tensor, bias: Tensor, weight: QTensor, offsets: Tensor) -> Tensor:
        return grouped_gemm(x, weight, offsets, bias, activation="silu")

    schemes = [*((format, None) for format in FORMATS), ("fp8", (128, 128)), ("int4", (1, 128))]
    for (format, block), (tile_shape, sizes, k, n) in product(schemes, _QUANTIZED_PRODUCTS):
        x, bias = (
            torch.randn(sum(sizes) + 2, k, dtype=dtype),
            torch.randn(len(sizes), n, dtype=dtype),
        )
        weight = quantize(_weight(dtype, len(sizes), k, n).mT, format, block=block).mT
        yield Call(layer, [x, bias], [weight, torch.tensor(list(accumulate(sizes)))], tile_shape)


def _quantized_moe(dtype: torch.dtype, formats: Sequence[str] = ("fp8", "mxfp4")) -> Iterator[Call]:
    def layer(x: Tensor, weights: Tensor, ids: Tensor, up: QTensor, down: QTensor) -> Tensor:
        return moe(x, ids, weights, up, down)

    for format, (tile_shape, sizes, hidden, inner) in product(formats, _QUANTIZED_PRODUCTS):
        tokens, experts = sum(sizes) // 2, len(sizes)
        trained = [torch.randn(tokens, cols, dtype=dtype) for cols in (hidden, 2)]
        up, down = (
            quantize(_weight(dtype, experts, *matrix).mT, format)
            for matrix in ((hidden, 2 * inner), (inner, hidden))
        )
        yield Call(layer, trained, [torch.randint(-1, experts, (tokens, 2)), up, down], tile_shape)


def _narrow_operands(dtype: torch.dtype) -> Iterator[Call]:
    for format, (tile_shape, sizes, k, n) in product(("int8", "fp8", "mxfp8"), _QUANTIZED_PRODUCTS):
        pair = (
            quantize(torch.randn(sum(sizes), k), format),
            quantize(_weight(dtype, k, n).T, format),
        )
        yield Call(partial(linear, out_dtype=dtype), (), pair, tile_shape)


def _narrow_results(dtype: torch.dtype) -> Iterator[Call]:
    """Small integers make the sums exact, so that every backend must give the same bits."""

    def stored(options: dict[str, Any], x: Tensor, weight: Tensor) -> list[Tensor]:
        return _as_bytes(linear(x.to(dtype), weight.to(dtype), **options))

    results: list[dict[str, Any]] = [{"out_format": f} for f in ("mxfp8", "mxfp4", "nvfp4")]
    results += [{"out_format": "nvfp4", "tensor_scale": False}]
    results += [{"out_dtype": t, "out_scale": 4} for t in (torch.int8, torch.float8_e4m3fn)]
    for options, (tile_shape, sizes, k, n) in product(results, _QUANTIZED_PRODUCTS):
        pair = [torch.randint(-4, 5, (rows, k)) for rows in (sum(sizes), n)]
        yield Call(partial(stored, options), (), pair, tile_shape)


CHECKS = {
    "grouped_gemm": _grouped(grouped_gemm),
    "grouped_gemm, bias and silu": _grouped(
        lambda x, w, o: grouped_gemm(x, w, o, w[:, 0].detach(), activation="silu")
    ),
    "grouped_mm, 2-D by 2-D": _grouped(lambda x, w, o: grouped_mm(x.mT, x.detach(), offs=o)),
    "grouped_mm, 3-D by 3-D": _grouped(lambda x, w, o: grouped_mm(x.expand(len(w), -1, -1), w)),
    "gemm, residual and silu": Check(_gemm),
    "linear": Check(_linear),
    "inner_product": Check(_inner_product),
    "prelu": Check(_prelu, multiplies=False),
    "moe": Check(_moe),
    "route": Check(_route, multiplies=False),
    "quantize": Check(_quantize, multiplies=False, exact=True),
    "grouped_gemm, quantized": Check(_quantized_weights),
    "moe, quantized": Check(_quantized_moe),
    "moe, with adapters": Check(_adapted_moe),
    "linear, both quantized": Check(_narrow_operands),
    "linear, quantized results": Check(_narrow_results, exact=True),
}
