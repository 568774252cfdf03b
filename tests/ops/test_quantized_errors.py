"""What the low-precision products refuse, and what they then say."""

import re

import pytest
import torch
from support import ends

from onednn_ops import QTensor, gemm, grouped_gemm, inner_product, linear, moe, quantize

OPS = torch.ops.onednn_ops


def q(x, *shape):
    return quantize(x.new_ones(shape or x.shape), "mxfp4")


def layer(x, up=(2, 8, 4), down=(2, 4, 4), **options):
    ids = x.new_zeros(4, 1).long()
    weights = (q(x, *shape) if isinstance(shape, tuple) else shape for shape in (up, down))
    return moe(x, ids, x[:, :1], *weights, **options)


def grouped(x, weight, *others, **options):
    return grouped_gemm(x, weight, ends([4], x.device), *others, **options)


WRONG_VALUES = {
    "weight must have shape [N, K=4]; got [4, 5]": lambda x: linear(x, q(x, 4, 5)),
    "b must have shape [..., K=4, N]": lambda x: gemm(x, q(x, 2, 4)),
    "batch dimensions of a and b must broadcast": lambda x: gemm(q(x, 2, 4, 4), q(x, 3, 4, 4)),
    "weight must have shape [N, C=2, W=2]": lambda x: inner_product(x.view(4, 2, 2), q(x, 3, 1, 4)),
    "weight must have shape [G, K=4, N]": lambda x: grouped(x, q(x)),
    "offsets must have shape [G=2]": lambda x: grouped(x, q(x, 2, 4, 4)),
    "bias must have shape [G=1, N=4]": lambda x: grouped(x, q(x, 1, 4, 4), x),
    "up must have shape [E=2, 2I=8, H=4]": lambda x: layer(x, up=(2, 8, 2)),
    "bias must broadcast": lambda x: gemm(x, q(x), x[:3]),
    "out_scale must be one value; got shape [3, 4]": lambda x: gemm(x, x, out_scale=x[:3]),
    "out_zero_point must be one value": lambda x: gemm(x, x, out_zero_point=x[:3].int()),
    "out_scale must be finite and not 0 in float32; got 0": lambda x: gemm(x, x, out_scale=0),
    "not 0 in float32; got nan": lambda x: gemm(x, x, out_scale=torch.nan),
    "out_zero_point must fit int32": lambda x: gemm(x, x, out_zero_point=2**31),
    "mxfp4, nvfp4; got 'int4'": lambda x: gemm(x, x, out_format="int4"),
    "mxfp4, nvfp4; got 'mx'": lambda x: OPS.gemm_quantized(x, x, out_format="mx"),
    "out_scale must be None with out_format": lambda x: gemm(x, x, out_scale=2, out_format="nvfp4"),
    "out_dtype must be None with out_format": lambda x: grouped(
        x, x[None], out_dtype=x.dtype, out_format="nvfp4"
    ),
    "dimensions; got a scalar": lambda x: gemm(x[0], x[0], out_format="nvfp4"),
    "out_format needs a result with one or more": lambda x: gemm(x[0], x[0], out_format="mxfp8"),
    "does not tile data of shape [4, 4]": lambda x: OPS.linear_quantized(x, x, weight_scale=x[:3]),
    "alpha and beta belong to an activation": lambda x: OPS.gemm(x.char(), x.char(), alpha=1.0),
}
WRONG_TYPES = {
    "float8_e5m2; got torch.int32": lambda x: gemm(x.int(), q(x)),
    "weight must be a tensor; got list": lambda x: linear(q(x), [1.0]),
    "bias must be a tensor; got QTensor": lambda x: linear(x, q(x), q(x, 4)),
    "b must have a's type": lambda x: gemm(x, x.half(), out_scale=2.0),
    "down must be torch.float32 or": lambda x: layer(x, down=x.expand(2, 4, 4).short()),
    "up_bias must be torch.float32 or": lambda x: layer(x, up_bias=x.new_ones(2, 8).char()),
    "int32; got torch.int64": lambda x: gemm(x.char(), x.char(), x.long()),
    "float16; got torch.int8": lambda x: gemm(x, x, x.char(), out_scale=2.0),
    "out_dtype must be torch.float32 or": lambda x: gemm(x, x, out_dtype=torch.int32),
    "out_dtype must be torch.float64; got": lambda x: gemm(x.double(), q(x), out_dtype=x.dtype),
    "b's scale is torch.float64": lambda x: gemm(x, QTensor(x.char(), x.double())),
    "tensor_scale must be True or False": lambda x: gemm(x, x, tensor_scale=1),
    "an operand is float64": lambda x: gemm(x.double(), q(x), out_format="mxfp8"),
    "out_scale must be a number or a tensor": lambda x: gemm(x, x, out_scale="2"),
    "out_scale must be torch.float32 or": lambda x: gemm(x, x, out_scale=x[0, 0].int()),
    "out_zero_point must be an integer or": lambda x: gemm(x, x, out_zero_point=0.5),
    "out_zero_point must be torch.uint8 or": lambda x: gemm(x, x, out_zero_point=x[0, 0]),
    "out_format must be one of": lambda x: grouped(x, x[None], out_format=torch.int8),
}


@pytest.mark.parametrize("message", [*WRONG_VALUES, *WRONG_TYPES])
def test_real_and_fake_operators_share_each_check(message):
    error = ValueError if message in WRONG_VALUES else TypeError
    for device in "cpu", "meta":
        with pytest.raises(error, match=re.escape(message)):
            (WRONG_VALUES | WRONG_TYPES)[message](torch.ones(4, 4, device=device))


def test_devices_and_offsets_are_checked():
    x = torch.ones(4, 4)
    with pytest.raises(ValueError, match="weight is on meta, but x is on cpu"):
        linear(x, q(x).to("meta"))
    for offsets in [3, 2], [-1, 4], [2, 5]:
        with pytest.raises(ValueError, match="offsets holds each group's end"):
            grouped_gemm(q(x), q(x, 2, 4, 4), torch.tensor(offsets))


def test_expert_ids_are_checked_on_request(monkeypatch):
    monkeypatch.setenv("ONEDNN_OPS_CHECK", "1")
    x = torch.ones(4, 4)
    with pytest.raises(ValueError, match=r"expert_ids must be in \[0, 2\)"):
        moe(x, torch.full((4, 1), 3), x[:, :1], q(x, 2, 8, 4), q(x, 2, 4, 4))


def fp8(x):
    return x.detach().to(torch.float8_e4m3fn).requires_grad_()


NO_GRADIENT = {
    "b's scale requires grad": lambda x: gemm(x.detach(), QTensor(x.char(), x)),
    "weight's data requires grad": lambda x: grouped(x.detach(), QTensor(x[None])),
    "x's tensor_scale requires grad": lambda x: linear(QTensor(x.char(), tensor_scale=x[0, 0]), x),
    "weight's scale requires": lambda x: inner_product(x[None], QTensor(x[None].char(), x[0, 0])),
    "down's scale requires grad": lambda x: layer(x, down=QTensor(x.expand(2, 4, 4).char(), x)),
    "weight requires grad": lambda x: linear(x, fp8(x)),
    "bias requires grad": lambda x: linear(x, q(x), fp8(x)),
    "out_scale requires grad": lambda x: gemm(q(x), q(x), out_scale=x[0, 0]),
    "a result in torch.int8": lambda x: gemm(x, x, out_dtype=torch.int8),
    "a result in torch.int32": lambda x: gemm(x.char(), x.char(), x),
    "a result in torch.float8_e5m2": lambda x: grouped(x, x[None], out_dtype=torch.float8_e5m2),
    "a result in nvfp4": lambda x: linear(x, q(x), out_format="nvfp4"),
    "a result in mxfp8": lambda x: linear(x, q(x), out_format="mxfp8"),
}


@pytest.mark.parametrize("message", NO_GRADIENT)
def test_no_gradient_is_dropped_in_silence(message):
    x = torch.ones(4, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        NO_GRADIENT[message](x)
    with torch.no_grad():
        assert NO_GRADIENT[message](x).shape[-1] in (1, 4)
