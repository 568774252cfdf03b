"""The edges of the CPU's product kernels, and of its 16-bit pairs."""

import pytest
import torch
from fuzz.memory import Guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_rounded, ends, loop
from support.cpu_kernels import BF16, F32, assert_float32_product, assert_same_values
from support.quantized import (
    BYTES,
    E4M3,
    any_pair,
    each_scheme,
    elements,
    quantized,
    uneven,
    values,
)

from onednn_ops import QTensor, gemm, grouped_gemm, linear, quantize

F16 = torch.float16
each_type = pytest.mark.parametrize("dtype", [BF16, F32], ids=["bf16", "f32"])
each_kernel = pytest.mark.parametrize("rows", [3, 25], ids=["few_rows", "many_rows"])


def test_an_empty_sum_reads_no_scale_past_the_last_column(cpu_target):
    home = Guarded([5, 1], [1, 1], F32, "cpu", 0, fence="after")
    weight = QTensor(torch.empty(5, 0, dtype=torch.int8), home.tensor.fill_(2))
    assert_same_values(linear(torch.empty(3, 0), weight, torch.ones(5)), torch.ones(3, 5))


@each_scheme
@each_type
def test_every_height_and_the_ends_of_steps_batches_and_streams(cpu_target, scheme, dtype):
    sizes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 24, 25]
    for k, n in (32, 1), (224, 139), (4096 + 160, 23):
        x, weight = uneven(sum(sizes), k).to(dtype), quantized(uneven(len(sizes), n, k), scheme).mT
        got, wide = (
            grouped_gemm(x, weight, ends(sizes), out_dtype=F32),
            (x.double(), values(weight)),
        )
        magnitude = loop(*(t.abs() for t in wide), ends(sizes))
        assert_rounded(got, loop(*wide, ends(sizes)), magnitude, k)


@given(data=st.data())
def test_one_row_by_4_bit_weights_loses_no_bit_beside_larger_elements(cpu_target, data):
    """Each column reads one element of x. The others meet weights of zero, and must add nothing."""
    k, dtype = data.draw(st.sampled_from([512, 544])), data.draw(st.sampled_from([BF16, F16]))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    x = (torch.rand(k) + 1) * torch.randint(-1, 2, (k,)) * 2.0 ** data.draw(st.integers(-9, 14))
    for _ in range(data.draw(st.integers(0, 3))):
        x[data.draw(st.integers(0, k - 1))] *= 2.0 ** -data.draw(st.integers(8, 80))
    x[data.draw(st.integers(0, k - 1))] = data.draw(st.sampled_from([-32752.0, 32752.0, 2.0**-120]))
    format = data.draw(st.sampled_from(["int4", "mxfp4", "nvfp4"]))
    block = {"block": (1, 128)} if format == "int4" and data.draw(st.booleans()) else {}
    weight = quantize(torch.diag(torch.randint(2, (k,)) * 12.0 - 6), format, **block)
    x = x.to(dtype)
    want = x.double() * weight.dequantize(torch.float64).diag()
    got = linear(x[None], weight, out_dtype=F32)[0]
    assert ((got - want).abs() <= 2**-22 * want.abs()).all()


@pytest.mark.parametrize("special", [0, 1, 31, 40, 255, torch.inf, torch.nan], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 4, 7])
def test_few_rows_read_scales_in_place(cpu_target, rows, special):
    def fenced(tensor):
        return Guarded([9, 8], [8, 1], tensor.dtype, "cpu", 0, fence="after").tensor.copy_(tensor)

    x, codes = torch.randn(rows, 256).to(BF16), torch.randint(256, (9, 128), dtype=torch.uint8)
    points, powers = (torch.randint(n, n + 16, (9, 8), dtype=torch.uint8) for n in (0, 120))
    if isinstance(special, int):
        points[8], powers[8], x = special, special, x * 1024
    else:
        x[0, 77] = special
    for weight in (
        QTensor(codes, fenced(torch.randn(9, 8).to(BF16)), fenced(points), format="int4"),
        QTensor(codes, fenced(powers), format="mxfp4"),
        QTensor(torch.randn(9, 256).to(torch.float8_e4m3fn), fenced(powers), format="mxfp8"),
    ):
        got, wide = linear(x, weight, out_dtype=F32), values(weight).T
        want = x.double() @ wide
        finite = want.isfinite()
        assert_same_values(got[~finite], want[~finite].float())
        assert_rounded(got[finite], want[finite], (x.double().abs() @ wide.abs())[finite], 256)


@each_scheme
@each_type
@each_kernel
def test_scales_that_change_along_the_columns(cpu_target, scheme, dtype, rows):
    """The backward pass has its weight this way round."""
    assert_float32_product(uneven(rows, 275).to(dtype), quantized(uneven(275, 555), scheme))


@each_type
@each_kernel
@pytest.mark.parametrize("block", [(1, 64), (3, 32), (1, 512), (1, 4096), (1, 96), (1, 8), (5, 1)])
def test_other_blocks(cpu_target, block, rows, dtype):
    x, weight = uneven(rows, 4096 + 608).to(dtype), uneven(41, 4096 + 608)
    for format in "int4", "int8", "fp8", "mxfp4":
        assert_float32_product(x, quantize(weight, format, block=block).mT)


@each_type
@pytest.mark.parametrize("rows", [16, 256], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize("element", [*BYTES, "mxfp4", "int4"], ids=str)
def test_every_code_comes_through_exactly(cpu_target, element, rows, dtype):
    # Each column has one code, at a depth of its own, so that no NaN hides another value.
    data = torch.arange(256).diag().to(torch.uint8)
    if element == "int4":
        points = (torch.arange(256 * 16) // 16 % 15).view(256, 16).to(torch.uint8)
        weights = [QTensor(data, torch.full((256, 16), 0.375).to(BF16), points, format=element)]
    elif element == "mxfp4":
        scales = torch.arange(100, 156).repeat(74)[: 256 * 16].view(256, 16).to(torch.uint8)
        weights = [QTensor(data, scales, format=element)]
    else:
        scales = 2.0 ** torch.randint(-9, 9, (256, 8))
        weights = [data.view(element), QTensor(data.view(element), scales)]
    for weight in weights:
        x = torch.randint(1, 3, (rows, weight.shape[1])).to(dtype)
        assert_same_values(linear(x, weight, out_dtype=F32), x.double() @ values(weight).T)


@pytest.mark.parametrize("rows", [1, 2, 3, 6])
@pytest.mark.parametrize("nan", [None, 0x7F, 0xFF])
def test_every_e4m3_number_with_one_nan_or_none(cpu_target, rows, nan):
    """A NaN anywhere sends the whole tile to another decoder on AVX2."""
    numbers = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    x = torch.randint(1, 200, (rows, 2048 + 256)).float()
    for place in (0, 0), (100, 77), (253, 2048 + 255):
        data = torch.zeros(254, 2048 + 256, dtype=torch.uint8)
        data[range(254), range(0, 9 * 254, 9)] = numbers
        if nan:
            data[place] = nan
        scales = 2.0 ** torch.randint(-9, 9, (254, 72))
        for weight in data.view(E4M3), QTensor(data.view(E4M3), scales):
            assert_same_values(linear(x, weight, out_dtype=F32), x.double() @ values(weight).T)


@pytest.mark.parametrize("kind", [torch.float8_e8m0fnu, E4M3], ids=str)
def test_every_code_of_a_scale(cpu_target, kind):
    scales = torch.arange(256).diag().to(torch.uint8)
    ones = (torch.arange(256 * 32) == 32 * torch.arange(256)[:, None]).to(torch.int8)
    got = linear(torch.ones(1, 256 * 32), QTensor(ones, scales.view(kind)))
    assert_same_values(got[0], scales.diag().view(kind).float())


@each_kernel
@pytest.mark.parametrize("far", [16, 255, -1])
def test_an_int4_zero_point_that_no_code_equals(cpu_target, rows, far):
    weight = quantize(uneven(300, 256), "int4")
    points = weight.zero_point.int()
    points[270, 5] = far
    weight = QTensor(weight.data, weight.scale, points, format="int4")
    assert_float32_product(uneven(rows, 256).to(BF16), weight.mT)


@each_kernel
@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(("tiny", "other"), [(2**-130, 2.0**20), (2**-70, 2**-70)])
def test_bf16_keeps_subnormal_operands_and_sums(cpu_target, rows, side, tiny, other):
    a, b = torch.randint(1, 3, (rows, 600)).to(BF16), torch.randint(1, 3, (600, 200)).to(BF16)
    # They come after blocks that had none.
    a[-1], b[:, -1] = 0, 0
    a[-1, 300], b[300, -1] = (tiny, other) if side == "a" else (other, tiny)
    got = gemm(a, b, out_dtype=F32)
    assert got[-1, -1].item() == tiny * other
    assert_float32_product(a, b)


@pytest.mark.parametrize("rows", [7, 16, 17, 48, 49, 80, 192 + 9])
def test_bf16_read_in_place_at_the_ends_of_steps(cpu_target, rows):
    for k, n in (32, 1), (96, 139), (1024, 8), (2048 + 32, 135):
        x, weight = uneven(rows, k + 1).to(BF16)[:, 1:], uneven(n, k + 3).to(BF16)[:, :k]
        assert_float32_product(x, weight.T)


@pytest.mark.parametrize("k", [5, 1024 + 63], ids=["first_k", "last_k"])
@pytest.mark.parametrize("col", [0, 299])
@pytest.mark.parametrize("side", ["x", "weight"])
def test_a_subnormal_stops_bf16_from_being_read_in_place(cpu_target, side, col, k):
    x, weight = (torch.randint(1, 3, (rows, 1024 + 64)).to(BF16) for rows in (70, 300))
    x[-1], weight[col] = 0, 0
    x[-1, k], weight[col, k] = (2**-130, 2**20) if side == "x" else (2**20, 2**-130)
    assert gemm(x, weight.T, out_dtype=F32)[-1, col].item() == 2**-110
    assert_float32_product(x, weight.T)


@each_kernel
@pytest.mark.parametrize("format", ["int8", "mxfp8", "int4"])
def test_a_subnormal_row_beside_quantized_weights(cpu_target, rows, format):
    x, weight = uneven(rows, 256).to(BF16), quantize(uneven(9, 256) * 2**40, format)
    x[1] = 2**-130
    assert_float32_product(x, weight.mT)


@each_kernel
def test_infinity_stays_in_its_row_and_column(cpu_target, rows):
    a, b = torch.ones(rows, 300).to(BF16), torch.ones(300, 40).to(BF16)
    a[1, 47], b[60, 2] = torch.inf, torch.inf
    assert_same_values(gemm(a, b), a.double() @ b.double())


@each_kernel
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("point", [None, 0, 255, 256, -129, 70000], ids=str)
def test_integer_sums_are_exact(cpu_target, rows, transposed, point):
    for k in 4096 + 32, 301:
        a = torch.randint(0, 4, (rows, k)).to(torch.uint8) + (0 if point else 252)
        b = torch.randint(-128, -124, (37, k)).to(torch.int8)
        b = b.T if transposed else b.T.contiguous()
        points = torch.randint(120, 128, (1, 37))
        for weight in b, QTensor(b, None, points):
            x = a if point is None else QTensor(a, None, torch.tensor(point))
            assert torch.equal(gemm(x, weight), (values(x) @ values(weight)).long().int())


@each_kernel
@pytest.mark.parametrize("dtype", BYTES, ids=str)
def test_a_transposed_quantized_a(cpu_target, rows, dtype):
    a = QTensor(elements((288, rows), dtype), 2.0 ** torch.randint(-4, 4, (9, rows))).mT
    assert_float32_product(a, quantize(uneven(35, 288), "nvfp4").mT)


@settings(max_examples=40)
@given(
    st.data(), st.sampled_from([2, 13, 30]), st.sampled_from([64, 160, 291]), st.integers(1, 150)
)
def test_any_operands_at_the_sizes_of_the_fast_paths(cpu_target, data, m, k, n):
    torch.manual_seed(0)
    assert_float32_product(*data.draw(any_pair((m, k), (k, n), "cpu")))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("size", [2.0**-110, 2.0**110])
def test_float32_at_the_ends_of_its_range_beside_4_bit_weights(cpu_target, format, size):
    assert_float32_product(uneven(2, 256) * size, quantize(uneven(9, 256), format).mT)
