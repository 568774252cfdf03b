"""route, against a router that is written one token at a time."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from support import FLOATS, chooser
from support.routing import assert_routed, route_both_ways

from onednn_ops import route

each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
# The experts, top_k, and the options.
MODELS = {
    "qwen3": (128, 8, {}),
    "olmoe": (64, 8, {"renormalize": False}),
    "llama4": (16, 1, {"scoring": "sigmoid", "renormalize": False}),
    "deepseek": (256, 8, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
    "all_of_many": (70, 70, {"groups": 70, "top_groups": 70}),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("biased", [False, True])
def test_the_routers_of_known_models(target, model, biased):
    experts, top_k, options = MODELS[model]
    logits, grad = (torch.randn(37, n, device=target.device) for n in (experts, top_k))
    bias = torch.randn(experts, device=target.device) / 50 if biased else None
    got = route_both_ways(logits, top_k, grad, bias=bias, **options)
    assert assert_routed(got, logits, top_k, grad, bias=bias, **options).float().mean() < 0.5


@hypothesis.settings(max_examples=25)
@hypothesis.given(data=st.data())
def test_any_size_stride_type_and_option(target, data):
    draw = chooser(data)
    torch.manual_seed(data.draw(st.integers(0, 99)))
    tokens, groups, size = draw(3, 1, 0, 70), draw(1, 2, 5, 37), draw(1, 2, 7, 33)
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(top_groups * size, 40)))
    logits = (draw(1, 20) * torch.randn(groups * size, 2 * tokens)).to(target.device, draw(*FLOATS))
    logits = draw(logits.T[::2], logits.T[:tokens].contiguous())
    grad = torch.randn(top_k, tokens, device=target.device).T
    bias = torch.randn(groups * size, 2).to(target.device, draw(*FLOATS))[:, 1]
    options = {"scoring": draw("softmax", "sigmoid"), "renormalize": draw(True, False)}
    options |= {"bias": draw(None, bias), "scale": draw(1.0, -2.5)}
    options |= draw({}, {"groups": groups, "top_groups": top_groups})
    assert_routed(route_both_ways(logits, top_k, grad, **options), logits, top_k, grad, **options)


@each_scoring
def test_of_equals_the_lower_index_wins(target, scoring):
    logits = torch.zeros(2, 96, device=target.device)
    logits[0, ::2], logits[1, [70, 33, 65]] = -0.0, 1
    want = [[0, 1, 2, 3], [33, 65, 70, 0]]
    assert route(logits, 4, scoring=scoring)[0].tolist() == want
    assert route(logits, 4, scoring=scoring, bias=logits.new_ones(96))[0].tolist() == want
    grouped = route(logits, 4, scoring=scoring, groups=6, top_groups=2)[0]
    assert grouped.tolist() == [[0, 1, 2, 3], [33, 65, 70, 32]]


def test_an_expert_outside_the_best_groups_loses_to_any_inside(target):
    logits = torch.tensor([[0, 0, 9, -torch.inf]], device=target.device)
    bias = logits.new_tensor([-5, -6, -5, -50])
    ids, weights = route(logits, 2, scoring="sigmoid", bias=bias, groups=2, top_groups=1)
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]], [[0.5, 0.5]])


@each_scoring
def test_masked_experts_get_no_weight_and_no_gradient(target, scoring):
    logits = torch.tensor([[-torch.inf, 0, -torch.inf]], device=target.device)
    ids, weights, d_logits = route_both_ways(logits, 2, logits.new_ones(1, 2), scoring=scoring)
    assert (ids.tolist(), weights.tolist(), d_logits.tolist()) == ([[1, 0]], [[1, 0]], [[0] * 3])


def test_sigmoids_that_underflow_keep_their_shares(target):
    logits = torch.tensor([[-300, -301, -500.0]], device=target.device)
    weights = route(logits, 2, scoring="sigmoid")[1]
    assert weights.tolist()[0] == pytest.approx([math.e / (1 + math.e), 1 / (1 + math.e)])


@each_scoring
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("grouping", [{}, {"groups": 4, "top_groups": 1}], ids=["", "grouped"])
def test_nan_reaches_its_tokens_weights_alone(target, scoring, renormalize, biased, grouping):
    logits = torch.randn(3, 40, device=target.device)
    logits[1, 37] = -torch.nan
    bias = logits[0] if biased else None
    ids, weights = route(logits, 2, scoring=scoring, renormalize=renormalize, bias=bias, **grouping)
    assert weights.isnan().any(1).tolist() == [False, True, False]
    assert 0 <= ids.min() <= ids.max() < 40


def test_ids_that_were_spoilt_before_backward_stay_inside_the_logits(target):
    logits = torch.randn(2, 8, device=target.device, requires_grad=True)
    ids, weights = route(logits, 2)
    ids.data[0] = ids.new_tensor([-(2**40), 2**40])
    assert torch.autograd.grad(weights.square().sum(), logits)[0].isfinite().all()


def test_leading_sizes_float64_and_the_registered_operator():
    logits, bias = torch.randn(2, 3, 8, dtype=torch.float64), torch.randn(8, dtype=torch.float64)
    options = {"scoring": "sigmoid", "bias": bias, "groups": 2, "top_groups": 1, "scale": 2.0}
    ids, weights = route(logits, 2, **options)
    assert (ids.shape, weights.shape, weights.dtype) == ((2, 3, 2), (2, 3, 2), torch.float64)
    flat = torch.ops.onednn_ops.route(logits.flatten(0, 1), 2, **options)
    assert all(torch.equal(a.flatten(0, 1), b) for a, b in zip((ids, weights), flat, strict=True))
    assert torch.equal(route(logits[1, 2], 2, **options)[0], ids[1, 2])
    assert torch.autograd.gradcheck(lambda t: route(t, 2, **options)[1], logits.requires_grad_())


def test_a_bias_gets_no_gradient():
    logits, bias = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    assert not route(logits.detach(), 2, bias=bias)[1].requires_grad
    route(logits, 2, bias=bias)[1].square().sum().backward()
    assert bias.grad is None
    assert logits.grad.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.tensor(1.0)}, ValueError, r"logits must have shape \[..., E\]"),
        ({"logits": torch.ones(3, 8).int()}, TypeError, "logits must be torch.float32 or"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": 9}, ValueError, "top_k must be from 1 to experts=8"),
        ({"logits": torch.ones(1, 2000), "top_k": 1025}, ValueError, "must be at most 1024"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of softmax, sigmoid"),
        ({"scoring": None}, ValueError, "scoring must be one of softmax, sigmoid"),
        ({"renormalize": 1}, TypeError, "renormalize must be True or False"),
        ({"bias": torch.ones(7)}, ValueError, r"bias must have shape \[E=8\]"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"groups": 2}, ValueError, "groups and top_groups go together"),
        ({"groups": 3, "top_groups": 1}, ValueError, "groups must divide the 8 experts"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups must be from 1 to groups=2"),
        ({"groups": 8, "top_groups": 1}, ValueError, "top_k=2 is more than the 1 experts"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        route(**{"logits": torch.ones(3, 8), "top_k": 2} | changes)
