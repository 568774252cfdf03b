"""The operators under autograd's other modes, autocast, opcheck and torch.compile."""

import pytest
import torch
from support import ends, loop, operands, with_gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from onednn_ops import Eltwise, grouped_gemm, grouped_mm


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(x, weight, bias, offsets):
    hidden = grouped_gemm(x, weight, offsets, bias, activation=Eltwise("swish", 1.5))
    return grouped_mm(hidden, weight.mT, offs=offsets)


def layer_gradients(function, sizes, device, dtype=torch.float32):
    torch.manual_seed(1)
    x, weight, offsets = operands(sizes, 16, 24, dtype, device, transposed=True)
    inputs = [x, weight, weight[:, 0].clone()]
    return with_gradients(lambda *tensors: function(*tensors, offsets), inputs, x)


@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu", "out_dtype": torch.float32}], ids=str
)
def test_opcheck_grouped_gemm(main_target, options):
    x, weight, offsets = operands([3, 0, 6], 16, 8, torch.bfloat16, main_target.device, tail=2)
    x, weight, bias = (t.clone().requires_grad_() for t in (x, weight, weight[:, 0]))
    torch.library.opcheck(torch.ops.onednn_ops.grouped_gemm, (x, weight, offsets, bias), options)


@pytest.mark.parametrize("ranks", [(2, 3), (2, 2), (3, 2), (3, 3)], ids=str)
def test_opcheck_grouped_mm(main_target, ranks):
    device = main_target.device
    a, b = (torch.randn((2, 8, 8)[-rank:], device=device, requires_grad=True) for rank in ranks)
    offs = None if ranks == (3, 3) else ends([3, 4], device)
    torch.library.opcheck(torch.ops.onednn_ops.grouped_mm, (a, b), {"offs": offs})


def test_opcheck_private_operators(main_target):
    x, weight, offsets = operands([3, 6], 8, 8, torch.float32, main_target.device)
    ops, tanh = torch.ops.onednn_ops, ("tanh", 0.0, 0.0)
    for operator, arguments in [
        (ops._grouped_gemm, (x, weight, offsets, None, None, *tanh, True)),
        (ops._grouped_mm, (x, weight, offsets, None, torch.bfloat16, "", 0.0, 0.0, False)),
        (ops._product, ("test", x, weight, offsets, x.dtype)),
        (ops._eltwise_backward, (x, x + 1, *tanh)),
        (ops._eltwise_backward_in_place, (x, x + 1, *tanh)),
        (ops._group_sums, (x, offsets, torch.bfloat16)),
    ]:
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_routing(main_target, backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sizes in [3, 0, 5], [0, 13, 0], [20, 19, 1]:
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = layer_gradients(compiled, sizes, main_target.device)
        torch.testing.assert_close(got, layer_gradients(layer, sizes, main_target.device))
    _, _, grad_weight, _ = layer_gradients(compiled, [0, 0, 0], main_target.device)
    assert not grad_weight.any()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing(main_target, reentrant, compiled):
    def checkpointed(*arguments):
        return checkpoint(layer, *arguments, use_reentrant=reentrant)

    def gradients(function):
        torch.manual_seed(1)
        x, weight, offsets = operands([4, 0, 9], 16, 8, torch.float32, main_target.device)
        inputs = [t.clone().requires_grad_() for t in (x, weight, weight[:, 0])]
        function(*inputs, offsets).sum().backward()
        return [t.grad for t in inputs]

    if compiled:
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, gradients(checkpointed), gradients(layer)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(main_target, dtype, compiled):
    x, weight, offsets = operands([2, 2], 64, 128, torch.float32, main_target.device)
    inputs = [x, weight.bfloat16(), weight[:, 0].clone()]
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.autocast(main_target.device, dtype):
        out, *grads = with_gradients(lambda *t: function(*t, offsets), inputs, x.to(dtype))
    assert [g.dtype for g in grads] == [t.dtype for t in inputs]
    assert torch.equal(out, layer(x.to(dtype), inputs[1].to(dtype), inputs[2], offsets))


def test_autocast_leaves_float64():
    with torch.autocast("cpu"):
        assert grouped_gemm(*operands([2], 4, 4, torch.float64, "cpu")).dtype == torch.float64


def test_only_gradients_that_are_asked_for_are_computed(main_target):
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, main_target.device)
    grouped_gemm(x.requires_grad_(), weight, offsets, weight[:, 0]).sum().backward()
    assert len(main_target.ran) == 2


def test_a_retained_graph_keeps_its_pre_activation(main_target):
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, main_target.device)
    loss = grouped_gemm(x.requires_grad_(), weight, offsets, activation="gelu").sum()
    first, second, last = (torch.autograd.grad(loss, x, retain_graph=i < 2)[0] for i in range(3))
    assert torch.equal(first, second)
    assert torch.equal(first, last)


def test_the_result_may_be_changed_in_place():
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, "cpu")
    grouped_gemm(x.requires_grad_(), weight, offsets, activation="tanh").mul_(2).sum().backward()
    want = torch.autograd.grad(2 * loop(x, weight, offsets).tanh().sum(), x)[0]
    torch.testing.assert_close(x.grad, want)


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_a_gradient_penalty_raises(activation):
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, "cpu")
    out = grouped_gemm(x.requires_grad_(), weight.requires_grad_(), offsets, activation=activation)
    (grad_x,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (out.sum() + grad_x.square().sum()).backward()


def test_forward_mode_raises():
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, "cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        grouped_gemm(forward_ad.make_dual(x, x), weight, offsets)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
        lambda f: lambda x: torch.func.vmap(f)(torch.stack([x, -x])),
        lambda f: torch.func.grad(lambda x: torch.func.vmap(f)(torch.stack([x, 2 * x])).sum()),
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.functionalize,
    ],
    ids=["grad", "jvp", "vmap", "grad_of_vmap", "jacrev", "jacfwd", "functionalize"],
)
def test_torch_func_is_right_or_raises(transform):
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, "cpu")
    want = transform(lambda x: torch.cat([x[:4] @ weight[0], x[4:] @ weight[1]]))(x)
    try:
        got = transform(lambda x: grouped_gemm(x, weight, offsets))(x)
    except (RuntimeError, NotImplementedError):
        return
    torch.testing.assert_close(got, want)


def test_inference_mode(main_target):
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, main_target.device)
    weight = torch.nn.Parameter(weight)
    with torch.inference_mode():
        torch.testing.assert_close(grouped_gemm(x, weight, offsets), loop(x, weight, offsets))


def test_meta_tensors_go_both_ways():
    out, *grads = layer_gradients(layer, [3, 4], "meta")
    assert [t.shape for t in (out, *grads)] == [(7, 16), (7, 16), (2, 16, 24), (2, 24)]


def test_export():
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, "cpu")
    arguments = x, weight, weight[:, 0].clone(), offsets
    exported = torch.export.export(Layer(), arguments).module()
    assert torch.equal(exported(*arguments), layer(*arguments))


def test_lazily_negated_and_lazily_zero_tensors(main_target):
    x, weight, offsets = operands([4, 4], 8, 8, torch.float32, main_target.device)
    assert torch.equal(
        grouped_gemm(x._neg_view(), weight, offsets), grouped_gemm(-x, weight, offsets)
    )
    zero = torch._efficientzerotensor(x.shape, device=x.device)
    assert not grouped_gemm(zero, weight, offsets).any()


def test_the_profiler_sees_the_native_operator():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        grouped_gemm(*operands([4, 4], 8, 8, torch.float32, "cpu"))
    assert "onednn_ops::_grouped_gemm" in {event.name for event in profile.events()}
