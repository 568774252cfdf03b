"""A repeated call skips the checks, and is taken for no call that differs from it."""

import weakref
from fractions import Fraction
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from onednn_ops import Gate, QTensor, inner_product, linear, moe, quantize
from onednn_ops._core import checks
from onednn_ops._ops.native import Native
from onednn_ops._runtime import cache

SIDE = 32
each_mode = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


def tensors(device="cpu", training=False):
    shapes = (2, SIDE), (SIDE, SIDE), (SIDE,), (2, 2 * SIDE, SIDE), (2, SIDE, SIDE), (2, 2)
    floats = [torch.randn(shape, device=device, requires_grad=training) for shape in shapes]
    return *floats, torch.randint(2, (2, 2), device=device)


def calls(x, weight, bias, up, down, weights, ids):
    """Many of these have tensors of the same sizes and types."""
    codes, scale = quantize(weight, "int8").data, torch.full((1, 1), 0.5, device=x.device)
    packed, experts = quantize(weight, "int4"), (quantize(up, "fp8"), quantize(down, "mxfp4"))
    rows, cube = quantize(x, "fp8"), weight.view(SIDE, 4, 8)
    return {
        "bias": lambda: linear(x, weight, bias),
        "residual": lambda: linear(x, weight, residual=bias, residual_scale=2),
        "activation": lambda: linear(x, weight, bias, activation="relu"),
        "int4": lambda: linear(x, packed, bias),
        "int4 turned": lambda: linear(x, packed.mT, bias),
        "scale": lambda: linear(x, QTensor(codes, scale)),
        "zero point": lambda: linear(x, QTensor(codes, zero_point=codes[:1, :1])),
        "moe": lambda: moe(x, ids, weights, up, down),
        "gate": lambda: moe(x, ids, weights, up, down, gate=Gate(interleaved=True)),
        "experts": lambda: moe(x, ids, weights, *experts),
    }, {
        "twice": lambda: linear(weight, weight, bias),
        "out_scale": lambda: linear(x, weight, out_scale=4),
        "out_format": lambda: linear(x.detach(), weight.detach(), out_format="mxfp8"),
        "features": lambda: inner_product(x.view(2, 4, 8), QTensor(cube.to(torch.int8))),
        "rows": lambda: moe(rows, ids, weights, up, down),
    }


def with_gradients(call, leaves):
    results = tree_leaves(call())
    if not results[0].requires_grad:
        return results
    return [*results, *torch.autograd.grad(results, leaves, results, materialize_grads=True)]


@each_mode
def test_later_calls_equal_first_ones(main_target, training):
    every = []
    for _ in range(2):
        inputs = tensors(main_target.device, training)
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        every += [(*call, leaves) for kind in calls(*inputs) for call in kind.items()]
    repeated = [with_gradients(call, leaves) for _, call, leaves in every]
    for (name, call, leaves), got in zip(every, repeated, strict=True):
        cache.clear()
        for mine, want in zip(got, with_gradients(call, leaves), strict=True):
            assert torch.equal(mine.view(torch.uint8), want.view(torch.uint8)), name


@each_mode
def test_a_repeated_call_is_not_checked_again(training):
    for call in calls(*tensors(training=training))[0].values():
        call()
    again = calls(*tensors(training=training))[0]
    with mock.patch.object(checks, "check_python_types") as check:
        for name, call in again.items():
            assert call().requires_grad == training, name
            assert not check.called, name


def test_it_keeps_no_tensor_alive():
    x, weight, *_ = tensors(training=True)
    references = [weakref.ref(tensor) for tensor in (x, weight, linear(x, weight))]
    del x, weight
    assert [reference() for reference in references] == [None] * 3


def test_what_no_argument_shows_still_counts(monkeypatch):
    x, weight, _, up, down, weights, ids = tensors()
    weight.requires_grad_()
    with torch.no_grad():
        linear(x, weight)
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(x, weight).dtype == torch.bfloat16
    assert linear(x, weight).requires_grad

    scaled = QTensor(weight.detach().to(torch.int8), torch.ones(1, 1, requires_grad=True))
    with torch.no_grad():
        linear(x, scaled)
    with pytest.raises(RuntimeError, match="weight's scale requires grad"):
        linear(x, scaled)

    moe(x, ids + 5, weights, up, down)
    monkeypatch.setenv("ONEDNN_OPS_CHECK", "1")
    with pytest.raises(ValueError, match="expert_ids must be in"):
        moe(x, ids + 5, weights, up, down)


def test_a_function_mode_sees_the_operator():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x, weight, *_ = tensors()
    linear(x, weight)
    with Watch():
        linear(x, weight)
    assert torch.ops.onednn_ops.linear.default in seen


def test_a_bad_call_after_a_good_one_is_refused():
    x, weight, bias, *_ = tensors()
    linear(x, weight, residual=bias, residual_scale=2)
    with pytest.raises(TypeError, match="residual_scale must be a number"):
        linear(x, weight, residual=bias, residual_scale=Fraction(2))
    with pytest.raises(TypeError, match="residual must be a tensor"):
        linear(x, weight, residual=bias.numpy(), residual_scale=2)
    with pytest.raises(TypeError, match="activation must be"):
        linear(x, weight, activation=["relu"])


def test_a_transform_after_a_plain_call():
    x, weight, *_ = tensors(training=True)
    want = linear(x, weight)
    assert torch.equal(torch.vmap(lambda f: f * linear(x, weight))(torch.ones(2))[1], want)


@torch.no_grad()
def test_a_compiled_graphs_repeated_calls_skip_the_parsing():
    functions = list(calls(*tensors())[0].values())
    wanted = [function() for function in functions]
    graph = make_fx(lambda: [function() for function in functions])()
    graph()
    with mock.patch.object(Native, "_from_schema", side_effect=AssertionError):
        assert all(map(torch.equal, graph(), wanted))
