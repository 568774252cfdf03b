"""What every operator promises about its tensors' memory, autograd, and torch's other modes."""

import os
import subprocess
import sys

import pytest
import torch
from support.calls import assert_equal, each_call, each_gemm, gradients, step
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import onednn_ops as ops
from onednn_ops import quantize


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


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
    inputs[min(1, len(inputs) - 1)].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage has 0"):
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
def test_a_tangent_on_the_incoming_gradient_is_carried(call):
    inputs = call.inputs()
    out = call.function(*inputs)
    tangent = torch.randn_like(out)
    want = torch.autograd.grad(out, inputs, tangent, retain_graph=True)
    with forward_ad.dual_level():
        duals = torch.autograd.grad(
            out, inputs, forward_ad.make_dual(torch.ones_like(out), tangent)
        )
        assert_equal(tuple(forward_ad.unpack_dual(dual).tangent for dual in duals), want)


@each_call
def test_a_tangent_on_an_input_is_refused(call):
    inputs = [t.detach() for t in call.inputs()]
    call.function(*inputs)  # a repeated call takes the shortest way
    for place, tensor in enumerate(inputs):

        def function(value, place=place):
            return call.function(*inputs[:place], value, *inputs[place + 1 :])

        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            function(forward_ad.make_dual(tensor, tensor))
        with pytest.raises(NotImplementedError, match="jvp"):
            torch.func.jvp(function, (tensor,), (tensor,))


@each_gemm
def test_a_second_derivative_is_refused(call):
    inputs = call.inputs()
    out = call.function(*inputs)
    penalty = gradients(out, inputs[0], create_graph=True)[0].square().sum()
    for source in inputs:
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(out.sum() + penalty, source, retain_graph=True)
    slope = torch.func.grad(lambda x: call.function(x, *inputs[1:]).square().sum())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: slope(x).sum())(inputs[0])


@each_call
def test_torch_func_gives_per_sample_gradients(main_target, call):
    x, *shared = call.inputs(main_target.device)
    samples = torch.randn(3, *x.shape, device=x.device)
    want = [step(call.function, [x.clone().requires_grad_(), *shared]) for x in samples]
    outs, *grads = map(torch.stack, zip(*want, strict=True))
    places, dims = tuple(range(1 + len(shared))), (0, *[None] * len(shared))
    batched = torch.vmap(call.function, dims)
    per_sample = torch.vmap(torch.func.grad(lambda *t: call.function(*t).sum(), places), dims)

    assert_equal(batched(samples, *shared), outs)
    assert_equal(list(per_sample(samples, *shared)), grads)
    of_batch = torch.func.grad(lambda *t: batched(*t).sum(), places)(samples, *shared)
    torch.testing.assert_close(list(of_batch), [grads[0], *(grad.sum(0) for grad in grads[1:])])
    assert batched(samples[:0], *shared).shape == (0, *outs.shape[1:])


@each_call
def test_jacrev_and_functionalize(call):
    x, *rest = (t.detach() for t in call.inputs(rows=2))

    def function(x):
        return call.function(x, *rest)[..., :2]

    assert_equal(torch.func.jacrev(function)(x), torch.autograd.functional.jacobian(function, x))
    assert_equal(torch.func.functionalize(function)(x), function(x))


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing(call, reentrant, compiled):
    def function(*inputs):
        return checkpoint(call.function, *inputs, use_reentrant=reentrant)

    inputs = call.inputs()
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    run(*inputs).sum().backward()
    torch.testing.assert_close(tuple(t.grad for t in inputs), step(call.function, inputs)[1:])


@each_call
def test_a_graph_may_be_retained_and_its_result_changed(main_target, call):
    inputs = call.inputs(main_target.device)
    want = gradients(2 * call.function(*inputs), inputs)
    out = call.function(*inputs).mul_(2)
    for retain in True, True, False:
        assert_equal(gradients(out, inputs, retain_graph=retain), want)


@each_call
def test_only_the_wanted_gradients_are_computed(call):
    inputs = call.inputs()
    for place, want in enumerate(step(call.function, inputs)[1:]):
        some = [t.detach().requires_grad_(i == place) for i, t in enumerate(inputs)]
        with Calls() as calls:
            assert_equal(gradients(call.function(*some), some[place])[0], want)
        operator, args = calls.ours[-1]
        assert len(operator(*args)) == 1


@each_call
def test_each_pass_is_one_native_call(main_target, call, monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    step(call.function, call.inputs(main_target.device))
    lines = [line.split(",")[1:3] for line in capsys.readouterr().err.splitlines()]
    (name, backend), backward = [line for line in lines if line[0] != "quantize"]
    assert (backend, backward) == (main_target.backend, [f"{name}_backward", backend])


@each_call
def test_inference_mode_meta_tensors_and_export(call):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return call.function(*inputs)

    inputs = call.inputs()
    want = step(call.function, inputs)
    with torch.inference_mode():
        assert_equal(call.function(inputs[0].clone(), *inputs[1:]), want[0])
    on_meta = step(call.function, call.inputs("meta"))
    assert [(t.shape, t.stride()) for t in on_meta] == [(t.shape, t.stride()) for t in want]
    program = torch.export.export(Module(), tuple(inputs))
    for graph in program, program.run_decompositions():
        assert_equal(step(graph.module(), inputs), want)


@each_call
def test_autocast_leaves_float64(call):
    with torch.autocast("cpu"):
        assert call.function(*call.inputs(dtype=torch.float64)).dtype == torch.float64


@each_call
def test_lazily_negated_and_lazily_zero_tensors(call):
    x, *rest = (t.detach() for t in call.inputs())
    assert_equal(call.function(x._neg_view(), *rest), call.function(-x, *rest))
    assert_equal(
        call.function(torch._efficientzerotensor(x.shape), *rest), call.function(0 * x, *rest)
    )


class Calls(TorchDispatchMode):
    """Records the private operators' calls."""

    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "onednn_ops":
            self.ours.append((operator, [a.detach() if torch.is_tensor(a) else a for a in args]))
        return operator(*args, **kwargs or {})


@each_call
def test_opcheck_of_the_private_operators(call):
    with Calls() as calls:
        step(call.function, call.inputs())
    assert str(calls.ours[-1][0]).endswith("_backward.default")
    for operator, args in calls.ours[-2:]:
        torch.library.opcheck(operator, args)


@each_gemm
def test_the_flop_counter_and_the_profiler_count_the_gemms(call):
    inputs, forward = call.inputs(), 2 * 8 * call.multiplications
    is_frozen = len(inputs[1].shape) < 3 and not {"weight", "b"} & call.shapes.keys()
    passes = 2 if is_frozen and "up" not in call.shapes else 3  # forward, dX, and dW
    total = 2 * 8 * call.in_both_passes or passes * forward
    with FlopCounterMode(display=False) as counter:
        step(call.function, inputs)
    assert counter.get_total_flops() == total

    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, with_flops=True) as profile:
        step(call.function, inputs)
    products = [event for event in profile.events() if event.name == "aten::mm"]
    assert sum(event.flops for event in products) == total
    assert all(event.cpu_parent.name.startswith("onednn_ops::") for event in products)


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(lambda *t: function(*t))(*inputs),
    "jit_trace": lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
}
if not hasattr(torch.jit, "trace"):  # torch 2.16 has removed it
    del TRACERS["jit_trace"]


@each_call
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("traced_with_grad", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_a_traced_graph_has_the_same_gradients(call, tracer, traced_with_grad):
    examples = [t.detach().requires_grad_(traced_with_grad) for t in call.inputs()]
    traced, inputs = TRACERS[tracer](call.function, examples), call.inputs()
    assert_equal(step(traced, inputs), step(call.function, inputs))


@each_call
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_backward_pass_under_dynamo(call, compiled_autograd):
    inputs, forward = call.inputs(), torch.compiler.disable(call.function)
    want = gradients(forward(*inputs), inputs)
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda: forward(*inputs).sum().backward(), backend="aot_eager")()
    torch.testing.assert_close(tuple(t.grad for t in inputs), want, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif("ONEDNN_OPS_TEST_FALLBACKS" in os.environ, reason="this is that run")
def test_all_this_holds_without_torchs_private_names():
    folder = os.path.dirname(__file__)
    others = "../runtime/test_rows.py", "../engines/test_vendor.py", "test_moe_errors.py"
    files = [__file__, *(os.path.join(folder, name) for name in others)]
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "not sycl-cpu", *files]
    environment = os.environ | {"ONEDNN_OPS_TEST_FALLBACKS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
