"""gemm's numbers and memory orders, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_equals_golden,
    assert_matches,
    assert_rounded,
    each_float,
    golden,
    planned_copies,
    strided,
    with_gradients,
)

from onednn_ops import Eltwise, gemm


def is_plain_float(arrays):
    names = {"src", "wei", "bias", "dst_in", "dst"}
    return arrays.keys() <= names and all(t.dtype in FLOATS for t in arrays.values())


@pytest.mark.parametrize(
    ("meta", "arrays"), [case for case in golden("gemm") if is_plain_float(case.values[1])]
)
def test_equals_onednn(target, meta, arrays):
    given = {name: tensor.to(target.device) for name, tensor in arrays.items()}
    got = gemm(
        given["src"],
        given["wei"],
        given.get("bias"),
        residual=given.get("dst_in"),
        residual_scale=1.0 if meta["sum_scale"] is None else meta["sum_scale"],
        activation=meta["alg"] and Eltwise(meta["alg"], meta["alpha"], meta["beta"]),
        out_dtype=arrays["dst"].dtype,
    )
    assert_equals_golden(got, arrays["dst"])


def assert_fused_matches(inputs, scale=1.0, relu=False, grad=None, out_dtype=None):
    """ReLU's gradient is exact in any type, so the bounds of a bare product hold with it."""
    options = {"activation": "relu" if relu else None, "out_dtype": out_dtype}

    def ours(a, b, bias=None, residual=None):
        return gemm(a, b, bias, residual=residual, residual_scale=scale, **options)

    def oracle(a, b, bias=0, residual=0):
        value = a @ b + bias + scale * residual
        return value.relu() if relu else value

    return assert_matches(ours, oracle, inputs, grad)


def randn(target, dtype, *shapes):
    return [torch.randn(shape, device=target.device).to(dtype) for shape in shapes]


def transposed(tensor):
    return tensor.mT.contiguous().mT


@each_float
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_transposed_operands_are_read_in_place(target, dtype, layout):
    inputs = randn(target, dtype, (136, 72), (72, 264))
    inputs = [transposed(t) if how == "T" else t for t, how in zip(inputs, layout, strict=True)]
    with planned_copies() as copies:
        _, *grads = assert_fused_matches(inputs)
    assert [g.stride() for g in grads] == [t.stride() for t in inputs]
    assert not copies


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 264), (264, 136), (136,), (1, 136)],
        [(200, 72), (72, 264), (264,), (200, 264)],
        [(3, 40, 72), (3, 72, 48), (3, 1, 48), (40, 48)],
    ],
    ids=["decode", "large", "batched"],
)
def test_each_engine_fuses_bias_residual_and_activation(sycl_target, shapes):
    inputs = randn(sycl_target, torch.bfloat16, *shapes)
    got = gemm(*inputs[:3], residual=inputs[3], residual_scale=0.5, activation="gelu")
    a, b, bias, residual = (t.double() for t in inputs)
    size = a.abs() @ b.abs() + bias.abs() + residual.abs()
    assert_rounded(got, F.gelu(a @ b + bias + residual / 2), size, a.shape[-1])
    assert_fused_matches(inputs, 0.5, relu=True)
    products = [name for name in sycl_target.ran if ":" in name]
    assert {name.split(":")[0] for name in products} == {sycl_target.engine}


@each_float
@pytest.mark.parametrize("other", FLOATS, ids=str)
def test_bias_residual_and_result_in_another_type(main_target, dtype, other):
    inputs = randn(main_target, dtype, (20, 32), (32, 40)) + randn(main_target, other, 40, (20, 40))
    assert assert_fused_matches(inputs, out_dtype=other)[0].dtype == other


@st.composite
def broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) if draw(st.booleans()) else 0 :]
    return [1 if draw(st.integers(0, 2)) == 2 else size for size in kept]


@given(data=st.data())
def test_any_size_stride_and_broadcast(main_target, data):
    draw, device = data.draw, main_target.device
    batch = draw(st.lists(st.sampled_from([2, 3, 2, 3, 1, 0]), max_size=3))
    m, n, k = (draw(st.sampled_from([8, 5, 32, 70, 1, 0])) for _ in range(3))
    shapes = [
        [k] if draw(st.integers(0, 5)) == 5 else [*draw(broadcasting_to(batch)), *matrix]
        for matrix in ((m, k), (k, n))
    ]
    result = (torch.empty(shapes[0]) @ torch.empty(shapes[1])).shape
    shapes += [draw(broadcasting_to(result)) for _ in range(draw(st.sampled_from([2, 1, 0])))]
    dtype = draw(st.sampled_from(FLOATS))
    *inputs, grad = tensors = [draw(strided(shape, dtype, device)) for shape in (*shapes, result)]
    before = [tensor.clone() for tensor in tensors]
    scale, relu = draw(st.sampled_from([1.0, 0.375])), draw(st.booleans())
    out, *grads = assert_fused_matches(inputs, scale, relu, grad)
    assert out.is_contiguous()
    for gradient, tensor in zip(grads, inputs, strict=True):
        if tensor.numel():  # a stride means nothing along a size of 1, or without elements
            assert gradient.squeeze().stride() == torch.empty_like(tensor).squeeze().stride()
    assert all(map(torch.equal, tensors, before))


NO_COPY = {
    "batched": lambda new: (new(2, 3, 8, 16), new(2, 3, 16, 8).mT.contiguous().mT),
    "shared_b": lambda new: (new(2, 3, 8, 16), new(16, 8)),
    "expanded_b": lambda new: (new(3, 8, 16), new(16, 8).expand(3, 16, 8)),
    "shared_a": lambda new: (new(8, 16), new(3, 16, 8)),
    "b_shared_by_inner_batch": lambda new: (new(2, 3, 8, 16), new(2, 1, 16, 8)),
    "transposed_a_and_shared_b": lambda new: (new(3, 16, 8).mT, new(16, 8)),
    "sliced_rows": lambda new: (new(3, 16, 16)[:, :8], new(16, 8)),
    "bias_for_each_batch": lambda new: (new(3, 8, 16), new(16, 8), new(3, 1, 8)),
    "vector_b": lambda new: (new(3, 8, 16), new(16)),
    "vector_a": lambda new: (new(16), new(3, 16, 8)),
}


@pytest.mark.parametrize("case", NO_COPY)
def test_batches_collapse_without_a_copy(main_target, case):
    inputs = NO_COPY[case](lambda *shape: torch.randn(shape, device=main_target.device).bfloat16())
    with planned_copies() as copies:
        gemm(*inputs)
    assert not copies
    assert_fused_matches(inputs)


def test_batches_that_share_b_become_rows(monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    gemm(torch.randn(2, 3, 4, 5), torch.randn(5, 6))
    gemm(torch.randn(6, 4, 5), torch.randn(5, 6).expand(6, 5, 6))
    assert capsys.readouterr().err.count("a:24x5:float32 b:5x6:float32") == 2


def test_a_few_scattered_rows_are_copied_rather_than_a_large_b_read_again():
    a, b = torch.randn(16, 4, 512)[:, :2], torch.randn(512, 512)
    with planned_copies() as copies:
        torch.testing.assert_close(gemm(a, b), a @ b, atol=1e-3, rtol=0)
    assert copies == [a.numel()]


@pytest.mark.parametrize("term", [(8,), (2, 1, 8), (1,), (2, 1, 1)], ids=str)
def test_long_sums_are_float32(target, term):
    a, b, bias, residual = randn(target, torch.bfloat16, (2, 2048, 8), (8, 8), term, term)
    a, ones = torch.ones_like(a), a.new_ones(()).expand(a.shape)
    _, _, *grads = with_gradients(
        lambda a, b, bias, r: gemm(a, b, bias, residual=r, residual_scale=-3),
        [a, b, bias, residual],
        ones,
    )
    terms = a.numel() // bias.numel()
    assert [g.unique().tolist() for g in grads] == [[4096], [terms], [-3 * terms]]


@pytest.mark.parametrize(("groups", "rows"), [(1, 1031), (3, 1028), (3, 1031)])
def test_a_bias_gradient_that_is_summed_in_pieces(main_target, groups, rows):
    shapes = (groups, rows, 8), (8, 72), (groups, 1, 72), (rows, 1)
    assert_fused_matches(randn(main_target, torch.bfloat16, *shapes), 0.375)


def test_an_infinite_gradient_reaches_a_scaled_residual(main_target):
    a, residual = randn(main_target, torch.float32, (4, 4), (4, 4))
    grad = torch.full_like(a, torch.inf)
    _, got = with_gradients(lambda r: gemm(a, a, residual=r, residual_scale=2), [residual], grad)
    assert torch.equal(got, grad)


@pytest.mark.parametrize("activation", [None, "gelu", Eltwise("elu", 0.5)], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [[(2, 1, 2, 3), (2, 3, 2), (2,), (2, 2, 2, 2)], [(3,), (2, 3, 2), (2, 1), ()]],
    ids=["broadcast", "vector"],
)
def test_gradcheck(shapes, activation):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(
        lambda a, b, bias, r: gemm(
            a, b, bias, residual=r, residual_scale=-0.3, activation=activation
        ),
        inputs,
    )
