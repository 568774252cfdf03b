"""A QTensor comes back the same from pickle and from torch.save."""

import pickle

import pytest
import torch

from onednn_ops import QTensor, quantize
from onednn_ops._formats import FORMATS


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
