"""prelu, prelu_backward and nn.PReLU."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, assert_rounded, each_float, golden, with_gradients
from support.prelu import assert_right
from torch.utils.checkpoint import checkpoint
from virtual_card import CARD

from onednn_ops import nn, prelu, prelu_backward
from onednn_ops._runtime.buffers import Buffers

each_order = pytest.mark.parametrize(
    "order", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)


@pytest.fixture
def kernel_target(target):
    if target.engine in ("xe", "xe_hpg", "hopper") and not CARD:
        prelu(*torch.ones(2, 1, device=target.device))
        assert target.ran == ["portable"]
        pytest.skip("every SYCL engine has the same PReLU")
    return target


@pytest.mark.parametrize(("meta", "arrays"), golden("prelu"))
def test_golden(main_target, meta, arrays):
    x, weight, grad = (arrays[name].to(main_target.device) for name in ("x", "w", "dy"))
    results = prelu(x, weight), *torch.ops.onednn_ops.prelu_backward(grad, x, weight)
    for got, name in zip(results, ("y", "dx", "dw"), strict=True):
        want = arrays[name]
        rtol, atol = max(torch.finfo(want.dtype).eps, 1e-5), 1e-5 * max(1, want.abs().max().item())
        torch.testing.assert_close(got.cpu(), want, rtol=rtol, atol=atol)


@pytest.mark.slow
def test_torchs_own_samples(main_target, operator_infos):
    info = operator_infos["nn.functional.prelu"]
    for dtype in FLOATS:
        for sample in info.sample_inputs(main_target.device, dtype):
            (weight,) = sample.args or sample.kwargs.values()
            assert_right(sample.input, weight)
            assert torch.equal(prelu(sample.input, weight), torch.prelu(sample.input, weight))


@st.composite
def laid_out(draw, shape, dtype, device):
    """In any memory order; dense, or with gaps, an offset and repeated elements."""
    order = draw(st.permutations(range(len(shape))))
    odd = draw(st.booleans())
    strides, size = [0] * len(shape), 1
    for dim in order:
        strides[dim] = size * (draw(st.sampled_from([1, 1, 2, 0])) if odd else 1)
        size = max(size, strides[dim] * shape[dim]) + (odd and draw(st.sampled_from([0, 0, 1, 8])))
    offset = draw(st.sampled_from([0, 1, 8])) if odd else 0
    return torch.randn(size + offset, device=device).to(dtype).as_strided(shape, strides, offset)


@settings(max_examples=100)
@given(data=st.data())
def test_any_shape_stride_and_broadcast(kernel_target, data):
    sizes = st.sampled_from([2, 3, 8, 1, 5, 16, 33, 136])
    shape = data.draw(st.lists(sizes, max_size=6).filter(lambda s: math.prod(s) < 60_000))
    own = [size if data.draw(st.booleans()) else 1 for size in shape]
    dtype, device = data.draw(st.sampled_from(FLOATS)), kernel_target.device
    x = data.draw(laid_out(shape, dtype, device))
    weight = data.draw(laid_out(own, data.draw(st.sampled_from([dtype, *FLOATS])), device))
    assert_right(x, weight, data.draw(st.none() | laid_out(shape, dtype, device)))


@pytest.mark.parametrize(
    ("shape", "own"),
    [
        ((9, 3, 4104), (3,)),  # chunks that end inside a row
        ((400, 37, 49), (37,)),  # short rows that no vector fits
        ((3, 19, 200), (19,)),  # several groups to a tile, and fewer in the last
        ((700, 72), (72,)),
        ((7001, 3), (3,)),
        ((130, 2600), (2600,)),  # several strips of columns
        ((70001,), ()),
        ((3, 5000), (3, 5000)),
        ((600, 24), (600, 1)),  # many groups to a work-group
        ((2, 70, 3, 264), (2, 1, 3, 1)),
        ((30, 3, 20, 40), (1, 3, 1, 40)),
        ((2, 3, 2, 3, 2, 3, 8), (2, 1, 2, 1, 2, 1, 8)),  # every axis that a kernel has
        ((2, 3) * 5, (2, 1) * 5),  # and more
        ((0, 3, 4), (3,)),
        ((2, 0, 4), (0,)),
        ((2, 3, 0), (2, 1, 1)),
    ],
    ids=str,
)
def test_each_way_of_dividing_the_work(kernel_target, shape, own):
    for dtype in FLOATS:
        x = torch.randn(shape, device=kernel_target.device).to(dtype)
        assert_right(x, torch.randn(own, device=kernel_target.device))
    if not math.prod(own):
        prelu(*torch.ones(2, 1, device=kernel_target.device))  # nothing else needed a kernel


@each_order
def test_millions_of_terms_give_the_same_bits_each_time(main_target, order):
    x, grad = torch.randn(2, 17, 16, 128, 128, device=main_target.device).bfloat16()
    x, grad = (t.contiguous(memory_format=order) for t in (x, grad))
    terms = torch.where(x > 0, 0, x.float() * grad)
    for weight in torch.randn(16, device=x.device), torch.randn(1, device=x.device):
        first, second = (prelu_backward(grad, x, weight)[1] for _ in range(2))
        assert torch.equal(first, second)
        want, size = (t.double().sum_to_size(len(weight), 1, 1) for t in (terms, terms.abs()))
        assert_rounded(first, want.flatten(), size.flatten(), 1)


@each_float
@pytest.mark.parametrize("cols", [1, 8, 19])
def test_zero_nan_and_infinity_are_as_in_torch(kernel_target, dtype, cols):
    values = torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf, 2.0, -2.0, 2**-20])
    x, grad, weight = torch.cartesian_prod(values, values, values).T.to(dtype)
    x, grad = (t[None, :, None].expand(1, -1, cols) for t in (x.contiguous(), grad.contiguous()))
    want = with_gradients(torch.prelu, [x.float(), weight.float()], grad.float())
    x, grad, weight = (t.to(kernel_target.device) for t in (x, grad, weight))
    for spread in torch.Tensor.contiguous, lambda t: t[..., :1].expand(1, -1, cols):
        got = with_gradients(prelu, [spread(x), weight], spread(grad))
        for mine, theirs in zip(got, want, strict=True):
            torch.testing.assert_close(mine.cpu(), theirs.to(dtype), rtol=0, atol=0, equal_nan=True)


@each_order
@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_channels_are_dimension_one_in_either_order(main_target, order, backend):
    torch.compiler.reset()
    device = main_target.device
    x = -torch.arange(1.0, 4, device=device).view(3, 1, 1).expand(2, 3, 2, 3)
    x = x.contiguous(memory_format=order).requires_grad_()
    weight = torch.tensor([0.5, -1, 2], device=device, requires_grad=True)
    out = (torch.compile(prelu, fullgraph=True, backend=backend) if backend else prelu)(x, weight)
    out.sum().backward()  # its gradient's strides are all 0
    assert out.is_contiguous(memory_format=order)
    assert out.movedim(1, -1).reshape(-1, 3).tolist() == [[-0.5, 2, -6]] * 12
    assert x.grad.movedim(1, -1).reshape(-1, 3).tolist() == [[0.5, -1, 2]] * 12
    assert weight.grad.tolist() == [-12, -24, -36]


def test_a_long_bfloat16_sum(kernel_target):
    x = torch.full((4096, 2), -1.0, dtype=torch.bfloat16, device=kernel_target.device)
    assert prelu_backward(-x, x, x[0])[1].tolist() == [-4096, -4096]


@pytest.mark.slow
def test_more_than_two_billion_elements(main_target):
    if main_target.backend == "reference" or main_target.device + main_target.backend == "cpusycl":
        prelu(*torch.ones(2, 1, device=main_target.device))
        pytest.skip("it would take too much memory or time")
    shape, device = (2**20 + 8, 2048), main_target.device
    x = torch.full((1, 2048), -1.0, dtype=torch.bfloat16, device=device).expand(shape)
    x = x if device == "cpu" else x.contiguous()
    out = prelu(x, torch.tensor([0.25], device=device))
    assert [value.item() for value in out.aminmax()] == [-0.25, -0.25]
    out[-1] = -65536
    for slopes in 1, 2048:
        weight = torch.ones(slopes, device=device, requires_grad=True)
        (got,) = torch.ops.onednn_ops._prelu_backward(x, out, weight.detach(), [False, True])
        want = ((shape[0] - 1) / 4 + 65536) * 2048 / slopes
        torch.testing.assert_close(got, torch.full_like(got, want), rtol=1e-6, atol=0)


@pytest.mark.parametrize("own", [(), (64,), (1, 64, 16, 16), (32, 1, 16, 1)], ids=str)
@each_order
def test_backward_allocates_little_but_what_is_asked_for(main_target, monkeypatch, own, order):
    x = torch.randn(32, 64, 16, 16, device=main_target.device).contiguous(memory_format=order)
    weight = torch.randn(own, device=x.device)
    sizes, allocate = [], Buffers.allocate

    def counted(buffers, rows):
        tensors = allocate(buffers, rows)
        sizes.append(sum(tensor.numel() for tensor in tensors))
        return tensors

    monkeypatch.setattr(Buffers, "allocate", counted)
    with_gradients(lambda x: prelu(x, weight), [x], x)
    assert sizes[-1] == x.numel()
    with_gradients(lambda weight: prelu(x, weight), [weight], x)
    assert sizes[-1] <= weight.numel() + x.numel() // 64


@pytest.mark.parametrize("own", [(), (3,), (2, 1, 4), (2, 3, 4)], ids=str)
def test_gradcheck(own):
    grad, x, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 3, 4), (2, 3, 4), own)
    )
    for function, inputs in (prelu, (x, weight)), (prelu_backward, (grad, x, weight)):
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_a_gradient_penalty_trains_as_with_torch(main_target):
    def gradients(function):
        torch.manual_seed(1)
        x, matrix, weight = (
            torch.randn(shape, device=main_target.device, requires_grad=True)
            for shape in ((9, 6), (6, 6), (6,))
        )
        score = (function(function(x @ matrix, weight) @ matrix, weight)).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return torch.autograd.grad(score + (slope.norm(dim=1) - 1).square().sum(), (matrix, weight))

    torch.testing.assert_close(gradients(prelu), gradients(torch.prelu), rtol=1e-4, atol=1e-4)


def test_opcheck(main_target):
    x = torch.randn(2, 3, 4, 5, device=main_target.device, dtype=torch.bfloat16)
    x, weight = x.contiguous(memory_format=torch.channels_last), torch.randn(3, device=x.device)
    ops = torch.ops.onednn_ops
    torch.library.opcheck(ops._prelu_backward, (x + 1, x, weight, [False, True]))
    grad, x, weight = (t.clone().requires_grad_() for t in (x, x, weight))
    torch.library.opcheck(ops.prelu, (x, weight))
    torch.library.opcheck(ops.prelu_backward, (grad, x, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_x_and_leaves_the_weight(main_target, dtype):
    x, weight = (torch.randn(shape, device=main_target.device) for shape in ((4, 5), 5))
    with torch.autocast(main_target.device, dtype):
        assert prelu(x, weight).dtype == torch.prelu(x, weight).dtype
        out, grad_x, grad_weight = with_gradients(prelu, [x, weight], x.to(dtype))
        direct = prelu_backward(x, x, weight)
    want = with_gradients(prelu, [x.to(dtype), weight], x.to(dtype))
    assert (grad_x.dtype, grad_weight.dtype) == (torch.float32, torch.float32)
    assert all(map(torch.equal, (out, grad_x, grad_weight, *direct), (*want, *want[1:])))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_size(main_target, backend):
    torch.compiler.reset()
    compiled = torch.compile(prelu, fullgraph=True, dynamic=True, backend=backend)
    for shape in (2, 3, 4, 5), (7, 6, 3, 2), (40, 16, 30, 31):
        x = torch.randn(shape, device=main_target.device).to(memory_format=torch.channels_last)
        inputs = [x, torch.randn(shape[1], device=x.device)]
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = with_gradients(compiled, inputs, x)
        assert all(map(torch.equal, got, with_gradients(prelu, inputs, x)))


def test_a_captured_graph_follows_its_inputs(gpu_target):
    from onednn_ops._cli.bench.measure import _as_graph, can_capture

    x, weight = (torch.randn(shape, device=gpu_target.device) for shape in ((64, 8, 512), 8))
    results = []

    def both():
        results[:] = prelu(x, weight), *prelu_backward(x, x, weight)

    both()
    if not can_capture(x.device):
        pytest.skip("this torch has no graphs for the device")
    replay = _as_graph(both, x.device)
    x.normal_(), weight.normal_()
    replay()
    assert all(map(torch.equal, results, with_gradients(prelu, [x, weight], x)))


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (prelu, (X, torch.ones(4)), ValueError, r"each channel, \[3\].*\[2, 3, 4\]; got \[4\]"),
        (prelu, (X, torch.ones(3, 1)), ValueError, r"x's rank.*got \[3, 1\]"),
        (prelu, (X[:1], X), ValueError, r"each size 1 or as in x's \[1, 3, 4\]"),
        (prelu, (X[0, 0, 0], torch.ones(2)), ValueError, "weight must be one value"),
        (prelu, (X.long(), X), TypeError, "x must be torch.float32 or .*; got torch.int64"),
        (prelu, (X, X.double()), TypeError, "weight must be torch.float32 or"),
        (prelu, (X.double(), X), TypeError, "weight must be torch.float64"),
        (prelu, (X, 0.25), TypeError, "weight must be a tensor; got float"),
        (prelu, (X.to_sparse(), X), TypeError, "x must be a dense tensor"),
        (prelu, (X, X.to("meta")), ValueError, "weight is on meta, but x is on cpu"),
        (prelu_backward, (X[:1], X, X), ValueError, r"grad must have x's shape, \[2, 3, 4\]"),
        (prelu_backward, (X.half(), X, X), TypeError, "grad must be torch.float32; got"),
        (prelu_backward, (None, X, X), TypeError, "grad must be a tensor"),
        (nn.PReLU, (-1,), ValueError, "num_parameters must not be negative"),
    ],
)
def test_errors(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_the_module_stands_in_for_torchs(main_target):
    device = main_target.device
    stock, x = torch.nn.PReLU(3, 0.1, device=device), torch.randn(4, 3, 5, device=device)
    assert torch.equal(nn.PReLU(3, 0.1, device=device).weight, stock.weight)
    torch.nn.init.normal_(stock.weight)
    module = nn.PReLU(3, device="meta", dtype=torch.float32).to_empty(device=device)
    module.load_state_dict(stock.state_dict())
    stock.load_state_dict(module.state_dict())
    for twin in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(twin(x), stock(x))
        assert (twin.weight.data_ptr() == module.weight.data_ptr()) == (twin is module)
    stock(x).sum().backward()
    for reentrant in False, True:
        module.zero_grad()
        checkpoint(module, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
        torch.testing.assert_close(module.weight.grad, stock.weight.grad)
