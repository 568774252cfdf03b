"""The cases of the matrix products."""

import math
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from unittest import mock

import torch
from support import FLOATS, ends, loop, spans, summing_error
from support.quantized import BYTES, OUT_FORMATS, is_float, values
from virtual_card import CARD

import onednn_ops
from onednn_ops import Eltwise
from onednn_ops._core.eltwise import ALGORITHMS, as_arguments, resolve_optional
from onednn_ops._ops.grouped import plan
from onednn_ops._ops.operands import data_of, default_dtype

from .intervals import Interval
from .operands import pair, plain

_NARROW = (*BYTES, torch.int32)


def _activation(case):
    if case.chance(0.5):
        return None
    if case.chance(0.3):
        return case.choice(["relu", "silu", "gelu"])
    parameters = case.choice([-1, -0.5, 0.25, 0.5]), case.choice([0.5, 1, 2, 3])
    return Eltwise(case.choice(list(ALGORITHMS)), *parameters[: case.choice([0, 2])])


def _result_options(case, a, b, scalable):
    floats, kind = is_float(a) and is_float(b), case.random()
    if kind < 0.1:
        return {"out_format": case.choice(OUT_FORMATS), "tensor_scale": False}
    options = {}
    if kind < 0.5:
        narrow = BYTES if floats else _NARROW
        options["out_dtype"] = case.choice(narrow if case.chance(0.3) else FLOATS)
    if scalable and case.chance(0.1):
        options["out_scale"] = case.choice([0.05, 3, -0.5])
    if scalable and case.chance(0.1):
        options["out_zero_point"] = case.randint(-9, 9)
    return options


def _term(case, shape, a, b):
    narrow = not (is_float(a) and is_float(b)) and case.chance(0.3)
    return plain(case, shape, case.choice(_NARROW) if narrow else case.float_beside())


def _sizes(operand, expanded_in):
    size = values(operand).abs().nan_to_num(0, 0)
    # Where a scaled value is subnormal, its rounding is as coarse as at the least normal one.
    return size if is_float(operand) else size + torch.finfo(expanded_in).tiny * (size > 0)


def _is_exact(inputs, options, dtype):
    integers = all(not data_of(each).is_floating_point() for each in inputs.values())
    bare = integers and default_dtype(inputs["a"], inputs["b"]) == dtype == torch.int32
    return bare and len(inputs) == 2 and not any(options.values())


def check(case, function, oracle, inputs, depth, options, live=None, rounds_grad=False):
    """Checks `function(**inputs, **options)` and some of its gradients.

    `oracle` gives the product of `a` and `b` with its `bias`, whose sums have `depth` terms.
    `live` marks the rows that belong to a group. With `rounds_grad`, as on every GPU, the incoming
    gradient may be rounded to the operands' type.
    """
    case.notes.append(f"{options=}")
    placed = {name: case.place(name, value) for name, value in inputs.items()}
    inputs = {name: value.to("cpu") for name, value in placed.items()}
    a, b, on_gpu = inputs["a"], inputs["b"], case.target.device != "cpu" or bool(CARD)
    dtype = options.get("out_dtype") or default_dtype(a, b)
    differentiable = dtype in FLOATS and "out_format" not in options and case.chance(0.7)
    trained = [n for n, v in inputs.items() if differentiable and is_float(v) and case.chance(0.8)]
    activation = resolve_optional(*as_arguments(options.get("activation")))
    residual_scale, out_scale = options.get("residual_scale", 1), options.get("out_scale", 1)

    floats = [data_of(each).dtype for each in (a, b) if data_of(each).dtype in FLOATS]
    narrowed = torch.float32
    if case.may_round_weights and not (is_float(a) and is_float(b)):
        narrowed = min(floats, key=lambda t: t.itemsize, default=narrowed)

    def error_share(terms):
        # The roundings of equal terms do not cancel.
        share = summing_error(terms**2 if case.repeats else terms)
        return share + torch.finfo(narrowed).eps / 2

    def whole(leaves, residual_scale):
        for name in trained:
            leaves[name].requires_grad_()
        product = oracle(**{name: t for name, t in leaves.items() if name != "residual"})
        return product + residual_scale * leaves["residual"] if "residual" in leaves else product

    exact = {name: values(value) for name, value in inputs.items()}
    sizes = {name: _sizes(value, narrowed) for name, value in inputs.items()}
    z, z_size = whole(exact, residual_scale), whole(sizes, abs(residual_scale))
    grad = case.place("grad", plain(case, z.shape, dtype)) if trained else None

    def call():
        leaves = {name: placed[name].detach().requires_grad_() for name in trained}
        out = function(**placed | leaves, **options)
        if not trained:
            return out, {}
        gradients = torch.autograd.grad(out, list(leaves.values()), grad)
        return out.detach(), dict(zip(trained, gradients, strict=True))

    def sums(value, error, terms):
        # torch's bf16 products take subnormals for zero, even beside a huge operand.
        underflow = 2.0**-80 if "vendor torch" in case.ran else 2.0**-145
        return Interval.around(value.detach(), error + (error > 0).double() * terms * underflow)

    out, gradients = case.run(call)
    steps = {name: option for name, option in options.items() if name != "out_dtype"}
    share = 0 if _is_exact(inputs, steps, dtype) else error_share(depth)
    before = want = sums(z, share * z_size.detach(), depth)
    if activation[0]:
        want = before.through(activation)
        if live is not None:
            want = Interval(*(end.where(live, 0) for end in want))
    if "out_scale" in options:
        want = want.times(1 / out_scale)
    if "out_zero_point" in options:
        want = Interval(*(end + options["out_zero_point"] for end in want)).times(1)
    if "out_format" in options:
        want.assert_holds_quantized(out, options["out_format"])
    else:
        want.assert_holds(out, dtype, "the result")
    if not trained:
        return

    incoming = grad.cpu().double() / out_scale
    d_z = Interval(incoming, incoming)
    if activation[0]:
        kept = reduce(torch.promote_types, [t.dtype for t in (a, b) if is_float(t)], dtype)
        d_z = before.rounded(kept).through(activation, True).times(incoming).maybe_rounded(kept)
    for operand in filter(is_float, (a, b)) if on_gpu or rounds_grad else ():
        d_z = d_z.maybe_rounded(operand.dtype)
    middle, radius = d_z.middle_and_radius()
    for name, got in gradients.items():
        products = z.numel() * (depth if name in ("a", "b") else 1)
        terms = max([*z.shape, products // max(got.numel(), 1)])
        errors = radius + error_share(terms) * (middle.abs().nan_to_num(0, 0) + radius)
        back = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        value = error = torch.zeros_like(exact[name])
        if z.requires_grad:  # it does not without groups
            [value], [error] = back(z, exact[name], middle), back(z_size, sizes[name], errors)
        want = sums(value, error, terms)
        if activation[0]:  # where a slope may be 0 or of either sign, so may infinity's factor
            want = want.unless(~value.isfinite())
        want.assert_holds(got, inputs[name].dtype, f"the gradient of {name}")


def _check_floats(case, function, oracle, shapes, depth, unread=(None, None), **settings):
    inputs = dict(zip("ab", pair(case, shapes, False, unread), strict=True))
    options = {"out_dtype": case.choice([None, case.choice(FLOATS)])}
    check(case, function, oracle, inputs, depth, options, **settings)


def _dense(case, function, oracle, shapes, depth, low_precision):
    a, b = pair(case, shapes, low_precision)
    shape = oracle(*map(torch.zeros, shapes)).shape
    options = {"activation": _activation(case), **_result_options(case, a, b, scalable=True)}
    if not shape:
        options.pop("out_format", None)
    inputs = {"a": a, "b": b}
    for name, usual, chance in ("bias", shape[-1:], 0.5), ("residual", shape, 0.25):
        if case.chance(chance):
            own = case.choice([usual, case.broadcast(shape)[case.randint(0, len(shape)) :]])
            inputs[name] = _term(case, own, a, b)
    if "residual" in inputs:
        options["residual_scale"] = case.choice([1, 1, 0.3, -2])
    check(
        case,
        lambda a, b, **rest: function(a, b, **rest),
        lambda a, b, bias=0: oracle(a, b) + bias,
        inputs,
        depth,
        options,
    )


def gemm(case, low_precision=False):
    batch = [case.choice([1, 2, 2, 3, 3, 5, 0]) for _ in range(case.choice([0, 0, 1, 1, 2, 3]))]
    m, n, k = case.sizes(math.prod(batch))
    shapes = [
        [k] if case.chance(0.05) else case.broadcast(batch)[case.choice([0, 0, 1]) :] + matrix
        for matrix in ([m, k], [k, n])
    ]
    _dense(case, onednn_ops.gemm, torch.matmul, shapes, k, low_precision)


def linear(case, low_precision=False):
    m, n, k = case.sizes()
    rows = [] if case.chance(0.05) else case.factors(m, case.choice([1, 1, 2, 3]))
    _dense(case, onednn_ops.linear, lambda x, w: x @ w.T, ([*rows, k], [n, k]), k, low_precision)


def _inner_product_shapes(case):
    m, n, k = case.sizes()
    features = case.factors(k, case.randint(1, 4))
    return [m, *features], [n, *features]


def inner_product(case, low_precision=False):
    shapes = _inner_product_shapes(case)

    def oracle(x, weight):
        return x.flatten(1) @ weight.flatten(1).T

    _dense(case, onednn_ops.inner_product, oracle, shapes, math.prod(shapes[0][1:]), low_precision)


def inner_product_backward_data(case):
    (m, *_), weight = _inner_product_shapes(case)

    def function(a, b, **options):
        return onednn_ops.inner_product_backward_data(a, b, **options)

    def oracle(a, b):
        return (a @ b.flatten(1)).view(m, *weight[1:])

    _check_floats(case, function, oracle, ([m, weight[0]], weight), weight[0], rounds_grad=True)


def inner_product_backward_weights(case):
    x, (n, *_) = _inner_product_shapes(case)

    def function(a, b, **options):
        grad_weight, grad_bias = onednn_ops.inner_product_backward_weights(a, b, **options)
        return torch.cat([grad_weight.flatten(1), grad_bias[:, None]], 1)

    def oracle(a, b):
        return torch.cat([a.T @ b.flatten(1), a.sum(0)[:, None]], 1)

    _check_floats(case, function, oracle, ([x[0], n], x), x[0], rounds_grad=True)


def _group_count(case):
    return case.weighted({0: 1, 1: 6, 2: 10, 3: 10, 5: 6, 8: 4, 17: 2, 33: 1, 70: 1})


@contextmanager
def _without_checking_offsets():
    with mock.patch.object(plan, "check_offsets"):
        yield


def _offsets(case, groups, size):
    """The groups' ends; the offsets that stand for them; and a context for the call."""
    cuts = [case.choice([0, size, size]) for _ in range(case.randint(0, min(groups, 2)))]
    cuts += [case.randint(0, size) for _ in range(groups - len(cuts))]
    dtype, context = case.choice([torch.int32, torch.int64]), nullcontext()
    if case.chance(0.1):  # a GPU clamps these, as the kernels do everywhere
        cuts[:1] = [case.choice([-3, size + 1, *(torch.iinfo(dtype).max * s for s in (-1, 1))])]
        cuts, context = case.sample(cuts, groups), _without_checking_offsets()
    else:
        cuts.sort()
    offsets = case.place("offsets", torch.tensor(cuts, dtype=dtype))
    case.notes.append(f"offsets={offsets.tolist()}")
    return offsets.cpu().clamp(0, size).cummax(0).values, offsets, context


def _unread(group_ends):
    """The rows past the last group, and the empty groups."""
    sizes = torch.diff(group_ends, prepend=ends([0]))
    return slice(int(sizes.sum()), None), sizes == 0


def grouped_gemm(case, low_precision=False):
    groups = _group_count(case)
    m, n, k = case.sizes(groups // 2)
    group_ends, offsets, context = _offsets(case, groups, m)
    tail, empty = _unread(group_ends)
    a, b = pair(case, ([m, k], [groups, k, n]), low_precision, (tail, empty))
    inputs = {"a": a, "b": b} | (
        {"bias": _term(case, [groups, n], a, b)} if case.chance(0.5) else {}
    )
    options = {"activation": _activation(case), **_result_options(case, a, b, scalable=False)}
    with context:
        check(
            case,
            lambda a, b, **rest: onednn_ops.grouped_gemm(a, b, offsets, **rest),
            lambda a, b, bias=None: loop(a, b, group_ends, bias),
            inputs,
            k,
            options,
            live=torch.arange(m)[:, None] < tail.start,
        )


def grouped_mm(case):
    groups, ragged = max(_group_count(case), 1), case.choice("MKN-")
    sizes = dict(zip("MNK", case.sizes(groups // 2), strict=True))
    m, n, k = sizes.values()
    group_ends, offs, context = _offsets(case, groups, sizes.get(ragged, 0))
    tail, empty = _unread(group_ends)

    def by_k(a, b):
        return torch.stack([a[:, part] @ b[part] for part in spans(group_ends)])

    shapes, unread, oracle = {
        "M": (([m, k], [groups, k, n]), (tail, empty), lambda a, b: loop(a, b, group_ends)),
        "K": (([m, k], [k, n]), ((..., tail), tail), by_k),
        "N": (
            ([groups, m, k], [k, n]),
            (empty, (..., tail)),
            lambda a, b: loop(b.T, a.mT, group_ends).T,
        ),
        "-": (([groups, m, k], [groups, k, n]), (None, None), lambda a, b: a @ b),
    }[ragged]

    def function(a, b, **options):
        return onednn_ops.grouped_mm(a, b, offs=None if ragged == "-" else offs, **options)

    with context:
        _check_floats(case, function, oracle, shapes, k, unread)
