"""bench --tune, and the file that it stores."""

import importlib
import json

import pytest
import torch
from support import operands

from onednn_ops import grouped_gemm, quantize
from onednn_ops._backends.sycl import tuning
from onednn_ops._cli.bench import dense, layers, tune
from onednn_ops._runtime.problems import Gemm


def shape_at(target, rows):
    grouped_gemm(*operands([rows] * 2, 32, 32, torch.bfloat16, target.device))
    return target.ran[-1].split(":")[1]


def device_of(target):
    return torch.empty(0, device=target.device).device


def test_stored_shapes_are_used(sycl_target):
    assert [shape_at(sycl_target, rows) for rows in (1, 100, 300)] == ["decode", "large", "large"]
    tuning.store(device_of(sycl_target), sycl_target.engine, {2: "large", 128: "decode"})
    assert [shape_at(sycl_target, rows) for rows in (1, 100, 300)] == ["large", "decode", "large"]


def test_each_precision_has_its_own_shapes(sycl_target):
    def quantized_shape():
        x, weight, offsets = operands([1, 1], 64, 32, torch.bfloat16, sycl_target.device)
        grouped_gemm(x, quantize(weight.mT, "int4").mT, offsets)
        return sycl_target.ran[-1].split(":")[1]

    device, engine = device_of(sycl_target), sycl_target.engine
    path = tuning.store(device, engine, {})
    path.write_text('{"format": 1, "shapes": {"2": "large"}, "dense": {}}')  # as e3aa967 wrote it
    assert shape_at(sycl_target, 1) == "large"
    untuned = quantized_shape()
    tuning.store(device, engine, {}, quantized_shapes={2: "large"})
    assert shape_at(sycl_target, 1) == "decode"
    assert untuned not in ("large", "packed")
    assert quantized_shape() == ("packed" if engine == "hopper" else "large")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": 2, "shapes": {}}',
        '{"format": 1, "shapes": {"4": "huge"}}',
        '{"format": 1, "shapes": {}, "dense": {"torch.float32": {"4": "nobody"}}}',
    ],
    ids=["empty", "not_a_table", "newer", "unknown_shape", "unknown_winner"],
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


def test_tune_stores_the_fastest_for_each_size(sycl_cpu, monkeypatch):
    measure = importlib.import_module("onednn_ops._cli.bench.measure")
    monkeypatch.setitem(layers.LAYERS, "tiny", layers.Layer(32, 32, 2, 1))
    monkeypatch.setattr(layers, "ROTATED_BYTES", 1)
    monkeypatch.setattr(tune, "MEAN_ROWS", (1, 8))
    monkeypatch.setattr(tune, "DENSE_ROWS", (1, 20, 24))
    monkeypatch.setattr(tune, "_hands_over_until_tuned", lambda device: True)
    monkeypatch.setattr(dense, "_FEATURES", 32)
    ours = measure.OURS  # with 20 rows it wins the forward pass, but loses the training step
    winners = iter(
        ["large", "decode"] * 2 + ["decode", "medium"] + [ours] + [ours, "torch"] + [ours, ours]
    )

    def time_in_turns(runs, device):
        winner = next(winners)
        return {name: 1 if name.endswith(winner) else 2 for name in runs}

    monkeypatch.setattr(measure, "time_in_turns", time_in_turns)
    assert tune.main(torch.device("cpu"), torch.bfloat16, ["tiny"]) == 0
    stored = json.loads((tuning.FOLDER / "cpu.portable.json").read_text())
    assert (stored["format"], stored["shapes"]) == (1, {"1": "large", "8": "decode"})
    assert stored["quantized_shapes"] == {"1": "decode", "8": "medium"}

    def is_ahead(rows, dtype=torch.bfloat16):
        a = torch.empty(rows, 32, dtype=dtype)
        return tuning.is_ahead_of_torch(Gemm(a, a, a), torch.device("cpu"), "portable")

    assert [is_ahead(rows) for rows in (1, 2, 20, 21, 999)] == [True, False, False, True, True]
    assert not is_ahead(1, torch.float16)

    tuning.store(torch.device("cpu"), "portable", {}, {torch.float16: {1: ours}})
    assert [is_ahead(1, torch.float16), is_ahead(1), is_ahead(2)] == [True, True, False]
