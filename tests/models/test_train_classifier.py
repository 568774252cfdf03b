"""examples/train_classifier.py."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("sklearn")
SCRIPT = str(Path(__file__).parents[2] / "examples" / "train_classifier.py")


def train(monkeypatch, *options):
    monkeypatch.setattr(sys, "argv", [SCRIPT, *options])
    runpy.run_path(SCRIPT, run_name="__main__")


def test_the_loss_falls_as_stock_pytorchs_does(main_target, monkeypatch, capsys):
    train(monkeypatch, "--epochs", "4", "--device", main_target.device)
    out = capsys.readouterr().out
    pairs = re.findall(r"loss (\S+), stock (\S+)", out)
    ours, stock = torch.tensor([[float(loss) for loss in pair] for pair in pairs]).T
    assert len(ours) == 4
    assert ours[-1] < ours[0] / 4
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=0)
    in_float, in_int8 = map(float, re.findall(r"(?:unseen images|in int8): (\S+)%", out))
    assert in_float > 85
    assert abs(in_int8 - in_float) < 1.5


def test_no_epochs_are_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        train(monkeypatch, "--epochs", "0")
    assert "--epochs must be above 0" in capsys.readouterr().err
