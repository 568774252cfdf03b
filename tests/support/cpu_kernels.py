"""Checks for the CPU's GEMM kernels."""

import torch

from onednn_ops import gemm
from support import assert_rounded
from support.quantized import (
    values,
)

BF16, F32 = torch.bfloat16, torch.float32


def assert_float32_product(a, b):
    """With a float32 result, so that a value which was rounded to 16 bits shows."""
    wide_a, wide_b = values(a), values(b)
    got = gemm(a, b, out_dtype=F32)
    assert_rounded(got, wide_a @ wide_b, wide_a.abs() @ wide_b.abs(), a.shape[-1])


def assert_same_values(got, want):
    torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)
