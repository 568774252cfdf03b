"""One program serves a range of row counts, and gives each the bits of a program of its own."""

import operator
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import pretend_bf16_hardware
from support.calls import assert_equal, each_gemm, step

import onednn_ops as ops
from onednn_ops import _backends
from onednn_ops._runtime import cache
from onednn_ops._runtime.rows import FixedRowsError, Range, at, linear

OPERATIONS = [
    getattr(operator, name)
    for name in ["lt", "le", "gt", "ge", "eq", "ne", "add", "sub", "mul", "floordiv", "mod"]
]
lines = st.tuples(st.integers(-9, 9), st.integers(-40, 40))


@settings(max_examples=600)
@given(st.sampled_from(OPERATIONS), lines, lines, st.integers(2, 30))
def test_an_operation_on_sizes_holds_over_the_range_that_it_leaves(operation, left, right, rows):
    span = Range(rows, high=60)
    a, b = linear(*left, span), linear(*right, span)
    if operation in (operator.floordiv, operator.mod) and (right[0] < 0 or at(b, 2) <= 0):
        return
    try:
        result = operation(a, b)
    except (FixedRowsError, TypeError):  # the cache then plans for the one count
        return
    assert span.low <= rows <= span.high
    for other in range(span.low, span.high + 1):
        assert at(result, other) == operation(at(a, other), at(b, other))


def counting_plans():
    return mock.patch.object(_backends, "program_for", wraps=_backends.program_for)


def assert_history_is_unseen(function, cases):
    """Returns how many programs served the cases, one after the other."""
    with counting_plans() as plans:
        results = [step(function, inputs) for inputs in cases]
        count = sum(call.args[0] != "quantize" for call in plans.call_args_list)
        plans.reset_mock()
    for inputs, got in zip(cases, results, strict=True):
        cache.clear()
        assert_equal(got, step(function, inputs))
    return count


@each_gemm
def test_new_counts_need_no_new_plans(target, call):
    counts = [9, 10, 23, 17, 11, 40, 12, 31]
    cases = [call.inputs(target.device, rows, torch.bfloat16) for rows in counts]
    assert assert_history_is_unseen(call.function, cases) <= 8  # of 16, for the two passes


LAYOUTS = {
    "rows": lambda t: t,
    "columns": lambda t: t.T.contiguous().T,
    "gaps": lambda t: torch.cat([t, t], 1)[:, :32],
    "one_sequence": lambda t: t[None],
    "one_token_each": lambda t: t[:, None],
    "sequences": lambda t: torch.stack([t, -t, t]),
    "sequence_first": lambda t: torch.stack([t, -t]).transpose(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("quantized", [False, True])
def test_counts_on_both_sides_of_every_threshold(main_target, layout, quantized):
    device, counts = main_target.device, [0, 1, 2, 3, 31, 32, 33, 63, 64, 65, 127, 128, 512, 700]
    weight, bias = (
        torch.randn(s, device=device).bfloat16().requires_grad_() for s in [(32, 32), 32]
    )
    packed = ops.quantize(weight, "mxfp4")

    def function(x, bias, learning=packed):
        return ops.linear(x, learning, bias, residual=x, activation="tanh")

    def case(rows):
        x = LAYOUTS[layout](torch.randn(rows, 32, device=device).bfloat16()).requires_grad_()
        return [x, bias] if quantized else [x, bias, weight]

    assert_history_is_unseen(function, [*map(case, random.Random(0).sample(2 * counts, 28))])


def test_gemms_that_are_handed_to_torch(monkeypatch, capsys):
    pretend_bf16_hardware(monkeypatch)
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    weight = torch.randn(256, 256).bfloat16().requires_grad_()
    counts = 40, 41, 77, 5, 50, 60, 6, 7, 31, 32
    cases = [[torch.randn(rows, 256).bfloat16().requires_grad_(), weight] for rows in counts]
    assert assert_history_is_unseen(ops.linear, cases) < 2 * len(counts)
    lines = [line.split(",") for line in capsys.readouterr().err.splitlines()]
    forward = [(line[2], line[4].split()[0]) for line in lines if line[1] == "linear"]
    want = [("vendor" if n >= 32 else "cpu", f"out:{n}x256:bfloat16") for n in counts]
    assert forward == 2 * want


def test_ten_thousand_counts_keep_a_few_programs():
    x, ids, weights = torch.ones(10_001, 2), torch.zeros(10_001, 1).long(), torch.ones(10_001, 1)
    up, down = torch.ones(1, 1, 2), torch.ones(1, 2, 1)
    with counting_plans() as plans:
        for rows in random.Random(0).sample(range(1, 10_001), 10_000):
            hidden = ops.linear(x[None, :rows], x[:2])[0]
            out = ops.moe(hidden, ids[:rows], weights[:rows], up, down, activation=None, gate=None)
            assert (len(out), out[-1, -1]) == (rows, 4)
    assert plans.call_count <= 12


def test_tensors_that_disagree_on_a_new_count_are_refused():
    x, ids, up = torch.ones(9, 2), torch.zeros(9, 1).long(), torch.ones(1, 2, 2)
    for rows in 3, 4, 5:
        ops.moe(x[:rows], ids[:rows], x[:rows, :1], up, up, gate=None)
    with pytest.raises(
        ValueError, match=r"expert_ids must have shape \[T=8, top_k\]; got \[6, 1\]"
    ):
        ops.moe(x[:8], ids[:6], x[:8, :1], up, up, gate=None)
    short = x.clone()
    short.untyped_storage().resize_(x[:5].nbytes)
    with pytest.raises(ValueError, match="x needs 72 bytes, but its storage has 40"):
        ops.moe(short, ids, x[:, :1], up, up, gate=None)
