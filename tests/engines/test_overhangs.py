"""Each operator on problems that end inside every tile and run, tiny enough for the sanitizers."""

import pytest
import torch
from support import assert_rounded, prelu
from support.moe import GATES, assert_right, ids_for, random_layer
from support.recipes import assert_follows_recipe

from onednn_ops import gemm


def test_tiny_gemm_with_every_term(target):
    inputs = [torch.randn(shape).bfloat16() for shape in [(3, 40), (40, 40), (40,), (3, 40)]]
    a, b, bias, residual = (tensor.to(target.device) for tensor in inputs)
    got = gemm(a, b, bias, residual=residual, activation="relu")
    a, b, bias, residual = (tensor.double() for tensor in (a, b, bias, residual))
    size = a.abs() @ b.abs() + bias.abs() + residual.abs()
    assert_rounded(got, (a @ b + bias + residual).relu(), size, 40)


@pytest.mark.parametrize("gate", ["halves", "interleaved"])
def test_tiny_moe(target, gate):
    ids, gate = ids_for([2, 0, 3], 2), GATES[gate]
    assert_right(random_layer(ids, 3, 40, 40, torch.bfloat16, target.device, gate=gate))


@pytest.mark.parametrize("shape", [(3, 5, 9), (5, 11), (2, 3, 24)], ids=str)
def test_tiny_prelu(main_target, shape):
    x = torch.randn(shape, device=main_target.device).bfloat16()
    prelu.assert_right(x, torch.randn(shape[1], device=x.device).bfloat16())


@pytest.mark.parametrize(
    ("format", "shape", "block"),
    [("mxfp8", (3, 32), None), ("nvfp4", (3, 35), None), ("int4", (5, 7), (2, 3))],
    ids=str,
)
def test_tiny_quantize(main_target, format, shape, block):
    x = torch.randn(shape, device=main_target.device).bfloat16()
    assert_follows_recipe(x, format, block)
