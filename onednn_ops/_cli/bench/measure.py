"""Checks and times the contenders of one benchmark row, and measures the machine's limits."""

import ctypes
import functools
import re
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._backends.vendor import has_matrix_hardware
from ..hardware import synchronize

OURS = "onednn_ops"
_PEERS_ROUNDINGS = 16
Contender = Callable[[Any], Sequence[Tensor]]


class WrongResultError(RuntimeError):
    pass


def verify_close(
    name: str, got: Sequence[Tensor], want: Sequence[Tensor], roundings: int = 1
) -> None:
    """`roundings` lie between the inputs and a result, for every contender."""
    for mine, theirs in zip(got, want, strict=True):
        # Either side may be a rounding away from the exact value.
        step = roundings * max(torch.finfo(mine.dtype).eps, 1e-5)
        for part, wanted in zip(mine.chunk(8), theirs.chunk(8), strict=True):
            size = wanted.abs()
            if not ((part - wanted).abs() <= step * size + step * size.max() / 8).all():
                raise WrongResultError(f"{name} differs from the float32 result")


def verify_sums(name: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    """A peer may round terms or partial sums to 16 bits, and is timed all the same."""
    verify_close(name, got, want, roundings=1 if name.startswith(OURS) else _PEERS_ROUNDINGS)


class LabelledRow:
    """A row whose fields are its labels in the report."""

    def labels(self) -> dict[str, str]:
        return {name: str(value) for name, value in vars(self).items()}


@dataclass
class Case:
    """One row. Each contender takes one of `inputs`, and must agree with the oracle."""

    labels: dict[str, str]
    inputs: Sequence[Any]  # used in rotation, so that no call finds its weights in a cache
    contenders: dict[str, Contender]
    oracle: Contender
    flops: float
    bytes: float
    captured: Collection[str] = ()  # the contenders that are replayed from a graph
    verify: Callable[[str, Sequence[Tensor], Sequence[Tensor]], None] = verify_close
    # For each contender that has a way to measure it, what it saves for the backward pass.
    saved_bytes: dict[str, Callable[[], int]] = field(default_factory=dict)
    # Timed beside the contenders. They compute something else, so they are not peers.
    yardsticks: dict[str, Contender] = field(default_factory=dict)


@dataclass
class Result:
    labels: dict[str, str]
    seconds: dict[str, float] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    fastest_peer: str = ""
    speedup: float = 0.0
    tflops: float = 0.0
    share_of_limit: float = 0.0
    extra_mib: float = 0.0
    saved_mib: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float


def _seconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    if device.type == "cpu":
        begin = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - begin) / repeats
    start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
    run()  # keeps the device busy while the host gets ahead
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats / 1e3


def time_in_turns(runs: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Medians. Taking turns, in a rotating order, gives all the same clocks and neighbours."""
    sample_seconds, rounds = (0.05, 9) if device.type == "cpu" else (0.004, 7)
    first = {name: _seconds(run, device, 1) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    names = list(runs)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            # Three samples settle the place of one that is far behind.
            if turn < 3 or first[name] < 3 * min(first.values()):
                repeats = max(1, round(sample_seconds / first[name]))
                samples[name].append(_seconds(runs[name], device, repeats))
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    """Copy bandwidth, and the rate of torch's dense product: in float32 if that is faster."""
    source = torch.ones(1 << 26, device=device)
    copy = torch.empty_like(source)
    side = 2048 if device.type == "cpu" else 4096
    wide = torch.randn(side, side, device=device)
    narrow, out = wide.to(dtype), torch.empty_like(wide)
    runs: dict[str, Callable[[], object]] = {
        "copy": lambda: copy.copy_(source),
        "wide": lambda: torch.mm(wide, wide, out=out),
    }
    # Without bf16 hardware, torch's 16-bit product of this size can take minutes.
    if device.type != "cpu" or has_matrix_hardware():
        runs["narrow"] = lambda: narrow @ narrow
    seconds = {name: time_in_turns({name: run}, device)[name] for name, run in runs.items()}
    return Limits(2 * source.nbytes / seconds.pop("copy"), 2 * side**3 / min(seconds.values()))


def _resident_bytes(field_name: str) -> int:
    found = re.search(rf"{field_name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def extra_bytes(run: Callable[[], Sequence[Tensor]], device: torch.device) -> int:
    """How far memory peaks above what the call returns."""
    if device.type == "cpu":
        ctypes.CDLL(None).malloc_trim(0)  # or reused memory would not count
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, results = _resident_bytes("VmRSS"), run()
        peak = _resident_bytes("VmHWM")
    else:
        gpu = torch.get_device_module(device)
        gpu.reset_peak_memory_stats(device)
        before, results = gpu.memory_allocated(device), run()
        peak = gpu.max_memory_allocated(device)
    return max(0, peak - before - sum(result.nbytes for result in results))


@functools.cache
def compiled_once(function: Callable[..., Tensor], dynamic: bool = False) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 256  # a graph for each layer, size and pass
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "xpu" and hasattr(torch.xpu, "XPUGraph"))


def capturable(device: torch.device, dtype: torch.dtype, names: Iterable[str]) -> set[str]:
    """A loop reads the offsets on the host, and so does torch's operator outside this one case."""
    if not can_capture(device):
        return set()
    native = device.type == "cuda" and dtype == torch.bfloat16
    native = native and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return {name for name in names if name.startswith((OURS, "torch") if native else OURS)}


def _as_graph(run: Callable[[], object], device: torch.device) -> Callable[[], object]:
    gpu = torch.get_device_module(device)
    graph = gpu.CUDAGraph() if device.type == "cuda" else gpu.XPUGraph()
    # gpu.graph() would also collect garbage and empty the allocator's cache, which takes long.
    synchronize(device)
    with gpu.stream(gpu.Stream()):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    return graph.replay


def time_contenders(case: Case, device: torch.device) -> tuple[dict[str, float], dict[str, str]]:
    """Each contender's seconds for a call, and the reason for each peer that could not run."""
    runs, not_run = {}, {}
    want = case.oracle(case.inputs[0])
    for name, contender in (case.contenders | case.yardsticks).items():

        def rotation(contender: Contender = contender) -> None:
            for inputs in case.inputs:
                contender(inputs)

        try:
            if name in case.contenders:
                case.verify(name, contender(case.inputs[0]), want)
            runs[name] = _as_graph(rotation, device) if name in case.captured else rotation
        except (RuntimeError, AttributeError) as error:
            if name.startswith(OURS):
                raise
            not_run[name] = str(error).strip().partition("\n")[0]
    del want
    return {name: t / len(case.inputs) for name, t in time_in_turns(runs, device).items()}, not_run


def measure_case(case: Case, device: torch.device, limits: Limits) -> Result:
    result = Result(case.labels, *time_contenders(case, device))
    result.extra_mib = extra_bytes(lambda: case.contenders[OURS](case.inputs[0]), device) / 2**20
    result.saved_mib = {
        name: saved() / 2**20 for name, saved in case.saved_bytes.items() if name in result.seconds
    }
    ours = result.seconds[OURS]
    timed = {name: t for name, t in result.seconds.items() if name in case.contenders}
    peers = {name: t for name, t in timed.items() if not name.startswith(OURS)}
    if peers:
        result.fastest_peer = min(peers, key=lambda name: peers[name])
        result.speedup = peers[result.fastest_peer] / ours
    result.tflops = case.flops / ours / 1e12
    floor = max(case.flops / limits.flops_per_second, case.bytes / limits.bytes_per_second)
    result.share_of_limit = floor / ours
    return result
