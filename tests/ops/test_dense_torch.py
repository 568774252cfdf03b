"""The dense products under autograd's other modes, autocast, opcheck and torch.compile."""

import pytest
import torch
from support import with_gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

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


def test_opcheck_private_operators():
    a, b, bias, grad, kept = (torch.randn(4, 4) for _ in range(5))
    epilogue = 0.5, "tanh", 0.0, 0.0
    backward = "gemm_backward", grad, a, b.T, bias[0], bias, kept, *epilogue, [True] * 4, False
    for operator, arguments in [
        (OPS._gemm, (a, b, bias[0], bias, *epilogue, None, True)),
        (OPS._dense_backward, backward),
        (OPS._inner_product_backward_data, (grad, b.T, None)),
        (OPS._inner_product_backward_weights, (grad, a, True, torch.bfloat16)),
    ]:
        torch.library.opcheck(operator, arguments)
    # Only eager backward passes call it.
    torch.library.opcheck(
        OPS._dense_backward_in_place, backward, test_utils=("test_schema", "test_faketensor")
    )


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


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing(compiled):
    def checkpointed(*inputs):
        return checkpoint(network, *inputs, use_reentrant=False)

    if compiled:
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    inputs = network_inputs(5, "cpu")
    torch.testing.assert_close(step(checkpointed, inputs), step(network, inputs))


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


@pytest.mark.parametrize("wanted", range(4))
def test_only_gradients_that_are_asked_for_are_computed(wanted):
    inputs = [torch.randn(4, 4) for _ in range(4)]
    out = linear(*inputs[:3], residual=inputs[3], activation="tanh")
    inputs[wanted].requires_grad_()
    tracked = linear(*inputs[:3], residual=inputs[3], activation="tanh")
    with torch.no_grad():
        gradients = tracked.grad_fn.apply(out)
    assert [index for index, g in enumerate(gradients) if g is not None] == [wanted]
    x, weight, bias, residual = inputs
    want = torch.autograd.grad((x @ weight.T + bias + residual).tanh(), inputs[wanted], out)[0]
    torch.testing.assert_close(gradients[wanted], want)


def test_each_pass_is_one_native_call(monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    step(lambda *t: linear(*t, activation="gelu"), [torch.randn(4, 4), torch.eye(4), torch.ones(4)])
    names = [line.split(",")[1] for line in capsys.readouterr().err.splitlines()]
    assert names == ["linear", "linear_backward"]


def test_a_retained_graph_keeps_its_pre_activation(main_target):
    x = torch.randn(4, 4, device=main_target.device, requires_grad=True)
    loss = linear(x, x, activation="gelu").sum()
    first, second, last = (torch.autograd.grad(loss, x, retain_graph=i < 2)[0] for i in range(3))
    assert torch.equal(first, second)
    assert torch.equal(first, last)


def test_the_result_may_be_changed_in_place():
    x = torch.randn(2, 4, 4, requires_grad=True)
    linear(x, x[0], activation="tanh").mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(2 * (x @ x[0].T).tanh().sum(), x)[0])


@pytest.mark.parametrize("source", range(4))
def test_a_gradient_penalty_raises(source):
    inputs = [torch.randn(4, 4, requires_grad=True) for _ in range(4)]
    out = gemm(*inputs[:3], residual=inputs[3], activation="tanh")
    (grad,) = torch.autograd.grad(out.sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum() + grad.square().sum(), inputs[source])


def test_forward_mode_raises():
    x = torch.randn(4, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        gemm(x, x, residual=forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
        lambda f: lambda x: torch.func.vmap(f)(torch.stack([x, -x])),
        torch.func.functionalize,
    ],
    ids=["grad", "jvp", "vmap", "functionalize"],
)
def test_torch_func_is_right_or_raises(transform):
    x, b = torch.randn(2, 4, 4)
    want = transform(lambda x: x @ b)(x)
    try:
        got = transform(lambda x: gemm(x, b))(x)
    except (RuntimeError, NotImplementedError):
        return
    torch.testing.assert_close(got, want)


def test_meta_tensors_go_both_ways():
    inputs = network_inputs(5, "meta")
    assert [g.stride() for g in step(network, inputs)[1:]] == [t.stride() for t in inputs]


def test_export_and_inference_mode():
    class Network(torch.nn.Module):
        forward = staticmethod(network)

    inputs = tuple(network_inputs(5, "cpu"))
    exported = torch.export.export(Network(), inputs).module()
    with torch.inference_mode():
        assert torch.equal(exported(*inputs), network(*inputs))
