"""One small differentiable call of each operator, for tests of what they all promise."""

import math
from typing import NamedTuple

import pytest
import torch

import onednn_ops as ops


class Call(NamedTuple):
    function: object
    shapes: dict  # of the float arguments, by the names that errors give them; T is the rows
    multiplications: int = 0  # for each row, in the forward pass
    in_both_passes: int = 0  # the same, where the backward pass is not whole passes

    def inputs(self, device="cpu", rows=8, dtype=torch.float32):
        shapes = [[rows if size == T else size for size in s] for s in self.shapes.values()]
        return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def ends(x):
    return torch.tensor([1, 1, 7], device=x.device).clamp(max=x.shape[0])


def ids(x):
    return torch.arange(2 * x.shape[0], device=x.device).view(-1, 2) % 3


def packed(like, *shape):
    values = torch.arange(math.prod(shape), device=like.device).sin().view(shape)
    return ops.quantize(values, "int4")


T = "T"
ROWS, DENSE = {"x": (T, 32)}, {"x": (T, 32), "weight": (16, 32), "bias": (16,)}
ROUTED = ROWS | {"expert_weights": (T, 2)}
CALLS = {
    "linear": Call(lambda *t: ops.linear(*t, activation="gelu"), DENSE, 512),
    "inner_product": Call(ops.inner_product, DENSE, 512),
    "gemm": Call(
        lambda a, b, residual: ops.gemm(a, b, residual=residual, activation="silu"),
        {"a": (2, T, 32), "b": (32, 16), "residual": (T, 16)},
        1024,
    ),
    "grouped_gemm": Call(
        lambda x, w, bias: ops.grouped_gemm(x, w, ends(x), bias, activation="silu"),
        ROWS | {"weight": (3, 32, 16), "bias": (3, 16)},
        512,
    ),
    "grouped_mm": Call(
        lambda a, b: ops.grouped_mm(a, b, offs=ends(a)),
        {"mat_a": (T, 32), "mat_b": (3, 32, 16)},
        512,
    ),
    "moe": Call(
        lambda x, weights, up, down, bias: ops.moe(x, ids(x), weights, up, down, down_bias=bias),
        ROUTED | {"up": (3, 32, 32), "down": (3, 32, 16), "down_bias": (3, 32)},
        2 * (1024 + 512),
    ),
    "moe_with_lora": Call(
        lambda x, w, *factors: ops.moe(
            *(x, ids(x), w, packed(x, 3, 64, 32), packed(x, 3, 32, 32)),
            up_lora=ops.Lora(*factors[:2], 1 / 32),
            down_lora=ops.Lora(*factors[2:], 1 / 16),
        ),
        ROUTED
        | {"up_lora_a": (3, 4, 32), "up_lora_b": (3, 64, 4)}
        | {"down_lora_a": (3, 2, 32), "down_lora_b": (3, 32, 2)},
        2 * (2048 + 1024 + 4 * 96 + 2 * 64),
        2 * (2 * (2048 + 1024) + 4 * (4 + 2) * 32 + 3 * (4 * 64 + 2 * 32)),  # a is applied again
    ),
    "route": Call(lambda logits: ops.route(logits, 3, scale=2.0)[1], {"logits": (T, 32)}),
    "prelu": Call(ops.prelu, ROWS | {"weight": (32,)}),
    "quantized_linear": Call(
        lambda x, bias: ops.linear(x, packed(x, 16, 32), bias, activation="gelu"),
        ROWS | {"bias": (16,)},
        512,
    ),
    "quantized_grouped_gemm": Call(
        lambda x, b: ops.grouped_gemm(x, packed(x, 3, 16, 32).mT, ends(x), b, activation="silu"),
        ROWS | {"bias": (3, 16)},
        512,
    ),
    "quantized_moe": Call(
        lambda x, w: ops.moe(x, ids(x), w, packed(x, 3, 64, 32), packed(x, 3, 32, 32)),
        ROUTED,
        2 * (2048 + 1024),
    ),
}
GEMMS = {name: call for name, call in CALLS.items() if call.multiplications}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_gemm = pytest.mark.parametrize("call", GEMMS.values(), ids=GEMMS)


def gradients(out, inputs, **options):
    return torch.autograd.grad(out, inputs, torch.ones_like(out), **options)


def step(function, inputs):
    out = function(*inputs)
    return out, *gradients(out, inputs)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
