"""IPEX's modules: against their formulas, and under `make test-ipex` against IPEX itself."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import with_gradients
from support.docs import run_examples
from torch import nn

import onednn_ops
from onednn_ops.integrations import ipex

FORMULAS = {
    "LinearSilu": lambda layer, x: F.silu(layer(x)),
    "LinearRelu": lambda layer, x: layer(x).clamp(min=0),
    "LinearGelu": lambda layer, x: layer(x) * torch.special.ndtr(layer(x)),
    "LinearNewGelu": lambda layer, x: (
        (h := layer(x)) / 2 * (1 + (math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)).tanh())
    ),
    "LinearMul": lambda layer, x, y: layer(x) * y,
    "LinearSiluMul": lambda layer, x, y: F.silu(layer(x)) * y,
    "LinearAdd": lambda layer, x, y: layer(x) + y,
    "LinearAddAdd": lambda layer, x, y, z: layer(x) + y + z,
    "Linear2SiluMul": lambda layer, other, x: F.silu(layer(x)) * other(x),
}
each_linear = pytest.mark.parametrize("name", FORMULAS)
EXPERTS, HIDDEN, INTERMEDIATE = 8, 64, 32


def linear_case(name, device="cpu", dtype=torch.float32, make=nn.Linear):
    names = list(inspect.signature(FORMULAS[name]).parameters)
    layers = [make(32, 64).to(device, dtype) for _ in range(names.index("x"))]
    terms = [torch.randn(2, 5, 64) for _ in names[len(layers) + 1 :]]
    return layers, [t.to(device, dtype) for t in (torch.randn(2, 5, 32), *terms)]


def assert_follows_formula(name, layers, inputs):
    def results(function):
        leaves = [t.detach().requires_grad_() for t in inputs]
        out = function(*leaves)
        parameters = [p for layer in layers for p in layer.parameters()]
        return out, torch.autograd.grad(out.sin().sum(), [*leaves, *parameters])

    want = results(lambda *leaves: FORMULAS[name](*layers, *leaves))
    torch.testing.assert_close(results(getattr(ipex, name)(*layers)), want)


@each_linear
def test_a_linear_module_and_its_gradients(main_target, name):
    assert_follows_formula(name, *linear_case(name, main_target.device))


@pytest.mark.parametrize("name", ["LinearSilu", "LinearNewGelu", "LinearAdd"])
@pytest.mark.parametrize("make", [nn.Linear, onednn_ops.nn.Linear])
def test_it_is_one_fused_call(name, make):
    layers, inputs = linear_case(name, make=make)
    assert type(getattr(ipex, name)(*layers)(*inputs).grad_fn).__name__ == "DenseBackward"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(*sizes):
    layer = nn.Linear(*sizes)
    layer.register_forward_hook(lambda module, inputs, out: -out)
    return layer


def patched(*sizes):
    layer = nn.Linear(*sizes)
    layer.forward = lambda x: nn.Linear.forward(layer, x.flip(0))
    return layer


@each_linear
@pytest.mark.parametrize(
    "make",
    [
        Doubling,
        hooked,
        patched,
        lambda *sizes: nn.Linear(*sizes, bias=False),
        lambda *sizes: nn.Sequential(nn.Linear(*sizes)),
        lambda *sizes: onednn_ops.nn.Linear(*sizes, activation="tanh"),
        lambda *sizes: nn.utils.parametrizations.weight_norm(nn.Linear(*sizes)),
    ],
)
def test_a_layer_keeps_its_own_behaviour(name, make):
    assert_follows_formula(name, *linear_case(name, make=make))


@pytest.mark.parametrize("y", [torch.randn(64), torch.randn(3, 2, 5, 64), torch.randn(2, 5, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_addend_broadcasts_and_promotes_as_in_torch(y, dtype):
    layers, (x, _) = linear_case("LinearAdd")
    torch.testing.assert_close(
        ipex.LinearAdd(*layers)(x, y.to(dtype)), layers[0](x) + y.to(dtype), atol=1e-5, rtol=0
    )


def moe_case(tokens=19, device="cpu", dtype=torch.float32):
    """x, the router's logits, W1, W2 and W3."""
    wide, narrow = (EXPERTS, INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    weights = [torch.randn(shape) / shape[2] ** 0.5 for shape in (wide, narrow, wide)]
    x, *weights = (t.to(device, dtype) for t in (torch.randn(tokens, HIDDEN), *weights))
    return x, torch.randn(tokens, EXPERTS).to(device), *weights


def built(modules, w1, w2, w3, apart, **options):
    weights = (w1, w2, w3) if apart else (torch.cat([w1, w3], 1), w2)
    return modules.GatedMLPMOE(*weights, **options)


def least_likely(*, hidden_states, gating_output, topk, renormalize):
    weights, ids = (-gating_output).sigmoid().topk(topk)
    return weights, ids.int()


GROUPED = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
ROUTINGS = {
    "plain": {"renormalize": False},
    "renormalized": {},
    "custom": {"custom_routing_function": least_likely},
    "grouped": {**GROUPED, "renormalize": False},
    "corrected": {
        **GROUPED,
        "scoring_func": "sigmoid",
        "e_score_correction_bias": torch.arange(EXPERTS) / 20,
    },
}
each_routing = pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
each_form = pytest.mark.parametrize("apart", [False, True], ids=["W13", "W1, W3"])


def call(module, x, logits, **options):
    options = {"use_grouped_topk": False, "top_k": 3, "renormalize": True} | options
    options = {k: v.to(x.device) if torch.is_tensor(v) else v for k, v in options.items()}
    return module(x, router_logits=logits, **options)


def chosen(logits, top_k=3, renormalize=True, scoring_func="softmax", **options):
    """One token's weight for each of its experts."""
    if "custom_routing_function" in options:
        return {e: (-logits[e]).sigmoid() for e in logits.argsort()[:top_k].tolist()}
    scores = logits.softmax(0) if scoring_func == "softmax" else logits.sigmoid()
    scores = scores + options.get("e_score_correction_bias", torch.zeros(1)).to(scores.device)
    groups = [g.tolist() for g in torch.arange(EXPERTS).chunk(options.get("num_expert_group", 1))]
    groups.sort(key=lambda group: -scores[group].max().item())
    allowed = [e for group in groups[: options.get("topk_group")] for e in group]
    best = sorted(allowed, key=lambda e: -scores[e].item())[:top_k]
    return {e: scores[e] / (scores[best].sum() if renormalize else 1) for e in best}


def loop(x, logits, w1, w2, w3, **routing):
    rows = [
        sum(
            weight * (w2[e] @ (F.silu(w1[e] @ row) * (w3[e] @ row)))
            for e, weight in chosen(scores, **routing).items()
        )
        for row, scores in zip(x, logits, strict=True)
    ]
    return torch.stack(rows)


@each_routing
@each_form
def test_moe_and_its_gradients(main_target, routing, apart):
    inputs = moe_case(7, main_target.device)
    grad = torch.randn_like(inputs[0])
    got = with_gradients(
        lambda x, logits, *weights: call(built(ipex, *weights, apart), x, logits, **routing),
        inputs,
        grad,
    )
    torch.testing.assert_close(got, with_gradients(lambda *t: loop(*t, **routing), inputs, grad))


@given(st.data(), st.sampled_from([1, 2, 4, 8]), st.booleans())
def test_any_grouping(data, groups, renormalize):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    kept = data.draw(st.integers(1, groups))
    routing = {
        **GROUPED,
        "num_expert_group": groups,
        "topk_group": kept,
        "top_k": data.draw(st.integers(1, EXPERTS)),  # past the kept groups, weights are 0
        "renormalize": renormalize,
    }
    x, logits, *weights = moe_case(3)
    got = call(built(ipex, *weights, False), x, logits, **routing)
    torch.testing.assert_close(got, loop(x, logits, *weights, **routing))


@each_form
def test_fp8_weights_are_multiplied_by_their_experts_scales(apart):
    x, logits, *weights = moe_case()
    w1, w2, w3 = (w.to(torch.float8_e4m3fn).float() for w in weights)
    first, second = torch.rand(2, EXPERTS, 1, 1) + 0.5
    stored = (w1, w2, w3) if apart else (torch.cat([w1, w3], 1), w2)
    module = ipex.GatedMLPMOE(
        *(w.to(torch.float8_e4m3fn) for w in stored),
        w1_scale_inv=first.flatten(),
        w2_scale_inv=second.flatten(),
    )
    values = w1 * first, w2 * second, w3 * first
    torch.compiler.reset()
    for run in module, torch.compile(module, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(call(run, x, logits), loop(x, logits, *values))


@each_form
def test_moe_follows_its_weights_and_takes_no_tokens(apart):
    x, logits, *weights = moe_case()
    module = built(ipex, *weights, apart)
    before = call(module, x, logits)
    weights[1].mul_(2)
    assert torch.equal(call(module, x, logits), 2 * before)
    assert call(module, x[:0], logits[:0], **GROUPED).shape == (0, HIDDEN)
    assert call(module.bfloat16(), x.bfloat16(), logits).dtype == torch.bfloat16


def test_modules_compile_to_one_graph():
    x, logits, *weights = moe_case()
    moe, add = built(ipex, *weights, False), ipex.LinearAdd(nn.Linear(HIDDEN, HIDDEN))

    def block(x, logits):
        return add(call(moe, x, logits, **GROUPED), x)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (19, "default"), (5, "fail_on_recompile"):
        inputs = x[:tokens].clone(), logits[:tokens].clone()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), block(*inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "top_k must be from 1 to the 8 experts; got 9"),
        ({"scoring_func": "sigmoid"}, "'sigmoid' with use_grouped_topk"),
        ({**GROUPED, "scoring_func": "tanh"}, "got 'tanh'"),
        ({"use_grouped_topk": True}, "needs a num_expert_group .* got None"),
        ({**GROUPED, "num_expert_group": 3}, "divides the 8 experts; got 3"),
        ({**GROUPED, "topk_group": 5}, "topk_group from 1 to num_expert_group=4; got 5"),
        ({**GROUPED, "e_score_correction_bias": torch.ones(3)}, r"bias must have shape \[E=8\]"),
    ],
)
def test_bad_routing_is_named(options, message):
    x, logits, *weights = moe_case()
    with pytest.raises(ValueError, match=message):
        call(built(ipex, *weights, False), x, logits, **options)


def test_bad_weights_and_inputs_are_named():
    x, logits, w1, w2, w3 = moe_case()
    with pytest.raises(ValueError, match=r"W13 must have shape \[E=8, 2I=64, H=64\]"):
        ipex.GatedMLPMOE(w1, w2)
    with pytest.raises(ValueError, match="so it needs w2_scale_inv"):
        ipex.GatedMLPMOE(w1, w2.to(torch.float8_e4m3fn), w3)
    with pytest.raises(ValueError, match=r"router_logits must have shape \[T=19, E=8\]"):
        call(ipex.GatedMLPMOE(w1, w2, w3), x, logits[:, :4])
    with pytest.raises(TypeError, match="linear_m must be a module"):
        ipex.Linear2SiluMul(nn.Linear(2, 2), w1)


def test_the_manuals_example():
    assert run_examples("ipex.md")["z"].shape == (10, 64)


@pytest.fixture
def real():
    return pytest.importorskip("intel_extension_for_pytorch.llm.modules", reason="make test-ipex")


@pytest.mark.parametrize("name", ipex.__all__)
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_signatures_are_ipexs(real, name, method):
    ours, theirs = (
        [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(getattr(module, method)).parameters.values()
        ]
        for module in (getattr(ipex, name), getattr(real, name))
    )
    # The scales are in IPEX's XPU release alone.
    assert theirs in (ours, [p for p in ours if not p[0].endswith("_scale_inv")])


def assert_close_to_ipex(ours, theirs, exact):
    """IPEX rounds after each step. In bf16, ours is at least about as near to float32."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if ours.dtype == torch.float32:
        torch.testing.assert_close(ours, theirs)
        return
    step = torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=2 * step, atol=2 * step * exact.abs().max())
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@each_linear
@each_type
@torch.no_grad()
def test_a_linear_module_equals_ipexs(real, name, dtype):
    layers, inputs = linear_case(name, dtype=dtype)
    ours, theirs = getattr(ipex, name)(*layers), getattr(real, name)(*layers)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    exact = copy.deepcopy(ours).float()(*(t.float() for t in inputs))
    assert_close_to_ipex(ours(*inputs), theirs(*inputs), exact)


@each_routing
@each_form
@each_type
@pytest.mark.parametrize("use_prepack", [False, True])
@torch.no_grad()
def test_moe_equals_ipexs(real, routing, apart, dtype, use_prepack):
    if use_prepack and dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("IPEX cannot prepack bf16 on this processor")
    x, logits, *weights = moe_case(dtype=dtype)
    ours, theirs = (
        call(
            built(m, *copy.deepcopy(weights), apart, use_prepack=use_prepack), x, logits, **routing
        )
        for m in (ipex, real)
    )
    assert_close_to_ipex(
        ours, theirs, loop(x.float(), logits, *(w.float() for w in weights), **routing)
    )
