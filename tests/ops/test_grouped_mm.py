"""grouped_mm's four cases."""

import pytest
import torch
from support import assert_matches, each_float, ends, loop, spans

from onednn_ops import grouped_mm

# The operands' shapes for G groups, and the float64 loop.
CASES = {
    "2d_3d": (lambda g, r, m, k, n: [(r, k), (g, k, n)], loop),
    "2d_2d": (
        lambda g, r, m, k, n: [(m, r), (r, n)],
        lambda a, b, offs: torch.stack([a[:, span] @ b[span] for span in spans(offs)]),
    ),
    "3d_2d": (
        lambda g, r, m, k, n: [(g, m, k), (k, r)],
        lambda a, b, offs: loop(b.T, a.mT, offs).T,
    ),
    "3d_3d": (lambda g, r, m, k, n: [(g, m, k), (g, k, n)], lambda a, b, offs: a @ b),
}
each_case = pytest.mark.parametrize("case", CASES)


def arguments(case, sizes, tail, mkn, dtype, device, orders="rr"):
    shapes = CASES[case][0](len(sizes), sum(sizes) + tail, *mkn)
    a, b = (
        t.mT.contiguous().mT if order == "c" else t
        for shape, order in zip(shapes, orders, strict=True)
        for t in [torch.randn(shape, device=device).to(dtype)]
    )
    return a, b, None if case == "3d_3d" else ends(sizes, device)


def check(case, a, b, offs):
    out, *_ = assert_matches(
        lambda a, b: grouped_mm(a, b, offs=offs), lambda a, b: CASES[case][1](a, b, offs), [a, b]
    )
    assert out.is_contiguous()


@each_case
@pytest.mark.parametrize("orders", ["rr", "rc", "cr", "cc"])
def test_each_memory_order(target, case, orders):
    check(
        case, *arguments(case, [67, 0, 9], 4, (136, 72, 40), torch.bfloat16, target.device, orders)
    )


@each_case
@each_float
def test_sizes_that_torch_refuses(target, case, dtype):
    check(case, *arguments(case, [2, 2, 2], 0, (3, 7, 5), dtype, target.device))


def test_empty_reduction_gives_zeros(target):
    a, b, offs = arguments("2d_2d", [0] * 4, 0, (16, 0, 16), torch.bfloat16, target.device)
    assert torch.equal(grouped_mm(a, b, offs=offs), a.new_zeros(4, 16, 16))


def test_bias_and_out_dtype(main_target):
    a, b, offs = arguments("2d_3d", [5, 9], 1, (0, 24, 16), torch.bfloat16, main_target.device)
    out, *_ = assert_matches(
        lambda a, b, bias: grouped_mm(a, b, offs=offs, bias=bias, out_dtype=torch.float32),
        lambda a, b, bias: loop(a, b, offs, bias),
        [a, b, b[:, 0]],
    )
    assert out.dtype == torch.float32


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs torch 2.10")
@each_case
def test_agrees_with_torch(main_target, case):
    a, b, offs = arguments(case, [16, 32], 0, (16, 32, 48), torch.float32, main_target.device)
    want = torch.nn.functional.grouped_mm(a, b, offs=offs)
    torch.testing.assert_close(grouped_mm(a, b, offs=offs), want)


@each_case
def test_gradcheck(case):
    a, b, offs = arguments(case, [2, 0, 3], 1, (3, 4, 2), torch.float64, "cpu")
    inputs = a.requires_grad_(), b.requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: grouped_mm(a, b, offs=offs), inputs)
