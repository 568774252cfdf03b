"""The XMX engines' kernels that finish in registers: for floats, and for packed weights."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_loop, assert_rounded, ends, loop, operands
from support.moe import assert_right, ids_for, random_layer
from support.quantized import SCHEMES, quantized, uneven, values
from virtual_card.device import counting

from onednn_ops import Eltwise, Gate, QTensor, gemm, grouped_gemm, linear, moe
from onednn_ops._backends.sycl import tuning, xmx, xmx_variants
from onednn_ops._backends.targets import Target
from onednn_ops._core.formats import E4M3, E5M2, E8M0

BF16, F16 = torch.bfloat16, torch.float16
each_half = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
each_shape = pytest.mark.parametrize("shape", ["decode", "medium", "large"])
PACKED, FUSED, THROUGH_GATE = "PackedKernel<", "::Fused>", "::ThroughGate>"


@pytest.fixture
def running(xmx_engine):
    """A context in which the last GEMM must run on a kernel whose name has `mark`."""
    if xmx_variants.refused(xmx_engine, torch.device("cpu")):
        pytest.skip("this card cannot run these kernels")

    @contextmanager
    def context(mark, shape="auto"):
        with Target("sycl", "cpu").forced(), tuning.forced(shape), warnings.catch_warnings():
            warnings.simplefilter("error", xmx.SelfTestWarning)
            with counting() as launches:
                yield launches
        last = [launch for launch in launches if launch["dpas"]][-1]
        assert mark in last["kernel"]
        assert last["spill_bytes"] == last["scratch_messages"] == 0

    return context


def on_reference(function, *arguments, **keywords):
    with Target("reference", "cpu", "auto").forced():
        return function(*arguments, **keywords)


@each_half
@each_shape
def test_every_format(running, shape, dtype):
    x, offsets = torch.randn(80, 320).to(dtype), ends([1, 0, 67, 3])
    for scheme in sorted(SCHEMES.keys() - {"uint8"}):  # which the low-precision kernel takes
        weight = on_reference(quantized, uneven(4, 72, 320), scheme).mT
        with running(PACKED, shape):
            got = grouped_gemm(x, weight, offsets)
        exact = values(x), values(weight)
        magnitude = loop(*(t.abs() for t in exact), offsets)
        assert_rounded(got, loop(*exact, offsets), magnitude, 320, torch.finfo(dtype).eps / 2)


def every_code():
    """Each code in each place of a word, under scales that are tiny, ordinary and huge."""
    codes = (torch.arange(256)[:, None] + torch.arange(128)).to(torch.uint8)
    nibbles, rows = codes[:, :64].contiguous(), torch.arange(256)[:, None]
    exponents = (
        torch.tensor([8, 120, 127, 128, 129, 134, 135, 230])[rows // 32] + torch.arange(4)
    ).byte()
    scales = (torch.rand(256, 4) + 0.1) * 4.0 ** (rows % 7 - 4)
    for kind in BF16, F16:
        yield QTensor(nibbles, scales.to(kind), codes[:, 3:7].clone(), format="int4", block=(1, 32))
    yield QTensor(nibbles, exponents, format="mxfp4")
    yield QTensor(nibbles, codes[:, :8].clamp(max=254).view(E4M3), format="nvfp4")
    yield QTensor(codes.view(torch.int8))
    for kind, largest in (E4M3, 0x7E), (E5M2, 0x7B):
        finite = ((codes & 0x7F).clamp(max=largest) | codes & 0x80).view(kind)
        yield QTensor(finite)
        yield QTensor(finite, exponents.view(E8M0), block=(1, 32))
    yield QTensor((codes & 0xFE).view(E4M3), 100 * scales[:, :2], block=(1, 64))


@each_half
@each_shape
def test_every_code_is_rounded_once(running, shape, dtype):
    x = torch.eye(128, dtype=dtype)
    for weight in every_code():
        with running(PACKED, shape):
            got = linear(x, weight)
        want = x.double() @ weight.dequantize(dtype).double().T
        torch.testing.assert_close(got.double(), want, rtol=0, atol=0, equal_nan=True)


@each_shape
def test_nan_reaches_only_its_own_column(running, shape):
    codes = torch.zeros(48, 256, dtype=torch.uint8)
    codes[17, 255], codes[30, 2] = 0x7F, 0xFF
    with running(PACKED, shape):
        got = linear(torch.ones(3, 256, dtype=BF16), QTensor(codes.view(E4M3)))
    assert got.isnan().all(0).nonzero().flatten().tolist() == [17, 30]
    assert not got.nan_to_num().any()


# In forms that do not cancel in their tails, as torch's do.
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "silu": lambda x: x * x.sigmoid(),
    Eltwise("swish", 1.702): lambda x: x * (1.702 * x).sigmoid(),
    "gelu": lambda x: x * torch.erfc(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * ((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).sigmoid(),
}


@each_half
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_rounded_once(running, activation, dtype):
    x = torch.cat([torch.linspace(-12, 12, 64 * 63), torch.linspace(-80, 80, 64)]).view(64, 64)
    x, bias = x.to(dtype), torch.randn(64)
    with running(FUSED, "medium"):
        got = gemm(x, torch.eye(64, dtype=dtype), bias, activation=activation)
    sums = (x.float() + bias).double()
    want = ACTIVATIONS[activation](sums)
    # The hardware's exp and reciprocal give zero for a factor that is subnormal.
    want = want.where((got != 0) | (want.abs() > 2**-126 * sums.abs()), 0)
    assert_rounded(got, want, want.abs() * (1 + sums.abs().square()), 1)


@settings(max_examples=25)
@given(
    shape=st.sampled_from(["decode", "medium", "large"]),
    scheme=st.sampled_from([None, "int4", "nvfp4", "int8"]),
    gate=st.sampled_from([None, Gate(), Gate(True), Gate(True, 0.7, 1.0), Gate(False, 0.7)]),
    tokens=st.integers(1, 40),
    width=st.sampled_from([128, 192]),
    has_bias=st.booleans(),
)
def test_whole_layers_forward_and_backward(running, shape, scheme, gate, tokens, width, has_bias):
    def on_a_grid(*sizes):
        """So no sum lies on another side of the gate's limit than the reference's."""
        return (torch.randint(-2, 3, sizes) / 8).to(BF16)

    stacks = [on_a_grid(3, width * (2 if gate else 1), 128), on_a_grid(3, 128, width)]
    stacks = [on_reference(quantized, w, scheme) if scheme else w for w in stacks]
    biases = [on_a_grid(3, w.shape[1]) if has_bias else None for w in stacks]
    x, ids, weights = (
        on_a_grid(tokens, 128),
        torch.randint(-1, 3, (tokens, 2)),
        torch.rand(tokens, 2),
    )
    options = {"gate": gate, "up_bias": biases[0], "down_bias": biases[1]}
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    ids[0, 0] = 1
    with running(PACKED if scheme or shape == "decode" else FUSED, shape):
        got = moe(inputs[0], ids, weights, *stacks, **options)
    want = on_reference(moe, inputs[1], ids, weights, *stacks, **options)
    for out in got, want:
        on_reference(out.backward, torch.ones_like(out))
    # Rounded weights move a few sums across a limit, which changes their gradients.
    pairs = [(got, want)] + [(inputs[0].grad, inputs[1].grad)] * (not scheme)
    for ours, theirs in pairs:
        assert (ours.float() - theirs.float()).norm() <= 2**-6 * theirs.float().norm()


@pytest.mark.parametrize("scheme", [None, "mxfp4"])
def test_decoding_reads_its_rows_in_place_and_each_weight_once(running, scheme):
    """With gpt-oss's 2880, whose rows of scales are 90 bytes long."""
    stacks = [torch.randn(4, 256, 2880, dtype=BF16) / 50, torch.randn(4, 2880, 128, dtype=BF16)]
    stacks = [on_reference(quantized, w, scheme) if scheme else w for w in stacks]
    arguments = torch.randn(1, 2880, dtype=BF16), torch.tensor([[3, 1]]), torch.rand(1, 2), *stacks
    for _ in range(2):  # the first runs the self-test
        with running(PACKED) as launches:
            got = moe(*arguments)
    assert [PACKED in launch["kernel"] for launch in launches] == [False, True, True, False]
    assert launches[1]["bytes_read"] < 1.5 * stacks[0].data.nbytes / 2
    want = on_reference(moe, *arguments).float()
    assert (got - want).norm() < 2**-6 * want.norm()


@each_half
@pytest.mark.parametrize("shape", ["medium", "large"])
@pytest.mark.parametrize("gate", [Gate(), Gate(True), Gate(True, 7.0, 1.0)], ids=str)
def test_the_gates_backward_is_in_the_gemm_before_it(running, gate, shape, dtype):
    layer = random_layer(ids_for([70, 0, 9, 261], 2), 4, 64, 104, dtype, "cpu", gate=gate)
    with running(FUSED, shape):
        assert_right(layer)
    with running(FUSED, shape) as launches:  # without the self-test's
        layer.run(layer.x)
    kernels = "".join(launch["kernel"] for launch in launches)
    assert THROUGH_GATE in kernels
    assert "GateBackwardKernel" not in kernels


@pytest.mark.parametrize(
    "sizes", [[0] * 20 + [900] + [0] * 19, [3, 0, 700, 70, 400, 0], [9] * 17 + [300, 9, 256]]
)
def test_a_weights_gradient_takes_long_groups_first_and_each_once(running, sizes):
    with running(FUSED):
        assert_matches_loop(*operands(sizes, 264, 40, BF16, "cpu", tail=5))
