"""The dense products under autocast, opcheck and torch.compile."""

import pytest
import torch
from support import with_gradients

from onednn_ops import (
    Eltwise,
    gemm,
    inner_product,
    inner_product_backward_data,
    inner_product_backward_weights,
    linear,
)

OPS = torch.ops.onednn_ops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def network(x, weight, bias, square):
    hidden = inner_product(x, weight, bias, activation=Eltwise("swish", 1.5))
    hidden = linear(hidden, square, residual=hidden, residual_scale=0.5, activation="tanh")
    return gemm(hidden.expand(2, -1, -1), square, bias)


def network_inputs(rows, device):
    torch.manual_seed(1)
    shapes = (rows, 4, 3, 6), (16, 4, 3, 6), (16,), (16, 16)
    x, *rest = (torch.randn(shape, device=device) / 4 for shape in shapes)
    return [x.contiguous(memory_format=torch.channels_last), *rest]


def step(function, inputs):
    return with_gradients(lambda *tensors: function(*tensors).square().sum(), inputs, None)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("gemm", [(2, 1, 4, 8), (3, 8, 5), (5,)], {}),
        ("linear", [(2, 3, 8), (5, 8)], {"activation": "gelu", "out_dtype": torch.float32}),
        ("inner_product", [(3, 4, 2), (5, 4, 2), (5,)], {"activation": "elu", "alpha": 0.5}),
        ("inner_product_backward_data", [(3, 5), (5, 4, 2)], {"out_dtype": torch.float32}),
        ("inner_product_backward_weights", [(3, 5), (3, 4, 2)], {}),
        ("inner_product_backward_weights", [(3, 5), (3, 4, 2)], {"bias": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_opcheck(main_target, name, shapes, options):
    new = {"device": main_target.device, "dtype": torch.bfloat16, "requires_grad": True}
    if name == "gemm":
        options = {"residual": torch.randn(4, 5, **new), "residual_scale": 0.5}
    inputs = tuple(torch.randn(shape, **new) for shape in shapes)
    torch.library.opcheck(getattr(OPS, name), inputs, options)


def test_one_graph_serves_every_batch(main_target):
    backend = "aot_eager" if main_target.device == "cpu" else "inductor"
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend=backend)
    for rows in 8, 13, 40:
        inputs = network_inputs(rows, main_target.device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = step(compiled, inputs)
        torch.testing.assert_close(got, step(network, inputs), check_stride=True)
    assert not step(compiled, network_inputs(0, main_target.device))[2].any()


@pytest.mark.slow
def test_inductor_keeps_memory_orders():
    x, weight, bias, _ = network_inputs(5, "cpu")
    compiled = torch.compile(inner_product, fullgraph=True)
    got, want = (
        with_gradients(f, [x, weight, bias], torch.ones(5, 16)) for f in (compiled, inner_product)
    )
    torch.testing.assert_close(got, want, check_stride=True)


def test_the_backward_operators_compile():
    def both(grad, x, weight):
        return inner_product_backward_data(grad, weight), *inner_product_backward_weights(grad, x)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 8, 13:
        x, weight, *_ = network_inputs(rows, "cpu")
        inputs = torch.randn(rows, 16), x, weight
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(*inputs), both(*inputs), check_stride=True)


@pytest.mark.parametrize(
    ("dtype", "compiled"), [(torch.bfloat16, False), (torch.float16, True)], ids=str
)
def test_autocast(main_target, dtype, compiled):
    inputs = network_inputs(5, main_target.device)
    inputs[1] = inputs[1].bfloat16()
    function = torch.compile(network, fullgraph=True, backend="aot_eager") if compiled else network
    with torch.autocast(main_target.device, dtype):
        out, (_, *grads) = function(*inputs), step(function, inputs)
        assert inner_product_backward_data(out[0].float(), inputs[1]).dtype == dtype
    assert [g.dtype for g in grads] == [t.dtype for t in inputs]
    assert torch.equal(out, network(*(t.to(dtype) for t in inputs)))


def test_meta_tensors_go_both_ways():
    inputs = network_inputs(5, "meta")
    assert [g.stride() for g in step(network, inputs)[1:]] == [t.stride() for t in inputs]
