"""Long sums on Hopper, where two work-groups share the loads of a."""

import pytest
import torch
from support import assert_matches_loop, each_layout, operands
from support.moe import GATES, assert_right, ids_for, random_layer

from onednn_ops import grouped_gemm
from onednn_ops._backends.sycl import tuning

DEPTH = 2048
WIDE = "hopper:wide"
# Rows of each group, the rows past them, and the columns.
SHAPES = {
    "one_pair": ([256], 0, 512),
    "tile_edges": ([0, 129, 64, 65, 1, 0, 1600], 3, 1024),
    "claimed": ([700, 0, 1, 4500, 63], 3500, 2048),
}


@each_layout
@pytest.mark.parametrize(
    ("biased", "out_dtype", "dtype"),
    [
        (False, None, torch.bfloat16),
        (True, None, torch.float16),
        (True, torch.float32, torch.bfloat16),
    ],
    ids=["plain", "fused", "finished"],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_grouped_products(hopper_target, shape, biased, out_dtype, dtype, transposed):
    sizes, tail, n = SHAPES[shape]
    inputs = operands(sizes, DEPTH + 8, n, dtype, "cuda", tail=tail, transposed=transposed)
    bias = torch.randn(len(sizes), n, device="cuda", dtype=dtype) if biased else None
    assert_matches_loop(*inputs, bias, out_dtype=out_dtype)
    assert hopper_target.ran[0] == WIDE


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
@pytest.mark.parametrize("activation", ["silu", "tanh"], ids=["fused", "unfused"])
def test_gates(hopper_target, activation, gate):
    ids = ids_for([1, 0, 4200], 2)  # so many rows and columns that the rows are copied first
    intermediate = 4096 if gate is None else 2048
    options = {"gate": gate, "activation": activation}
    assert_right(random_layer(ids, 3, DEPTH, intermediate, torch.bfloat16, "cuda", **options))
    assert hopper_target.ran[0] == WIDE


def test_an_odd_number_of_tiles_has_no_pairs(hopper_target):
    assert_matches_loop(*operands([500, 90], DEPTH, 768, torch.bfloat16, "cuda"))
    assert hopper_target.ran[0] == "hopper:large"


def test_every_run_has_the_bits_of_lone_work_groups(hopper_target):
    inputs = operands([3000, 0, 17, 9000], DEPTH, 4096, torch.bfloat16, "cuda")
    with tuning.forced("large"):
        want = grouped_gemm(*inputs)
    assert all(torch.equal(grouped_gemm(*inputs), want) for _ in range(100))
    assert hopper_target.ran == ["hopper:large", *[WIDE] * 100]
