"""moe's routing at its edges: many experts, many slots, and ids that are skipped."""

import pytest
import torch
from support.moe import assert_right, assert_same_bits, ids_for, random_ids, random_layer

from onednn_ops._runtime.problems import split_routing

# Tokens, top_k and experts, around the sizes at which the SYCL kernels divide their work.
SIZES = [
    (1, 1, 1),
    (1, 8, 128),
    (257, 1, 3),
    (64, 8, 256),
    (171, 3, 257),
    (341, 3, 1024),
    (128, 8, 1025),
    (9, 70, 2100),
    (1000, 7, 1300),
    (4096, 8, 128),
    (11_003, 3, 40),
]


def routing_of(ids, experts, device):
    """What the forward pass saves. It is the only tensor of integers among that."""
    layer, saved = random_layer(ids, experts, 1, 1, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer.run(layer.x, wanted=["expert_weights"])
    (routing,) = (tensor for tensor in saved if not tensor.is_floating_point())
    return [part.cpu().long() for part in split_routing(routing, ids.numel())]


def assert_sorted(ids, experts, device):
    offsets, row_of_slot, token_of_row = routing_of(ids, experts, device)
    flat = ids.flatten().tolist()
    slots = sorted((s for s, id in enumerate(flat) if 0 <= id < experts), key=flat.__getitem__)
    slots = torch.tensor(slots, dtype=torch.int64)
    assert torch.equal(offsets, ids.flatten()[slots].bincount(minlength=experts).cumsum(0))
    rows = torch.full_like(row_of_slot, -1).index_put((slots,), torch.arange(len(slots)))
    assert torch.equal(row_of_slot, rows)
    assert torch.equal(token_of_row[: len(slots)], slots // ids.shape[1])
    assert ((token_of_row >= 0) & (token_of_row < len(ids))).all()  # a gather may read them all


@pytest.mark.parametrize(("tokens", "top_k", "experts"), SIZES)
def test_rows_are_sorted_by_expert_and_then_by_slot(main_target, tokens, top_k, experts):
    assert_sorted(random_ids(tokens, top_k, experts), experts, main_target.device)


@pytest.mark.parametrize("tokens", [100, 17_000])
@pytest.mark.parametrize("expert", [-1, 0, 1029])
def test_every_slot_has_the_same_id(main_target, expert, tokens):
    assert_sorted(torch.full((tokens, 2), expert), 1030, main_target.device)


@pytest.mark.parametrize(
    ("ids", "experts"),
    [
        (lambda: torch.randint(1020, 1031, (300, 4)), 1030),
        (lambda: random_ids(11_003, 3, 5), 5),
        (lambda: torch.full((300, 2), 2), 4),
        (lambda: random_ids(7, 19, 30), 30),
    ],
    ids=["1030_experts", "33009_slots", "one_expert_twice", "top_19"],
)
def test_the_whole_layer_at_those_edges(main_target, ids, experts):
    assert_right(random_layer(ids(), experts, 8, 8, torch.bfloat16, main_target.device))


def test_ids_of_either_type_and_any_stride(main_target):
    layer = random_layer(random_ids(400, 3, 4), 4, 8, 8, device=main_target.device)
    want = assert_right(layer, layer.x)
    for ids in layer.expert_ids, layer.expert_ids.int():
        for view in ids, ids.T.contiguous().T, ids.repeat_interleave(2, 1)[:, 1::2]:
            assert_same_bits(layer.but(expert_ids=view).run(layer.x), want)
    assert_right(layer.but(expert_ids=torch.arange(3, device=layer.x.device).expand(400, 3)))


@pytest.mark.parametrize(
    ("dtype", "unused"),
    [
        (torch.int64, [2**32, 2**32 + 1, 2**31, 1 - 2**32, 2**63 - 1, -(2**63)]),
        (torch.int32, [2, 1024, 1025, -2, 2**31 - 1, -(2**31)]),
    ],
    ids=["int64", "int32"],
)
def test_huge_ids_are_skipped_and_never_wrap(main_target, dtype, unused):
    ids = torch.tensor([[id, 1] for id in unused], dtype=dtype)
    layer = random_layer(ids, 2, 8, 8, device=main_target.device)
    marked = torch.tensor([[-1, 1]] * len(ids), device=main_target.device)
    assert_same_bits(assert_right(layer, layer.x), layer.but(expert_ids=marked).run(layer.x))


def test_padding_ids(target):
    ids = torch.tensor([[0, -1], [-1, -1], [1, 2]])
    layer = random_layer(ids, 4, 32, 32, torch.bfloat16, target.device)
    got = assert_right(layer.but(expert_weights=torch.full_like(layer.expert_weights, 0.5)))
    assert not got["out"][1].any()
    assert not got["x"][1].any()
    assert not got["expert_weights"][layer.expert_ids < 0].any()
    assert not any(got[name][3].any() for name in ("up", "down", "up_bias", "down_bias"))

    nothing = layer.but(expert_ids=torch.full_like(layer.expert_ids, -1)).run(layer.x)
    assert not any(tensor.any() for tensor in nothing.values())


@pytest.mark.parametrize("sizes", [[2, 0, 3], [70, 0, 35]], ids=["few", "many"])
def test_nan_in_whatever_is_skipped_reaches_no_result(target, sizes):
    # Token 0 is among them, because the rows past the last group are gathered from it.
    skipped = torch.tensor([[-1, 3], [7, -1]])
    ids = torch.cat([skipped, ids_for(sizes, 2), skipped])
    layer = random_layer(ids, 3, 32, 32, torch.bfloat16, target.device)
    grad = torch.randn_like(layer.x)
    want = assert_right(layer, grad)

    unused = (layer.expert_ids < 0) | (layer.expert_ids > 2)
    layer.expert_weights[unused] = layer.x[unused.all(1)] = grad[unused.all(1)] = torch.nan
    for parameter in layer.up, layer.down, layer.up_bias, layer.down_bias:
        parameter[1] = torch.nan
    assert_same_bits(layer.run(grad), want)
    assert_same_bits(layer.run(grad, wanted=["x"]), {"out": want["out"], "x": want["x"]})


def test_a_nan_token_spoils_only_itself_and_its_expert(target):
    layer = random_layer(ids_for([5, 9, 4]), 3, 32, 32, torch.bfloat16, target.device)
    grad = torch.randn_like(layer.x)
    want = layer.run(grad)
    token = int((layer.expert_ids[:, 0] == 1).nonzero()[0])
    layer.x[token] = torch.nan
    got = layer.run(grad)
    for name, index in ("out", token), ("x", token), ("up", 1), ("down", 1), ("up_bias", 1):
        want[name][index] = torch.nan
        torch.testing.assert_close(got[name], want[name], rtol=0, atol=0, equal_nan=True)


def test_a_weight_of_zero_still_has_a_gradient(main_target):
    layer = random_layer(torch.randint(3, (6, 2)), 3, 8, 8, device=main_target.device)
    got = assert_right(layer.but(expert_weights=torch.zeros_like(layer.expert_weights)))
    assert got["expert_weights"].all()
