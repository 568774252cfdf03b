"""python -m onednn_ops info, check and bench."""

import argparse
import importlib
import json
import subprocess
import sys

import pytest
import torch
from support import each_float

from onednn_ops._backends.targets import Target
from onednn_ops._cli import bench, check
from onednn_ops._cli.bench import calls, layers, measure
from onednn_ops._runtime.program import Program

rows = importlib.import_module("onednn_ops._cli.bench.grouped_gemm")


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "onednn_ops", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )


def test_info_lists_libraries_and_backends():
    result = command("info")
    assert result.returncode == 0
    assert "libonednn_ops_cpu_baseline.so" in result.stdout
    assert "cpu-baseline" in result.stdout


@pytest.mark.slow
def test_check_passes_here():
    result = command("check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(" passed, 0 failed\n")


@pytest.fixture
def one_wrong_element(monkeypatch):
    call = Program.__call__

    def faulty(program, tensors, rows):
        results = call(program, tensors, rows)
        if program.backend == "cpu" and results:
            first = (0,) * results[0].dim()
            if results[0].itemsize == 1:
                results[0].view(torch.uint8)[first] ^= 1
            else:
                results[0][first] += 0.25 * results[0].abs().max()
        return results

    monkeypatch.setattr(Program, "__call__", faulty)


def test_check_finds_a_planted_fault(one_wrong_element, monkeypatch, capsys):
    monkeypatch.setattr(check, "find_targets", lambda: [Target("cpu", "cpu")])
    assert check.main(argparse.Namespace()) == 1
    assert capsys.readouterr().out.count("WRONG") == 3 * len(check.CHECKS)


def tiny_bench(monkeypatch, *options):
    monkeypatch.setitem(layers.LAYERS, "granite", layers.Layer(32, 16, 4, 2))
    monkeypatch.setattr(layers, "ROTATED_BYTES", 10_000)
    monkeypatch.setattr(bench, "measure_limits", lambda *_: measure.Limits(1e9, 1e9))
    rows._weights.cache_clear()
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    fixed = ["--device", "cpu", "--routing", "skewed", "--tokens", "20", "--no-compile"]
    return bench.main(parser.parse_args(["grouped_gemm", *fixed, *options]))


def test_bench_reports_every_contender(monkeypatch, tmp_path, capsys):
    def refuse(*_, **__):
        raise RuntimeError("not on this device")

    monkeypatch.setattr(torch, "_grouped_mm", refuse)
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    assert tiny_bench(monkeypatch, "--json", str(figures), "--plot", str(chart)) == 0
    assert "torch did not run: not on this device" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")
    results = json.loads(figures.read_text())["rows"]
    assert [row["labels"]["work"] for row in results] == ["forward", "forward+backward"] * 2
    for row in results:
        assert row["speedup"] == row["seconds"]["float32 loop"] / row["seconds"]["onednn_ops"]


def test_bench_has_hard_rows_unless_it_is_told_which():
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)

    def listed(operator, *options):
        return bench._rows(operator, parser.parse_args(options), torch.device("cpu"))

    assert {row.layer for row in listed("moe")} == {"granite", "256-experts", "1024-experts", "odd"}
    assert {row.routing for row in listed("grouped_gemm")} == set(layers.ROUTINGS)
    assert {row.layer for row in listed("moe", "--routing", "single")} == {"granite"}
    assert len(listed("gemm")) == 3
    assert len(layers.LAYERS["granite"].choose(9, "single").unique()) == 1


@each_float
def test_the_tiny_calls_are_checked(dtype, monkeypatch):
    monkeypatch.setattr(measure, "time_in_turns", lambda runs, _: dict.fromkeys(runs, 1.0))
    for row in calls.rows():
        case = row.prepare(torch.device("cpu"), dtype, False)
        assert measure.time_contenders(case, torch.device("cpu")) == ({measure.OURS: 1.0}, {})


def test_bench_refuses_to_time_a_wrong_result(one_wrong_element, monkeypatch, tmp_path, capsys):
    assert tiny_bench(monkeypatch, "--json", str(tmp_path / "figures")) == 1
    assert "onednn_ops differs from the float32 result" in capsys.readouterr().err
    assert json.loads((tmp_path / "figures").read_text())["rows"] == []


@pytest.mark.parametrize("option", ["--train", "--accuracy", "--tune"])
def test_bench_refuses_an_option_that_it_would_ignore(option, monkeypatch):
    with pytest.raises(SystemExit, match=option):
        tiny_bench(monkeypatch, option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "gpu"], "expected cpu, xpu or cuda"),
        (["--device", "xpu:9"], "finds no device"),
        (["--tokens", "0"], "above 0"),
        (["--json", "no/such/folder/x.json"], "folder that exists"),
        (["--plot", "chart.txt"], "must end in"),
    ],
)
def test_bench_refuses_bad_options_before_it_runs(options, message, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        tiny_bench(monkeypatch, *options)
    assert message in capsys.readouterr().err
