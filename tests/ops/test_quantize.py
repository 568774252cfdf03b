"""quantize: oneDNN's and torchao's results, the recipes by hand, and equal bits everywhere."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import MAIN_TARGETS, TARGETS, run_on
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, each_float
from support.recipes import RECIPES, assert_follows_recipe, bytes_of, wild

from onednn_ops import QTensor, quantize
from onednn_ops._backends.reference import recipes
from onednn_ops._core.formats import E2M1, E4M3, E5M2, FORMATS, unpack_nibbles

each_format = pytest.mark.parametrize("format", list(FORMATS))
FLOAT32_MAX = torch.finfo(torch.float32).max
# The finite magnitudes of each float element type, in the order of their codes.
MAGNITUDES = {
    E4M3: torch.arange(127, dtype=torch.uint8).view(E4M3).float(),
    E5M2: torch.arange(124, dtype=torch.uint8).view(E5M2).float(),
    E2M1: torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}


@pytest.fixture(params=[t for t in TARGETS if t.backend == "cpu" or t in MAIN_TARGETS], ids=str)
def kernels(request, monkeypatch):
    """Every target with quantize kernels of its own: a device's SYCL engines share theirs."""
    yield from run_on(request.param, monkeypatch)


def codes_of(q):
    data = q.data.cpu().view(torch.uint8)
    return unpack_nibbles(data, -1, q.shape[-1]) if FORMATS[q.format].packed else data


def neighbours(values):
    return torch.cat([values.nextafter(values * 0), values, values.nextafter(values * 2)])


def in_blocks_beside(values, amax):
    """Blocks of 16 that each begin with amax."""
    values = torch.cat([values, values.new_zeros(-len(values) % 15)]).view(-1, 15)
    return torch.cat([values.new_full((len(values), 1), amax), values], 1)


def test_golden(kernels):
    with np.load(Path(__file__).parents[1] / "golden" / "quantize.npz") as file:
        cases = json.loads(str(file["meta"]))
        assert len(cases) == 20
        for case, meta in cases.items():
            x, elements, scale, agreed = (
                torch.from_numpy(file[f"{case}.{name}"]) for name in ("x", "q", "scale", "agreed")
            )
            x = x.to(kernels.device, getattr(torch, meta["dtypes"]["x"]))
            q = quantize(x, meta["format"].removesuffix("_e4m3"), tensor_scale=False).to("cpu")
            assert torch.equal(q.scale.float()[agreed], scale[agreed]), case
            ones = torch.ones_like(scale).to(q.scale.dtype)
            unscaled = QTensor(q.data, ones, format=q.format).dequantize()
            agreed = agreed.repeat_interleave(meta["block"], -1)
            assert torch.equal(unscaled[agreed], elements[agreed]), case


@pytest.mark.parametrize("format", [name for name in FORMATS if "int" not in name])
def test_every_float_code_and_rounding_boundary(kernels, format):
    magnitudes = MAGNITUDES[FORMATS[format].element]
    below = torch.arange(len(magnitudes) - 1)
    values = torch.cat([magnitudes, neighbours((magnitudes[:-1] + magnitudes[1:]) / 2)])
    codes = torch.cat([torch.arange(len(magnitudes)), below, below + below % 2, below + 1])
    sign = 8 if FORMATS[format].packed else 128
    values, codes = torch.cat([values, -values]), torch.cat([codes, codes + sign])

    x = in_blocks_beside(values, magnitudes[-1]).to(kernels.device)
    q = quantize(x, format, block=(1, 16), tensor_scale=False)
    assert (q.scale.cpu().float() == 1).all()
    assert codes_of(q)[:, 1:].flatten()[: len(codes)].tolist() == codes.tolist()


def test_every_integer_code_and_rounding_boundary(kernels):
    x = in_blocks_beside(neighbours(torch.arange(-253, 254) / 2), 127)
    q = quantize(x.to(kernels.device), "int8", block=(1, 16)).to("cpu")
    assert torch.equal(q.data.float(), x.round())

    for zero_point in range(16):
        low, high = -zero_point, 15 - zero_point
        x = neighbours(torch.arange(2 * low, 2 * high + 1) / 2).clamp(low, high)
        q = quantize(x.to(kernels.device), "int4", block=(1, -1)).to("cpu")
        assert (q.scale.item(), q.zero_point.item()) == (1, zero_point)
        assert torch.equal(codes_of(q).float(), x.round() + zero_point)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "int8", "int4"])
def test_elements_are_divided_by_their_scale(kernels, format):
    """A reciprocal would move these values, which lie at ties and beside them."""
    element = FORMATS[format].element
    steps = MAGNITUDES.get(element, torch.arange(16.0 if format == "int4" else 128.0))
    amax = torch.rand(600, 1).add(1) * torch.randint(-120, 115, (600, 1)).float().exp2()
    amax = torch.rand(600, 1) * 2000 if format == "nvfp4" else amax
    for two_levels in (False, True) if format == "nvfp4" else (False,):
        level = recipes.tensor_scale(amax) if two_levels else 1
        scale = recipes.quantize(amax / level, format).scale.float() * level
        ties = (steps[:-1] + steps[1:]) / 2 * scale
        x = torch.cat([amax, neighbours(ties.T).T.minimum(amax)], 1)
        assert_follows_recipe(x.to(kernels.device), format, (1, -1), tensor_scale=two_levels)


def test_every_mx_scale(kernels):
    for format, emax, mantissa in ("mxfp8", 8, 1.75), ("mxfp8_e5m2", 15, 1.75), ("mxfp4", 2, 1.5):
        powers = torch.arange(-149, 128).double().exp2().float()
        amax = neighbours(torch.cat([powers, powers * mantissa])).clamp(2**-149, FLOAT32_MAX)
        x = -amax[:, None].expand(-1, 32).contiguous().to(kernels.device)
        floor = amax.double().log2().floor() - emax
        ceil = floor + (amax.double() > mantissa * (floor + emax).exp2())
        for rounding, exponent in ("floor", floor), ("ceil", ceil):
            q = assert_follows_recipe(x, format, rounding=rounding)
            assert torch.equal(bytes_of(q.scale).double(), (exponent + 127).clamp(min=0))


def test_every_nvfp4_scale(kernels):
    scales = MAGNITUDES[E4M3][8:]
    below = torch.arange(8, 126)
    ties = (scales[:-1] + scales[1:]) / 2 * 6
    amax = torch.cat(
        [scales * 6, ties * 0.999, ties, ties * 1.001, torch.tensor([0, 1e-45, 0.09, 3e38])]
    )
    codes = [*range(8, 127), *below, *(below + below % 2), *(below + 1), 0x38, 8, 8, 126]
    x = amax[:, None].expand(-1, 16).contiguous().to(kernels.device)
    assert bytes_of(assert_follows_recipe(x, "nvfp4", tensor_scale=False).scale).tolist() == codes


def test_the_further_recipes_by_hand(main_target):
    def run(values, format, **options):
        x = torch.tensor(values, device=main_target.device)
        return quantize(x, format, **options).to("cpu")

    q = run([[254.0, -3.0, 5.0], [0.0, 0.0, 0.0], [1e-44, 0.0, 0.0]], "int8")
    assert q.scale.tolist() == [[2], [1], [2**-126]]
    assert q.data.tolist() == [[127, -2, 2], [0, 0, 0], [0, 0, 0]]
    assert run([-224.0, 1.0], "fp8").scale.item() == 0.5
    assert run([7168.0, 1.0], "fp8_e5m2").data.float().tolist() == [57344, 8]

    q = run([[-1.0, 0.0, 2.0], [15.01, 3.0, 1.0], [-FLOAT32_MAX, FLOAT32_MAX, 0]], "int4")
    assert q.scale.tolist() == [[205 / 1024], [1 + 2**-7], [137 * 2.0**118]]
    assert q.zero_point.tolist() == [[5], [0], [7]]
    assert q.data.tolist() == [[0x50, 0x0F], [0x3F, 0x01], [0xE0, 0x07]]

    matrices = [[[2688 / 2**20, -1344 / 2**20], [torch.inf, 0.0]], [[0.0, 0.0], [0.0, torch.nan]]]
    q = run(matrices, "nvfp4")
    assert q.tensor_scale.tolist() == [[[2**-20]], [[1]]]
    assert bytes_of(q.scale).tolist() == [0x7E, 0x7F, 0x38, 0x7F]
    assert q.data.flatten().tolist() == [0xD7, 0, 0, 0]
    assert not run(matrices, "nvfp4", tensor_scale=False).dequantize()[0, 0].any()


@each_format
def test_nan_inf_and_zero_blocks(kernels, format):
    x = torch.ones(4, 64)
    x[:3, 0], x[3] = torch.tensor([torch.nan, torch.inf, -torch.inf]), 0
    q = quantize(x.to(kernels.device), format, block=(1, 32)).to("cpu")
    assert q.scale.float().isnan().tolist() == [[True, False]] * 3 + [[False, False]]
    assert not codes_of(q)[:3, :32].any()
    values = q.dequantize()
    assert values[:3, :32].isnan().all()
    assert not values[3].any()
    exact = format.startswith("mx")
    torch.testing.assert_close(values[:3, 32:], x[:3, 32:], atol=0 if exact else 2**-7, rtol=0)
    assert (q.scale.float()[3] == (2**-127 if exact else 1)).all()


def test_mx_hard_cases(kernels):
    q = quantize(torch.full((32,), 500.0, device=kernels.device), "mxfp8").to("cpu")
    assert (q.scale.float().item(), set(q.data.float().tolist())) == (1, {448})
    q = quantize(torch.full((32,), 1.999, device=kernels.device), "mxfp8")
    assert bytes_of(q.scale).item() == 119

    assert quantize(torch.ones(4, 16, device=kernels.device), "mxfp8").scale.shape == (4, 1)
    x = torch.full((3, 33), 1024.0, device=kernels.device)
    x[:, 32] = 2**-30
    q = quantize(x, "mxfp8")
    assert q.scale.shape == (3, 2)
    assert torch.equal(q.dequantize(), x)


@each_float
def test_equal_bits_for_every_size_of_value(kernels, dtype):
    for shape in (3, 100, 256), (60, 77):
        x = wild(*shape, dtype=dtype).to(kernels.device)
        for format, options in RECIPES:
            assert_follows_recipe(x, format, **options)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_equal_bits_for_every_16_bit_value(kernels, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32).to(kernels.device)
    for format, options in RECIPES:
        assert_follows_recipe(x, format, (1, 32), **options)


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((2, 5, 512), (1, 128)),
        ((3, 4096), (1, -1)),
        ((3, 9000), (1, -1)),
        ((2, 3, 1500), (1, 601)),
        ((2, 200, 300), (128, 128)),
        ((70, 1030), (32, 1)),
        ((2, 301, 401), (-1, -1)),
        ((2, 140_001), (1, -1)),
        ((600, 515), (280, 255)),
    ],
    ids=str,
)
def test_long_and_tall_blocks(kernels, shape, block):
    x = torch.randn(shape) * torch.rand(*shape[:-1], 1)
    x.view(-1)[-1] = torch.inf
    for format, tensor in ("int4", x.bfloat16()), ("nvfp4", x), ("fp8", x.mT.contiguous().mT):
        assert_follows_recipe(tensor.to(kernels.device), format, block)


@st.composite
def problems(draw):
    sizes = st.sampled_from([1, 2, 3, 16, 17, 32, 48, 65, 128, 0])
    shape = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(sizes), draw(sizes)]
    shape = shape[draw(st.sampled_from([0, 0, 0, -1])) :]
    sides = st.sampled_from([1, 1, 1, -1, 2, 3, 16, 32, 33, 64, 2**40])
    block = draw(st.none() | st.tuples(sides, sides))
    layout = {
        "order": draw(st.just(list(range(len(shape)))) | st.permutations(range(len(shape)))),
        "steps": draw(st.tuples(*[st.sampled_from([1, 1, 1, 1, 2, 0])] * len(shape))),
        "offset": draw(st.sampled_from([0, 0, 1, 8])),
    }
    return shape, block, layout


def laid_out(shape, dtype, device, order, steps, offset):
    strides, size = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = size * steps[dim]
        size *= max(shape[dim] * steps[dim], 1)
    memory = torch.randn(size + offset) * torch.randn(size + offset).exp()
    return memory.to(device, dtype).as_strided(shape, strides, offset)


def test_any_shape_layout_and_block(kernels):
    @given(
        problems(),
        st.sampled_from(FLOATS),
        st.lists(st.sampled_from(RECIPES), min_size=2, max_size=2),
    )
    def check(problem, dtype, chosen):
        shape, block, layout = problem
        x = laid_out(shape, dtype, kernels.device, **layout)
        for format, options in chosen:
            assert_follows_recipe(x, format, block, **options)

    check()


def test_empty_tensors(kernels):
    for shape in (0,), (0, 8), (3, 0), (0, 2, 8), (2, 0, 0):
        for format, _ in RECIPES:
            for block in None, (-1, -1):
                x = torch.ones(shape, device=kernels.device)
                assert assert_follows_recipe(x, format, block).dequantize().shape == shape


@given(st.sampled_from(RECIPES), st.integers(-10, 100), st.integers(1, 70))
def test_each_value_comes_back_within_half_a_step(recipe, exponent, cols):
    format, options = recipe
    x = torch.randn(5, cols) * 2.0 ** (0 if options.get("tensor_scale") is False else exponent)
    q = quantize(x, format, block=(1, 16), **options)
    step = q.scale.float().repeat_interleave(16, 1)[:, :cols]
    step = step if q.tensor_scale is None else step * q.tensor_scale
    if (magnitudes := MAGNITUDES.get(FORMATS[format].element)) is not None:
        if options.get("rounding") != "ceil":
            x = x.clamp(-magnitudes[-1] * step, magnitudes[-1] * step)
        above = torch.searchsorted(magnitudes, x.abs() / step).clamp(1, len(magnitudes) - 1)
        step = step * magnitudes.diff()[above - 1]
    assert ((q.dequantize() - x).abs() <= step / 2 + 2**-21 * x.abs()).all()


@pytest.fixture(scope="module")
def mx():
    return pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_equal_bits_with_torchao(mx, main_target, format):
    for dtype in torch.float32, torch.bfloat16:
        # The recipes differ for Inf, and at the least scale.
        x = (torch.randn(200, 128) * torch.randint(-100, 120, (200, 1)).float().exp2()).to(dtype)
        scale, data = mx.to_mx(x, FORMATS[format].element, 32, mx.ScaleCalculationMode.FLOOR)
        q = quantize(x.to(main_target.device), format)
        assert torch.equal(bytes_of(q.scale), bytes_of(scale))
        assert torch.equal(bytes_of(q.data), bytes_of(data))


def test_float64_is_rounded_to_float32_first():
    x = torch.randn(4, 64, dtype=torch.float64)
    assert torch.equal(quantize(x, "int8").dequantize(), quantize(x.float(), "int8").dequantize())


def test_no_gradient_and_no_autocast(main_target):
    x = torch.randn(4, 64, device=main_target.device, requires_grad=True)
    with torch.autocast(main_target.device, torch.bfloat16):
        q = quantize(x, "fp8")
    assert not q.scale.requires_grad
    assert torch.equal(q.scale, quantize(x.detach(), "fp8").scale)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8", "int4"])
def test_opcheck(main_target, format):
    x = torch.randn(2, 3, 37, device=main_target.device, requires_grad=True)
    torch.library.opcheck(torch.ops.onednn_ops.quantize, (x, format), {"block": [2, 16]})


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_size(backend):
    def function(x):
        qs = [quantize(x.mT, format).mT for format in ("mxfp8", "mxfp4", "nvfp4", "int4")]
        return qs, [q.dequantize() for q in qs]

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for index, shape in enumerate([(71, 5), (133, 9)]):
        x = torch.randn(shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            qs, values = compiled(x)
        for q, got, want in zip(qs, values, function(x)[1], strict=True):
            assert torch.equal(got, want)
            assert torch.equal(q.dequantize(), want)


@pytest.mark.parametrize(("format", "block"), [("mxfp8", None), ("nvfp4", None), ("fp8", (-1, -1))])
def test_a_captured_graph_follows_new_values(gpu_target, format, block):
    gpu = torch.get_device_module(gpu_target.device)
    x = torch.randn(512, 1024, device=gpu_target.device)
    graph = gpu.CUDAGraph() if gpu_target.device == "cuda" else gpu.XPUGraph()
    quantize(x, format, block=block).dequantize()
    with gpu.graph(graph):
        captured = quantize(x, format, block=block).dequantize()
    for deviation in 100, 0.01:
        x.normal_(0, deviation)
        graph.replay()
        assert torch.equal(captured, quantize(x, format, block=block).dequantize())


@pytest.mark.parametrize(("format", "block"), [("mxfp8", None), ("int8", (1, 48))])
def test_more_than_2_to_the_31_elements(gpu_target, format, block):
    x = torch.ones(2**20 + 8, 2048, dtype=torch.bfloat16, device=gpu_target.device)
    x[-4:].normal_()
    whole, last = (quantize(part, format, block=block) for part in (x, x[-8:]))
    for got, want in (whole.data, last.data), (whole.scale, last.scale):
        assert torch.equal(bytes_of(got[-8:]), bytes_of(want))
        assert (got[:-4].view(torch.uint8) == want[0].view(torch.uint8)).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "fp6"}, ValueError, "format must be one of mxfp8, .*int4, uint8; got 'fp6'"),
        ({"format": torch.int8}, TypeError, "format must be one of"),
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(4, dtype=torch.int32)}, TypeError, "x must be torch.float32"),
        ({"x": torch.ones(())}, ValueError, "x must have one or more dimensions"),
        ({"x": torch.ones(2, 2).to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"block": 32}, TypeError, r"block must be two integers, \(rows, columns\)"),
        ({"block": (1, 32.0)}, TypeError, "block must be two integers"),
        ({"block": (1, 0)}, ValueError, "above 0, or -1"),
        ({"block": (-2, 1)}, ValueError, "above 0, or -1"),
        ({"rounding": "nearest"}, ValueError, "rounding must be 'floor' or 'ceil'"),
        ({"rounding": None}, TypeError, "rounding must be"),
        ({"format": "int8", "rounding": "ceil"}, ValueError, "e8m0 scale, which int8 lacks"),
        ({"tensor_scale": torch.ones(())}, TypeError, "tensor_scale must be True or False"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"x": torch.ones(2, 32), "format": "mxfp8", **arguments})
