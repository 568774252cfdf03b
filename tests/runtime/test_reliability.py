"""Threads, streams, worker processes, long training, and failed allocations."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count
from unittest import mock

import pytest
import torch
from conftest import MAIN_TARGETS, require
from support import reliability_scenarios as scenarios
from support.reliability_scenarios import cases, digest, digests, forward, step
from torch.utils.data import DataLoader

from onednn_ops import nn
from onednn_ops._backends.targets import Target
from onednn_ops._runtime import cache, library
from onednn_ops._runtime.buffers import Buffers
from onednn_ops._runtime.program import Program

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
NATIVE_TARGETS = [found for found in MAIN_TARGETS if found.backend != "reference"]
each_operator = pytest.mark.parametrize("name", list(cases()))

# Makes every training run 10,000 steps long, which takes minutes.
LONG = bool(os.environ.get("ONEDNN_OPS_TEST_LONG"))
HUNG_SECONDS = 900
SEEDS = range(6)


def in_worker(start_method, function, *arguments):
    """A worker that crashes or hangs fails the test."""
    context = multiprocessing.get_context(start_method)
    with ProcessPoolExecutor(1, context, signal.alarm, (HUNG_SECONDS,)) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("main_target", NATIVE_TARGETS, ids=str, indirect=True)
def test_threads_race_for_the_first_calls_of_a_process(main_target):
    alone = [digests(seed, main_target.device) for seed in SEEDS]
    assert in_worker("spawn", scenarios.race, SEEDS, main_target.device) == alone


def test_threads_run_programs_that_others_evict(main_target, monkeypatch):
    alone = [digests(seed, main_target.device) for seed in SEEDS]
    cache.clear()
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    assert scenarios.race(SEEDS, main_target.device) == alone


@each_operator
def test_each_threads_work_follows_its_current_stream(gpu_target, name):
    gpu = torch.get_device_module(gpu_target.device)
    problems = [cases(seed, gpu_target.device)[name] for seed in SEEDS]
    want = [digest(step(*problem)) for problem in problems]
    slow = torch.ones(8192, 8192, dtype=torch.bfloat16, device=gpu_target.device)
    late = [[torch.zeros_like(tensor) for tensor in inputs] for _, inputs in problems]
    gpu.synchronize()

    def on_a_new_stream(problem, late_inputs):
        function, inputs = problem
        with gpu.stream(gpu.Stream()):
            slow @ slow  # so a kernel on any other stream would still read zeros
            return digest(step(function, list(map(torch.Tensor.copy_, late_inputs, inputs))))

    with ThreadPoolExecutor(len(SEEDS)) as pool:
        assert list(pool.map(on_a_new_stream, problems, late)) == want


@pytest.mark.usefixtures("_two_threads")
def test_a_fork_after_openmp_leaves_both_sides_their_threads():
    want = scenarios.forward_digests()
    assert in_worker("fork", scenarios.forward_digests) == want
    assert in_worker("fork", torch.get_num_threads) == 2
    assert scenarios.forward_digests() == want


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader_workers(start_method):
    want = list(map(scenarios.forward_digests, SEEDS))
    options = {"multiprocessing_context": start_method, "timeout": HUNG_SECONDS}
    loader = DataLoader(SEEDS, None, num_workers=2, collate_fn=scenarios.forward_digests, **options)
    assert list(loader) == want


def test_a_forked_worker_is_refused_the_parents_sycl_device(sycl_cpu):
    with Target("sycl", "cpu").forced():
        want = scenarios.forward_digests()
        with pytest.raises(library.UnavailableError, match="start workers with 'spawn'"):
            in_worker("fork", scenarios.forward_digests)
        assert scenarios.forward_digests() == want


class Mallinfo2(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_beside_programs():
    """The bytes taken from malloc, as by C++ and torch, and the number of Python's small blocks."""
    cache.clear()
    sys._clear_type_cache()
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo2
    *_, mapped, _, _, in_heaps, _, _ = mallinfo().counts
    return mapped + in_heaps, sys.getallocatedblocks()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("found", NATIVE_TARGETS, ids=str)
@pytest.mark.parametrize("new_sizes", [False, True], ids=["one_size", "new_sizes"])
def test_training_keeps_memory_flat(found, new_sizes, monkeypatch):
    require(found)
    steps = 10_000 if LONG or (found.backend == "cpu" and not new_sizes) else 100
    if not LONG:
        monkeypatch.setattr(cache, "MAX_ENTRIES", 32)
    layers = nn.Linear(8, 8, activation="gelu"), nn.PReLU(8), nn.MoE(8, 8, 4, 2)
    model = torch.nn.Sequential(*layers).to(found.device, torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train(token_counts):
        for tokens in token_counts:
            model(layers[0].weight.new_empty(tokens, 8).normal_()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    token_counts = range(steps, 0, -1) if new_sizes else [16] * steps
    with found.forced():
        # The fewest tokens have kernels of their own, which a GPU compiles at first use.
        train([*token_counts[:: steps // 20], *token_counts[-4:]])
        bytes_before, blocks_before = memory_beside_programs()
        train(token_counts)
    programs = sum(type(thing) is Program for thing in gc.get_objects())
    bytes_after, blocks_after = memory_beside_programs()
    assert 0 < programs <= cache.MAX_ENTRIES
    # The allocators' own caches move by less; a block leaked at each of 10,000 steps is more.
    assert bytes_after - bytes_before < 256 * 1024
    assert blocks_after - blocks_before < steps / 2


def test_running_out_of_memory_raises_and_the_next_calls_work(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # each further arena holds 64 MiB in reserve
    with Target("cpu", "cpu").forced():
        (result, scratch), after = in_worker("spawn", scenarios.run_out_of_memory)
        assert after == digests()
    assert "can't allocate memory" in result
    assert "bad_alloc" in scratch


def failing_allocation(index):
    calls, allocate = count(), Buffers.allocate

    def failing(buffers, rows):
        if next(calls) == index:
            raise torch.OutOfMemoryError
        return allocate(buffers, rows)

    return mock.patch.object(Buffers, "allocate", failing)


@each_operator
def test_a_backward_pass_tried_again_after_a_failed_allocation_is_right_or_raises(
    main_target, name
):
    case = cases(device=main_target.device)[name]
    want = digest(step(*case)[1:])
    for index in count():
        _, backward = forward(*case)
        try:
            with failing_allocation(index):
                backward()
            break
        except torch.OutOfMemoryError:
            assert digest(step(*case)[1:]) == want
        try:
            again = digest(backward())
        except RuntimeError as error:
            again = str(error)
        assert again == want or "modified by an inplace operation" in again
    assert index


def test_an_interrupted_call_waits_for_the_kernels_that_hold_its_buffers(sycl_cpu):
    called, call = [], library.Library.call

    def interrupted(kernels, name, *arguments):
        call(kernels, name, *arguments)
        called.append(name)
        if name == "onednn_ops_run":
            raise KeyboardInterrupt

    with (
        Target("sycl", "cpu").forced(),
        mock.patch.object(library.Library, "call", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        forward(*cases()["moe"])
    assert called[-2:] == ["onednn_ops_run", "onednn_ops_wait"]
