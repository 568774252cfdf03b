"""quantize with a given scale and zero point."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from support import FLOATS, chooser
from support.recipes import assert_quantized_with, bytes_of, wild

from onednn_ops import linear, quantize
from onednn_ops._core.formats import FORMATS, count_blocks

STATIC = "uint8", "int8", "fp8", "fp8_e5m2"


def test_values_round_to_even_and_saturate(target):
    x = torch.tensor([0, 0.25, 0.75, -1, -9, 999, torch.inf, torch.nan], device=target.device)
    q = quantize(x, "uint8", scale=0.5, zero_point=3)
    assert q.data.tolist() == [3, 4, 4, 1, 0, 255, 255, 0]
    assert (q.format, q.scale.item(), q.zero_point.item()) == ("uint8", 0.5, 3)
    assert q.dequantize().tolist()[:5] == [0, 0.5, 0.5, -1, -1.5]
    assert quantize(x, "int8", scale=0.5).data.tolist() == [0, 0, 2, -2, -18, 127, 127, 0]


@hypothesis.settings(max_examples=25)
@hypothesis.given(data=st.data())
def test_any_shape_stride_and_tiling(target, data):
    draw = chooser(data)
    torch.manual_seed(data.draw(st.integers(0, 99)))
    shape = draw([5, 37], [300], [2, 3, 7, 130], [3, 0, 4], [2, 1, 16])
    x = wild(*shape, dtype=draw(*FLOATS)) if draw(False, True) else torch.randn(shape)
    x = draw(x, x.transpose(0, -1).contiguous().transpose(0, -1)).to(target.device)
    block, format = draw((1, -1), (-1, 1), (-1, -1), (2, 3), (1, 32)), draw(*STATIC)
    grid = [draw(size, 1) for size in shape[:-2]]
    grid += map(count_blocks, shape[-2:], block[-len(shape) :])
    scale = (torch.rand(grid) / 50 + 0.01).to(target.device, draw(*FLOATS))
    zero_point = torch.randint(100, grid).to(target.device, draw(torch.uint8, torch.int64))
    zero_point = draw(None, zero_point) if "int" in format else None
    assert_quantized_with(x, format, scale, zero_point, block)


@pytest.mark.parametrize("format", STATIC)
def test_it_gives_the_bits_of_a_gemms_epilogue(target, format):
    x, weight = (torch.randint(-9, 9, (n, 32), device=target.device).float() for n in (20, 24))
    zero_point = 7 if "int" in format else None
    fused = linear(
        x, weight, out_dtype=FORMATS[format].element, out_scale=2, out_zero_point=zero_point
    )
    q = quantize(linear(x, weight), format, scale=2, zero_point=zero_point)
    assert torch.equal(bytes_of(q.data), bytes_of(fused))


def test_it_compiles_with_any_number_of_rows_and_passes_no_gradient():
    weight, scale = quantize(torch.randn(8, 32), "int8"), torch.tensor(0.03, requires_grad=True)

    def layer(x):
        return linear(quantize(x, "uint8", scale=scale, zero_point=128), weight)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 5, 9, 70:
        x = torch.empty(rows, 32).uniform_(-3.8, 3.8).requires_grad_()  # none saturates
        assert torch.equal(compiled(x), layer(x))
        assert not layer(x).requires_grad
        values = weight.dequantize()
        assert ((layer(x) - x @ values.T).abs() <= scale / 2 * values.abs().sum(1)).all()


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("uint8", {"zero_point": 3}, ValueError, "zero_point needs a scale"),
        (
            "mxfp4",
            {"scale": 1.0},
            ValueError,
            "a given scale needs one of fp8, fp8_e5m2, int8, uint8",
        ),
        ("fp8", {"scale": 1.0, "zero_point": 1}, ValueError, "zero_point needs int8 or uint8"),
        ("int8", {"scale": 0}, ValueError, "scale must be finite and not 0"),
        ("int8", {"scale": "1"}, TypeError, "scale must be a number or a tensor"),
        ("int8", {"scale": 1, "zero_point": 128}, ValueError, "zero_point must fit int8"),
        ("int8", {"scale": 1, "zero_point": torch.ones(1)}, TypeError, "zero_point must be torch"),
        ("int8", {"scale": torch.ones(4)}, ValueError, r"give it the shape \[4, 1\] for rows"),
        ("int8", {"scale": torch.ones(1).int()}, TypeError, "scale must be torch.float32"),
    ],
)
def test_bad_arguments_are_refused(format, options, error, message):
    with pytest.raises(error, match=message):
        quantize(torch.ones(4, 8), format, **options)
