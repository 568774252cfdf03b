"""The cases of moe, route, prelu and quantize, and the list of all."""

import math
from functools import partial

import torch
from support import lora, summing_error, with_gradients
from support import moe as moe_support
from support.quantized import values
from support.recipes import RECIPES, assert_follows_recipe, assert_quantized_with, wild
from support.routing import assert_routed, route_both_ways
from torch.utils._pytree import tree_leaves

import onednn_ops
from onednn_ops import Gate
from onednn_ops._core.checks import INTEGERS
from onednn_ops._core.formats import count_blocks

from . import products
from .intervals import Interval
from .operands import any_block, in_a_format, plain


def _expert_ids(case, tokens, top_k, experts):
    dtype = case.choice([torch.int32, torch.int64])
    limits = torch.iinfo(dtype)
    # 2^32 is expert 0 to a kernel that drops the high word.
    skipped = [-1, experts, limits.min, limits.max, min(2**32, limits.max)]
    pool = case.sample(range(experts), min(experts, case.choice([1, 2, 3, 5])))
    pool += case.sample(skipped, case.choice([0, 1, 2]) if pool else 2)
    ids = case.choices(pool, [case.random() for _ in pool], k=tokens * top_k)
    return torch.tensor(ids, dtype=dtype).view(tokens, top_k)


def _random_layer(case, low_precision):
    experts, top_k = case.choice([0, 1, 2, 3, 4, 8, 8, 33]), case.choice([0, 1, 1, 2, 2, 3, 4, 8])
    slots, intermediate, hidden = case.sizes(experts // 2)
    # Beside a kink the pre-activation must be exact, as it is for short sums of small integers.
    kinks = not low_precision and hidden <= 256
    activation = case.choice(list(moe_support.ACTIVATIONS if kinks else moe_support.SMOOTH))
    gate = Gate(
        case.chance(0.5), 1.125 if kinks and case.chance(0.3) else None, case.choice([0, 1])
    )
    gate = case.choice([gate, gate, Gate(), None])
    case.notes.append(f"{activation=}, {gate=}")
    ids = _expert_ids(case, math.ceil(slots / max(top_k, 1)), top_k, experts)
    layer = moe_support.random_layer(
        ids, experts, hidden, intermediate, case.dtype, activation=activation, gate=gate
    )
    changes = {"expert_weights": layer.expert_weights.to(case.float_beside())}
    for name in "up_bias", "down_bias":
        changes[name] = getattr(layer, name).to(case.float_beside()) if case.chance(0.5) else None
    return layer.but(**changes)


def moe(case, low_precision=False):
    case.repeats = False  # the bounds take rounding errors to be independent
    layer = _random_layer(case, low_precision)
    ids, grad = layer.expert_ids, torch.randn_like(layer.x)
    routed = ids[..., None] == torch.arange(len(layer.up))
    skipped, idle = ~routed.any(2), ~routed.flatten(0, 1).any(0)
    unread = {"x": skipped.all(1), "expert_weights": skipped}
    for name in moe_support.DIFFERENTIABLE if case.chance(0.5) else ():
        if (tensor := getattr(layer, name)) is not None:
            tensor[unread.get(name, idle)] = grad[unread["x"]] = torch.nan
    frozen = case.choice([["up", "down"], ["up", "down"], ["up"], ["down"]]) * low_precision
    layer = layer.but(**{name: in_a_format(case, getattr(layer, name)) for name in frozen})
    wanted = [n for n in moe_support.DIFFERENTIABLE if n not in frozen and case.chance(0.8)]
    grad = grad if case.chance(0.6) else None

    exact = layer.but(**{name: values(getattr(layer, name)) for name in frozen})
    rounded_weights = low_precision and case.may_round_weights
    want = moe_support.expected(exact, grad, rounded_weights)
    tainted = {}
    if case.has_specials and layer.x.numel() and layer.down.shape[2]:
        token = case.randrange(len(ids))
        layer.x[token, case.randrange(layer.x.shape[1])] = torch.nan
        tainted = dict.fromkeys(moe_support.DIFFERENTIABLE, routed[token].any(0))
        tainted |= dict.fromkeys(["out", *unread], (torch.arange(len(ids)) == token) & ~unread["x"])

    placed = layer.but(**{name: case.place(name, value) for name, value in vars(layer).items()})
    got = case.run(partial(placed.run, case.place("grad", grad), wanted=wanted))
    if tainted:  # NaN reaches its token's result, and nothing but that token and its experts
        assert got["out"][tainted["out"]].isnan().all(), "NaN in x was lost"
        for name, tensor in got.items():
            tensor[tainted[name]] = want[name].value[tainted[name]].to(tensor.dtype)
    assert all(t.dtype == getattr(layer, name, layer.x).dtype for name, t in got.items())
    moe_support.assert_within(got, want)


def moe_with_lora(case):
    """Few and small integers, so that no step rounds."""
    case.repeats = False
    tokens, width, hidden = case.sizes(lora.EXPERTS)
    gate, rank = case.choice(list(moe_support.GATES.values())), case.choice([1, 4, 16, 33, 64])
    adapted = case.choice([("up",), ("down",), ("up", "down")])
    t = lora.layer(
        lora.sparse, min(tokens, 150), rank, gate, case.dtype, sizes=(hidden or 1, width or 1)
    )
    factors = [name for name in lora.FACTORS if name[:-2] in adapted]
    wanted = [
        name
        for name in (*moe_support.DIFFERENTIABLE[2:], "x", "weights", *factors)
        if case.chance(0.7)
    ]
    arguments, options = (wanted, 2, adapted), {"gate": gate, "activation": "relu"}
    case.notes.append(f"{arguments}, {options}")
    placed = {name: case.place(name, tensor) for name, tensor in t.items()}
    got = case.run(lambda: lora.step(lora.ours, placed, *arguments, **options))
    lora.assert_near(got, lora.exact(t, *arguments, **options), case.dtype)


def route(case):
    tokens, groups, size = case.choice([0, 1, 3, 17, 70]), case.randint(1, 9), case.randint(1, 40)
    top_groups = case.randint(1, groups)
    top_k = case.randint(1, min(top_groups * size, case.choice([8, 8, 70])))
    logits = case.place(
        "logits", torch.randn(tokens, groups * size).mul(case.choice([1, 9])).to(case.dtype)
    )
    grad = case.place("grad", torch.randn(tokens, top_k))
    options = {"scoring": case.choice(["softmax", "sigmoid"]), "renormalize": case.chance(0.5)}
    options |= {"groups": groups, "top_groups": top_groups} if case.chance(0.5) else {}
    case.notes.append(f"{top_k=}, {options}")
    if case.chance(0.5):
        options["bias"] = case.place(
            "bias", (torch.randn(groups * size) / 9).to(case.float_beside())
        )
    got = case.run(lambda: route_both_ways(logits, top_k, grad, **options))
    assert_routed(got, logits, top_k, grad, **options)


def _any_shape(case):
    rows, _, columns = case.sizes()
    shape = [
        *case.factors(rows, case.randint(1, 3)),
        *case.factors(columns, case.choice([1, 1, 2])),
    ]
    return shape[-1:] if case.chance(0.1) else shape


def prelu(case):
    shape, integers = [] if case.chance(0.02) else _any_shape(case), case.chance(0.15)
    dtype = case.choice(INTEGERS) if integers else case.dtype
    slopes = case.choice(INTEGERS) if integers and case.chance(0.5) else case.float_beside()
    own = case.choice([[], [1], shape[1:2], shape[1:2], *(case.broadcast(shape) for _ in range(3))])
    x = plain(case, shape, dtype)
    x[torch.rand(shape) < 0.05] = 0
    x, weight = case.place("x", x), case.place("weight", plain(case, own, slopes))
    if len(own) != len(shape):
        own = [math.prod(own) if dim == 1 else 1 for dim in range(len(shape))]
    wide, factors = x.cpu().double(), weight.cpu().double().reshape(own)

    def assert_scaled(got, source, name):
        want = Interval(source * factors, source * factors).times(1)
        Interval(*(source.where(wide > 0, end) for end in want)).assert_holds(got, dtype, name)

    assert_scaled(case.run(lambda: onednn_ops.prelu(x, weight)), wide, "the result")
    if integers:
        return
    grad = case.place("grad", plain(case, shape, dtype))
    calls = [
        lambda: onednn_ops.prelu_backward(grad, x, weight),
        lambda: (
            with_gradients(lambda x: onednn_ops.prelu(x, weight), [x], grad)[1],
            with_gradients(lambda weight: onednn_ops.prelu(x, weight), [weight], grad)[1],
        ),
    ]
    d_x, d_weight = case.run(case.choice(calls))
    assert_scaled(d_x, grad.cpu().double(), "the gradient of x")
    terms = torch.where(wide > 0, 0, wide * grad.cpu())
    value, size = (t.sum_to_size(own).view(weight.shape) for t in (terms, terms.abs()))
    count = x.numel() // max(weight.numel(), 1)
    want = Interval.around(value, summing_error(count**2 if case.repeats else count) * size)
    want.assert_holds(d_weight, slopes, "the gradient of weight")


def quantize(case):
    shape, (format, options) = _any_shape(case), case.choice(RECIPES)
    options = {"block": any_block(case) if case.chance(0.5) else None, **options}
    case.notes.append(f"{format=}, {options=}")
    x = wild(*shape, dtype=case.dtype, special=False) if case.chance(0.5) else torch.randn(shape)
    x = case.place("x", case.with_specials(x).to(case.dtype))
    case.run(lambda: tree_leaves(assert_follows_recipe(x, format, **options)))


def quantize_static(case):
    shape, block = _any_shape(case), any_block(case)
    format = case.choice(["uint8", "int8", "fp8", "fp8_e5m2"])
    grid = [*case.broadcast(shape[:-2]), *map(count_blocks, shape[-2:], block[-len(shape) :])]
    case.notes.append(f"{format=}, {block=}")
    x = case.place("x", case.with_specials(torch.randn(shape)).to(case.dtype))
    scale = case.place("scale", (torch.rand(grid) / 20 + 0.005).to(case.float_beside()))
    points = torch.randint(100, grid, dtype=case.choice([*INTEGERS, torch.int64]))
    points = case.place("zero_point", points) if "int" in format and case.chance(0.7) else None
    case.run(lambda: assert_quantized_with(x, format, scale, points, block).data)


_TAKE_QTENSORS = products.gemm, products.linear, products.inner_product, products.grouped_gemm, moe
_BACKWARD = products.inner_product_backward_data, products.inner_product_backward_weights
_OTHERS = products.grouped_mm, *_BACKWARD, moe_with_lora, route, prelu, quantize, quantize_static
OPERATORS = {function.__name__: function for function in (*_TAKE_QTENSORS, *_OTHERS)} | {
    f"{function.__name__}_quantized": partial(function, low_precision=True)
    for function in _TAKE_QTENSORS
}
