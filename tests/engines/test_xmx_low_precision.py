"""The XMX engines in low precision: each variant, the rule for what they take, the self-test."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_rounded, ends, loop

from onednn_ops import Gate, QTensor, gemm, grouped_gemm, moe, quantize
from onednn_ops._backends import sycl
from onednn_ops._backends.sycl import tuning, xmx
from onednn_ops._backends.targets import Target
from onednn_ops._core.formats import E4M3, E5M2, E8M0, FORMATS

BF16, F16 = torch.bfloat16, torch.float16
each_half = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
# The tile shape, and whether the weight is dense along k.
each_kernel = pytest.mark.parametrize(
    ("shape", "along_k"), [("decode", True), ("large", True), ("large", False)]
)


@pytest.fixture
def ran(xmx_engine, monkeypatch, capsys):
    """Forces an engine. Gives the shapes of the products so far, or "portable"."""
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")

    def shapes():
        lines = capsys.readouterr().err.splitlines()
        names = {name for line in lines for name in line.split(",")[3].split("+") if ":" in name}
        return {name.removeprefix(f"{xmx_engine}:").split(":")[0] for name in names}

    with Target("sycl", "cpu", xmx_engine).forced(), warnings.catch_warnings():
        warnings.simplefilter("error", xmx.SelfTestWarning)
        yield shapes


def on_reference(function, *arguments, **keywords):
    with Target("reference", "cpu", "auto").forced():
        return function(*arguments, **keywords)


def weight_in(format, groups, k, n, along_k):
    if along_k:
        return on_reference(quantize, torch.randn(groups, n, k), format).mT
    return on_reference(quantize, torch.randn(groups, k, n), format)


def integers(*shape, dtype=torch.uint8):
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


def in_order(matrix, along_k):
    return matrix.mT.contiguous().mT if along_k else matrix.contiguous()


def values(operand):
    return operand.dequantize(torch.float64) if isinstance(operand, QTensor) else operand.double()


def assert_product(got, x, weight, offsets, dtype=BF16):
    """Each weight may be rounded once to `dtype`."""
    x, weight = values(x), values(weight)
    magnitude, rounding = loop(x.abs(), weight.abs(), offsets), torch.finfo(dtype).eps / 2
    assert_rounded(got, loop(x, weight, offsets), magnitude, x.shape[1], rounding)


@each_half
@each_kernel
def test_every_format(ran, shape, along_k, dtype):
    x, offsets = torch.randn(300, 288).to(dtype), ends([1, 0, 260, 30])
    for format in FORMATS:
        weight = weight_in(format, 4, 288, 272, along_k)
        with tuning.forced(shape):
            got = grouped_gemm(x, weight, offsets, out_dtype=torch.float32)
        assert_product(got, x, weight, offsets, dtype)
    assert ran() == {shape}


def every_code(kind):
    """Each code in each place of a unit, in matrices so small that few columns hold a NaN."""
    codes = (torch.arange(256)[:, None] + torch.arange(32)).to(torch.uint8).view(8, 32, 32)
    scale, points = torch.full((8, 32, 2), 1.25), codes[..., 5:7].flip(1)
    if kind == "e2m1":
        return QTensor(codes, codes[..., :2], format="mxfp4")
    if kind == "uint4":
        return QTensor(codes[..., :16], scale, points % 16, format="int4", block=(1, 16))
    return QTensor(codes.view(kind), scale, None if kind.is_floating_point else points.view(kind))


@each_half
@each_kernel
@pytest.mark.parametrize("kind", [E4M3, E5M2, torch.int8, torch.uint8, "e2m1", "uint4"], ids=str)
def test_every_code_is_rounded_once(ran, kind, shape, along_k, dtype):
    weight = every_code(kind).mT if along_k else every_code(kind)
    x = torch.eye(weight.shape[1], dtype=dtype)
    with tuning.forced(shape):
        got = gemm(x, weight, out_dtype=torch.float32)
    want = x.double() @ weight.dequantize(dtype).double()
    torch.testing.assert_close(got.double(), want, rtol=0, atol=0, equal_nan=True)
    assert ran() == {shape}


@each_kernel
def test_nan_reaches_only_its_own_column(ran, shape, along_k):
    for k, n in [(0, 0), (1, 17), (18, 30), (63, 47)]:
        codes = torch.zeros(64, 48, dtype=torch.uint8)
        codes[k, n] = 0x7F + 0x80 * (k % 2)
        with tuning.forced(shape):
            got = gemm(torch.ones(2, 64, dtype=BF16), in_order(codes, along_k).view(E4M3))
        assert torch.equal(got.isnan(), (torch.arange(48) == n).expand(2, -1))
    assert ran() == {shape}


@each_kernel
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8"])
def test_both_operands_quantized(ran, format, shape, along_k):
    x, offsets = on_reference(quantize, torch.randn(40, 288), format), ends([9, 28])
    weight = weight_in("mxfp4", 2, 288, 48, along_k)
    with tuning.forced(shape):
        got = grouped_gemm(x, weight, offsets, out_dtype=torch.float32)
    assert_product(got, x, weight, offsets, torch.float32)
    assert ran() == {shape}


@each_kernel
@settings(max_examples=25)
@given(data=st.data())
def test_integer_sums_are_exact(ran, shape, along_k, data):
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 9, 40, 259]), min_size=1, max_size=3))
    k, n = data.draw(st.sampled_from([32, 96, 128, 1056])), data.draw(st.sampled_from([16, 272]))
    rows, offsets = sum(sizes) + 3, ends(sizes)

    def operand(matrix, *point_shapes):
        matrix = matrix.view(data.draw(st.sampled_from([torch.uint8, torch.int8])))
        point_shape = data.draw(st.sampled_from([None, (), *point_shapes]))
        if point_shape is None:
            return matrix
        dtype = data.draw(st.sampled_from([torch.uint8, torch.int8, torch.int32, torch.int64]))
        return QTensor(matrix, None, torch.randint(-300, 300, point_shape).to(dtype))

    x = operand(integers(rows, k), (rows, 1))
    weight = operand(in_order(integers(len(sizes), k, n), along_k), (1, n), (len(sizes), 1, n))
    with tuning.forced(shape):
        got = grouped_gemm(x, weight, offsets, out_dtype=torch.int32)
    assert torch.equal(got.double(), loop(values(x), values(weight), offsets))
    assert ran() == {shape}


@each_kernel
@pytest.mark.parametrize("dtype", [BF16, torch.int8], ids=["bf16", "int8"])
@pytest.mark.parametrize(
    "out", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", torch.int8, E4M3], ids=str
)
def test_narrow_results_equal_the_references(ran, out, dtype, shape, along_k):
    a, b, bias = (torch.randint(-5, 6, size) for size in [(2, 41, 64), (2, 64, 112), (112,)])
    operands = a.to(dtype), in_order(b.to(dtype), along_k), bias.float()
    narrow = (
        {"out_format": out, "tensor_scale": False} if isinstance(out, str) else {"out_dtype": out}
    )
    if not isinstance(out, str):
        narrow["out_scale"] = torch.tensor(0.75)
    with tuning.forced(shape):
        got = gemm(*operands, activation="abs", **narrow)
    assert ran() == {shape}
    assert torch.equal(
        values(got), values(on_reference(gemm, *operands, activation="abs", **narrow))
    )


@pytest.mark.parametrize("shape", ["decode", "large"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_gated_layer_and_its_input_gradient(ran, interleaved, shape):
    """Small integers keep every step exact."""
    up, down = (
        QTensor(torch.randint(-1, 2, size).to(torch.int8), torch.ones(*size[:2], size[2] // 32))
        for size in [(3, 192, 64), (3, 64, 96)]
    )
    x = (torch.rand(45, 64) < 0.05).to(BF16).requires_grad_()
    ids, bias = torch.randint(3, (45, 1)), torch.randint(-1, 2, (3, 192)).to(BF16)
    grad = (torch.rand(45, 64) < 0.03).to(BF16)

    def layer():
        gate = Gate(interleaved=interleaved)
        out = moe(x, ids, torch.ones(45, 1), up, down, up_bias=bias, activation="relu", gate=gate)
        return out, *torch.autograd.grad(out, x, grad)

    with tuning.forced(shape):
        got = layer()
    assert ran() == {shape, "large"}
    assert all(map(torch.equal, got, on_reference(layer)))


def floats(rows, k, dtype=BF16):
    return torch.randn(rows, k).to(dtype)


def blocks(k, n, block, *, along_k=True, dtype=torch.int8):
    counts = [-(-size // step) for size, step in zip((k, n), block, strict=True)]
    data = in_order(torch.randint(-8, 8, (k, n)).to(dtype), along_k)
    return QTensor(data, torch.rand(counts) + 0.5, block=block)


def nibbles_across_their_blocks():
    scale, points = torch.rand(2, 40).to(BF16), integers(2, 40) % 16
    return QTensor(integers(64, 20), scale, points, format="int4", block=(32, 1))


def nibbles_at_an_odd_address():
    return QTensor(integers(40, 33)[:, 1:], integers(40, 2).clamp(120, 130), format="mxfp4").mT


# a, b, and what takes them when there are few rows.
RULE = {
    "any_width_along_k": (lambda: (floats(3, 64), blocks(64, 37, (32, 1))), "decode"),
    "blocks_of_16": (lambda: (floats(3, 64), blocks(64, 37, (16, 3))), "decode"),
    "blocks_of_128x128": (lambda: (floats(3, 288), blocks(288, 160, (128, 128))), "decode"),
    "dense_n": (lambda: (floats(3, 64), blocks(64, 96, (2, 48), along_k=False)), "large"),
    "dense_n_blocks_along_k": (
        lambda: (floats(3, 64), blocks(64, 40, (32, 1), along_k=False)),
        "decode",
    ),
    "dense_k_blocks_along_n": (lambda: (floats(3, 64), blocks(64, 64, (1, 32))), "large"),
    "packed_across_its_blocks": (lambda: (floats(3, 64), nibbles_across_their_blocks()), "decode"),
    "odd_address": (lambda: (floats(3, 64), nibbles_at_an_odd_address()), "decode"),
    "transposed_fp8_a": (lambda: (floats(64, 3, E4M3).T, floats(48, 64).T), "decode"),
    "integer_a": (lambda: (integers(3, 64), floats(48, 64, F16).T), "decode"),
    "k_of_48": (lambda: (floats(3, 48), blocks(48, 32, (16, 1))), "portable"),
    "blocks_of_8": (lambda: (floats(3, 64), blocks(64, 32, (8, 1))), "portable"),
    "blocks_of_48": (lambda: (floats(3, 96), blocks(96, 32, (48, 1))), "portable"),
    "float32_a": (lambda: (floats(3, 64, torch.float32), blocks(64, 32, (32, 1))), "portable"),
    "transposed_bf16_a": (lambda: (floats(64, 4).T, blocks(64, 32, (32, 1))), "portable"),
    "bf16_at_2_bytes": (lambda: (floats(3, 66)[:, 1:65], blocks(64, 32, (32, 1))), "portable"),
    "fp8_zero_point": (
        lambda: (floats(3, 64), QTensor(floats(64, 32, E4M3), None, torch.tensor(1))),
        "portable",
    ),
    "inexact_in_16_bits": (
        lambda: (blocks(64, 3, (32, 1)).mT, blocks(64, 32, (32, 1))),
        "portable",
    ),
    "integers_of_odd_width": (lambda: (integers(3, 64), integers(64, 40)), "portable"),
    "zero_points_along_k": (
        lambda: (integers(3, 64), QTensor(integers(64, 32), None, integers(2, 32))),
        "portable",
    ),
}


@pytest.mark.parametrize("case", RULE)
def test_what_is_rare_goes_to_the_portable_engine(ran, case):
    make, taker = RULE[case]
    a, b = make()
    got = gemm(a, b, out_dtype=torch.float32)
    assert_product(got, a, values(b)[None], ends([a.shape[0]]))
    assert ran() == {taker}


@pytest.fixture
def solved(ran, monkeypatch):
    """A fresh engine's self-test results, each of which passes through `spoil`."""

    class Solved(list):
        spoil = staticmethod(lambda sample, out: None)

    results, solve = Solved(), xmx.Engine._solve

    def watched(engine, sample, shape, trusted, stream):
        out = solve(engine, sample, shape, trusted, stream)
        if trusted:
            results.spoil(sample, out)
            results.append(out)
        return out

    monkeypatch.setattr(xmx.Engine, "_solve", watched)
    sycl._xmx_engine.cache_clear()
    yield results
    sycl._xmx_engine.cache_clear()


@each_kernel
@pytest.mark.parametrize("dtype", [BF16, F16, torch.int8], ids=["bf16", "f16", "int8"])
def test_each_sample_runs_the_variant_under_test(solved, dtype, shape, along_k, monkeypatch):
    kernels = sycl.library_for(torch.device("cpu"))
    names, run = [], type(kernels).run
    monkeypatch.setattr(type(kernels), "run", lambda *a: names.append(run(*a)) or names[-1])
    state = torch.get_rng_state()
    with tuning.forced(shape):
        gemm(torch.ones(2, 32, dtype=dtype), in_order(torch.ones(32, 16).to(torch.int8), along_k))
    assert len(solved) >= 4
    assert sum(name.startswith("xe") and name.endswith(shape) for name in names) == len(solved) + 1
    assert all(out.float().isfinite().all() and out.unique().numel() > 50 for out in solved)
    assert torch.equal(torch.get_rng_state(), state)


def scale_type(sample):
    return getattr(getattr(sample.b, "scale", None), "dtype", None)


FAULTS = {
    "e8m0_scales": (BF16, lambda sample: scale_type(sample) == E8M0),
    "nvfp4": (F16, lambda sample: scale_type(sample) == E4M3),
    "zero_points": (torch.int8, lambda sample: isinstance(sample.a, QTensor)),
    "default_gate": (BF16, lambda sample: sample.gate[0] == "halves"),
    "out_format": (BF16, lambda sample: sample.out_format),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_warns_once_and_never_serves(ran, solved, fault):
    dtype, is_hit = FAULTS[fault]
    solved.spoil = lambda sample, out: is_hit(sample) and out[3, 5].add_(64)
    a, b = torch.ones(2, 32, dtype=dtype), torch.ones(16, 32, dtype=torch.int8).T
    with pytest.warns(xmx.SelfTestWarning, match="gave a wrong result") as caught:
        first = gemm(a, b)
    assert len(caught) == 1
    assert (first == 32).all()
    assert (gemm(a, b) == 32).all()
    assert ran() == {"portable"}
