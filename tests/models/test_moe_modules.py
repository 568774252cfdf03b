"""nn.Experts and nn.MoE."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
from support.moe import Layer, assert_within, expected, random_ids
from torch.utils.checkpoint import checkpoint

from onednn_ops import Eltwise, Gate, linear, optimize, route
from onednn_ops.nn import Experts, MoE, Routing

each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])


def small_moe(**options):
    return MoE(16, 24, 5, 2, **options)


def plain_moe(layer, x, scoring, renormalize):
    """The result and the balancing loss, with every expert run on every token."""
    logits = x @ layer.router.weight.T
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    chosen = torch.zeros_like(scores).scatter(1, scores.topk(2).indices, 1)
    weights = F.normalize(scores * chosen, p=1) if renormalize else scores * chosen
    g, u = (x @ layer.experts.up.mT).chunk(2, 2)
    out = torch.einsum("te,eth->th", weights, (F.silu(g) * u) @ layer.experts.down.mT)
    return out, 5 * (chosen.mean(0) / 2) @ F.normalize(scores, p=1).mean(0)


def result_and_loss(layer, x):
    routing = layer.route(x)
    return layer(x, routing), layer.balancing_loss(routing)


def with_gradients(function, layer, x):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    out, loss = function(layer, x)
    (out.square().sum() + loss).backward()
    return out.detach(), loss.detach(), x.grad, *(p.grad for p in layer.parameters())


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": True, "gate": Gate(True, None, 1.0)}, {"gate": None, "activation": "gelu"}],
    ids=["plain", "biased", "ungated"],
)
def test_experts_are_the_operator_on_their_parameters(main_target, options):
    device = main_target.device
    module = Experts(16, 24, 3, device=device, dtype=torch.bfloat16, **options)
    x, ids = torch.randn(9, 16, device=device).bfloat16(), random_ids(9, 2, 3).to(device)
    weights = torch.rand(9, 2, device=device)
    out = module(x, ids, weights)
    out.backward(x)

    arguments = {"up_bias": None, "down_bias": None, "activation": "silu", "gate": Gate()}
    arguments |= {name: value for name, value in options.items() if name != "bias"}
    want = expected(Layer(x, ids, weights, **arguments | module.state_dict()), x)
    assert_within({"out": out, **{name: p.grad for name, p in module.named_parameters()}}, want)


@each_scoring
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_layer_and_its_loss_match_plain_pytorch(main_target, scoring, renormalize):
    layer = small_moe(scoring=scoring, renormalize=renormalize, device=main_target.device)
    x = torch.randn(33, 16, device=main_target.device)
    got = with_gradients(result_and_loss, layer, x)
    wide = copy.deepcopy(layer).double()
    want = with_gradients(lambda *given: plain_moe(*given, scoring, renormalize), wide, x.double())
    torch.testing.assert_close(got, [tensor.float() for tensor in want])
    assert torch.equal(layer(x), got[0])
    assert torch.equal(layer.balancing_loss(x), got[1])


def test_state_dict_and_initialisation():
    state = MoE(400, 100, 3, 2, bias=True, dtype=torch.float16).state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == {
        "router.weight": (3, 400),
        "experts.up": (3, 200, 400),
        "experts.down": (3, 400, 100),
        "experts.up_bias": (3, 200),
        "experts.down_bias": (3, 400),
    }
    for name, tensor in state.items():
        bound = 0.1 if "down" in name else 0.05
        assert tensor.dtype == torch.float16
        assert 0.9 * bound < tensor.abs().max() <= 1.001 * bound
    ungated = Experts(4, 6, 3, gate=None).state_dict()
    assert {name: t.shape for name, t in ungated.items()} == {"up": (3, 6, 4), "down": (3, 4, 6)}


@hypothesis.settings(max_examples=30)
@hypothesis.given(leading=st.lists(st.integers(0, 3), max_size=3))
def test_any_leading_dimensions(leading):
    torch.manual_seed(0)
    layer, x = small_moe(), torch.randn(*leading, 16)
    got = with_gradients(result_and_loss, layer, x)
    want = with_gradients(result_and_loss, layer, x.view(-1, 16))
    assert got[0].shape == x.shape
    torch.testing.assert_close([t.flatten() for t in got], [t.flatten() for t in want])
    assert layer.token_counts(x).sum() == 2 * x.numel() // 16
    assert x.numel() or got[1] == 0


@pytest.mark.parametrize("autocast", [False, True])
def test_the_router_works_in_float32(main_target, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    layer = MoE(2, 8, 2, 1, device=main_target.device, dtype=dtype)
    layer.router.weight.data.copy_(torch.tensor([[1, 0], [1, 2**-12]]))
    x = layer.router.weight.new_ones(1, 2)
    with torch.autocast(main_target.device, torch.bfloat16, enabled=autocast):
        routing, out, loss = layer.route(x), layer(x), layer.balancing_loss(x)
    assert routing.logits.tolist() == [[1, 1 + 2**-12]]
    assert routing.expert_ids.tolist() == [[1]]
    assert routing.expert_weights.dtype == loss.dtype == torch.float32
    assert out.dtype == torch.bfloat16


@each_scoring
@pytest.mark.parametrize("level", [-200, 200])
def test_saturated_scores_still_rank_and_sum_to_one(scoring, level):
    layer = MoE(1, 4, 3, 2, scoring=scoring)
    layer.router.weight.data.copy_(torch.tensor([[0.0], [2], [1]]) + level)
    routing = layer.route(torch.ones(1))
    assert routing.expert_ids.tolist() == [1, 2]
    assert routing.expert_weights.sum().item() == pytest.approx(1)


def test_counts_and_loss_at_the_extremes():
    layer = MoE(4, 4, 4, 1)
    layer.router.weight.data.copy_(100 * torch.eye(4))
    even, collapsed = torch.eye(4).repeat(3, 1), torch.eye(4)[[2] * 12]
    assert layer.token_counts(even).tolist() == [3] * 4
    assert layer.token_counts(collapsed).tolist() == [0, 0, 12, 0]
    assert (layer.balancing_loss(even), layer.balancing_loss(collapsed)) == (1, 4)


def test_descending_the_loss_evens_the_load():
    layer, x = small_moe(), torch.randn(500, 16) + 2
    optimizer, before = torch.optim.SGD(layer.router.parameters(), 0.05), layer.token_counts(x)
    for _ in range(60):
        optimizer.zero_grad()
        layer.balancing_loss(x).backward()
        optimizer.step()
    assert layer.token_counts(x).float().std() < before.float().std() / 5


@each_scoring
def test_masked_tokens_count_for_nothing(scoring):
    layer, x, mask = small_moe(scoring=scoring), torch.randn(3, 7, 16), torch.rand(3, 7) < 0.6
    assert torch.equal(layer.token_counts(x, mask), layer.token_counts(x[mask]))
    routing = layer.route(x)
    logits = routing.logits.detach().masked_fill(~mask[..., None], torch.nan).requires_grad_()
    loss = layer.balancing_loss(routing._replace(logits=logits), mask)
    torch.testing.assert_close(loss, layer.balancing_loss(x[mask]))
    assert not torch.autograd.grad(loss, logits)[0][~mask].any()
    assert layer.balancing_loss(x, torch.zeros_like(mask)) == 0


def test_a_routing_may_be_edited():
    layer, x = small_moe(), torch.randn(3, 16)
    ids = torch.tensor([[-1, 5], [4, 4], [0, 2**31 - 1]], dtype=torch.int32)
    routing = layer.route(x)._replace(expert_ids=ids)
    assert layer.token_counts(routing).tolist() == [1, 0, 0, 0, 2]
    assert layer(x, routing).any(1).tolist() == [False, True, True]


def test_a_hook_on_the_router_collects_a_models_losses():
    model, x, seen = torch.nn.Sequential(small_moe(), small_moe()), torch.randn(9, 16), []
    model[1].router.register_forward_hook(lambda _, inputs, routing: seen.append(routing))
    model(x)
    (routing,) = seen
    assert isinstance(routing, Routing)
    assert model[1].balancing_loss(routing) == model[1].balancing_loss(model[0](x))


def test_nothing_reads_a_value_on_the_host():
    layer, x = small_moe(device="meta"), torch.empty(2, 3, 16, device="meta")
    assert with_gradients(result_and_loss, layer, x)[0].shape == x.shape
    assert layer.token_counts(x, x[..., 0] > 0).shape == (5,)


def test_a_captured_graph_follows_new_tokens(gpu_target):
    gpu = torch.get_device_module(gpu_target.device)
    layer = MoE(64, 64, 8, 2, device=gpu_target.device, dtype=torch.bfloat16).requires_grad_(False)
    x = layer.router.weight.new_zeros(40, 64)

    def step():
        return *result_and_loss(layer, x), layer.token_counts(x)

    graph = gpu.CUDAGraph() if gpu_target.device == "cuda" else gpu.XPUGraph()
    step()
    with gpu.graph(graph):
        captured = step()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_meta(module):
    options = {"activation": module.experts.activation, "gate": module.experts.gate}
    built = small_moe(bias=True, device="meta", **options).to_empty(device="cpu")
    built.load_state_dict(module.state_dict())
    return built


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save, through_meta],
)
def test_copies_of_a_layer_that_has_run_agree_and_share_nothing(duplicate):
    layer = small_moe(bias=True, activation=Eltwise("swish", 1.702), gate=Gate(True, 0.5, 1.0))
    x = torch.randn(5, 16)
    want = result_and_loss(layer, x)
    twin = duplicate(layer)
    layer.reset_parameters()
    assert all(map(torch.equal, result_and_loss(twin, x), want))
    assert not any(map(torch.equal, layer.parameters(), twin.parameters()))


def test_four_threads_share_one_layer():
    layer, inputs = small_moe(), [torch.randn(20 + count, 16) for count in range(4)]
    alone = [result_and_loss(layer, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: result_and_loss(layer, x), inputs * 8))
    torch.testing.assert_close(together, alone * 8, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_losss_gradient(reentrant):
    def checkpointed(*arguments):
        return checkpoint(result_and_loss, *arguments, use_reentrant=reentrant)

    layer, x = small_moe(), torch.randn(33, 16)
    got, want = (with_gradients(f, layer, x) for f in (checkpointed, result_and_loss))
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("autocast", [False, True])
def test_one_graph_serves_every_input(autocast):
    torch.compiler.reset()
    layer = small_moe(bias=True, scoring="sigmoid", gate=Gate(limit=0.5))

    def forward(layer, x):
        with torch.autocast("cpu", enabled=autocast):
            return result_and_loss(layer, x)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (3, 7), (4, 9):
        x = torch.randn(*shape, 16)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = with_gradients(compiled, layer, x)
        torch.testing.assert_close(got, with_gradients(forward, layer, x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"hidden": -1}, ValueError, "hidden must not be negative"),
        ({"intermediate": 8 / 3}, TypeError, "intermediate must be an integer"),
        ({"top_k": 0}, ValueError, "top_k must be from 1 to experts=4"),
        ({"top_k": 5}, ValueError, "top_k must be from 1 to experts=4"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of softmax, sigmoid"),
        ({"groups": 3, "top_groups": 1}, ValueError, "groups must divide the 4 experts"),
        ({"shared_intermediate": -1}, ValueError, "shared_intermediate must not be negative"),
        ({"activation": "swiglu"}, ValueError, "activation must be one of"),
        ({"gate": True}, TypeError, "gate must be a Gate"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_at_construction(changes, error, message):
    with pytest.raises(error, match=message):
        MoE(**{"hidden": 8, "intermediate": 8, "experts": 4, "top_k": 2} | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: m(x[..., :8]), ValueError, r"x must have shape \[..., hidden=16\]"),
        (lambda m, x: m(x.sum()), ValueError, "x must have shape"),
        (lambda m, x: m(x.long()), TypeError, "x must be torch.float32 or"),
        (lambda m, x: m(x.half()), TypeError, "up must have x's type"),
        (lambda m, x: m(x.to("meta")), ValueError, "x is on meta"),
        (lambda m, x: m(x, x), TypeError, "routing must be a Routing"),
        (lambda m, x: m(x, m.route(x.transpose(0, 1))), ValueError, "expert_ids must have shape"),
        (lambda m, x: m.experts(x, x.long(), None), TypeError, "expert_weights must be a tensor"),
        (lambda m, x: m.token_counts([1.0]), TypeError, "x must be a tensor"),
        (lambda m, x: m.token_counts(x, x[..., 0]), TypeError, "mask must be torch.bool"),
        (lambda m, x: m.balancing_loss(x, x[0, :, 0] > 0), ValueError, "mask must have one value"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(small_moe(), torch.randn(2, 3, 16))


@each_scoring
def test_the_z_loss_is_the_mean_squared_logsumexp_of_the_counted_tokens(scoring):
    layer, x, mask = small_moe(scoring=scoring), torch.randn(3, 7, 16), torch.rand(3, 7) < 0.6
    want = (x[mask] @ layer.router.weight.T).exp().sum(1).log().square().mean()
    routing = layer.route(x)
    padded = routing._replace(logits=routing.logits.masked_fill(~mask[..., None], torch.nan))
    got = layer.z_loss(padded, mask)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(t, layer.router.weight) for t in (got, want)))
    assert layer.z_loss(x[:0]) == 0


def test_the_balancing_bias_evens_the_load_and_stays_float32():
    layer = small_moe(scoring="sigmoid", balancing_bias=True)
    layer.update_balancing_bias(torch.tensor([9, 1, 5, 5, 5]), rate=1 + 2**-12)
    want = [-1 - 2**-12, 1 + 2**-12, 0, 0, 0]
    assert layer.bfloat16().state_dict()["router.balancing_bias"].tolist() == want
    layer.reset_parameters()
    x = (torch.randn(500, 16) + 1).bfloat16()
    before = layer.token_counts(x)
    for _ in range(100):
        layer.update_balancing_bias(layer.token_counts(x), rate=0.005)
    assert layer.token_counts(x).float().std() < before.float().std() / 5
    with pytest.raises(ValueError, match=r"counts must have shape \[experts=5\]"):
        layer.update_balancing_bias(before[:4])
    with pytest.raises(RuntimeError, match="make it with balancing_bias=True"):
        small_moe().update_balancing_bias(before)


def test_the_router_makes_no_float32_copy_of_x():
    layer, x = small_moe(dtype=torch.bfloat16), torch.randn(9, 16).bfloat16().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer.route(x)
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [x.data_ptr()]


def test_a_router_may_be_wider_than_its_experts():
    layer, x = small_moe(dtype=torch.bfloat16), torch.randn(9, 16).bfloat16()
    layer.router.float().reset_parameters()
    torch.testing.assert_close(layer.route(x).logits, x.float() @ layer.router.weight.T)
    assert layer(x).dtype == torch.bfloat16


def test_a_layer_with_every_option_is_packed_compiled_and_pickled():
    options = {"groups": 3, "top_groups": 2, "router_bias": True, "balancing_bias": True}
    layer = optimize(MoE(32, 32, 6, 2, shared_intermediate=64, **options), weights="int8")
    assert (layer.shared.up.format, layer.router.weight.dtype) == ("int8", torch.float32)
    x = torch.randn(2, 5, 32)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))
    assert torch.equal(through_torch_save(layer)(x), layer(x))


@pytest.mark.parametrize("used", [[1], [2], [1, 2]], ids=["weights", "logits", "both"])
def test_the_routers_one_call_has_the_bits_of_linear_and_route(main_target, used):
    layer = small_moe(router_bias=True, dtype=torch.bfloat16).to(main_target.device)
    x = torch.randn(3, 7, 16).to(layer.router.weight).requires_grad_()
    leaves = [x, layer.router.weight, torch.nn.init.normal_(layer.router.bias)]
    logits = linear(*leaves, out_dtype=torch.float32)
    results = []
    for routing in layer.route(x), (*route(logits, layer.router.top_k), logits):
        loss = sum(routing[index].square().sum() for index in used)
        results.append([*routing, *torch.autograd.grad(loss, leaves)])
    assert all(map(torch.equal, *results))
