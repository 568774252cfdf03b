"""PReLU's float64 oracle."""

import torch

from onednn_ops import prelu
from support import assert_rounded, with_gradients


def oracle(x, weight):
    if weight.dim() != x.dim():
        return torch.prelu(x, weight)
    return torch.where(x > 0, x, x * weight)


def assert_right(x, weight, grad=None):
    """Checks the result, and the gradients both together and alone."""
    grad = torch.randn_like(x) if grad is None else grad
    got = with_gradients(prelu, [x, weight], grad)
    wide = [x.double(), weight.double()]
    want = with_gradients(oracle, wide, grad.double())
    sizes = with_gradients(oracle, wide, grad.double().abs())
    for mine, exact, size, like in zip(got, want, sizes, (x, x, weight), strict=True):
        assert_rounded(mine, exact, size.abs(), x.numel() // max(like.numel(), 1))
        assert mine.dtype == like.dtype
        if like.numel() and 0 not in like.stride():
            assert mine.squeeze().stride() == torch.empty_like(like.squeeze()).stride()
    assert torch.equal(with_gradients(lambda x: prelu(x, weight), [x], grad)[1], got[1])
    alone = with_gradients(lambda weight: prelu(x, weight), [weight], grad)[1]
    assert_rounded(alone, want[2], sizes[2].abs(), x.numel() // max(weight.numel(), 1))
