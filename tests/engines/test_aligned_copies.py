"""Large products of odd sizes reach the matrix engines through aligned copies."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches, assert_matches_loop, each_layout, operands, planned_copies
from support.moe import GATES, assert_right, ids_for, random_layer
from support.quantized import MATRIX_ENGINES

from onednn_ops import gemm, grouped_gemm
from onednn_ops._backends.sycl import prepare_operands

# Depth and width that the engine takes once their lines are a multiple of 16 bytes apart.
ODD_SIZES = {"portable": (35, 41), "hopper": (35, 41), "xe": (34, 42), "xe_hpg": (40, 48)}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(prepare_operands, "_ALIGN_FROM", 0)


def with_gaps(tensor):
    """The same values, in lines that are an odd number of elements apart."""
    if tensor.stride(-1) != 1:
        return with_gaps(tensor.mT).mT
    length = tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, 1 + length % 2), value=torch.nan)[..., :length]


def engines_of(target):
    return {name.split(":")[0] for name in target.ran if ":" in name}  # those of products


@each_layout
def test_both_passes(sycl_target, at_any_size, transposed):
    sizes, device = ODD_SIZES[sycl_target.engine], sycl_target.device
    x, weight, offsets = operands([9, 0, 30], *sizes, torch.bfloat16, device, transposed=transposed)
    grad = torch.randn(len(x), sizes[1], device=device).bfloat16()
    assert_matches_loop(with_gaps(x), with_gaps(weight), offsets, grad=with_gaps(grad))
    assert engines_of(sycl_target) == {sycl_target.engine}


def test_moe(sycl_target, at_any_size):
    sizes, ids = ODD_SIZES[sycl_target.engine], ids_for([9, 0, 31], 2)
    assert_right(random_layer(ids, 3, *sizes, torch.bfloat16, sycl_target.device))
    assert engines_of(sycl_target) == {sycl_target.engine}


@pytest.mark.parametrize("gate", GATES)
@each_layout
def test_a_layer_of_odd_sizes_is_padded(xmx_engine, sycl_target, at_any_size, transposed, gate):
    options = {"gate": GATES[gate], "transposed": transposed}
    assert_right(random_layer(ids_for([9, 0, 31], 2), 3, 37, 19, torch.bfloat16, **options))
    assert engines_of(sycl_target) == {xmx_engine}


@settings(max_examples=20)
@given(
    sizes=st.tuples(*[st.sampled_from([3, 17, 32, 45])] * 3),
    transposed=st.tuples(st.booleans(), st.booleans()),
    bias_has=st.tuples(st.booleans(), st.booleans()),
)
def test_a_dense_product_of_odd_sizes_is_padded(
    xmx_engine, sycl_target, at_any_size, sizes, transposed, bias_has
):
    m, k, n = sizes
    a, b = (
        (torch.randn(2, *size[::-1]).mT if flip else torch.randn(2, *size)).bfloat16()
        for size, flip in zip([(m, k), (k, n)], transposed, strict=True)
    )
    bias = torch.randn(m if bias_has[0] else 1, n if bias_has[1] else 1).bfloat16()
    sycl_target.ran.clear()
    assert_matches(gemm, lambda a, b, bias: a @ b + bias, [a, b, bias])
    assert engines_of(sycl_target) == {xmx_engine}


@pytest.mark.parametrize("start", [2, 8])
@pytest.mark.parametrize("sizes", [[1, 0, 1], [9, 0, 30]], ids=["decode", "prompt"])
def test_weights_that_are_views_into_a_flat_buffer(
    xmx_engine, sycl_target, at_any_size, sizes, start
):
    x, weight, offsets = operands(sizes, 64, 96, torch.bfloat16, "cpu", transposed=True)
    flat = torch.cat([weight.new_zeros(start), weight.mT.flatten()])
    got = grouped_gemm(x, flat[start:].view(3, 96, 64).mT, offsets)
    assert engines_of(sycl_target) == {xmx_engine}
    torch.testing.assert_close(got, grouped_gemm(x, weight, offsets))


@pytest.mark.parametrize("reason", ["aligned", "few_rows", "shared_weight", "small"])
def test_no_copy_where_it_would_not_pay(sycl_target, at_any_size, reason, monkeypatch):
    rows = [1, 0, 1] if reason == "few_rows" else [9, 0, 30]
    x, weight, offsets = operands(rows, 32, 32, torch.bfloat16, sycl_target.device, transposed=True)
    if reason != "aligned":
        weight = with_gaps(weight)
    if reason == "shared_weight":
        weight = weight[0].expand(3, -1, -1)
    if reason == "small":
        monkeypatch.setattr(prepare_operands, "_ALIGN_FROM", x.numel() * 32 + 1)
    with planned_copies() as copies:
        grouped_gemm(x, weight, offsets)
    assert not copies
    on_engine = reason == "aligned" and sycl_target.engine in MATRIX_ENGINES
    assert engines_of(sycl_target) == {sycl_target.engine if on_engine else "portable"}
