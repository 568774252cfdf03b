"""grouped_gemm's numbers, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_equals_golden,
    assert_matches_loop,
    each_float,
    each_layout,
    ends,
    golden,
    operands,
    strided,
    with_gradients,
)

from onednn_ops import grouped_gemm

UNSCALED = [case for case in golden("grouped") if not any("scale" in n for n in case.values[1])]


@pytest.mark.parametrize(("meta", "arrays"), UNSCALED)
def test_equals_onednn(target, meta, arrays):
    inputs = [arrays[n].to(target.device) for n in ("src", "wei", "offsets", "bias") if n in arrays]
    assert_equals_golden(grouped_gemm(*inputs), arrays["dst"])


SHAPES = {
    "decode": ([1, 0, 2, 0, 0, 1, 7, 3], 264, 200),
    "decode_long_sum": ([1, 13, 0, 2], 2120, 72),
    "tile_edges": ([0, 129, 64, 65, 1, 0, 200], 328, 392),
    "wide": ([20, 3], 40, 2184),
    "one_takes_all": ([0, 0, 0, 600, 0], 72, 136),
    "many_groups": ([(7 * group) % 5 for group in range(150)], 32, 40),
    "odd": ([5, 40, 0, 13], 67, 35),
}


@each_float
@each_layout
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_the_loop(target, shape, dtype, transposed):
    sizes, k, n = SHAPES[shape]
    x, weight, offsets = operands(sizes, k, n, dtype, target.device, tail=3, transposed=transposed)
    _, _, grad_weight = assert_matches_loop(x, weight, offsets)
    assert grad_weight.stride() == weight.stride()
    if target.backend == "sycl" and dtype != torch.float32 and shape != "odd":
        assert {name.split(":")[0] for name in target.ran} == {target.engine}
        assert ("decode" in target.ran[0]) >= (shape in ("decode", "many_groups"))


@each_float
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", ["decode", "tile_edges"])
def test_bias_and_out_dtype(target, shape, dtype, out_dtype):
    sizes, k, n = SHAPES[shape]
    x, weight, offsets = operands(sizes, k, n, dtype, target.device, tail=20)
    bias = torch.randn(len(sizes), n, device=target.device).to(out_dtype)
    assert_matches_loop(x, weight, offsets, bias, out_dtype=out_dtype)


@given(data=st.data())
def test_any_size_and_stride(target, data):
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 2, 7, 13, 16, 70]), min_size=1, max_size=5))
    width = st.sampled_from([1, 8, 32, 64, 72, 136]) | st.integers(0, 40)
    k, n, rows = data.draw(width), data.draw(width), sum(sizes) + data.draw(st.integers(0, 3))
    dtype = data.draw(st.sampled_from(FLOATS))
    shapes = (rows, k), (len(sizes), k, n), (len(sizes), n), (rows, n)
    tensors = [data.draw(strided(shape, dtype, target.device)) for shape in shapes]
    x, weight, bias, grad = tensors
    offsets = ends(sizes, target.device, data.draw(st.sampled_from([torch.int32, torch.int64])))
    if data.draw(st.booleans()):
        offsets = offsets.repeat_interleave(2)[::2]
    before = [tensor.clone() for tensor in tensors]
    assert_matches_loop(x, weight, offsets, bias if data.draw(st.booleans()) else None, grad)
    assert all(map(torch.equal, tensors, before))


@each_float
@pytest.mark.parametrize("activation", [None, "exp"])
@pytest.mark.parametrize("sizes", [[3, 0, 5, 0], [70, 0, 130, 0]], ids=["few", "many"])
def test_unused_rows_and_experts_reach_nothing(target, dtype, activation, sizes):
    x, weight, offsets = operands(sizes, 32, 32, dtype, target.device, tail=56)
    x, used = x / 16, sum(sizes)
    bias, grad = torch.randn_like(weight[:, 0]), torch.randn_like(x)

    def run():
        return with_gradients(
            lambda x, w, b: grouped_gemm(x, w, offsets, b, activation=activation),
            [x, weight, bias],
            grad,
        )

    clean = run()
    for tensor in x[used:], grad[used:], weight[1::2], bias[1::2]:
        tensor.fill_(torch.nan)
    out, grad_x, grad_weight, grad_bias = dirty = run()
    assert all(map(torch.equal, clean, dirty))
    for zeros in out[used:], grad_x[used:], grad_weight[1::2], grad_bias[1::2]:
        assert not zeros.any()


@each_layout
def test_nan_stays_in_its_own_group(target, transposed):
    x, weight, offsets = operands(
        [5, 70, 9], 64, 64, torch.bfloat16, target.device, transposed=transposed
    )
    grad = torch.randn_like(x)
    x[5:75] = grad[5:75] = torch.nan
    out, grad_x, grad_weight = with_gradients(
        lambda x, w: grouped_gemm(x, w, offsets), [x, weight], grad
    )
    assert torch.equal(out.isnan(), x.isnan())
    assert torch.equal(grad_x.isnan(), x.isnan())
    assert grad_weight.isnan().sum((1, 2)).tolist() == [0, 64 * 64, 0]


def test_no_tokens(target):
    x, weight, offsets = operands([0] * 4, 16, 16, torch.bfloat16, target.device)
    out, _, grad_weight, grad_bias = assert_matches_loop(x, weight, offsets, weight[:, 0])
    assert out.shape == (0, 16)
    assert not grad_weight.any()
    assert not grad_bias.any()


def test_no_groups(target):
    x, weight, offsets = operands([], 8, 16, torch.bfloat16, target.device, tail=5)
    assert torch.equal(grouped_gemm(x, weight, offsets), x.new_zeros(5, 16))


def test_empty_sum_gives_the_activated_bias(target):
    x, weight, offsets = operands([2, 1], 0, 8, torch.float32, target.device, tail=1)
    bias = torch.randn(2, 8, device=target.device)
    want = torch.cat([bias[[0, 0, 1]].abs(), bias.new_zeros(1, 8)])
    assert torch.equal(grouped_gemm(x, weight, offsets, bias, activation="abs"), want)


@each_float
def test_gradient_of_a_sum(target, dtype):
    x, weight, offsets = operands([30, 0, 9], 24, 16, dtype, target.device)
    grad = x.new_ones(()).expand(39, 16)
    assert_matches_loop(x, weight, offsets, weight[:, 0], grad)


def test_long_sums_do_not_stick(target):
    x = torch.ones(4096, 8, dtype=torch.bfloat16, device=target.device)
    weight, bias, offsets = x.new_ones(1, 8, 8), x.new_ones(1, 8), ends([4096], target.device)
    _, _, grad_weight, grad_bias = assert_matches_loop(x, weight, offsets, bias, x)
    assert (grad_weight == 4096).all()
    assert (grad_bias == 4096).all()


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_conversions_are_exact_at_every_value_and_tie(target, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = every.float()
    ties = wide[:-1] / 2 + wide[1:] / 2
    edge = torch.tensor([65519.99, 65520, 3.3961e38, 3.4e38])
    near = torch.cat([wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1]), edge, -edge])

    def convert(values, to):  # through the bias, which no matrix hardware flushes or widens
        x, weight, offsets = operands([1], 0, len(values), dtype, target.device)
        return grouped_gemm(x, weight, offsets, values[None].to(x.device), out_dtype=to)[0].cpu()

    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(convert(every, torch.float32), wide, **exact)
    torch.testing.assert_close(convert(near, dtype), near.to(dtype), **exact)


def test_float32_stays_float32_under_torchs_precision_flags(target):
    torch.set_float32_matmul_precision("medium")
    try:
        assert_matches_loop(*operands([70, 60], 256, 64, torch.float32, target.device))
    finally:
        torch.set_float32_matmul_precision("highest")


@each_float
def test_same_bits_every_time(target, dtype):
    x, weight, offsets = operands([300, 2, 0, 65], 264, 136, dtype, target.device)
    inputs, grad = [x, weight, weight[:, 0]], x[:, :136]

    def function(x, w, b):
        return grouped_gemm(x, w, offsets, b, activation="tanh")

    first = with_gradients(function, inputs, grad)
    for _ in range(5):
        assert all(map(torch.equal, first, with_gradients(function, inputs, grad)))


def test_a_changed_weight_is_seen(target):
    x, weight, offsets = operands([20, 3], 32, 32, torch.bfloat16, target.device)
    before = grouped_gemm(x, weight, offsets)
    weight.data.mul_(2)  # moves neither the address nor the version
    assert torch.equal(grouped_gemm(x, weight, offsets), 2 * before)
