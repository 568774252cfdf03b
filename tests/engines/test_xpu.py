"""Tensors on "xpu" devices: fake ones, and those of the stand-in with a virtual B580."""

import argparse
import warnings
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import assert_matches_loop, each_layout, ends, operands, with_gradients
from torch._subclasses.fake_tensor import FakeTensorMode
from virtual_card import device as card

from onednn_ops import Gate, grouped_gemm, grouped_mm, linear, moe, nn, quantize
from onednn_ops._backends import choice, sycl, targets
from onednn_ops._backends.sycl import runtime, tuning
from onednn_ops._backends.sycl.intel import SlowCardWarning
from onednn_ops._backends.targets import Target
from onednn_ops._build.architectures import ARCHITECTURES
from onednn_ops._cli import bench, build, check, hardware, info, options
from onednn_ops._cli.bench import dense, layers, measure, tune
from onednn_ops._runtime import cache, library

BF16 = torch.bfloat16
# The values of sycl::ext::oneapi::experimental::architecture.
A770, METEOR_LAKE, B580, UNKNOWN = 0x30DC00800, 0x311C00400, 0x500400400, 0x9900000000000000
ENGINES = {
    A770: "xe_hpg",
    0x30E000500: "xe_hpg",
    0x312800400: "xe_hpg",  # Arrow Lake-H
    0x30F000700: "xe",
    0x30F400700: "portable",
    METEOR_LAKE: "portable",
    B580: "xe",
    0x501000400: "xe",
    0x780000400: "xe",
    0x781000400: "xe",  # Nova Lake S, U and P
    0x781400400: "xe",
    0x8C2800000: "xe",
    0x8C2C00000: "xe",  # Crescent Island
}


def forget_devices():
    for function in runtime.chosen_release, sycl.library_for, sycl.engines, choice._automatic:
        function.cache_clear()
    library.load.cache_clear()
    cache.clear()


@pytest.fixture
def xpu(monkeypatch, capsys):
    """`ran()` gives the backend and engines of each call so far. `cards` are the properties."""
    cards = [SimpleNamespace(**vars(card.properties())) for _ in range(torch.xpu.device_count())]

    def properties(device=None):
        index = device if isinstance(device, int) else torch.device(device or "xpu").index
        return cards[index or 0]

    def ran():
        lines = [line.split(",") for line in capsys.readouterr().err.splitlines()]
        return [" ".join(fields[2:4]) for fields in lines if fields[0] == "onednn_ops"]

    monkeypatch.setattr(torch.xpu, "get_device_properties", properties)
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    forget_devices()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="onednn_ops")
        yield SimpleNamespace(cards=cards, ran=ran)
    forget_devices()


def small_groups(device="xpu", dtype=BF16):
    return operands([3, 4], 32, 32, dtype, device)


@pytest.mark.parametrize("device", ["xpu:0", "xpu:1"])
def test_a_layer_trains_on_xmx_and_agrees_with_the_cpu(xpu, device):
    def step(layer, x):
        layer.zero_grad()
        layer(x).float().square().sum().backward()
        return [parameter.grad.to("cpu", copy=True) for parameter in layer.experts.parameters()]

    layer, x = nn.MoE(64, 32, 4, 2).to(BF16), torch.randn(24, 64, dtype=BF16)
    want = step(layer, x)
    xpu.ran()
    got = step(layer.to(device), x.to(device))
    forward = ["sycl xe:medium", "sycl xe:medium"]  # the router, and the experts
    assert xpu.ran() == [*forward, "sycl xe:medium+xe:large", "vendor torch"]
    for mine, exact in zip(got, want, strict=True):
        torch.testing.assert_close(mine, exact, rtol=2**-6, atol=2**-7 * exact.abs().max().item())


def test_autocast_and_quantized_weights(xpu):
    x, weight = torch.randn(5, 64, device="xpu"), torch.randn(48, 64, device="xpu")
    packed = quantize(weight, "int4")
    with torch.autocast("xpu", BF16):
        got = linear(x, packed)
    assert xpu.ran() == ["sycl portable", "sycl xe:decode"]
    want = x.to(BF16).float() @ packed.dequantize(BF16).float().T
    torch.testing.assert_close(got, want.to(BF16))


def test_each_call_takes_its_own_devices_current_queue_and_never_waits(xpu, monkeypatch):
    problems = {index: small_groups(f"xpu:{index}") for index in (0, 1)}
    for problem in problems.values():
        grouped_gemm(*problem)
    called, call = [], library.Library.call

    def watched(kernels, name, *arguments):
        called.append((name, arguments[-1]._obj.stream))
        call(kernels, name, *arguments)

    monkeypatch.setattr(library.Library, "call", watched)
    queues = [torch.xpu.current_stream(index).sycl_queue for index in (1, 0)]
    assert [grouped_gemm(*problems[index]).device.index for index in (1, 0)] == [1, 0]
    with torch.xpu.stream(other := torch.xpu.Stream()):
        grouped_gemm(*problems[0])
    assert called == [("onednn_ops_run", queue) for queue in (*queues, other.sycl_queue)]


def test_a_graph_follows_new_routing_and_tests_nothing(xpu):
    x, weight, offsets = small_groups()
    sycl._xmx_engine.cache_clear()
    for engine in "portable", "xe":  # the eager calls of the first turn run the self-test
        with torch.xpu.graph(graph := torch.xpu.XPUGraph()):
            captured = grouped_gemm(x, weight, offsets)
        assert xpu.ran()[-1] == f"sycl {engine}:decode"
        for sizes in [7, 0], [1, 2]:
            offsets.copy_(ends(sizes))
            graph.replay()
            torch.testing.assert_close(captured, grouped_gemm(x, weight, offsets))


def test_the_compile_backend_rewrites_for_xpu(xpu, monkeypatch):
    def layer(x, weight):
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight))

    # Inductor would need Triton.
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, __: graph)
    x, weight = torch.randn(2, 32, 32, device="xpu").to(BF16)
    got = torch.compile(layer, backend="onednn_ops", fullgraph=True)(x, weight)
    assert xpu.ran() == ["sycl xe:medium"]
    torch.testing.assert_close(got, layer(x.float(), weight.float()).to(BF16))


def test_dense_products_go_to_torch_until_tuning_shows_ours_ahead(xpu):
    def backend(rows, dtype=BF16):
        linear(torch.ones(rows, 32, device="xpu").to(dtype), torch.ones(32, 32).to("xpu", dtype))
        return xpu.ran()[-1].split()[0]

    assert backend(1) == "vendor"
    path = tuning.store(torch.device("xpu", 0), "xe", {}, {BF16: {16: "onednn_ops", 512: "torch"}})
    assert path.name == "intel-r-arc-tm-b580-graphics.xe.json"
    assert [backend(rows) for rows in (1, 16, 17, 999)] == ["sycl", "sycl", "vendor", "vendor"]
    assert backend(1, torch.float16) == "vendor"


@pytest.mark.parametrize("architecture", ENGINES, ids=hex)
def test_the_engine_follows_the_architecture(xpu, architecture):
    xpu.cards[1].architecture = architecture
    assert sycl.choose_engine(torch.device("xpu", 1), "auto") == ENGINES[architecture]
    assert sycl.choose_engine(torch.device("xpu", 0), "auto") == "xe"


def test_a_card_is_never_handed_another_architectures_engine(xpu):
    with pytest.raises(RuntimeError, match=r"xe_hpg cannot run on xpu:0; choose from xe, portable"):
        sycl.choose_engine(torch.device("xpu", 0), "xe_hpg")


def with_only(monkeypatch, folder, *engines):
    for engine in engines:
        built = library.path_of(runtime.name_of(engine))
        (folder / built.name).symlink_to(built)
    for built in library.FOLDER.glob("*_cpu_*"):
        (folder / built.name).symlink_to(built)
    monkeypatch.setattr(library, "FOLDER", folder)
    forget_devices()


@pytest.fixture(params=["unknown_card", "no_xmx_library", "old_driver", "no_library", "new_torch"])
def hindrance(request, xpu, monkeypatch, tmp_path):
    """Something that keeps the first card from XMX: its warning, and what computes instead."""
    if request.param == "unknown_card":
        xpu.cards[0].architecture = UNKNOWN
        return "0x9900000000000000, is unknown.* upgrade torch and onednn_ops", "sycl portable"
    if request.param == "no_xmx_library":
        with_only(monkeypatch, tmp_path, "portable")
        return "-xe.so has not been built: run `python -m onednn_ops build`", "sycl portable"
    if request.param == "old_driver":
        xpu.cards[0].driver_version = "1.6.34666+3"
        monkeypatch.setattr(runtime, "name_of", None)  # no library may load
        return r"driver 1\.6\.34666\+3 .* 25\.35\.35096 or later: upgrade", "reference torch"
    if request.param == "no_library":
        with_only(monkeypatch, tmp_path)
        return "no SYCL library has been built: run `python -m onednn_ops build`", "reference torch"
    monkeypatch.setattr(torch.version, "xpu", "20270000")
    return r"runs on oneAPI 2027\.0, but .* fit oneAPI .*: upgrade onednn_ops", "reference torch"


def test_a_hindrance_gets_one_warning_with_the_fix(xpu, hindrance):
    message, instead = hindrance
    with pytest.warns(UserWarning, match=message) as caught:
        assert_matches_loop(*small_groups())
    assert_matches_loop(*small_groups(dtype=torch.float32))
    assert len(caught) == 1
    assert {name.split(":")[0] for name in xpu.ran()} == {instead}
    for depth in 32, 33:
        ones = torch.ones(2, depth, device="xpu")
        assert (linear(ones, ones) == depth).all()
    assert xpu.ran() == ["vendor torch"] * 2


@pytest.fixture
def native_grouped_mm(xpu):
    """As torch 2.16 has one. It is the CPU's, and leaves NaN in the rows past the last group."""
    calls = []

    def kernel(a, b, offs=None, bias=None, out_dtype=None):
        assert (a.data_ptr() % 16, b.data_ptr() % 16, bias) == (0, 0, None)
        assert offs.tolist() == sorted(offs.clamp(0, len(a)).tolist())
        calls.append(a.shape)
        out = torch._grouped_mm(a.cpu(), b.cpu(), offs.cpu())
        out[offs[-1].item() :] = torch.nan
        return out.to(a.device)

    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_grouped_mm", kernel, "XPU")
        yield calls


def test_without_xmx_torchs_grouped_mm_stands_in(xpu, hindrance, native_grouped_mm):
    with pytest.warns(UserWarning, match=hindrance[0]):
        assert_matches_loop(*operands([3, 0, 4], 32, 40, BF16, "xpu", tail=2))
    assert xpu.ran()[0] == "vendor torch"
    assert native_grouped_mm


@each_layout
def test_torchs_grouped_mm_keeps_our_contracts(xpu, native_grouped_mm, transposed):
    xpu.cards[0].architecture = METEOR_LAKE
    x, weight, _ = operands([0] * 3, 32, 40, BF16, "xpu", tail=9, transposed=transposed)
    odd_start = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    for rows, offsets in product((x, odd_start), ([5, 3, 7], [-1, 2**32 + 2, 4])):
        offsets = torch.tensor(offsets, device="xpu")
        with Target("reference", "xpu").forced():
            want = grouped_gemm(rows, weight, offsets)
        torch.testing.assert_close(grouped_gemm(rows, weight, offsets), want)
    assert len(native_grouped_mm) == 4


@pytest.mark.parametrize("gate", [Gate(), Gate(interleaved=True, linear_offset=1.0), None], ids=str)
def test_moe_through_torchs_grouped_mm(xpu, native_grouped_mm, gate):
    xpu.cards[0].architecture = METEOR_LAKE
    ids = torch.randint(-1, 3, (20, 2), device="xpu")
    shapes = (20, 32), (20, 2), (3, 48 if gate else 24, 32), (3, 32, 24)
    inputs = [torch.randn(shape, device="xpu").to(BF16) / 2 for shape in shapes]

    def layer(x, weights, up, down):
        return moe(x, ids, weights, up, down, gate=gate)

    got = with_gradients(layer, inputs, inputs[0])
    assert len(native_grouped_mm) == 4  # the weights' gradients are not native there
    want = with_gradients(layer, [t.double() for t in inputs], inputs[0].double())
    for mine, exact in zip(got, want, strict=True):
        bound = 2**-6 * exact.abs().max().item()
        torch.testing.assert_close(mine.double(), exact, rtol=0, atol=bound)


def test_what_torchs_grouped_mm_does_not_get(xpu, native_grouped_mm):
    x, weight, offsets = small_groups()
    grouped_gemm(x, weight, offsets)  # XMX has it
    xpu.cards[0].architecture = METEOR_LAKE
    forget_devices()
    grouped_gemm(x, weight, offsets, weight[:, 0])  # these two would round twice
    grouped_gemm(x, weight, offsets, activation="silu")
    grouped_gemm(*operands([3, 4], 33, 32, BF16, "xpu"))
    grouped_gemm(x[:1].expand(7, -1), weight, offsets)
    with Target("auto", "xpu", "portable").forced():
        grouped_gemm(x, weight, offsets)
    assert not native_grouped_mm
    assert xpu.ran() == ["sycl xe:decode", *["sycl portable:decode"] * 5]


@pytest.fixture
def checked(xpu, monkeypatch, capsys):
    """Runs one line of `check` on the cards alone, and gives its status and report."""
    monkeypatch.setattr(check, "CHECKS", {"inner_product": check.CHECKS["inner_product"]})
    monkeypatch.setattr(targets, "_cpu_targets", list)
    return lambda: (check.main(argparse.Namespace()), capsys.readouterr().out)


def test_check_covers_every_device_and_engine(checked):
    status, report = checked()
    assert status == 0, report
    for name in "sycl-xpu-xe", "sycl-xpu-portable", "sycl-xpu:1-xe", "sycl-xpu:1-portable":
        assert f"{name}: Intel(R) Arc(TM) B580 Graphics, architecture 0x500400400, 160 " in report
    assert report.endswith("12 passed, 0 failed\n")


def test_check_fails_when_nothing_ran_on_a_card(xpu, checked):
    xpu.cards[1].driver_version = "1.3.27642"
    status, report = checked()
    assert "not run: Intel(R) Arc(TM) B580 Graphics has driver 1.3.27642" in report
    assert (status, report.splitlines()[-1]) == (1, "6 passed, 1 failed")


def test_check_fails_when_torch_cannot_see_the_card(checked, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 0)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    monkeypatch.setattr(targets, "_RENDER_NODES", tmp_path)
    assert checked()[0] == 0
    (tmp_path / "renderD128/device").mkdir(parents=True)
    (tmp_path / "renderD128/device/vendor").write_text("0x8086\n")
    status, report = checked()
    assert status == 1
    assert "torch cannot see this machine's Intel GPU" in report


def test_only_engines_that_were_built_are_offered(checked, monkeypatch, tmp_path, capsys):
    with_only(monkeypatch, tmp_path, "portable")
    report = checked()[1]
    assert "cannot use XMX" in report
    assert "-xe:" not in report
    forget_devices()
    with pytest.warns(SlowCardWarning):
        info.main(argparse.Namespace())
    assert "sycl-xpu-portable        ready" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="xe cannot run on xpu:0; choose from portable"):
        sycl.choose_engine(torch.device("xpu", 0), "xe")


@pytest.fixture
def _tiny_layers(monkeypatch):
    monkeypatch.setitem(layers.LAYERS, "granite", layers.Layer(32, 32, 2, 1))
    monkeypatch.setattr(layers, "ROTATED_BYTES", 1)
    monkeypatch.setattr(bench, "measure_limits", lambda *_: measure.Limits(1e9, 1e9))


@pytest.mark.usefixtures("_tiny_layers")
def test_tune_times_graphs_and_dense_products(xpu, monkeypatch):
    monkeypatch.setattr(tune, "MEAN_ROWS", (1,))
    monkeypatch.setattr(tune, "DENSE_ROWS", (1,))
    monkeypatch.setattr(dense, "_FEATURES", 32)
    with mock.patch.object(torch.xpu, "XPUGraph", wraps=torch.xpu.XPUGraph) as graphs:
        assert tune.main(hardware.default_device(), BF16, ["granite"]) == 0
    assert graphs.called
    stored = tuning._load(torch.device("xpu", 0), "xe")
    assert [len(stored.shapes), len(stored.dense[str(BF16)])] == [1, 1]


def test_a_commands_device_option(xpu):
    with torch.xpu.device(0):
        hardware.make_current(options.parse_device("xpu:1"))
        assert torch.empty(0, device="xpu").device.index == 1
    with pytest.raises(argparse.ArgumentTypeError, match="finds no device xpu:2"):
        options.parse_device("xpu:2")


def test_build_makes_native_code_for_the_cards_that_are_present(xpu, monkeypatch, capsys):
    xpu.cards[1].architecture = A770
    monkeypatch.setattr(build.toolchain, "has_recent_ocloc", lambda: True)
    assert build._cards(None) == [ARCHITECTURES[12, 55], ARCHITECTURES[20, 1]]
    monkeypatch.setattr(build.toolchain, "has_recent_ocloc", lambda: False)
    assert build._cards(None) == []
    assert "install the package intel-ocloc" in capsys.readouterr().out


@pytest.mark.parametrize(
    "operator", ["_dense", "_grouped", "_grouped_backward", "_moe", "_moe_backward"]
)
def test_xpu_tensors_dispatch_to_a_kernel(operator):
    assert torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"onednn_ops::{operator}", "XPU")


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_fake_xpu_tensors_follow_autocast(autocast):
    with FakeTensorMode():
        x, weight = torch.empty(8, 4, device="xpu:1"), torch.empty(2, 4, 3, device="xpu:1")
        offsets = torch.empty(2, dtype=torch.int32, device="xpu:1")
        # torch.autocast turns itself off where no card is present.
        before = torch.get_autocast_dtype("xpu")
        torch.set_autocast_enabled("xpu", autocast is not None)
        torch.set_autocast_dtype("xpu", autocast or before)
        try:
            outs = grouped_gemm(x, weight, offsets), grouped_mm(x, weight, offs=offsets)
        finally:
            torch.set_autocast_enabled("xpu", False)
            torch.set_autocast_dtype("xpu", before)
    for out in outs:
        assert (str(out.device), out.shape, out.dtype) == ("xpu:1", (8, 3), autocast or x.dtype)
