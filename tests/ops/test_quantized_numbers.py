"""The numbers of low-precision products, on every backend: types, codes, rounding and scaling."""

from itertools import product

import pytest
import torch
from support import FLOATS, assert_equals_golden, ends, golden, loop
from support.quantized import (
    BYTES,
    E4M3,
    E5M2,
    OUT_FORMATS,
    assert_product,
    assert_same_qtensor,
    elements,
    on_a_grid,
    uneven,
    values,
)

from onednn_ops import Eltwise, QTensor, gemm, grouped_gemm, inner_product, linear, quantize

F32, BF16, F16 = FLOATS
S8, U8, S32 = torch.int8, torch.uint8, torch.int32
NAN, INF = torch.nan, torch.inf
each_size = pytest.mark.parametrize("rows", [3, 70], ids=["few_rows", "many_rows"])


def assert_equal(got, want):
    torch.testing.assert_close(got.cpu().double(), want.double(), rtol=0, atol=0, equal_nan=True)


def assert_golden(got, want):
    assert got.dtype == want.dtype
    (assert_equals_golden if want.dtype in FLOATS else assert_equal)(got, want)


def low_precision_cases(name):
    def is_low(arrays):
        scaled = any(key.endswith(("_scale", "_zp")) for key in arrays)
        return scaled or any(t.dtype not in FLOATS for key, t in arrays.items() if key != "offsets")

    return [case for case in golden(name) if is_low(case.values[1])]


def operand(data, scale=None, zero_point=None):
    return data if scale is None and zero_point is None else QTensor(data, scale, zero_point)


@pytest.mark.parametrize(("meta", "arrays"), low_precision_cases("gemm"))
def test_gemm_equals_onednn(target, meta, arrays):
    given = {name: tensor.to(target.device) for name, tensor in arrays.items()}.get
    got = gemm(
        *(operand(given(n), given(f"{n}_scale"), given(f"{n}_zp")) for n in ("src", "wei")),
        given("bias"),
        residual=given("dst_in"),
        residual_scale=1.0 if meta["sum_scale"] is None else meta["sum_scale"],
        activation=meta["alg"] and Eltwise(meta["alg"], meta["alpha"], meta["beta"]),
        out_dtype=arrays["dst"].dtype,
        out_scale=given("dst_scale"),
        out_zero_point=given("dst_zp"),
    )
    assert_golden(got, arrays["dst"])


@pytest.mark.parametrize(("meta", "arrays"), low_precision_cases("grouped"))
def test_grouped_gemm_equals_onednn(target, meta, arrays):
    given = {name: tensor.to(target.device) for name, tensor in arrays.items()}.get
    x, weight = (
        QTensor(given(n), given(f"{n}_scale").unsqueeze(1)) if f"{n}_scale" in arrays else given(n)
        for n in ("src", "wei")
    )
    assert_golden(grouped_gemm(x, weight, given("offsets"), given("bias")), arrays["dst"])


@pytest.mark.parametrize(
    ("x_type", "out_dtype"), [(S8, None), (U8, F32), (S8, BF16), (U8, S8), (S8, U8)], ids=str
)
def test_integer_inner_product(target, x_type, out_dtype):
    x, weight, bias = (
        elements((9, 5, 3, 4), x_type),
        elements((21, 5, 3, 4), S8),
        elements((21,), S8),
    )
    want = x.flatten(1).double() @ weight.flatten(1).double().T + bias
    narrow = out_dtype in (S8, U8)
    if narrow:
        info = torch.iinfo(out_dtype)
        want = (want / 256 + 7).round().clamp(info.min, info.max)
    options = {"out_scale": 256, "out_zero_point": 7} if narrow else {}
    for orders in product([torch.contiguous_format, torch.channels_last], repeat=2):
        pair = (
            t.to(target.device, memory_format=o) for t, o in zip((x, weight), orders, strict=True)
        )
        got = inner_product(*pair, bias.to(target.device), out_dtype=out_dtype, **options)
        assert got.dtype == (out_dtype or S32)
        assert_equal(got, want.to(got.dtype))


TYPE_TABLE = {
    "2": ([F16], [F16], [S8, U8], [F16, F32]),
    "4": ([S8, U8], FLOATS, FLOATS, FLOATS),
    "5": ([S8, U8], [S8, U8], [F32, S32, S8, U8], [F32, S32, S8, U8]),
    "6": ([E4M3, E5M2], [E4M3, E5M2], [*FLOATS, E4M3, E5M2], [F32, E4M3, E5M2]),
    "7_8": (FLOATS, [S8, U8], FLOATS, [*FLOATS, *BYTES, S32]),
}


@pytest.mark.parametrize("row", TYPE_TABLE)
def test_every_combination_in_the_type_table(main_target, row):
    # Every type holds these values, and sums of up to 8.
    a, b, bias = (torch.randint(0, n, shape) for n, shape in [(2, (5, 6)), (2, (6, 7)), (3, (7,))])
    for *types, out_dtype, bias_type in product(*TYPE_TABLE[row]):
        typed = zip((a, b, bias), (*types, bias_type), strict=True)
        got = gemm(*(t.to(main_target.device, dtype) for t, dtype in typed), out_dtype=out_dtype)
        assert got.dtype == out_dtype
        assert_equal(got, a @ b + bias)


E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CODES = torch.arange(256).to(U8)


def one_in_each_row(codes, packed=False, others=0):
    """[256,128], with each code in a column of its own, so that NaN reaches no other."""
    matrix = torch.full((256, 128), others, dtype=U8)
    matrix[torch.arange(256), (torch.arange(256) * 5 + torch.arange(256) // 16) % 128] = codes
    return matrix[:, ::2] | matrix[:, 1::2] << 4 if packed else matrix


def every_code(kind):
    """An operand, and the sum of each of its rows."""
    if kind in BYTES:
        return one_in_each_row(CODES).view(kind), CODES.view(kind).double()
    nibbles, ones = CODES % 16, one_in_each_row(2, packed=True)
    if kind == "e2m1":
        scale = torch.full((256, 4), 127, dtype=U8)
        weight = QTensor(one_in_each_row(nibbles, packed=True), scale, format="mxfp4")
        return weight, E2M1_VALUES[nibbles.long()]
    if kind == "int4":
        scale, zero_point = torch.ones(256, 4, dtype=BF16), torch.full((256, 4), 11, dtype=U8)
        weight = QTensor(one_in_each_row(nibbles, True, 11), scale, zero_point, format="int4")
        return weight, nibbles.double() - 11
    if kind == "e4m3_scale":
        return QTensor(ones, CODES[:, None].repeat(1, 8), format="nvfp4"), CODES.view(E4M3).double()
    powers = torch.where(CODES == 255, NAN, 2 ** (CODES.double() - 127))
    return QTensor(ones, CODES[:, None].repeat(1, 4), format="mxfp4"), powers


@each_size
@pytest.mark.parametrize("dtype", [U8, S8], ids=str)
def test_every_nibble_less_every_zero_point(target, dtype, rows):
    nibbles, zero_point = torch.arange(128).to(U8) % 16, CODES.view(dtype)[:, None].repeat(1, 4)
    data = (nibbles[::2] | nibbles[1::2] << 4).repeat(256, 1)
    weight = QTensor(data, torch.ones(256, 4, dtype=BF16), zero_point, format="int4")
    want = nibbles.double()[:, None] - zero_point[:, 0].double()
    for first in range(0, 16, rows):
        x = torch.eye(128, dtype=BF16, device=target.device)[first : first + rows]
        got = linear(x, weight.to(target.device), out_dtype=F32)
        assert_equal(got, want[first : first + rows])


@each_size
@pytest.mark.parametrize("kind", [*BYTES, "e2m1", "int4", "e4m3_scale", "e8m0_scale"], ids=str)
def test_every_code_through_a_product(target, kind, rows):
    weight, sums = every_code(kind)
    weight, signs = weight.to(target.device), 1 - 2 * (torch.arange(rows)[:, None] % 2)
    # float16 cannot hold a weight with any e8m0 scale, and XMX may flush 2^-127.
    first = int(kind == "e8m0_scale" and target.engine.startswith("xe"))
    for dtype in [F32, BF16] if kind == "e8m0_scale" else [*FLOATS, S8, E4M3]:
        x = signs.repeat(1, 128).to(target.device, dtype)
        assert_equal(linear(x, weight, out_dtype=F32)[:, first:], (signs * sums)[:, first:])
        assert_equal(linear(weight, x, out_dtype=F32).T[:, first:], (signs * sums)[:, first:])


def boundaries(dtype):
    """Each tie between two neighbours with the float32 values around it, and what they become."""
    codes = CODES[CODES.view(dtype).double().isfinite() & ((CODES != 128) | (dtype in (S8, U8)))]
    levels, order = codes.view(dtype).float().sort()
    low, high = levels[:-1], levels[1:]
    ties, even = (low + high) / 2, torch.where(codes[order][:-1] % 2 == 0, low, high)
    beyond = torch.tensor([1e5, 3e38, INF])
    pairs = [
        (levels, levels),
        (ties, even),
        (ties.nextafter(low), low),
        (ties.nextafter(high), high),
        (torch.cat([levels[-1:] * 1.07 + 1, beyond]), levels[-1].expand(4)),
        (torch.cat([levels[:1] * 1.07 - 1, -beyond]), levels[0].expand(4)),
        (torch.tensor([NAN]), torch.tensor([NAN if dtype.is_floating_point else 0.0])),
    ]
    return map(torch.cat, zip(*pairs, strict=True))


@each_size
@pytest.mark.parametrize("out_dtype", BYTES, ids=str)
def test_narrow_results_round_to_even_and_saturate(target, out_dtype, rows):
    given, want = (torch.nn.functional.pad(t, (0, -len(t) % 8)) for t in boundaries(out_dtype))
    x, weight = (torch.zeros(n, 32, dtype=F16, device=target.device) for n in (rows, len(given)))
    got = linear(x, weight, given.to(target.device), out_dtype=out_dtype)
    assert_equal(got, want.expand(rows, -1))


def test_int32_results_round_and_saturate(target):
    pairs = {0.5: 0, 1.5: 2, -2.5: -2, 2.0**31 - 128: 2**31 - 128, 2.0**31: 2**31 - 1}
    pairs |= {-(2.0**31): -(2**31), -INF: -(2**31), NAN: 0}
    zeros = torch.zeros(8, 32, dtype=S8, device=target.device)
    got = linear(zeros, zeros, torch.tensor(list(pairs), device=target.device))
    assert got.tolist() == [list(pairs.values())] * 8


def test_the_scale_divides_and_the_zero_point_is_added_before_rounding(target):
    sums = torch.arange(-100, 100, device=target.device).to(S8)[:, None]
    one = sums.new_ones(1, 1)
    for scale in 2.0, 6.0, 14.0, -0.7:
        want = (sums.cpu().float() / torch.full((200, 1), scale) + 3).round().clamp(0, 255)
        as_tensors = (torch.tensor(number, device=target.device) for number in (scale, 3))
        for out_scale, zero_point in (scale, 3), as_tensors:
            got = gemm(sums, one, out_dtype=U8, out_scale=out_scale, out_zero_point=zero_point)
            assert_equal(got, want)


@each_size
def test_integer_sums_are_exact(target, rows):
    def full(shape, value):
        return torch.full(shape, value, dtype=U8 if value > 127 else S8, device=target.device)

    for left, right, depth in (127, 127, 64), (-128, 127, 64), (255, -128, 4099), (255, 255, 4099):
        for b in full((depth, 32), right), full((32, depth), right).T:
            got = gemm(full((rows, depth), left), b)
            assert (got.dtype, got.unique().tolist()) == (S32, [left * right * depth])
    a, b = elements((rows, 2048), U8), elements((2048, 48), S8)
    a_zero, b_zero = torch.tensor(-300), torch.randint(-300, -100, (48,), dtype=S32)
    want = (a.long() - a_zero) @ (b.long() - b_zero)
    assert want.min() > 2**24
    got = gemm(
        *(QTensor(t, None, zero).to(target.device) for t, zero in [(a, a_zero), (b, b_zero)])
    )
    assert got.dtype == S32
    assert_equal(got, want)


@each_size
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("out_format", OUT_FORMATS)
def test_out_format_is_quantize_of_the_float32_result(target, out_format, dtype, rows):
    def assert_fused(function, *inputs, **options):
        wide = function(*inputs, out_dtype=F32, **options)
        for levels in [{}, {"tensor_scale": False}] if out_format == "nvfp4" else [{}]:
            got = function(*inputs, out_format=out_format, **levels, **options)
            assert_same_qtensor(got, quantize(wide, out_format, **levels))

    for cols in 160, 75:
        x, weight, bias = (
            on_a_grid(*shape, device=target.device)
            for shape in [(rows + 3, 64), (3, cols, 64), (3, cols)]
        )
        x, weight, offsets = x.to(dtype), weight.to(dtype), ends([1, 0, rows], target.device)
        bias[0, 3], bias[0, 40], bias[0, 64:] = NAN, INF, -INF  # relu makes zeros of the last
        assert_fused(grouped_gemm, x, weight.mT, offsets, bias, activation="relu")
        assert_fused(grouped_gemm, x, quantize(weight, "mxfp4").mT, offsets)
        assert_fused(linear, x, weight[0], bias[1], residual=x[:, :1], activation="gelu")
        assert_fused(gemm, quantize(x, "mxfp8"), quantize(weight, "mxfp8").mT)
    assert_fused(gemm, weight, x[0])
    assert_fused(gemm, x[0], weight[0].T)
    assert_fused(linear, x[:, :0], weight[0, :, :0])
    assert_fused(linear, x[:0], weight[0])


@each_size
def test_rows_and_groups_that_are_not_used_reach_nothing(target, rows):
    x, weight = uneven(rows + 7, 96, device=target.device), uneven(3, 40, 96, device=target.device)
    x[rows + 2 :], weight[1] = NAN, NAN
    weight, offsets = quantize(weight, "fp8").mT, ends([2, 0, rows], target.device)
    for operand in x.bfloat16(), quantize(x, "int8"), quantize(x, "mxfp8"):
        out = assert_product(
            target,
            lambda x, weight: grouped_gemm(x, weight, offsets),
            lambda x, weight: loop(x, weight.nan_to_num(), offsets),
            [operand, weight],
        )
        assert not out[rows + 2 :].any()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "int4", "int8"])
def test_a_block_with_a_nan_scale_spoils_only_its_column(target, format):
    weight = uneven(32, 128, device=target.device)
    weight[5, 70] = INF
    weight = quantize(weight, format)
    got = linear(torch.ones(4, 128, dtype=BF16, device=target.device), weight)
    assert torch.equal(got.isnan(), values(weight).isnan().any(1).expand(4, -1))
    assert got.isnan().sum() == 4


@pytest.mark.parametrize("size", [1e-6, 1e-3, 1, 1e4])
def test_nvfp4_results_of_any_size_keep_their_values(size):
    x, weight = torch.randn(16, 64) * size, torch.randn(32, 64) / 8
    got, want = linear(x, weight, out_format="nvfp4").dequantize(), x @ weight.T
    assert (got - want).norm() < 0.12 * want.norm()  # e2m1 itself costs a tenth
