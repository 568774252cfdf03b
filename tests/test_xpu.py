"""The XPU path, with a queue on the CPU device in place of torch's, and with fake tensors."""

import argparse
import ctypes
from types import SimpleNamespace

import pytest
import torch
from support import operands
from torch._subclasses.fake_tensor import FakeTensorMode

from onednn_ops import grouped_gemm, grouped_mm
from onednn_ops._backends import choice, library, runtime, sycl, xmx
from onednn_ops._backends.problems import Product
from onednn_ops._build import BuildError, architectures
from onednn_ops._build import sycl as sycl_build
from onednn_ops._build.tree import Tree
from onednn_ops._cli import build

# The values of sycl::ext::oneapi::experimental::architecture.
A770, METEOR_LAKE, B580 = 0x30DC00800, 0x311C00400, 0x500400400
CARDS = {
    A770: "xe_hpg",
    0x30E000500: "xe_hpg",
    0x312800400: "xe_hpg",
    0x30F000700: "xe",
    0x30F400700: "portable",
    METEOR_LAKE: "portable",
    B580: "xe",
    0x501000400: "xe",
    0x780000400: "xe",
    0x9900000000000000: "portable",
}


@pytest.fixture(autouse=True)
def _forget_devices():
    caches = runtime.chosen_version, sycl.library_for, sycl.engines, choice._automatic
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def cards(sycl_cpu, monkeypatch):
    """The architectures of xpu:0, xpu:1 and so on, and the devices whose stream was asked for."""
    machine = SimpleNamespace(architectures=[], asked=[])

    def current_queue(index):
        machine.asked.append(torch.device("xpu", index))
        return sycl.cpu_queue()

    def properties(device):
        return SimpleNamespace(architecture=machine.architectures[device.index], name="A card")

    monkeypatch.setattr(torch._C, "_xpu_getCurrentRawStream", current_queue, raising=False)
    monkeypatch.setattr(torch.xpu, "get_device_properties", properties)
    monkeypatch.setattr(xmx, "_is_capturing", lambda device: False)
    samples = xmx._samples
    monkeypatch.setattr(xmx, "_samples", lambda variant, _: samples(variant, torch.device("cpu")))
    yield machine
    sycl._xmx_engine.cache_clear()


def submit(device, dtype=torch.bfloat16):
    x, weight, offsets = operands([3, 4], 32, 32, dtype, "cpu")
    out = torch.full_like(x, torch.nan)
    problem, null = Product(out, x, weight, offsets), torch.empty(0)
    ran = sycl.runner([problem], lambda tensor: (0, tensor.data_ptr()), device, "auto")([null])
    library.Library.call(
        sycl.library_for(device), "onednn_ops_wait", ctypes.c_void_p(sycl.cpu_queue())
    )
    torch.testing.assert_close(out, grouped_gemm(x, weight, offsets))
    return ran


def test_each_call_takes_its_own_devices_current_queue_and_never_waits(cards, monkeypatch):
    cards.architectures = [METEOR_LAKE] * 2
    devices = [torch.device("xpu", index) for index in (1, 0, 1)]
    kernels, called = sycl.library_for(devices[0]), []
    call = kernels.call
    monkeypatch.setattr(kernels, "call", lambda *args: (called.append(args[0]), call(*args)))
    assert [submit(device) for device in devices] == ["portable:decode"] * 3
    assert cards.asked == devices
    assert called == ["onednn_ops_run"] * 3


def test_the_engine_follows_the_architecture(cards):
    cards.architectures = list(CARDS)
    chosen = [sycl.choose_engine(torch.device("xpu", i), "auto") for i in range(len(CARDS))]
    assert chosen == list(CARDS.values())


def test_a_card_is_never_handed_another_architectures_engine(cards):
    cards.architectures = [A770]
    with pytest.raises(RuntimeError, match=r"xe cannot run on xpu:0; choose from xe_hpg, portable"):
        sycl.choose_engine(torch.device("xpu", 0), "xe")


@pytest.mark.parametrize("architecture", [A770, B580], ids=["xe_hpg", "xe"])
def test_real_xmx_code_that_a_device_cannot_build_falls_back(cards, architecture):
    cards.architectures = [architecture]
    with pytest.warns(xmx.SelfTestWarning, match="failed to build"):
        assert submit(torch.device("xpu", 0)) == "portable:decode"


@pytest.fixture
def built(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    for version in "2025.1", "2025.3", "2026.1":
        library.path_of(f"sycl-{version}-portable").touch()


@pytest.mark.parametrize(
    ("torch_xpu", "version"),
    [
        ("20250101", "2025.1"),
        ("20250201", "2025.1"),
        ("20250302", "2025.3"),
        ("20260100", "2026.1"),
    ],
)
def test_the_library_follows_torchs_runtime(built, torch_xpu, version, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", torch_xpu)
    assert runtime.name_of("xe") == f"sycl-{version}-xe"


def test_a_mismatch_names_both_versions_and_the_fix(built, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", "20260000")
    message = r"runs on oneAPI 2026\.0, but .* oneAPI 2025\.3.*python -m onednn_ops build"
    with pytest.raises(RuntimeError, match=message):
        sycl.library_for(torch.device("xpu", 0))
    with pytest.warns(UserWarning, match=message):
        assert choice._automatic(torch.device("xpu", 0)) == "reference"


def fake_icpx(folder, version):
    path = folder / "icpx"
    path.write_text(f"#!/bin/sh\necho 'Intel(R) oneAPI DPC++/C++ Compiler {version}'\n")
    path.chmod(0o755)
    return path


def test_build_needs_torchs_own_compiler_and_ocloc(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "xpu", "20260000")
    arguments = argparse.Namespace(cards=["bmg-g21"])
    with pytest.raises(BuildError, match=r"icpx is not on PATH: install .* oneAPI 2026\.0"):
        build.main(arguments)
    fake_icpx(tmp_path, "2025.3.2")
    with pytest.raises(BuildError, match=r"is oneAPI 2025\.3's, but torch .* oneAPI 2026\.0"):
        build.main(arguments)
    monkeypatch.setattr(torch.version, "xpu", "20250302")
    with pytest.raises(BuildError, match="ocloc is not on PATH"):
        build.main(arguments)


def test_each_card_gets_native_code_for_its_own_engines_alone(tmp_path):
    cards = [architectures.identify(A770), architectures.identify(B580)]
    tree = Tree(tmp_path, tmp_path, tmp_path)
    steps = sycl_build.for_gpus(tree, fake_icpx(tmp_path, "2026.0.0"), cards)
    assert {step.output.stem: step.action[-1].split()[1] for step in steps} == {
        "libonednn_ops_sycl-2026.0-portable": "acm-g10,bmg-g21",
        "libonednn_ops_sycl-2026.0-xe": "bmg-g21",
        "libonednn_ops_sycl-2026.0-xe_hpg": "acm-g10",
    }
    assert all("-fsycl-targets=spir64_gen,spir64" in step.action for step in steps)


@pytest.mark.parametrize(
    "operator", ["_product", "_eltwise_backward", "_group_sums", "_moe", "_moe_backward"]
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
