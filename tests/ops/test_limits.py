"""Inputs past a limit are refused before anything is allocated. Expanded tensors cost no memory."""

import pytest
import torch

from onednn_ops import (
    QTensor,
    gemm,
    grouped_gemm,
    grouped_mm,
    inner_product,
    inner_product_backward_data,
    linear,
    moe,
    prelu,
    quantize,
)
from onednn_ops._runtime.buffers import Buffers

LONG, MANY = 2**40 + 1, 2**30 + 1


def ones(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype).expand(shape)


def ids(*shape):
    return ones(*shape, dtype=torch.int32)


def packed(*shape):
    return QTensor(ones(*shape, dtype=torch.int8), ones())


def layer(tokens, top_k, experts, weights=ones):
    routing = ids(tokens, top_k), ones(tokens, top_k)
    return moe(ones(tokens, 2), *routing, weights(experts, 4, 2), weights(experts, 2, 2))


ALONG = rf"of shape .* has {LONG} elements along a dimension, but the limit is 2\^40"
GROUPS = rf"has {MANY} groups, but the limit is 2\^30"
CALLS = {
    "gemm": (f"a, {ALONG}", lambda: gemm(ones(1, LONG), ones(LONG, 1))),
    "batches": (
        r"a, .* has \d+ elements, .* 2\^48",
        lambda: gemm(ones(2**25, 2**24, 1, 1), ones(1, 1)),
    ),
    "linear": (f"weight, {ALONG}", lambda: linear(ones(1, 2), ones(LONG, 2))),
    "quantized": (f"x, {ALONG}", lambda: linear(ones(LONG, 2), packed(2, 2))),
    "inner_product": (f"x, {ALONG}", lambda: inner_product(ones(LONG, 2, 2), ones(1, 2, 2))),
    "backward": (f"grad, {ALONG}", lambda: inner_product_backward_data(ones(LONG, 1), ones(1, 2))),
    "prelu": (f"x, {ALONG}", lambda: prelu(ones(LONG), ones(1))),
    "quantize": (f"x, {ALONG}", lambda: quantize(ones(LONG), "mxfp8")),
    "rows": (f"x, {ALONG}", lambda: grouped_gemm(ones(LONG, 2), ones(1, 2, 2), ids(1))),
    "grouped_mm": (f"mat_b, {ALONG}", lambda: grouped_mm(ones(1, 1, 1), ones(1, 1, LONG))),
    "groups": (f"offsets {GROUPS}", lambda: grouped_gemm(ones(1, 2), ones(MANY, 2, 2), ids(MANY))),
    "packed": (
        f"offsets {GROUPS}",
        lambda: grouped_gemm(ones(1, 2), packed(MANY, 2, 2), ids(MANY)),
    ),
    "offs": (f"offs {GROUPS}", lambda: grouped_mm(ones(2, 2), ones(2, 2), offs=ids(MANY))),
    "tokens": (f"expert_ids has {MANY} elements", lambda: layer(MANY, 1, 2)),
    "top_k": (f"expert_ids has {MANY} elements", lambda: layer(1, MANY, 2)),
    "experts": (f"up has {MANY} experts", lambda: layer(1, 1, MANY)),
    "packed_experts": (f"up has {MANY} experts", lambda: layer(1, 1, MANY, packed)),
}


@pytest.mark.parametrize(("message", "call"), CALLS.values(), ids=list(CALLS))
def test_refused_before_allocating(message, call, monkeypatch):
    monkeypatch.setattr(Buffers, "allocate", lambda *_: pytest.fail("it allocated"))
    with pytest.raises(ValueError, match=message):
        call()


def test_an_empty_product_at_the_limit(main_target):
    device = main_target.device
    x, weight = ones(0, 2**40).to(device), ones(0, 2**40).to(device)
    assert linear(x, weight).shape == (0, 0)
    assert linear(ones(1, 3).to(device), ones(1, 3).to(device)).item() == 3
