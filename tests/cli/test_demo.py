"""The demo, its model and its progress bar."""

import argparse
import re
import sys
import timeit

import pytest
import torch

from onednn_ops._cli import demo
from onednn_ops._cli.demo import implementations, speed, training
from onednn_ops._cli.demo.model import LanguageModel, Run
from onednn_ops._core.progress import progress


@pytest.fixture
def run_demo(monkeypatch):
    def time_once(runs, device):
        return {name: timeit.timeit(run, number=1) for name, run in runs.items()}

    for module in demo, training:
        monkeypatch.setattr(module, "BATCH", 2)
    monkeypatch.setattr(demo, "_SAMPLE_BYTES", 8)
    monkeypatch.setattr(speed, "_TIMED_BYTES", 2)
    monkeypatch.setattr(speed, "time_in_turns", time_once)
    parser = argparse.ArgumentParser()
    demo.add_arguments(parser)
    return lambda *options: demo.main(parser.parse_args(options))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_few_steps_lower_the_loss(dtype, run_demo, capsys):
    assert run_demo("--steps", "5", "--dtype", dtype) == 0
    report = capsys.readouterr().out
    for text in "training", "held-out":
        start, end = re.search(rf"{text} +([\d.]+) -> ([\d.]+)", report).groups()
        assert float(end) < float(start) - 0.5
    assert report.count(" ok, ") == 3
    assert "Sample\n  The" in report
    assert len(re.findall(r"\d\.\d\dx the speed", report)) == (4 if dtype == "float32" else 2)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_wrong_results_fail_the_demo(factor, run_demo, monkeypatch, capsys):
    right = implementations.with_onednn_ops
    monkeypatch.setattr(implementations, "with_onednn_ops", lambda *given: factor * right(*given))
    assert run_demo("--steps", "1", "--dtype", "float32") == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("option", [("--steps", "0"), ("--device", "abacus")])
def test_bad_options_are_refused(option, run_demo, capsys):
    with pytest.raises(SystemExit):
        run_demo(*option)
    assert f"argument {option[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "implementation", ["with_onednn_ops", "with_loop", "with_grouped_mm", "with_bmm"]
)
@torch.no_grad()
def test_each_implementation_decodes_what_one_pass_predicts(implementation):
    if implementation == "with_grouped_mm" and torch.__version__ < "2.9":
        pytest.skip("this torch has no grouped_mm for the CPU")
    model, text = LanguageModel(), torch.randint(256, (1, 7))
    run = Run(getattr(implementations, implementation), cache={})
    decoded = torch.cat([model(piece, run) for piece in text.split([4, 1, 1, 1], dim=1)], dim=1)
    torch.testing.assert_close(decoded, model(text, Run(implementations.with_loop)))


@pytest.mark.parametrize(("implementation", "fused"), [("with_onednn_ops", 1), ("with_loop", 0)])
def test_our_implementation_alone_runs_the_fused_layer(implementation, fused, monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    run = Run(getattr(implementations, implementation))
    LanguageModel()(torch.randint(256, (1, 7)), run).sum().backward()
    ran = [line.split(",")[1] for line in capsys.readouterr().err.splitlines()]
    forward = ["router", *["moe"] * fused]  # the router is ours in both
    assert ran == 2 * forward + 2 * [f"{name}_backward" for name in reversed(forward)]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_alone(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert list(progress("abc", "letter {}".format)) == ["a", "b", "c"]
    out, err = capsys.readouterr()
    assert (out, "letter c" in err, bool(err)) == ("", terminal, terminal)
