"""Weight gradients on Hopper, where long groups go first, and the longest in narrower tiles."""

import pytest
import torch
from support import assert_rounded, ends, spans

from onednn_ops import grouped_mm

# The groups' lengths, and each result's rows and columns.
SHAPES = {
    "one_takes_all": ([0] * 20 + [5000] + [0] * 19, 512, 768),
    "ragged_edges": ([3, 0, 2500, 70, 900, 0], 136, 328),
    "long_but_wide": ([90] * 17 + [700] + [90] * 20 + [600], 1024, 1024),
    "all_alike": ([320] * 34, 512, 512),
}


def operands(length, m, n):
    return (torch.randn(length, side, device="cuda").bfloat16() for side in (m, n))


def assert_right(x, grad, given, meant, out_dtype=None):
    got = grouped_mm(x.T, grad, offs=given, out_dtype=out_dtype)
    for mine, rows in zip(got, spans(meant), strict=True):
        a, b = x[rows].T.double(), grad[rows].double()
        assert_rounded(mine, a @ b, a.abs() @ b.abs(), len(b))


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=["plain", "finished"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_group_is_summed_once(hopper_target, shape, out_dtype):
    sizes, m, n = SHAPES[shape]
    offsets = ends(sizes, "cuda")
    assert_right(*operands(sum(sizes) + 9, m, n), offsets, offsets, out_dtype)
    assert hopper_target.ran == ["hopper:large"]


def test_offsets_that_decrease_are_clamped(hopper_target):
    given = torch.tensor([1900, -5, 2000, 10, 4000, 9000, 0], device="cuda")
    assert_right(*operands(4100, 256, 512), given, given.clamp(0, 4100).cummax(0).values)
    assert hopper_target.ran == ["hopper:large"]
