"""The activations and their derivatives."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support import assert_rounded, each_float, ends, golden, loop, operands, with_gradients

from onednn_ops import Eltwise, Gate, grouped_gemm, moe, quantize
from onednn_ops._core.eltwise import _NAMES

# What each name means when its parameters are left out.
TORCH = {
    **{f.__name__: f for f in (torch.abs, torch.exp, torch.log, torch.round, torch.sqrt)},
    **{f.__name__: f for f in (torch.square, torch.tanh, torch.sigmoid, F.elu, F.gelu, F.mish)},
    **{f.__name__: f for f in (F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.relu)},
    **{f.__name__: f for f in (F.relu6, F.silu, F.softplus)},
    "logsigmoid": F.logsigmoid,
    **dict.fromkeys(["clamp", "clip", "linear", "pow"], lambda x: x * 1),
    "clip_v2": F.hardtanh,
    "gelu_erf": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "logistic": torch.sigmoid,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "soft_relu": F.softplus,
    "swish": F.silu,
}


def apply(activation, x, grad, device):
    """The activation and its gradient, with x as the bias of an empty sum so that it is exact."""
    a, weight, offsets = operands([1], 0, x.numel(), x.dtype, device)
    results = with_gradients(
        lambda bias: grouped_gemm(a, weight, offsets, bias, activation=activation),
        [x.reshape(1, -1).to(device)],
        grad.reshape(1, -1).to(device),
    )
    return [result.cpu().view_as(x) for result in results]


@pytest.mark.parametrize(("meta", "arrays"), golden("eltwise"))
def test_equals_onednn(target, meta, arrays):
    activation = Eltwise(meta["alg"], meta["alpha"], meta["beta"])
    got = apply(activation, arrays["x"], arrays["dy"], target.device)
    torch.testing.assert_close(got, [arrays["y"], arrays["dx"]], rtol=1e-5, atol=1e-5)


def test_every_name_is_compared_with_torch():
    assert set(TORCH) == set(_NAMES)


@pytest.mark.parametrize("name", TORCH)
def test_defaults_give_torchs_function(target, name):
    sizes = torch.cat([torch.rand(2000) * 12, torch.logspace(-30, 1.9, 500)])
    x = torch.cat([sizes, -sizes])
    got = apply(name, x, torch.ones_like(x), target.device)
    want = with_gradients(TORCH[name], [x.double()], torch.ones_like(x).double())
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("name", TORCH)
def test_special_values(target, name):
    x = torch.tensor([math.nan, 0, 1e-42, 1e4, -1e4, 1e18, -1e18, math.inf, -math.inf])
    got, _ = apply(name, x, torch.ones_like(x), target.device)
    want = TORCH[name](x.double()).float()
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("rows", [3, 40, 150])
@pytest.mark.parametrize("weights", [None, "int8"])
def test_nan_passes_through_each_engines_epilogues(target, weights, rows):
    def stack(*shape):
        weight = torch.randn(1, *shape, device=target.device).bfloat16() / 8
        return quantize(weight, weights) if weights else weight

    x = torch.randn(rows, 64, device=target.device).bfloat16()
    weight, down = stack(64, 64), stack(64, 32)
    bias, offsets = x.new_zeros(1, 64), ends([rows], target.device)
    bias[0, 5] = math.nan
    for name in TORCH.keys() - {"log", "sqrt"}:  # which have NaNs of their own
        got = grouped_gemm(x, weight.mT, offsets, bias, activation=name)
        assert torch.equal(got.isnan(), bias.isnan().expand_as(got)), name
    routing = offsets.new_zeros(rows, 1), x.new_ones(rows, 1)
    for gate, shift in product([Gate(), Gate(limit=2.0), Gate(True, 2.0)], [0, 33]):  # in g, and u
        got = moe(x, *routing, weight, down, up_bias=bias.roll(shift), gate=gate)
        assert got.isnan().all(), (gate, shift)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.75, 31, 1e-3, 1e9])
def test_pow_follows_ieee(target, exponent):
    sizes = torch.tensor([0, 1e-40, 1e-9, 0.3, 1, 1.5, 7, 1e9, 3e38, math.inf, math.nan])
    x = torch.cat([sizes, -sizes[1:]])
    got, _ = apply(Eltwise("pow", 1, exponent), x, torch.ones_like(x), target.device)
    want = (x.double() ** torch.tensor(exponent).float().double()).float()
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-44, equal_nan=True)


@each_float
@pytest.mark.parametrize("sizes", [[2, 0, 5], [150, 0, 33]], ids=["few", "many"])
def test_fused_with_a_product(target, dtype, sizes):
    def coarse(*shape):  # every sum is then exact, in bf16 too
        return torch.randint(-2, 3, shape, device=target.device).to(dtype) / 2

    offsets = ends(sizes, target.device)
    inputs = [coarse(sum(sizes) + 2, 32), coarse(3, 32, 264), coarse(3, 264)]
    grad = coarse(sum(sizes) + 2, 264)
    got = with_gradients(
        lambda x, w, b: grouped_gemm(x, w, offsets, b, activation="silu"), inputs, grad
    )
    wide, wide_grad = [t.double() for t in inputs], grad.double()
    want = with_gradients(lambda x, w, b: loop(x, w, offsets, b, F.silu), wide, wide_grad)
    # SiLU's slope is at most 1.1, and the pre-activation's gradient is rounded to x's type.
    bounds = with_gradients(
        lambda x, w, b: 1.1 * loop(x, w, offsets, b), [t.abs() for t in wide], wide_grad.abs()
    )
    for index, triple in enumerate(zip(got, want, bounds, strict=True)):
        assert_rounded(*triple, 264, extra=torch.finfo(dtype).eps / 2 if index else 0)


@pytest.mark.parametrize("name", ["tanh", "gelu", "gelu_tanh", "silu", "mish", "softplus", "elu"])
def test_gradcheck(name):
    x, weight, offsets = operands([2, 0, 3], 4, 3, torch.float64, "cpu", tail=1)
    inputs = [t.clone().requires_grad_() for t in (x, weight, weight[:, 0])]
    assert torch.autograd.gradcheck(
        lambda x, w, b: grouped_gemm(x, w, offsets, b, activation=name), inputs
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["swiglu"], ValueError, "one of abs, .*silu.*'swiglu'"),
        ([F.silu], TypeError, "name must be a string"),
        (["relu", "0.1"], TypeError, "alpha must be a number"),
        (["clip", 2, 1], ValueError, "alpha <= beta"),
        (["clip", math.nan, 1], ValueError, "alpha <= beta"),
        (["soft_relu", 0], ValueError, "divides by alpha"),
        (["pow", 1, math.inf], ValueError, "finite"),
    ],
)
def test_bad_eltwise(arguments, error, message):
    with pytest.raises(error, match=message):
        Eltwise(*arguments)
