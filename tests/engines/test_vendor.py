"""The rule by which `auto` hands a product to torch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_equals_golden,
    assert_matches,
    assert_matches_loop,
    assert_rounded,
    each_layout,
    loop,
    operands,
    pretend_bf16_hardware,
    with_gradients,
)

from onednn_ops import gemm, grouped_gemm, linear
from onednn_ops._backends import cpu, sycl, vendor
from onednn_ops._core import torch_private
from onednn_ops._core.eltwise import Activation
from onednn_ops._runtime.problems import Gemm


@pytest.fixture
def backends(monkeypatch, capsys):
    """Pretends that the hardware is here. Gives the backends that have run since the last look."""
    pretend_bf16_hardware(monkeypatch)
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    return lambda: [line.split(",")[2] for line in capsys.readouterr().err.splitlines()]


@pytest.mark.parametrize("with_bias", [False, True])
def test_large_groups_are_handed_over_and_keep_the_contracts(backends, with_bias):
    x, weight, offsets = operands([320, 0, 70], 256, 288, torch.bfloat16, "cpu", tail=3)
    x[-3:] = torch.nan
    assert_matches_loop(x, weight, offsets, weight[:, 0] if with_bias else None)
    assert backends() == ["vendor"] * 3  # two forward passes, and a backward one


def test_all_else_stays(backends, monkeypatch):
    x, weight, offsets = operands([150, 70], 256, 256, torch.bfloat16, "cpu")
    grouped_gemm(x, weight, offsets, activation="mish")
    grouped_gemm(x, weight, offsets, out_dtype=torch.float32)
    grouped_gemm(x.half(), weight.half(), offsets)
    grouped_gemm(x[:4], weight, offsets.clamp(max=4))
    grouped_gemm(x, weight[..., :8], offsets)
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "cpu")
    grouped_gemm(x, weight, offsets)
    assert backends() == ["cpu"] * 6


def test_kernels_that_multiply_bf16_hand_over_only_the_largest_products(backends, monkeypatch):
    monkeypatch.setattr(cpu, "multiplies_bf16_pairs", lambda: True)
    x, weight, offsets = operands([300, 300], 256, 256, torch.bfloat16, "cpu")
    grouped_gemm(x[:511], weight, offsets.clamp(max=511))
    gemm(x[:255], weight[0])
    gemm(x[:256], weight[0])
    grouped_gemm(x, weight, offsets)
    assert backends() == ["cpu", "cpu", "vendor", "vendor"]


DENSE = {
    "no_bias": [(40, 256), (256, 288)],
    "bias": [(2, 20, 256), (256, 288), (288,)],
    "bias_for_each_row": [(40, 256), (256, 288), (40, 1)],
    "batched": [(2, 40, 256), (2, 256, 288)],
    "batched_bias": [(2, 40, 256), (2, 256, 288), (2, 1, 288)],
}


def plain(a, b, bias=0):
    return a @ b + bias


@pytest.mark.parametrize("case", DENSE)
def test_large_dense_products_are_handed_over_and_round_once(backends, case):
    inputs = [torch.randn(2, *shape).bfloat16()[1] for shape in DENSE[case]]  # at an offset
    assert_matches(gemm, plain, inputs)
    assert backends() == ["vendor"] * 3


def test_other_dense_products_stay(backends, monkeypatch):
    x, weight = torch.randn(40, 256).bfloat16(), torch.randn(256, 256).bfloat16()
    linear(x, weight, activation="mish")
    linear(x, weight, activation="quick_gelu")
    linear(x, weight, x[:, :1], activation="gelu")
    linear(x, weight.repeat(1, 2)[:, :256], activation="gelu")
    linear(x, weight, residual=x)
    linear(x, weight, x[0].float())
    linear(x, weight, out_dtype=torch.float32)
    linear(x.float(), weight.float())
    linear(x[:4], weight)
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "cpu")
    linear(x, weight)
    assert backends() == ["cpu"] * 10


@pytest.mark.parametrize("gap", [0, 1])
def test_a_nan_after_a_row_stays_out_of_it(backends, monkeypatch, gap):
    monkeypatch.setattr(torch_private, "has_amx", lambda: True)
    a = torch.full((259, 289 + gap), torch.nan).bfloat16()[:, :289].fill_(1)
    a[100] = torch.nan
    got = gemm(a, torch.ones(289, 318).bfloat16())
    assert torch.equal(got.isnan().any(1), torch.arange(259) == 100)
    assert backends() == ["cpu"]


def test_a_huge_weight_is_handed_over_from_fewer_rows(backends):
    x, weight = torch.ones(13, 1024).bfloat16(), torch.ones(1024, 1024).bfloat16()
    linear(x, weight), linear(x[:12], weight), linear(x, weight[:512]), gemm(x.T, x)
    assert backends() == ["vendor", "cpu", "cpu", "cpu"]


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "relu": F.relu,
}
needs_fused_linear = pytest.mark.skipif(
    not torch_private.fused_linear or not torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    reason="torch has no fused bf16 linear for this CPU",
)


@needs_fused_linear
@each_layout
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_handed_over_and_rounds_once(backends, name, transposed):
    x, weight, offsets = operands([70, 0, 50], 256, 288, torch.bfloat16, "cpu", tail=2)
    weight = (weight.mT.contiguous().mT if transposed else weight) / 16
    bias = torch.randn(3, 288, 2).bfloat16()[..., 1]
    wide = [t.double() for t in (x, weight, bias)]
    want = loop(*wide[:2], offsets, wide[2], ACTIVATIONS[name])
    sizes = loop(wide[0].abs(), wide[1].abs(), offsets, wide[2].abs())
    assert_rounded(grouped_gemm(x, weight, offsets, bias, activation=name), want, sizes, 256)
    x[70, 0] = torch.nan
    got = gemm(x[70:120], weight[2], bias[2], activation=name)
    assert got[0].isnan().all()
    assert_rounded(got[1:], want[71:120], sizes[71:120], 256)
    assert backends() == ["vendor"] * 2


@needs_fused_linear
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_handed_over_activation_of_infinity(backends, monkeypatch, name):
    x, weight = torch.ones(40, 256).bfloat16(), torch.ones(288, 256).bfloat16()
    x[:3, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    got = linear(x, weight, activation=name)
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "cpu")
    torch.testing.assert_close(
        got, linear(x, weight, activation=name), rtol=0, atol=0, equal_nan=True
    )
    assert got[0, 0] == (1 if name in ("sigmoid", "tanh") else torch.inf)
    assert backends() == ["vendor", "cpu"]


@needs_fused_linear
@pytest.mark.parametrize("name", ["gelu", "relu"])
def test_a_handed_over_activation_has_our_kernels_gradients(backends, monkeypatch, name):
    # Every pre-activation is exact, so only the last rounding of each gradient may differ.
    inputs = [torch.randint(-1, 2, s).bfloat16() / 4 for s in ((40, 256), (288, 256), (288,))]
    layer, grad = partial(linear, activation=name), torch.randn(40, 288).bfloat16()
    got = with_gradients(layer, inputs, grad)
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "cpu")
    for mine, theirs in zip(got, with_gradients(layer, inputs, grad), strict=True):
        assert_equals_golden(mine, theirs)
    assert backends() == ["vendor", "vendor", "cpu", "cpu"]


def test_a_handed_over_call_ignores_autocast_and_autograd(backends, monkeypatch):
    monkeypatch.setattr(vendor, "_is_faster_on_cpu", lambda problem: True)
    monkeypatch.setattr(vendor, "_mixes_rows", lambda problem: False)
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8)
    out = linear(x, weight)
    with torch.autocast("cpu"):
        (grad,) = torch.autograd.grad(out, x, out)
    torch.testing.assert_close(grad, x @ weight.T @ weight)
    assert backends() == ["vendor"] * 2


def hands_over(device, dtype=torch.bfloat16, rows=64, depth=64, cols=64, transposed=False, **more):
    shapes = (rows, cols), (depth, rows) if transposed else (rows, depth), (depth, cols)
    out, a, b = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    return vendor.is_faster(Gemm(out, a.T if transposed else a, b, **more), torch.device(device))


def test_amx_hands_over_only_the_largest_bare_products(backends, monkeypatch):
    monkeypatch.setattr(cpu, "uses_amx", lambda: True)
    is_handed_over = partial(hands_over, "cpu", rows=256, depth=2048, cols=2048)
    assert is_handed_over()
    for change in {"rows": 255}, {"depth": 2047}, {"depth": 2048 - 32}, {"cols": 2047}:
        assert not is_handed_over(**change)
    assert not is_handed_over(transposed=True)
    assert not is_handed_over(activation=Activation("relu"))


def test_cuda_hands_over_what_only_the_portable_engine_could_run(sycl_cpu, monkeypatch):
    monkeypatch.setattr(sycl, "engines", lambda device: ("hopper", "portable"))
    assert not hands_over("cuda")
    assert hands_over("cuda", torch.float32)
    assert hands_over("cuda", depth=67)
    monkeypatch.setattr(sycl, "engines", lambda device: ("portable",))
    assert hands_over("cuda")
    assert not hands_over("cuda", activation=Activation("relu"))
    assert not hands_over("cuda", bias=torch.empty(64, 1, dtype=torch.bfloat16, device="meta"))
    assert not hands_over("cuda", offsets=torch.empty(1))


@pytest.mark.parametrize("case", DENSE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpu_hands_over_and_rounds_once(backends, monkeypatch, case, dtype):
    gpus = [name for name in ("xpu", "cuda") if getattr(torch, name).is_available()]
    if not gpus:
        pytest.skip("no GPU")
    monkeypatch.setattr(sycl, "engines", lambda device: ("portable",))
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    assert_matches(gemm, plain, [torch.randn(s, device=gpus[0]).to(dtype) for s in DENSE[case]])
    rounds_twice = dtype == torch.bfloat16 and case in ("bias_for_each_row", "batched_bias")
    assert backends() == [*["sycl" if rounds_twice else "vendor"] * 2, "vendor"]
