"""bench --tune, and the file that it stores."""

import importlib
import json

import pytest
import torch
from support import operands

from onednn_ops import grouped_gemm
from onednn_ops._backends import tuning
from onednn_ops._cli.bench import layers, tune


def shape_at(target, rows):
    grouped_gemm(*operands([rows] * 2, 32, 32, torch.bfloat16, target.device))
    return target.ran[-1].split(":")[1]


def device_of(target):
    return torch.empty(0, device=target.device).device


def test_stored_shapes_are_used(sycl_target):
    assert [shape_at(sycl_target, rows) for rows in (1, 100, 300)] == ["decode", "large", "large"]
    tuning.store(device_of(sycl_target), sycl_target.engine, {2: "large", 128: "decode"})
    assert [shape_at(sycl_target, rows) for rows in (1, 100, 300)] == ["large", "decode", "large"]


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"format": 2, "shapes": {}}', '{"format": 1, "shapes": {"4": "huge"}}'],
    ids=["empty", "not_a_table", "newer", "unknown_shape"],
)
def test_a_bad_file_is_named_and_ignored(sycl_target, text):
    path = tuning.store(device_of(sycl_target), sycl_target.engine, {})
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"{path.name} is ignored"):
        assert shape_at(sycl_target, 1) == "decode"


def test_a_file_that_an_editor_saved_is_read(sycl_target):
    path = tuning.store(device_of(sycl_target), sycl_target.engine, {2: "large"})
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert shape_at(sycl_target, 1) == "large"


def test_tune_stores_the_fastest_shape_for_each_size(sycl_cpu, monkeypatch):
    rows = importlib.import_module("onednn_ops._cli.bench.grouped_gemm")
    measure = importlib.import_module("onednn_ops._cli.bench.measure")
    monkeypatch.setitem(layers.LAYERS, "tiny", layers.Layer(32, 32, 2, 1))
    monkeypatch.setattr(rows, "_ROTATED_BYTES", 1)
    monkeypatch.setattr(tune, "MEAN_ROWS", (1, 8))
    winners = iter(["large", "decode"] * 2)

    def time_in_turns(runs, device):
        winner = next(winners)
        return {name: 1 if name.endswith(winner) else 2 for name in runs}

    monkeypatch.setattr(measure, "time_in_turns", time_in_turns)
    assert tune.main(torch.device("cpu"), torch.bfloat16, ["tiny"]) == 0
    stored = json.loads((tuning.FOLDER / "cpu.portable.json").read_text())
    assert stored == {"format": 1, "shapes": {"1": "large", "8": "decode"}}
