"""A short run of `make fuzz`, and the faults that it must catch."""

import ctypes
import re
import signal

import pytest
import torch
from conftest import require
from support import pretend_bf16_hardware

from fuzz import runner
from fuzz.memory import Guarded
from onednn_ops._runtime.buffers import extent
from onednn_ops._runtime.program import Program


def assert_none_fails(name, cases):
    first = 1000 * [*runner.TARGETS, runner.CHECKPOINTS].index(name)
    reports = list(runner.run_seeds(name, range(first, first + cases)))
    assert not reports, "\n".join(reports)


@pytest.mark.parametrize("name", runner.TARGETS)
def test_a_short_run(name, capsys, monkeypatch):
    target = runner.TARGETS[name]
    require(target)
    if (target.backend, target.device) == ("sycl", "cpu"):
        pytest.skip("its kernels take minutes to compile, so only `make fuzz` runs it")
    if name == "auto-cpu":
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pytest.skip("torch has no fused bf16 product for this processor")
        pretend_bf16_hardware(monkeypatch)
    assert_none_fails(name, 20 if target.backend == "auto" else 200)
    ran = {"auto": "vendor torch", "reference": "reference torch"}
    assert ran.get(target.backend, f"{target.backend} {target.engine}") in capsys.readouterr().out


def test_a_short_run_on_the_card(card, capsys):
    assert_none_fails(f"sycl-cpu-{card.engine}", 100)
    assert f"sycl {card.engine}" in capsys.readouterr().out


def test_a_short_run_of_damaged_checkpoints():
    pytest.importorskip("transformers", minversion="5.17")
    assert_none_fails(runner.CHECKPOINTS, 100)


def one_value_off(argument, result):
    if result.dtype in (torch.float32, torch.bfloat16, torch.float16):
        result[(-1,) * result.dim()] *= 1.05


def one_byte_past_the_end(argument, result):
    ctypes.memset(result.data_ptr() + extent(result) * result.itemsize, 0, 1)


def one_byte_before(argument, result):
    ctypes.memset(result.data_ptr() - 1, 0, 1)


def a_written_input(argument, result):
    ctypes.c_uint8.from_address(argument.data_ptr()).value += 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_value_off, "wrong"),
        (one_byte_past_the_end, "bytes were written after"),
        (one_byte_before, "bytes were written before"),
        (a_written_input, "was written"),
    ],
)
def test_a_planted_fault_is_caught_and_can_be_repeated(fault, message, monkeypatch):
    execute = Program.execute

    def faulty(program, buffers, rows):
        ran = execute(program, buffers, rows)
        for result in buffers[program.buffers.results][:1]:
            # The calls that make a case's operands have no guard bytes to take the fault.
            if result.numel() and buffers[0].numel() and not result.untyped_storage().resizable():
                fault(buffers[0], result)
        return ran

    monkeypatch.setattr(Program, "execute", faulty)
    reports = list(runner.run_seeds("cpu-baseline", range(40)))
    assert sum(message in report.split("AssertionError")[-1] for report in reports) >= 20
    name, seed = re.search(r'make fuzz FUZZ_ARGS="(\S+) --seed (\d+)', reports[-1]).groups()
    assert list(runner.run_seeds(name, [int(seed)])) == reports[-1:]


def read_past_an_input(name, seeds, current, failures):
    current.value = seeds[-1]
    home = Guarded([3], [1], torch.uint8, "cpu", 0, fence="after")
    ctypes.string_at(home.tensor.data_ptr(), 4)


def never_end(name, seeds, current, failures):
    signal.pause()


def test_a_crash_prints_its_command(capfd):
    assert runner.count_failures("cpu-avx2", range(5, 8), read_past_an_input) == 1
    assert f"CRASHED with status -11: {runner.command('cpu-avx2', 7)}" in capfd.readouterr().err


def test_a_hang_prints_its_command_and_the_run_goes_on(capfd, monkeypatch):
    monkeypatch.setattr(runner, "_HANG_SECONDS", 1)
    assert runner.count_failures("cpu-avx2", range(5, 7), never_end) == 2
    assert f"HUNG: {runner.command('cpu-avx2', 6)}" in capfd.readouterr().err
