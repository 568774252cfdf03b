"""inner_product and its two backward operators, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_equals_golden,
    assert_matches,
    assert_rounded,
    golden,
    planned_copies,
    strided,
    with_gradients,
)

from onednn_ops import inner_product, inner_product_backward_data, inner_product_backward_weights


def oracle(x, weight, bias=0):
    return x.flatten(1) @ weight.flatten(1).T + bias


def stored(tensor, channels_last):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


@pytest.mark.parametrize(
    ("meta", "arrays"),
    [case for case in golden("inner_product") if case.values[1]["x"].dtype in FLOATS],
)
def test_equals_onednn(target, meta, arrays):
    x, w = (stored(arrays[n], meta[f"{n}_channels_last"]).to(target.device) for n in "xw")
    inputs = [x, w, arrays["bias"].to(target.device)] if "bias" in arrays else [x, w]
    grad = arrays["dy"].to(target.device)
    through_autograd = with_gradients(inner_product, inputs, grad)
    direct = (
        inner_product(*inputs),
        inner_product_backward_data(grad, w),
        *inner_product_backward_weights(grad, x, bias="bias" in arrays),
    )
    assert (direct[3] is None) == ("bias" not in arrays)
    for results in through_autograd, direct:
        for name, got in zip(("y", "dx", "dw", "db")[: len(inputs) + 1], results, strict=False):
            assert_equals_golden(got, arrays[name])


@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize("w_last", [False, True])
@pytest.mark.parametrize(("m", "n"), [(8, 24), (24, 8)])
def test_only_the_smaller_operand_is_copied_and_only_where_orders_differ(
    main_target, m, n, x_last, w_last
):
    x, weight = (
        stored(torch.randn(rows, 8, 3, 2, device=main_target.device).bfloat16(), last)
        for rows, last in ((m, x_last), (n, w_last))
    )
    with planned_copies() as copies:
        _, grad_x, grad_weight = assert_matches(inner_product, oracle, [x, weight])
    assert (grad_x.stride(), grad_weight.stride()) == (x.stride(), weight.stride())
    assert copies == ([] if x_last == w_last else [8 * 48] * 4)  # two forward passes, dX and dW


@given(data=st.data())
def test_any_size_and_memory_order(main_target, data):
    features = data.draw(st.lists(st.sampled_from([2, 3, 4, 2, 1, 0]), min_size=1, max_size=4))
    m, n = (data.draw(st.sampled_from([3, 16, 9, 1, 0])) for _ in range(2))
    dtype = data.draw(st.sampled_from(FLOATS))
    shapes = (m, *features), (n, *features), (n,), (m, n)
    *inputs, grad = (data.draw(strided(shape, dtype, main_target.device)) for shape in shapes)
    assert_matches(inner_product, oracle, inputs, grad)

    x, weight, _ = inputs
    got = (
        inner_product_backward_data(grad, weight, out_dtype=torch.float32),
        *inner_product_backward_weights(grad, x, out_dtype=torch.float32),
    )
    want = with_gradients(oracle, [t.double() for t in inputs], grad.double())
    sizes = with_gradients(oracle, [t.double().abs() for t in inputs], grad.double().abs())
    for triple in zip(got, want[1:], sizes[1:], strict=True):
        assert triple[0].dtype == torch.float32
        assert_rounded(*triple, max(m, n))


def test_the_backward_operators_keep_their_operands_memory_order(main_target):
    x, weight = (stored(torch.randn(n, 8, 3, 2, device=main_target.device), True) for n in (4, 5))
    grad = x.new_ones(4, 5)
    with planned_copies() as copies:
        assert inner_product_backward_data(grad, weight).stride() == x.stride()
        assert inner_product_backward_weights(grad, x)[0].stride() == weight.stride()
    assert not copies


def test_empty_sums_are_written(target):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, device=target.device)

    grad_weight, grad_bias = inner_product_backward_weights(ones(0, 8), ones(0, 4, 8))
    assert torch.equal(grad_weight, 0 * ones(8, 4, 8))
    assert torch.equal(grad_bias, 0 * ones(8))
    assert torch.equal(inner_product_backward_data(ones(8, 0), ones(0, 4, 8)), 0 * ones(8, 4, 8))
    assert torch.equal(inner_product(ones(3, 4, 0), ones(8, 4, 0), ones(8)), ones(3, 8))


def test_gradcheck():
    x, weight, bias, grad = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 2, 3), (3, 2, 3), (3,), (2, 3))
    )
    assert torch.autograd.gradcheck(
        lambda x, *rest: inner_product(stored(x, True), *rest, activation="tanh"), (x, weight, bias)
    )
    assert torch.autograd.gradcheck(inner_product_backward_data, (grad, weight))
    assert torch.autograd.gradcheck(inner_product_backward_weights, (grad, x))
