"""The rule that hands large bf16 groups to torch on a CPU with matrix hardware."""

import pytest
import torch
from support import assert_matches_loop, operands

from onednn_ops import grouped_gemm
from onednn_ops._backends import vendor


@pytest.fixture
def backends(monkeypatch, capsys):
    """Pretends that the hardware is here. Gives the backends that have run since the last look."""
    monkeypatch.setattr(vendor, "_has_matrix_hardware", lambda: True)
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    return lambda: [line.split(",")[2] for line in capsys.readouterr().err.splitlines()]


@pytest.mark.parametrize("with_bias", [False, True])
def test_large_groups_are_handed_over_and_keep_the_contracts(backends, with_bias):
    x, weight, offsets = operands([320, 0, 70], 256, 264, torch.bfloat16, "cpu", tail=3)
    x[-3:] = torch.nan
    assert_matches_loop(x, weight, offsets, weight[:, 0] if with_bias else None)
    assert backends().count("vendor") == 4  # two forward passes, dX and dW


def test_all_else_stays(backends, monkeypatch):
    x, weight, offsets = operands([150, 70], 256, 256, torch.bfloat16, "cpu")
    grouped_gemm(x, weight, offsets, activation="relu")
    grouped_gemm(x, weight, offsets, out_dtype=torch.float32)
    grouped_gemm(x.half(), weight.half(), offsets)
    grouped_gemm(x[:4], weight, offsets.clamp(max=4))
    grouped_gemm(x, weight[..., :8], offsets)
    monkeypatch.setenv("ONEDNN_OPS_BACKEND", "cpu")
    grouped_gemm(x, weight, offsets)
    assert backends() == ["cpu"] * 6
