"""Low-precision products and their gradients over any shapes, strides, blocks and scales."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ends, loop, planned_copies, strided
from support.quantized import (
    OUT_FORMATS,
    any_pair,
    assert_product,
    assert_same_qtensor,
    each_scheme,
    quantized,
    uneven,
)

from onednn_ops import QTensor, gemm, grouped_gemm, inner_product, linear, quantize

SIZES = st.sampled_from([5, 1, 2, 0, 16, 33, 64, 70])
F32 = torch.float32


def broadcasting(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return [draw(st.sampled_from([size, size, 1])) for size in kept]


@settings(max_examples=40)
@given(st.data())
def test_any_grouped_product(target, data):
    draw, device = data.draw, target.device
    sizes = draw(st.lists(st.sampled_from([3, 0, 1, 19, 70]), min_size=1, max_size=3))
    k, n, offsets = draw(SIZES), draw(SIZES), ends(sizes, device)
    x, weight = draw(
        any_pair((sum(sizes) + draw(st.integers(0, 2)), k), (len(sizes), k, n), device)
    )
    assert_product(
        target,
        lambda x, weight, bias: grouped_gemm(x, weight, offsets, bias, out_dtype=F32),
        lambda x, weight, bias: loop(x, weight, offsets, bias),
        [x, weight, draw(strided((len(sizes), n), F32, device))],
    )


@settings(max_examples=120)
@given(st.data())
def test_any_batches_and_broadcasts(main_target, data):
    draw, device = data.draw, main_target.device
    batch = draw(st.lists(st.sampled_from([2, 3, 1]), max_size=3))
    m, k, n = draw(SIZES), draw(SIZES), draw(SIZES)
    shapes = [
        [k] if draw(st.integers(0, 7)) == 5 else [*broadcasting(draw, batch), *matrix]
        for matrix in ((m, k), (k, n))
    ]
    a, b = draw(any_pair(*shapes, device))
    shape = (torch.empty(shapes[0]) @ torch.empty(shapes[1])).shape
    bias, residual = (draw(strided(broadcasting(draw, shape), F32, device)) for _ in range(2))
    out_scale = 2.0 ** torch.randint(-2, 3, [1] * draw(st.integers(0, 3)), device=device)
    options = {"residual_scale": 0.5, "out_dtype": F32}
    assert_product(
        main_target,
        lambda a, b, bias, c: gemm(a, b, bias, residual=c, out_scale=out_scale, **options),
        lambda a, b, bias, c: (a @ b + bias + 0.5 * c) / out_scale.item(),
        [a, b, bias, residual],
    )
    if shape:
        out_format = draw(st.sampled_from(OUT_FORMATS))
        levels = {"tensor_scale": draw(st.booleans())}
        want = quantize(gemm(a, b, bias, out_dtype=F32), out_format, **levels)
        assert_same_qtensor(gemm(a, b, bias, out_format=out_format, **levels), want)


@given(st.data())
def test_any_linear(main_target, data):
    leading = data.draw(st.lists(st.sampled_from([2, 5, 1, 0]), max_size=3))
    k, n = data.draw(SIZES), data.draw(SIZES)
    pair = data.draw(any_pair((*leading, k), (n, k), main_target.device))
    assert_product(main_target, lambda *pair: linear(*pair, out_dtype=F32), F.linear, pair)


@settings(max_examples=100)
@given(st.data())
def test_any_inner_product(main_target, data):
    features = data.draw(st.lists(st.sampled_from([3, 4, 1, 2, 6, 0]), max_size=3))
    features.append(data.draw(st.sampled_from([3, 4, 1, 32, 34])))
    assert_product(
        main_target,
        lambda x, weight: inner_product(x, weight, out_dtype=F32),
        lambda x, weight: x.flatten(1) @ weight.flatten(1).T,
        data.draw(any_pair((3, *features), (5, *features), main_target.device)),
        terms=max(math.prod(features), 5),
    )


@pytest.mark.parametrize("x_scale", [(), (1,), (11, 1), (1, 96), (11, 3)], ids=str)
@pytest.mark.parametrize("weight_scale", [(), (3, 1, 1), (40,), (3, 1, 40), (3, 2, 5)], ids=str)
def test_scales_by_hand_need_no_block(main_target, x_scale, weight_scale):
    x, weight = (
        QTensor(torch.randint(-9, 9, shape).char(), torch.rand(scale)).to(main_target.device)
        for shape, scale in [((11, 96), x_scale), ((3, 96, 40), weight_scale)]
    )
    offsets = ends([4, 0, 6], main_target.device)
    pair = [lambda x, w, f=f: f(x, w, offsets) for f in (grouped_gemm, loop)]
    assert assert_product(main_target, *pair, [x, weight]).dtype == F32


@each_scheme
def test_a_weight_is_read_in_place_and_once_for_a_batch(scheme, monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    x, weight = torch.randn(4, 5, 64, requires_grad=True), quantized(uneven(2, 96, 64), scheme)
    single = quantized(uneven(96, 64), scheme)
    capsys.readouterr()
    with planned_copies() as copies:
        linear(x, single).sum().backward()
        gemm(x[:, None], weight.mT).sum().backward()
        grouped_gemm(x[0], weight.mT, ends([2, 3])).sum().backward()
    assert not copies
    forward, backward, *_ = capsys.readouterr().err.splitlines()
    assert " a:20x64:" in forward
    assert " a:20x96:" in backward


def test_a_channels_last_weight_is_read_in_place():
    data = torch.ones(6, 8, 3, 3, dtype=torch.int8).contiguous(memory_format=torch.channels_last)
    weight = QTensor(data, torch.full((6, 1, 1, 1), 0.5))
    x = torch.ones(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile() as profile:
        out = inner_product(x, weight)
    assert out.unique().tolist() == [36]
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_weights_past_2_to_the_32_elements(gpu_target):
    data = torch.zeros(1025, 2048, 1024, dtype=torch.uint8, device=gpu_target.device)
    scale = torch.full((1025, 2048, 64), 127, dtype=torch.uint8, device=gpu_target.device)
    identity = quantize(torch.eye(2048, device=gpu_target.device), "mxfp4")
    data[-1], scale[-1] = identity.data, identity.scale.view(torch.uint8)
    x = torch.randn(4, 2048, device=gpu_target.device).bfloat16().requires_grad_()
    weight = QTensor(data, scale, format="mxfp4").mT
    out = grouped_gemm(x, weight, ends([0] * 1024 + [4], gpu_target.device))
    assert torch.equal(out, x)
    assert torch.equal(torch.autograd.grad(out, x, x)[0], x)
