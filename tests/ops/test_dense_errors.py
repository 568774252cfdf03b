"""Bad arguments to the dense products get an error that says what is allowed."""

import re

import pytest
import torch
from torch import ones

from onednn_ops import (
    gemm,
    inner_product,
    inner_product_backward_data,
    inner_product_backward_weights,
    linear,
)

FLOAT_NAMES = "torch.float32 or torch.bfloat16 or torch.float16"
WRONG_VALUES = {
    "a must have shape [..., M, K] or [K]": lambda x: gemm(x[0, 0], x),
    "b must have shape [..., K=4, N] or [K=4]; got [3, 4]": lambda x: gemm(x, x[:3]),
    "b must have shape [..., K=4, N] or [K=4]; got []": lambda x: gemm(x, x[0, 0]),
    "equal, or one of them 1 or missing; got [2] and [3]": lambda x: gemm(
        x.expand(2, 4, 4), x.expand(3, 4, 4)
    ),
    "bias must broadcast to the result's shape [4, 4]": lambda x: gemm(x, x, x[0, :3]),
    "residual must broadcast to the result's shape [4]": lambda x: gemm(x[0], x, residual=x),
    "residual_scale must be finite": lambda x: gemm(x, x, residual=x, residual_scale=torch.nan),
    "activation must be one of abs, clamp, clip": lambda x: gemm(x, x, activation="swiglu"),
    "belong to an activation": lambda x: torch.ops.onednn_ops.gemm(x, x, alpha=1.0),
    "x must have shape [..., K]": lambda x: linear(x[0, 0], x),
    "weight must have shape [N, K=4]; got [4, 3], and x has shape [4, 4]": lambda x: linear(
        x, x[:, :3]
    ),
    "x must have shape [M, C, *S], with 2 to 5": lambda x: inner_product(x[0], x[0]),
    "got [1, 1, 1, 1, 4, 4]": lambda x: inner_product(x.expand(1, 1, 1, 1, 4, 4), x),
    "weight must have shape [N, C=4, W=4]; got [4, 4]": lambda x: inner_product(x[None], x),
    "grad must have shape [M, N=3]": lambda x: inner_product_backward_data(x, x[:3]),
    "grad must have shape [M=3, N]": lambda x: inner_product_backward_weights(x, x[:3]),
}
WRONG_TYPES = {
    "b must be a tensor; got list": lambda x: gemm(x, [1.0]),
    "residual must be a tensor; got float": lambda x: linear(x, x, residual=1.0),
    "residual_scale must be a number": lambda x: gemm(x, x, residual=x, residual_scale=x),
    "activation must be an Eltwise": lambda x: gemm(x, x, activation=torch.relu),
    f"a must be {FLOAT_NAMES}": lambda x: gemm(x.bool(), x.bool()),
    "weight must have x's type, torch.float32": lambda x: linear(x, x.double()),
    f"bias must be {FLOAT_NAMES}": lambda x: linear(x, x, x.double()),
    f"residual must be {FLOAT_NAMES}": lambda x: linear(x, x, residual=x.bool()),
    f"out_dtype must be {FLOAT_NAMES}": lambda x: gemm(x, x, out_dtype=torch.bool),
    "out_dtype must be a torch.dtype": lambda x: inner_product_backward_data(x, x, out_dtype="f"),
    "x must have grad's type": lambda x: inner_product_backward_weights(x, x.half()),
    "bias must be True or False": lambda x: inner_product_backward_weights(x, x, bias=x),
}


@pytest.mark.parametrize("message", [*WRONG_VALUES, *WRONG_TYPES])
def test_real_and_fake_operators_share_each_check(message):
    error = ValueError if message in WRONG_VALUES else TypeError
    for x in ones(4, 4), ones(4, 4, requires_grad=True), ones(4, 4, device="meta"):
        with pytest.raises(error, match=re.escape(message)):
            (WRONG_VALUES | WRONG_TYPES)[message](x)


def test_tensors_are_dense_and_on_one_device():
    x = ones(4, 4)
    with pytest.raises(ValueError, match="residual is on meta, but a is on cpu"):
        gemm(x, x, residual=x.to("meta"))
    with pytest.raises(TypeError, match="b must be a dense tensor"):
        gemm(x, x.to_sparse())
    with pytest.raises(ValueError, match="weight is on meta, but x is on cpu"):
        linear(x, x.to("meta"))
