"""What every operator promises about its tensors' memory, and about autograd."""

import math
from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx

import onednn_ops as ops
from onednn_ops import quantize


class Call(NamedTuple):
    function: object
    shapes: dict  # of the float arguments, by the names that errors give them

    def inputs(self, device="cpu"):
        return [torch.randn(s, device=device, requires_grad=True) for s in self.shapes.values()]


def ends(like):
    return torch.tensor([3, 3, 8], device=like.device)


def ids(like):
    return torch.arange(16, device=like.device).view(8, 2) % 3


def packed(like, *shape):
    return quantize(torch.arange(math.prod(shape), device=like.device).sin().view(shape), "int4")


ROWS, DENSE = {"x": (8, 32)}, {"x": (8, 32), "weight": (16, 32), "bias": (16,)}
ROUTED = ROWS | {"expert_weights": (8, 2)}
CALLS = {
    "linear": Call(lambda *t: ops.linear(*t, activation="gelu"), DENSE),
    "inner_product": Call(ops.inner_product, DENSE),
    "gemm": Call(
        lambda a, b, residual: ops.gemm(a, b, residual=residual, activation="silu"),
        {"a": (2, 8, 32), "b": (32, 16), "residual": (8, 16)},
    ),
    "grouped_gemm": Call(
        lambda x, w, bias: ops.grouped_gemm(x, w, ends(x), bias, activation="silu"),
        ROWS | {"weight": (3, 32, 16), "bias": (3, 16)},
    ),
    "grouped_mm": Call(
        lambda a, b: ops.grouped_mm(a, b, offs=ends(a)), {"mat_a": (8, 32), "mat_b": (3, 32, 16)}
    ),
    "moe": Call(
        lambda x, weights, up, down, bias: ops.moe(x, ids(x), weights, up, down, down_bias=bias),
        ROUTED | {"up": (3, 32, 32), "down": (3, 32, 16), "down_bias": (3, 32)},
    ),
    "prelu": Call(ops.prelu, ROWS | {"weight": (32,)}),
    "quantized_linear": Call(
        lambda x, bias: ops.linear(x, packed(x, 16, 32), bias, activation="gelu"),
        ROWS | {"bias": (16,)},
    ),
    "quantized_grouped_gemm": Call(
        lambda x, b: ops.grouped_gemm(x, packed(x, 3, 16, 32).mT, ends(x), b, activation="silu"),
        ROWS | {"bias": (3, 16)},
    ),
    "quantized_moe": Call(
        lambda x, w: ops.moe(x, ids(x), w, packed(x, 3, 64, 32), packed(x, 3, 32, 32)), ROUTED
    ),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def gradients(out, inputs):
    return torch.autograd.grad(out, inputs, torch.ones_like(out))


@each_call
@pytest.mark.parametrize("left", [0, 0.99], ids=["freed", "shrunk"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_storage_that_is_too_small_is_refused(main_target, call, left, trains):
    for place, name in enumerate(call.shapes):
        inputs = [t.requires_grad_(trains) for t in call.inputs(main_target.device)]
        call.function(*inputs)  # a repeated call takes the shortest way
        inputs[place].untyped_storage().resize_(int(left * inputs[place].nbytes))
        with pytest.raises(ValueError, match=f"^{name} needs .* but its storage has"):
            call.function(*inputs)


def test_a_view_past_its_storage_and_a_freed_scale_are_refused(main_target):
    x = torch.randn(9, 32, device=main_target.device)
    weight, late = quantize(x, "int8"), x[1:]
    ops.linear(x[:8], weight)
    x.untyped_storage().resize_(x[:8].nbytes)
    with pytest.raises(ValueError, match="x needs 1152 bytes, but its storage has 1024"):
        ops.linear(late, weight)
    weight.scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight_scale needs 36 bytes, but its storage has 0"):
        ops.linear(torch.ones_like(late), weight)


@each_call
def test_a_weight_that_is_freed_before_backward_is_refused(call):
    inputs = call.inputs()
    out = call.function(*inputs)
    inputs[1].untyped_storage().resize_(0)
    if call is CALLS["quantized_grouped_gemm"]:  # whose backward pass never reads the bias
        assert gradients(out, inputs)[1].any()
        return
    # Where the backward pass takes a view first, torch refuses that.
    with pytest.raises((ValueError, RuntimeError), match=r"storage (has|of size) 0"):
        gradients(out, inputs)


@each_call
def test_saved_tensors_may_come_back_with_other_strides(main_target, call):
    inputs = call.inputs(main_target.device)
    want = gradients(call.function(*inputs), inputs)
    with saved_tensors_hooks(lambda t: torch.stack([t.detach()] * 2, -1)[..., 0], lambda t: t):
        out = call.function(*inputs)
    torch.testing.assert_close(gradients(out, inputs), want, rtol=1e-5, atol=1e-4)


@each_call
@pytest.mark.parametrize("spoil", [lambda t: t[:1], torch.Tensor.half], ids=["shape", "type"])
def test_a_saved_tensor_that_comes_back_changed_is_refused(call, spoil):
    inputs, saved = call.inputs(), []
    with saved_tensors_hooks(
        lambda t: saved.append(t.detach()) or len(saved) - 1, saved.__getitem__
    ):
        out = call.function(*inputs)
    for place, tensor in enumerate(saved):
        saved[place] = spoil(tensor)
        with pytest.raises(RuntimeError, match=r"saved a tensor of .* but autograd handed back"):
            out.backward(torch.ones_like(out), retain_graph=True)
        saved[place] = tensor


@each_call
def test_backward_leaves_alone_what_a_hook_has_seen(call):
    inputs, seen = call.inputs(), []
    with saved_tensors_hooks(lambda t: seen.append((t, t.clone())) or t, lambda t: t):
        out = call.function(*inputs)
    gradients(out, inputs)
    for tensor, before in seen:
        torch.testing.assert_close(tensor, before, rtol=0, atol=0, equal_nan=True)


@each_call
def test_a_tangent_on_the_incoming_gradient_is_refused(call):
    inputs = call.inputs()
    out = call.function(*inputs)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out))
        with pytest.raises(
            NotImplementedError, match=r"no forward-mode derivative|forward mode AD"
        ):
            torch.autograd.grad(out, inputs, dual)


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(lambda *t: function(*t))(*inputs),
    "jit_trace": lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
}


@each_call
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_a_traced_graph_computes_and_drops_no_gradient(call, tracer):
    inputs = call.inputs()
    traced = TRACERS[tracer](call.function, [t.detach() for t in inputs])
    out = traced(*inputs)
    torch.testing.assert_close(out, call.function(*inputs), rtol=1e-5, atol=1e-4)
    with pytest.raises(RuntimeError, match=r"a traced graph .* has no gradient"):
        (out.sum() + inputs[0].sum()).backward()


@each_call
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_backward_pass_under_dynamo(call, compiled_autograd):
    inputs, forward = call.inputs(), torch.compiler.disable(call.function)
    want = gradients(forward(*inputs), inputs)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda: forward(*inputs).sum().backward(), backend="aot_eager")()
    torch.testing.assert_close(tuple(t.grad for t in inputs), want, rtol=1e-5, atol=1e-4)
