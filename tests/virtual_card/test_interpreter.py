"""The card itself: its arithmetic, its counts, and one planted fault of each kind."""

import ctypes
import functools

import pytest
import torch

from onednn_ops import linear
from onednn_ops._backends import sycl
from onednn_ops._backends.targets import Target

from . import building, device

ITEMS, LANES = 32, 16  # of native/clients/probes.cpp
pytestmark = pytest.mark.usefixtures("card")


@functools.cache
def probes():
    return ctypes.CDLL(str(building.probes()))


def run(name, *arguments):
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    words = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    with device.touching([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]):
        probes()[name](ctypes.c_void_p(device.queue()), *words)


def raises(message):
    return pytest.raises(device.CardFault, match=message)


@pytest.fixture
def out():
    return torch.zeros(ITEMS, dtype=torch.int32)


@pytest.fixture
def _has_blocks(card):
    if card.engine != "xe":
        pytest.skip("this card has neither 2D blocks nor split barriers in our kernels")


def test_arithmetic_equals_the_hosts():
    special = [0, 1, 2**23, 2**31 - 1, 2**31, 2**32 - 1, 0x7F800000, 0x7FC00000, 0x3F000000]
    special += [0x3FC00000, 0x477FF000, 0x33000001, 2**32, 2**63 - 1, -(2**63), -1]
    edges = torch.cartesian_prod(torch.tensor(special), torch.tensor(special))
    anything = torch.randint(-(2**63), 2**63 - 1, (2048, 2))
    floats = torch.randn(2048, 4).mul(100).view(torch.int64)
    pairs = torch.cat([edges, anything, anything >> torch.randint(64, (2048, 2)), floats])
    got, want = torch.zeros(2, len(pairs), 32, dtype=torch.int64)
    run("compute", pairs, got, want, len(pairs))
    assert (got != want).any(0).nonzero().flatten().tolist() == []
    assert want.any(0).all()


def test_an_unknown_instruction(out):
    with raises(r"unknown instruction, in thread 0 .* tm0\.0(.|\n)*read_the_clock"):
        run("read_the_clock", out)


@pytest.mark.parametrize("short", ["source", "result"])
def test_an_access_outside_the_calls_tensors(out, short):
    values = torch.arange(ITEMS, dtype=torch.int32)
    run("copy", values, out, 1, 1)
    assert torch.equal(out, values)
    with raises("an access of 4 bytes .* is outside the call's tensors"):
        run("copy", *((values[:-1], out) if short == "source" else (values, out[:-1])), 1, 1)


def test_an_operator_that_is_told_of_too_many_columns(card, monkeypatch):
    class OneColumnTooMany(sycl.Encoded):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.steps[0].problem.gemm.n += 1

    monkeypatch.setattr(sycl, "Encoded", OneColumnTooMany)
    with Target("sycl", "cpu").forced(), raises("outside the call's tensors"):
        linear(torch.ones(3, 5), torch.ones(7, 5))


GOOD_BLOCK = {"start": 0, "width": 64, "height": 8, "pitch": 64, "column": 0}


@pytest.mark.usefixtures("_has_blocks")
@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"start": 16}, "base is aligned"),
        ({"width": 60}, "width"),
        ({"width": 66, "pitch": 80}, "width"),
        ({"width": 2**24 + 4}, "width"),
        ({"height": 0}, "height"),
        ({"height": 2**24 + 1}, "height"),
        ({"width": 80}, "pitch"),
        ({"pitch": 72}, "pitch"),
        ({"pitch": 2**24}, "pitch"),
        ({"column": 1}, "first column"),
    ],
    ids=str,
)
def test_a_broken_block_rule(out, changes, rule):
    matrix = torch.arange(512, dtype=torch.int16).view(16, 32)

    def load(start, **surface):
        run("load_block", matrix.flatten()[start:], out, *surface.values())

    load(**GOOD_BLOCK)
    assert torch.equal(out[:LANES], matrix[0, :LANES].int() + matrix[7, LANES:])
    with raises(f"breaks the rule that the {rule}"):
        load(**GOOD_BLOCK | changes)


@pytest.mark.parametrize(
    ("barriers", "race"), [(0b10, "writes .* what another read"), (0b01, "reads .* another wrote")]
)
def test_a_missing_barrier_is_a_race(out, barriers, race):
    run("exchange", out, 0b11, LANES, ITEMS)
    assert torch.equal(out, torch.arange(ITEMS) + 100)
    run("exchange", out, 0b00, 0, ITEMS)  # a thread's own accesses are in order
    with raises(f"a race in local memory: a thread {race}"):
        run("exchange", out, barriers, LANES, ITEMS)


def test_two_writes_race_unless_they_are_equal(out):
    run("overwrite", out, 0)
    with raises("a race in local memory: a thread writes .* what another wrote"):
        run("overwrite", out, 1)


@pytest.mark.usefixtures("_has_blocks")
def test_a_split_barrier_orders_only_what_came_before_the_arrival(out):
    run("exchange_at_a_split_barrier", out, 0)
    assert torch.equal(out, torch.arange(ITEMS) ^ LANES)
    with raises("a race in local memory: a thread reads .* what another wrote"):
        run("exchange_at_a_split_barrier", out, 1)


def test_an_access_outside_local_memory(out):
    with raises(r"outside the \d+ bytes of local memory"):
        run("exchange", out, 0b11, 4096, 8192)


def test_a_barrier_that_a_thread_skips_is_a_deadlock(out):
    run("skip_a_barrier", out, ITEMS)
    with raises("a deadlock: not all threads reach a barrier"):
        run("skip_a_barrier", out, LANES)


def test_polling_for_ever_is_a_deadlock():
    run("poll", torch.ones(1, dtype=torch.int32))
    with raises("a deadlock: a thread loops for ever"):
        run("poll", torch.zeros(1, dtype=torch.int32))


def test_bytes_and_cache_lines_are_counted(out):
    apart = torch.zeros(16 * ITEMS, dtype=torch.int32)
    with device.counting() as launches:
        run("copy", apart, out, 16, 1)
    (counts,) = launches
    assert "copy" in counts["kernel"]
    assert (counts["bytes_read"], counts["lines_read"]) == (4 * ITEMS, ITEMS)
    assert (counts["bytes_written"], counts["lines_written"]) == (4 * ITEMS, 4 * ITEMS // 64)
    assert 4 <= counts["messages"] < counts["instructions"]
    assert counts["dpas"] == 0


def test_each_dpas_is_counted(xmx_engine, card):
    x, weight = torch.ones(2, 256, 128, dtype=torch.bfloat16)
    with Target("sycl", "cpu").forced(), device.counting() as launches:
        linear(x, weight)
    lanes = card.register_bytes // 4
    assert launches[-1]["dpas"] == 256 * 256 * 128 // (8 * lanes * 16)
