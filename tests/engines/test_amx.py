"""The kernels for AMX, on the processor's own unit and on its portable twin."""

import ctypes

import pytest
import torch
from conftest import TARGETS, run_on
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_loop, each_layout, operands
from support.cpu_kernels import assert_float32_product, assert_same_values
from support.moe import GATES, assert_right, ids_for, random_layer
from support.quantized import each_scheme, quantized, uneven, values

from onednn_ops import QTensor, gemm, quantize
from onednn_ops._backends import cpu
from onednn_ops._runtime import library

BF16, F32 = torch.bfloat16, torch.float32
TWIN = "avx512_on_avx2"
pytestmark = pytest.mark.usefixtures("unit")


@pytest.fixture(params=[t for t in TARGETS if t.engine in ("avx512", TWIN)], ids=str)
def unit_target(request, monkeypatch):
    if request.param.engine != TWIN and not cpu.uses_amx():
        pytest.skip("this processor has no AMX")
    yield from run_on(request.param, monkeypatch)


@pytest.fixture
def unit(unit_target):
    if unit_target.engine != TWIN:
        yield
        return
    kernels = library.load(f"cpu_{TWIN}").functions
    claims = ctypes.c_int64.in_dll(kernels, "onednn_ops_emulated_amx")
    claims.value = 1
    yield
    ran, claims.value = claims.value > 1, 0
    assert ran


def laid_out(matrix, transposed):
    return matrix.mT.contiguous().mT if transposed else matrix


def assert_stays_on_the_unit(a, b):
    """Vectors of floats would give the bits that they give for float32 operands."""
    assert_float32_product(a, b)
    wide = b.dequantize() if isinstance(b, QTensor) else b.float()
    differs = gemm(a, b, out_dtype=F32) != gemm(a.float(), wide)
    assert differs[:, :16].any()
    assert differs[:, -16:].any()


@each_layout
@pytest.mark.parametrize("rows", [8, 16, 17, 33, 192 + 9])
def test_the_ends_of_registers_steps_and_blocks(rows, transposed):
    for k, n in (16, 1), (32, 17), (49, 33), (96, 139), (512 + 7, 16), (1024 + 32, 135):
        a, b = uneven(rows, k + 1).to(BF16)[:, 1:], laid_out(uneven(k, n).to(BF16), transposed)
        assert_float32_product(a, b)
        assert_float32_product(laid_out(a, True), b)


@each_scheme
def test_every_format_comes_through_whole(scheme):
    for rows, k, n in (12, 32, 1), (33, 1024 + 128, 139):
        assert_float32_product(uneven(rows, k).to(BF16), quantized(uneven(n, k), scheme).mT)
    # A row of the identity gives back each weight, so a lost term cannot hide in a sum.
    weight = quantized(uneven(40, 256), scheme).mT
    got = gemm(torch.eye(256, dtype=BF16), weight, out_dtype=F32)
    torch.testing.assert_close(got.double(), values(weight), rtol=2**-23, atol=0)
    assert_stays_on_the_unit(torch.randn(30, 256).to(BF16), weight)


@pytest.mark.parametrize("kind", [BF16, torch.float16, F32], ids=str)
def test_an_int4_scale_of_any_type(kind):
    weight = quantize(uneven(40, 128), "int4")
    scales = torch.rand(weight.scale.shape).to(kind)
    weight = QTensor(weight.data, scales, weight.zero_point, format="int4")
    assert_stays_on_the_unit(torch.randn(30, 128).to(BF16), weight.mT)


@each_layout
@pytest.mark.parametrize("side", ["a", "b"])
def test_tiny_values_are_exact_and_stay_on_the_unit(side, transposed):
    # The last block of k has none, and must keep the subnormal sum.
    a, b = torch.randn(40, 1088).to(BF16), torch.randn(1088, 150).to(BF16)
    a[-1], b[:, -1] = 0, 0
    for k, tiny in (3, 2**-133), (600, 3 * 2**-130):
        a[-1, k], b[k, -1] = (tiny, 0.5) if side == "a" else (0.5, tiny)
    (a[0] if side == "a" else b[:, 0])[3] = 2**-100
    b = laid_out(b, transposed)
    assert gemm(a, b, out_dtype=F32)[-1, -1].item() == 2**-134 + 3 * 2**-131
    assert_stays_on_the_unit(a, b)


@each_layout
@pytest.mark.parametrize("tiny_side", [0, 1])
@pytest.mark.parametrize("other_side", [0, 1])
@pytest.mark.parametrize("other", [2.0**-70, 2.0**19, 2.0**60, torch.inf, torch.nan])
def test_a_tiny_value_beside_any_other(tiny_side, other_side, other, transposed):
    pair = [torch.zeros(20, 64, dtype=BF16), torch.zeros(40, 64, dtype=BF16)]
    pair[0][0, 9] = pair[1][0, 9] = 1
    pair[tiny_side][1, 9], pair[other_side][2, 9] = 2**-70, other
    a, b = pair[0], laid_out(pair[1].T.contiguous(), transposed)
    assert_same_values(gemm(a, b, out_dtype=F32), a.double() @ b.double())


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_infinity_times_a_weight_of_several_terms(format):
    weight = quantize(torch.rand(40, 128) + 1, format, block=(1, 32))
    scales = torch.ones_like(weight.scale)  # all terms but the first are zero
    weight = QTensor(weight.data, scales, weight.zero_point, format=format).mT
    a = torch.ones(20, 128, dtype=BF16)
    a[3, 70] = torch.inf
    assert_same_values(gemm(a, weight, out_dtype=F32)[3], (a.double() @ values(weight))[3])


@each_layout
def test_groups_and_their_gradients(transposed):
    x, weight, offsets = operands([70, 0, 7, 8, 33], 64, 96, BF16, "cpu", tail=3)
    x[-3:] = torch.nan
    assert_matches_loop(x, laid_out(weight, transposed), offsets, weight[:, 0])


@pytest.mark.parametrize("gate", GATES)
def test_an_moe_layer(gate):
    assert_right(random_layer(ids_for([50, 0, 20], 2), 3, 64, 96, BF16, gate=GATES[gate]))


@settings(max_examples=25)
@given(st.integers(8, 70), st.integers(16, 600), st.integers(1, 150), st.booleans(), st.booleans())
def test_any_shape_and_layout(m, k, n, a_transposed, b_transposed):
    torch.manual_seed(0)
    a, b = uneven(m, k).to(BF16), uneven(k, n).to(BF16)
    assert_float32_product(laid_out(a, a_transposed), laid_out(b, b_transposed))
