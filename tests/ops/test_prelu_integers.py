"""prelu on int8, uint8 and int32."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS
from support.quantized import elements

from onednn_ops import prelu, prelu_backward

INTEGERS = [torch.int8, torch.uint8, torch.int32]


def assert_right(x, weight):
    info, got = torch.iinfo(x.dtype), prelu(x, weight)
    scaled = (x.float() * weight.float()).double().round().clamp(info.min, info.max)
    assert torch.equal(got, torch.where(x > 0, x, scaled.to(x.dtype)))
    assert got.dtype == x.dtype
    if x.numel():
        assert got.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_byte_with_ties_and_saturation(target, dtype):
    slopes = torch.tensor([0.5, -0.5, 0.25, 0, 1.5, -1, -3, 0.1, 1e9], device=target.device)
    x = torch.arange(-128, 128, device=target.device).to(dtype).repeat(len(slopes), 1)
    assert_right(x, slopes[:, None])
    assert_right(x.T.contiguous(), slopes)


def test_a_positive_int32_is_not_rounded(target):
    x = torch.tensor([2**31 - 1, 2**24 + 1, -(2**31), -5], dtype=torch.int32, device=target.device)
    got = prelu(x, torch.tensor(-1.5, device=target.device))
    assert got.tolist() == [2**31 - 1, 2**24 + 1, 2**31 - 1, 8]


@settings(max_examples=40)
@given(st.data())
def test_any_shape_order_and_broadcast(target, data):
    shape = data.draw(st.lists(st.sampled_from([3, 1, 2, 0, 17]), max_size=4))
    shape.append(data.draw(st.sampled_from([5, 1, 16, 150])))
    x = elements(shape, data.draw(st.sampled_from(INTEGERS))).to(target.device)
    x = x[..., data.draw(st.integers(0, 1)) :: data.draw(st.integers(1, 2))]
    x = x.permute(data.draw(st.permutations(range(x.dim()))))
    own = [data.draw(st.sampled_from([size, 1])) for size in x.shape]
    dtype = data.draw(st.sampled_from([*FLOATS, *INTEGERS]))
    assert_right(x, elements(own, dtype).to(target.device))


def test_integers_have_no_gradient():
    x, weight = torch.ones(3, dtype=torch.int8), torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"no gradient passes through a result in torch\.int8"):
        prelu(x, weight)
    with pytest.raises(TypeError, match=r"x must be torch\.float32 or .*; got torch\.int8"):
        prelu_backward(x, x, weight.detach())
    torch.library.opcheck(torch.ops.onednn_ops.prelu, (x, weight.detach()))
