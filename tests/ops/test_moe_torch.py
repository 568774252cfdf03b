"""moe under checkpointing, autocast, opcheck and torch.compile, and what it saves."""

import pytest
import torch
from support.moe import DIFFERENTIABLE, assert_same_bits, random_ids, random_layer
from torch.utils.checkpoint import checkpoint

from onednn_ops import Eltwise, Gate, moe

CLAMPED = {"gate": Gate(True, 1.0, 1.0), "activation": Eltwise("swish", 1.702), "transposed": True}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def small_layer(device="cpu", dtype=torch.float32, tokens=33, **options):
    return random_layer(random_ids(tokens, 2, 4), 4, 16, 24, dtype, device, **options)


def test_the_leading_arguments_are_enough_for_torch_ops(main_target):
    layer = small_layer(main_target.device, biased=False)

    def direct(x, expert_ids, expert_weights, up, down, **_):
        return torch.ops.onednn_ops.moe(x, expert_ids, expert_weights, up, down)

    assert_same_bits(layer.run(layer.x, direct), layer.run(layer.x))


@pytest.mark.parametrize(
    "options",
    [{"gate": "interleaved", "limit": 1.0, "linear_offset": 1.0}, {"gate": "none"}],
    ids=str,
)
def test_opcheck(main_target, options):
    gate = None if options["gate"] == "none" else Gate()
    layer = small_layer(main_target.device, torch.bfloat16, gate=gate, transposed=gate is None)
    x, weights, up, down, *biases = (getattr(layer, k).requires_grad_() for k in DIFFERENTIABLE)
    keywords = options | dict(zip(DIFFERENTIABLE[4:], biases, strict=True))
    arguments = x, layer.expert_ids, weights, up, down
    torch.library.opcheck(torch.ops.onednn_ops.moe, arguments, keywords)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("aot_eager", {}),
        ("aot_eager", CLAMPED),
        pytest.param("inductor", CLAMPED, marks=pytest.mark.slow),
    ],
    ids=["plain", "clamped", "inductor"],
)
def test_one_graph_serves_every_routing(main_target, backend, options):
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend=backend)
    for tokens in 8, 13, 40:
        layer = small_layer(main_target.device, tokens=tokens, **options)
        layer.expert_ids[layer.expert_ids == tokens % 3] = 3
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = layer.run(layer.x, compiled)
        assert_same_bits(got, layer.run(layer.x))
    for tokens in 0, 1:
        layer = small_layer(main_target.device, tokens=tokens, **options)
        assert_same_bits(layer.run(layer.x, compiled), layer.run(layer.x))


def test_a_gate_may_be_made_in_compiled_code():
    def function(activation, gate, **tensors):
        return moe(**tensors, activation=Eltwise("swish", 1.702), gate=Gate(True, 1.0, 1.0))

    layer = small_layer(**CLAMPED)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_bits(layer.run(None, compiled), layer.run())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_with_a_router(main_target, reentrant, compiled):
    layer = small_layer(main_target.device)
    tensors = layer.x, torch.randn_like(layer.x[:4]), layer.up, layer.down

    def block(x, router, up, down):
        weights, ids = (x @ router.T).softmax(1).topk(2)
        return moe(x, ids, weights, up, down)

    def checkpointed(*arguments):
        return checkpoint(block, *arguments, use_reentrant=reentrant)

    def gradients(function):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        function(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    if compiled:
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, gradients(checkpointed), gradients(block)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_leaves_the_routing_weights(main_target, dtype, compiled):
    layer = small_layer(main_target.device)
    layer, grad = layer.but(up=layer.up.bfloat16()), layer.x.to(dtype)
    function = torch.compile(moe, fullgraph=True, backend="aot_eager") if compiled else moe
    with torch.autocast(main_target.device, dtype):
        got = layer.run(grad, function)
    want = layer.but(**{k: getattr(layer, k).to(dtype) for k in ("x", "up", "down")}).run(grad)
    types = {"out": dtype} | {name: getattr(layer, name).dtype for name in DIFFERENTIABLE}
    assert {name: tensor.dtype for name, tensor in got.items()} == types
    assert_same_bits(got, {name: tensor.to(types[name]) for name, tensor in want.items()})


def saved_beyond_the_inputs(layer, function):
    saved, inputs = [], {getattr(layer, name).data_ptr() for name in DIFFERENTIABLE}
    layer.run(layer.x, function)  # so that nothing is compiled under the hooks
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer.run(layer.x, function)
    return {(t.shape, t.untyped_storage().nbytes()) for t in saved if t.data_ptr() not in inputs}


@pytest.mark.parametrize("compiled", [False, True])
def test_only_the_pre_activation_and_the_routing_are_saved(main_target, compiled):
    layer = small_layer(main_target.device, torch.bfloat16)
    function = torch.compile(moe, fullgraph=True, backend="aot_eager") if compiled else moe
    slots, indices = 66, 4 + 2 * 66
    for ids in layer.expert_ids, torch.full_like(layer.expert_ids, -1):
        saved = saved_beyond_the_inputs(layer.but(expert_ids=ids), function)
        assert saved == {((slots, 48), slots * 48 * 2), ((indices,), indices * 4)}


def test_a_retained_graph_gives_the_same_gradients_again(main_target):
    layer = small_layer(main_target.device)
    leaves = [getattr(layer, name).requires_grad_() for name in DIFFERENTIABLE]
    loss = moe(**vars(layer)).mul_(2).sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    layer.expert_ids.fill_(0)  # the routing was saved, and not the ids
    assert all(map(torch.equal, first, torch.autograd.grad(loss, leaves)))


def test_a_changed_weight_is_seen_by_the_next_call(main_target):
    layer = small_layer(main_target.device, biased=False)
    before = layer.run()["out"]
    layer.down.data.mul_(2)
    assert torch.equal(layer.run()["out"], 2 * before)


def test_the_float16_backward_pass_overflows_no_sooner_than_torchs(target):
    """The gradient that comes through `down` passes 65504 until the routing weight scales it."""
    x = torch.full((2, 32), 2**-5, device=target.device).half().requires_grad_()
    up, down = x.detach().new_full((1, 32, 32), 2**-5), x.detach().new_ones(1, 32, 32)
    ids, weights = torch.zeros(2, 1, device=x.device).long(), torch.full((2, 1), 2**-6).to(x.device)
    out = moe(x, ids, weights, up, down, activation="relu", gate=None)
    (got,) = torch.autograd.grad(out, x, torch.full_like(out, 2**13))
    assert got.unique().tolist() == [2**13 * 32 * 2**-6]
