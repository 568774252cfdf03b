"""Bad arguments and bad installations get a message that names the cause."""

import subprocess
import sys

import pytest
import torch
from support import operands
from torch._subclasses.fake_tensor import FakeTensorMode

from onednn_ops import grouped_gemm, grouped_mm
from onednn_ops._backends import choice
from onednn_ops._runtime import abi, library


def ones(*shape, **options):
    return torch.ones(shape, **options)


def offsets(count=2, dtype=torch.int32):
    return torch.ones(count, dtype=dtype)


BAD_GROUPED_GEMM = [
    (lambda: {"x": ones(2, 4, 4)}, ValueError, r"x must have shape \[T, K\]; got \[2, 4, 4\]"),
    (lambda: {"weight": ones(4, 3)}, ValueError, "weight must have shape"),
    (lambda: {"weight": ones(2, 5, 3)}, ValueError, r"weight must have shape \[G, K=4, N\]"),
    (lambda: {"offsets": offsets(3)}, ValueError, r"offsets must have shape \[G=2\]"),
    (lambda: {"bias": ones(3)}, ValueError, r"bias must have shape \[G=2, N=3\]"),
    (lambda: {"weight": ones(2, 4, 3, device="meta")}, ValueError, "weight is on meta, but x"),
    (lambda: {"offsets": offsets().to("meta")}, ValueError, "offsets is on meta"),
    (lambda: {"activation": "swiglu"}, ValueError, "activation must be one of"),
    (lambda: {"activation": torch.relu}, TypeError, "activation must be an Eltwise"),
    (lambda: {"x": ones(8, 4, dtype=torch.complex64)}, TypeError, "x must be torch.float32 or"),
    (lambda: {"weight": ones(2, 4, 3).half()}, TypeError, "weight must have x's type"),
    (lambda: {"offsets": offsets(dtype=torch.float32)}, TypeError, "offsets must be torch.int32"),
    (lambda: {"offsets": [3, 8]}, TypeError, "offsets must be a tensor; got list"),
    (lambda: {"weight": None}, TypeError, "weight must be a tensor"),
    (lambda: {"bias": ones(2, 3).double()}, TypeError, "bias must be torch.float32 or"),
    (lambda: {"out_dtype": torch.bool}, TypeError, "out_dtype must be torch.float32 or"),
    (lambda: {"out_dtype": "float32"}, TypeError, "out_dtype must be a torch.dtype"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_GROUPED_GEMM)
@pytest.mark.parametrize("mode", [torch.no_grad, FakeTensorMode], ids=["real", "fake"])
def test_bad_grouped_gemm(change, error, message, mode):
    with mode():
        arguments = {"x": ones(8, 4), "weight": ones(2, 4, 3), "offsets": offsets(), **change()}
        with pytest.raises(error, match=message):
            grouped_gemm(**arguments)


def test_sparse_is_refused():
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        grouped_gemm(ones(8, 4).to_sparse(), ones(2, 4, 3), offsets())


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((4,), (4, 3), {}, "mat_a must be 2-D or 3-D"),
        ((8, 4), (2, 5, 3), {"offs": offsets()}, "mat_b must have shape .*K=4"),
        ((3, 8, 4), (2, 4, 3), {}, "mat_b must have shape .G=3"),
        ((8, 4), (2, 4, 3), {}, "offs is needed"),
        ((2, 8, 4), (2, 4, 3), {"offs": offsets()}, "offs must be None"),
        ((3, 8, 4), (4, 3), {"offs": offsets()}, "offs must have shape .G=3"),
        ((8, 4), (4, 3), {"offs": offsets(), "bias": ones(2, 3)}, "bias needs a 2-D mat_a"),
        ((8, 4), (4, 3), {"offs": offsets() * 5}, r"within the 4 .*offs\[0\] is 5"),
        ((2, 8, 4), (4, 3), {"offs": offsets() * 4}, r"within the 3 .*offs\[0\] is 4"),
    ],
)
def test_bad_grouped_mm(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        grouped_mm(ones(*a), ones(*b), **options)


@pytest.mark.parametrize("bad", [[5, 3], [-1, 8], [3, 12], [3, 2**32 + 4]], ids=str)
def test_bad_offsets_raise_where_they_are_checked(main_target, bad, monkeypatch):
    x, weight, good = operands([3, 5], 4, 3, torch.float32, main_target.device)
    if main_target.device != "cpu":
        monkeypatch.setenv("ONEDNN_OPS_CHECK", "1")
    with pytest.raises(ValueError, match=r"offsets\[[01]\] is"):
        grouped_gemm(x, weight, torch.tensor(bad, device=x.device))
    assert not main_target.ran
    assert grouped_gemm(x, weight, good).isfinite().all()


@pytest.mark.parametrize("variable", ["ONEDNN_OPS_BACKEND", "ONEDNN_OPS_ENGINE"])
def test_unknown_choice(variable, monkeypatch):
    monkeypatch.setenv(variable, "gpu")
    with pytest.raises(ValueError, match=f"{variable} must be one of auto, .*'gpu'"):
        grouped_gemm(ones(8, 4), ones(2, 4, 3), offsets())


@pytest.mark.parametrize("engine", ["xe", "xe_hpg", "hopper", "portable"])
def test_the_cpu_has_no_gpu_engine(engine, monkeypatch):
    monkeypatch.setenv("ONEDNN_OPS_ENGINE", engine)
    with pytest.raises(RuntimeError, match=f"ENGINE={engine} cannot run on this CPU; choose from"):
        grouped_gemm(ones(8, 4), ones(2, 4, 3), offsets())


def test_a_sycl_device_has_no_cpu_engine(sycl_cpu, monkeypatch):
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "sycl")
    monkeypatch.setenv("ONEDNN_OPS_ENGINE", "baseline")
    with pytest.raises(
        RuntimeError, match="ENGINE=baseline cannot run on cpu; choose from portable"
    ):
        grouped_gemm(ones(8, 4), ones(2, 4, 3), offsets())


@pytest.mark.filterwarnings("ignore:.*no kernels for mps")
def test_a_device_without_kernels_has_no_engine():
    with pytest.raises(RuntimeError, match="ENGINE=xe cannot run on mps, which has no kernels"):
        choice.backend_for(torch.device("mps"), False, choice.Settings("auto", "xe", False))


def test_a_forced_backend_never_falls_back(monkeypatch):
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "cpu")
    with pytest.raises(RuntimeError, match="has no float64"):
        grouped_gemm(ones(8, 4).double(), ones(2, 4, 3).double(), offsets())


def test_other_devices_get_the_reference_and_one_warning():
    choice._automatic.cache_clear()
    with pytest.warns(UserWarning, match="no kernels for mps") as caught:
        chosen = [choice._automatic(torch.device("mps")) for _ in range(2)]
    assert chosen == ["reference"] * 2
    assert len(caught) == 1


def test_missing_library(tmp_path):
    with pytest.raises(RuntimeError, match=r"has not been built: run `pip install -e \.`"):
        library.Library(tmp_path / "missing.so")


def test_damaged_library(tmp_path):
    (tmp_path / "damaged.so").write_bytes(b"\x7fELF")
    with pytest.raises(RuntimeError, match=r"cannot be loaded .*pip install"):
        library.Library(tmp_path / "damaged.so")


def test_library_of_another_release(monkeypatch):
    monkeypatch.setattr(abi, "VERSION", abi.VERSION + 1)
    with pytest.raises(RuntimeError, match=r"interface version \d+, but .* needs .*pip install"):
        library.Library(library.path_of("cpu_baseline"))


def test_unsupported_system(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(RuntimeError, match=r"need Linux, not win32.*WSL2"):
        library.Library(library.path_of("cpu_baseline"))


def test_verbose_prints_a_line_for_each_call():
    program = (
        "import torch, onednn_ops;"
        "w = torch.ones(1, 4, 3, requires_grad=True);"
        "onednn_ops.grouped_gemm(torch.ones(2, 4), w, torch.tensor([2])).sum().backward()"
    )
    variables = ["ONEDNN_OPS_VERBOSE=1", "ONEDNN_OPS_ENGINE=baseline"]
    result = subprocess.run(
        ["env", *variables, sys.executable, "-c", program],
        capture_output=True,
        text=True,
        check=True,
    )
    forward, backward = [line for line in result.stderr.splitlines() if "onednn_ops," in line]
    assert forward == (
        "onednn_ops,grouped_gemm,cpu,baseline,"
        "out:2x3:float32 a:2x4:float32 b:1x4x3:float32 offsets:1:int64"
    )
    assert backward.startswith("onednn_ops,grouped_gemm_backward,cpu,baseline,")
