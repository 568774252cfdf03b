"""The benchmark's rows for moe: its peers compute the same layer, and its check has teeth."""

import dataclasses
import sys

import pytest
import torch
from support import each_float

from onednn_ops._cli.bench import layers, measure, moe_lora, moe_quantized, moe_routed, report
from onednn_ops._cli.bench import moe as rows

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _tiny_layers(monkeypatch):
    for name, layer in layers.LAYERS.items():
        tiny = dataclasses.replace(layer, hidden=64, intermediate=48, experts=16)
        monkeypatch.setitem(layers.LAYERS, name, tiny)
    monkeypatch.setattr(layers, "ROTATED_BYTES", 1 << 19)
    monkeypatch.setattr(measure, "time_in_turns", lambda runs, _: dict.fromkeys(runs, 1.0))


def prepare(layer, dtype=torch.bfloat16, liger=False):
    return rows.Row(layer, 40, "skewed", "forward+backward", liger).prepare(CPU, dtype, False)


@each_float
@pytest.mark.parametrize("layer", ["mixtral", "gpt-oss"])
def test_every_contender_agrees_with_the_oracle(layer, dtype):
    for row in rows.rows(CPU, [layer], [1, 40], layers.ROUTINGS):
        seconds, not_run = measure.time_contenders(row.prepare(CPU, dtype, False), CPU)
        assert {"onednn_ops", "float32 loop"} <= set(seconds)
        assert not any("differs" in reason for reason in not_run.values())


def test_what_is_saved_and_what_could_not_run_are_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    result = measure.measure_case(prepare("mixtral", liger=True), CPU, measure.Limits(1e9, 1e9))
    slots = 40 * 2
    assert result.saved_mib["onednn_ops"] * 2**20 == slots * 96 * 2 + (16 + 2 * slots) * 4
    assert "saved MiB" in report.table([result])
    assert "pip install liger-kernel" in result.not_run["liger"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.mul_(1 + 2**-7),
        lambda t: t[(3,) * t.dim()].add_(t.abs().max() / 32),
        lambda t: t[(3,) * t.dim()].fill_(torch.nan),
    ],
    ids=["all_a_little", "one_element", "nan"],
)
def test_the_check_refuses_a_fault_in_any_result(spoil):
    case = prepare("gpt-oss")
    want = case.oracle(case.inputs[0])
    for index in range(len(want)):
        got = case.contenders[measure.OURS](case.inputs[0])
        case.verify(measure.OURS, got, want)
        spoil(got[index])
        with pytest.raises(measure.WrongResultError):
            case.verify(measure.OURS, got, want)


@pytest.mark.parametrize("layer", ["mixtral", "gpt-oss"])
def test_quantized_rows_are_checked_and_have_float_weights_for_a_peer(layer):
    for row in moe_quantized.rows(CPU, [layer], [1, 40], ["skewed"]):
        case = row.prepare(CPU, torch.bfloat16, False)
        seconds, not_run = measure.time_contenders(case, CPU)
        assert (list(seconds), not_run) == (["onednn_ops", "float weights"], {})
        assert case.inputs[0][0].parameters[0].format == row.format


@pytest.mark.parametrize("layer", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("operator", [moe_routed, moe_lora], ids=["routed", "lora"])
def test_rows_with_a_router_or_adapters_are_checked_and_have_a_yardstick(operator, layer):
    found = operator.rows(CPU, [layer], [1, 40], ["skewed"])
    assert found
    for row in found:
        case = row.prepare(CPU, torch.bfloat16, False)
        seconds, not_run = measure.time_contenders(case, CPU)
        assert {"onednn_ops", "torch", *case.yardsticks} == set(seconds), not_run
        assert len(case.yardsticks) == 1
