"""What `check` runs: for each line of its report, some small calls on seeded inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Gate, gemm, grouped_gemm, grouped_mm, inner_product, linear, moe, prelu, quantize
from .._formats import FORMATS
from .._qtensor import take_apart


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


def _quantize(dtype: torch.dtype) -> Iterator[Call]:
    def stored(format: str, x: Tensor) -> list[Tensor]:
        parts = take_apart(quantize(x, format))
        return [part.flatten().view(torch.uint8) for part in parts if isinstance(part, Tensor)]

    for format, cols in product(FORMATS, (256, 37)):
        x = torch.randn(2, 19, cols) * torch.logspace(-3, 3, 19).unsqueeze(1)
        yield Call(partial(stored, format), (), [x.to(dtype)])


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
    "quantize": Check(_quantize, multiplies=False, exact=True),
}
