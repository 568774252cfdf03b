"""What the torch.compile backend rewrites, and what it leaves. Inductor is left out, for speed."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import onednn_ops
from onednn_ops._compile.nodes import name_of
from onednn_ops._compile.rewrites import rewrite


def compile_and_list(function, then="eager"):
    """The compiled function, and a list that gets the calls of each rewritten graph."""
    calls = []

    def backend(module, inputs):
        rewrite(module)
        graphs = [part.graph for part in module.modules()]
        calls.extend(name for graph in graphs for node in graph.nodes if (name := name_of(node)))
        return torch._dynamo.lookup_backend(then)(module, inputs)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True), calls


def operands(dtype=torch.float32):
    """x, weight, bias and a residual. The products reach every piece of each activation."""
    shapes = (2, 5, 8), (8, 8), (8,), (2, 5, 8)
    return [torch.randn(shape).mul(1.5).to(dtype) for shape in shapes]


def outcome(function, inputs, training=True):
    """The results, the inputs' gradients, and the inputs afterwards."""
    leaves = [t.detach().clone().requires_grad_(training and t.is_floating_point()) for t in inputs]
    copies = [leaf.clone() for leaf in leaves]
    torch.manual_seed(1)
    results = function(*copies)
    results = results if isinstance(results, tuple) else (results,)
    if training:
        sum((r * torch.randn(r.shape)).sum() for r in results).backward()
    return results, [leaf.grad for leaf in leaves], copies


def rewritten(function, inputs=None, then="eager", training=True, atol=2e-5, rtol=1e-5):
    """Checks that the rewritten function does as the function does, and gives its calls."""
    inputs = operands() if inputs is None else inputs
    compiled, calls = compile_and_list(function, then)
    got, want = (outcome(f, inputs, training) for f in (compiled, function))
    torch.testing.assert_close(got, want, atol=atol, rtol=rtol)
    assert [r.stride() for r in got[0]] == [r.stride() for r in want[0]]
    return " ".join(calls).replace("onednn_ops::", "our_")


ACTIVATIONS = [
    *(torch.relu, torch.relu_, F.relu, F.relu6, F.silu, F.gelu, F.mish, F.hardswish, F.hardsigmoid),
    *(torch.sigmoid, F.sigmoid, torch.tanh, F.logsigmoid, F.softplus, F.elu, F.leaky_relu),
    F.hardtanh,
    lambda y: y.tanh(),
    lambda y: y.sigmoid_(),
    lambda y: F.leaky_relu_(y, 0.3),
    lambda y: F.elu(input=y, alpha=0.5),
    torch.nn.ReLU(inplace=True),
    torch.nn.SiLU(inplace=True),
    torch.nn.ReLU6(),
    torch.nn.GELU("tanh"),
    torch.nn.LeakyReLU(-0.2),
    torch.nn.Hardtanh(-2.0, 0.5),
    torch.nn.Softplus(2.0),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: getattr(a, "__name__", str(a)))
def test_an_activation_joins_the_product(activation):
    assert rewritten(lambda x, w, b, r: activation(F.linear(x, w, b) + r)) == "our_linear"


def added_in_place(x, w, b, r):
    y = F.linear(x, w, b)
    y += r
    return y


FUSED = {
    "bare": lambda x, w, b, r: F.linear(x, w),
    "keywords": lambda x, w, b, r: F.linear(input=x, bias=b, weight=w),
    "residual first": lambda x, w, b, r: r + F.linear(x, w, b),
    "in place": added_in_place,
    "scaled residual": lambda x, w, b, r: torch.add(F.linear(x, w, b), r, alpha=-0.5),
    "bias added by hand": lambda x, w, b, r: F.silu(F.linear(x, w) + b + r),
    "vector as residual": lambda x, w, b, r: F.linear(x, w, b).add(b),
    "its own input as residual": lambda x, w, b, r: x + F.linear(x, w, b),
    "dropout in eval": lambda x, w, b, r: F.dropout(F.linear(x, w, b), 0.5, False) + r,
    "dropout of 0": lambda x, w, b, r: F.dropout(F.linear(x, w, b), 0.0) + r,
    "our own linear": lambda x, w, b, r: F.gelu(onednn_ops.linear(x, w, b) + r),
}


@pytest.mark.parametrize("case", FUSED)
def test_one_call_is_left(case):
    assert rewritten(FUSED[case]) == "our_linear"


def used_twice(x, w, b, r):
    y = F.linear(x, w, b)
    return y.relu(), y


def residual_takes_the_sum(x, w, b, r):
    r += F.linear(x, w, b)
    return r * 2


def input_changes_before_the_sum(x, w, b, r):
    y = F.linear(x, w, b)
    x.mul_(2)
    return y + r


def residual_changes_afterwards(x, w, b, r):
    y = F.linear(x, w, b) + r
    r[0].mul_(2)
    return y


def input_of_a_frozen_layer_changes(x, w, b, r):
    x += F.linear(x, w.detach())
    return x * 2


def activation_without_gradient(x, w, b, r):
    y = F.linear(x, w, b)
    with torch.no_grad():
        y = y.relu()
    return y * r


@torch.compiler.allow_in_graph
def relu(y):
    return y.sin()


KEPT_APART = {
    used_twice: "our_linear relu",
    residual_takes_the_sum: "our_linear iadd mul",
    residual_changes_afterwards: "our_linear add getitem mul_",
    input_of_a_frozen_layer_changes: "detach linear iadd mul",
    activation_without_gradient: "our_linear relu mul",
    lambda x, w, b, r: F.linear(x, w, b).relu() + r: "our_linear add",
    lambda x, w, b, r: F.linear(x, w, b).relu().tanh(): "our_linear tanh",
    lambda x, w, b, r: F.linear(x, w, b) + r + x: "our_linear add",
    lambda x, w, b, r: F.linear(x, w, b) + F.linear(r, w): "our_linear our_linear",
    lambda x, w, b, r: F.linear(x, w, b) + r[0, :, :1]: "getitem our_linear",
    lambda x, w, b, r: F.linear(x[0], w, b) + r: "getitem our_linear add",
    lambda x, w, b, r: F.linear(x, w, b) + 1: "our_linear add",
    lambda x, w, b, r: (y := F.linear(x, w, b)) + y: "our_linear add",
    lambda x, w, b, r: torch.add(r, F.linear(x, w, b), alpha=2): "our_linear add",
    lambda x, w, b, r: r.double() + F.linear(x, w, b): "double our_linear add",
    lambda x, w, b, r: (
        r.transpose(-1, -2).contiguous().transpose(-1, -2) + F.linear(x, w, b)
    ): "transpose contiguous transpose our_linear add",
    lambda x, w, b, r: F.dropout(F.linear(x, w, b), 0.5) + r: "our_linear dropout add",
    lambda x, w, b, r: F.softplus(F.linear(x, w, b), threshold=1): "our_linear softplus",
    lambda x, w, b, r: relu(F.linear(x, w, b)): "our_linear",
    lambda x, w, b, r: onednn_ops.linear(x, w, activation="relu") + r: "our_linear add",
    lambda x, w, b, r: F.linear(x, b): "linear",
}


@pytest.mark.parametrize(("function", "calls"), KEPT_APART.items())
def test_what_would_change_the_meaning_is_kept_apart(function, calls):
    assert rewritten(function) == calls


def test_a_product_does_not_move_past_a_write():
    calls = rewritten(input_changes_before_the_sum, training=False)
    assert calls == "our_linear mul_ add"


def test_without_gradients_a_later_write_is_no_obstacle():
    assert rewritten(residual_changes_afterwards, training=False) == "our_linear getitem mul_"


def test_a_result_that_is_written_elsewhere_is_kept_apart():
    calls = rewritten(lambda x, w, b, r: torch.tanh(F.linear(x, w, b), out=r), training=False)
    assert calls == "our_linear tanh"


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.complex64], ids=str)
def test_other_types_are_left(dtype):
    calls = rewritten(FUSED["residual first"], operands(dtype), training=False)
    assert calls == "linear add"


@pytest.mark.parametrize("wrap", [lambda t: TwoTensor(t, t), lambda t: t.to("meta")])
def test_subclasses_and_other_devices_are_left(wrap):
    compiled, calls = compile_and_list(FUSED["residual first"])
    compiled(*map(wrap, operands()))
    assert calls == ["linear", "add"]


def test_torch_func_is_left():
    def function(x, w, b, r):
        return torch.func.grad(lambda y: (y * F.linear(x, w, b)).sum())(r)

    assert "our_" not in rewritten(function, training=False)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_depends_on_data_is_left():
    calls = rewritten(lambda x, w, b, r: F.linear(x[r[..., 0] > 0], w, b), training=False)
    assert calls.split()[-1] == "linear"


def test_a_checkpointed_region_is_rewritten():
    def function(*inputs):
        return checkpoint(FUSED["bias added by hand"], *inputs, use_reentrant=False)

    assert rewritten(function, then="aot_eager") == "getitem our_linear"


def test_inference_mode():
    with torch.inference_mode():
        assert rewritten(FUSED["residual first"], then="aot_eager", training=False) == "our_linear"


def whole_numbers(*shapes, dtype=torch.float32):
    """Their products are exact in 16 bits."""
    return [torch.randint(-2, 3, shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("function", [FUSED["residual first"], added_in_place, FUSED["bare"]])
def test_autocast_keeps_its_types(function):
    inputs = whole_numbers((5, 8), (8, 8), (8,), (5, 8))
    with torch.autocast("cpu", torch.bfloat16):
        assert rewritten(function, inputs, "aot_eager", training=False, atol=0) == "our_linear"


@pytest.mark.parametrize("slopes", [1, 3])
@pytest.mark.parametrize("function", [F.prelu, lambda x, w: x.prelu(w)])
def test_prelu(function, slopes):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert rewritten(function, [x, torch.randn(slopes)]) == "our_prelu"


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm for CPUs")
@pytest.mark.parametrize(
    "shapes",
    [((16, 8), (2, 8, 8)), ((8, 16), (16, 8)), ((2, 8, 8), (8, 16)), ((2, 8, 8), (2, 8, 8))],
    ids=str,
)
def test_grouped_mm_which_ignores_autocast(shapes):
    offs = None if len(shapes[0]) == len(shapes[1]) == 3 else torch.tensor([8, 16]).int()

    def function(a, b):
        with torch.autocast("cpu", torch.float16):
            return F.grouped_mm(a, b, offs=offs)

    inputs = whole_numbers(*shapes, dtype=torch.bfloat16)
    calls = rewritten(function, inputs, "aot_eager", atol=0, rtol=torch.finfo(torch.bfloat16).eps)
    assert calls == "our_grouped_mm"


STEPS = {
    "linear": lambda a, b, w: F.linear(a, w),
    "add": lambda a, b, w: a + b,
    "add_": lambda a, b, w: a.add_(b),
    "tanh": lambda a, b, w: a.tanh(),
    "relu_": lambda a, b, w: a.relu_(),
    "mul_": lambda a, b, w: a.mul_(0.5),
    "view": lambda a, b, w: a[:],
}
_RECENT = st.sampled_from([-1, -1, -2, -3])


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([*STEPS, "linear", "add"]), _RECENT, _RECENT), min_size=3)
)
def test_any_program_keeps_its_results_and_its_writes(program):
    def function(x, y, z, w):
        values = [y, z, F.linear(x, w)]
        for step, first, second in program:
            values.append(STEPS[step](values[first], values[second], w))
        return values[-1] * 1

    inputs = [*torch.randn(3, 4, 4), torch.randn(4, 4) / 4]
    calls = rewritten(function, inputs, training=False).split()
    assert "our_linear" in calls
    assert "linear" not in calls
