"""A QTensor comes back the same from pickle and from torch.save."""

import pickle
from pathlib import Path

import pytest
import torch

from onednn_ops import QTensor, quantize
from onednn_ops._core.formats import FORMATS


def copies(quantized, folder):
    torch.save(quantized, folder / "saved.pt")
    return pickle.loads(pickle.dumps(quantized)), torch.load(folder / "saved.pt", weights_only=True)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format, tmp_path):
    quantized = quantize(torch.randn(2, 3, 37), format)
    for original in quantized, quantized.mT:
        for copy in copies(original, tmp_path):
            assert (copy.format, copy.block) == (format, original.block)
            assert torch.equal(copy.dequantize(), original.dequantize())


@pytest.mark.parametrize("cols", [66, 70])  # three even blocks would fit the first
def test_zero_points_in_blocks_beside_one_scale_a_row(cols, tmp_path):
    data, scale = torch.zeros(2, cols, dtype=torch.int8), torch.tensor([[1.0], [2.0]])
    quantized = QTensor(data, scale, torch.tensor([[1, 2, 3]]), block=(1, 32))
    want = -scale * (1 + torch.arange(cols) // 32)
    for original, values in (quantized, want), (quantized.mT, want.T):
        for copy in copies(original, tmp_path):
            assert copy.block == original.block
            assert torch.equal(copy.dequantize(), values)


@pytest.mark.parametrize("part", ["scale", "zero_point"])
@pytest.mark.parametrize("block", [None, (1, 16)])
def test_a_vector_that_does_not_broadcast_is_refused(part, block):
    data, values = torch.ones(4, 64, dtype=torch.int8), torch.arange(4)
    values = values.float() if part == "scale" else values
    with pytest.raises(ValueError, match=rf"{part} of shape \[4\] .* \[4, 1\] for rows"):
        QTensor(data, **{part: values}, block=block)
    for_rows = QTensor(data, **{part: values[:, None]}).dequantize()
    assert torch.equal(for_rows[:, 9], values if part == "scale" else 1.0 - values)
    assert torch.equal(QTensor(data.T, **{part: values}).dequantize(), for_rows.T)


def test_a_file_of_release_e3aa967_with_such_vectors_keeps_its_values():
    saved = torch.load(Path(__file__).parents[1] / "released/qtensor_with_vector_scales.pt")
    want = [[-1, 0, 2, 4, 6, 9, 16, 20], [7, 8, 18, 20, 30, 33, 48, 52]]
    assert saved.dequantize().tolist() == want
