"""Times each tile shape at each size of group, and our dense product beside torch's."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends import sycl
from ..._backends.sycl import tuning
from ..._backends.targets import Target
from ..._core.progress import progress
from ..._runtime import abi
from ..hardware import device_name
from . import moe_quantized
from .dense import LinearRow
from .grouped_gemm import Row
from .layers import DECODE_TOKENS, LAYERS
from .measure import OURS, Contender, time_contenders

MEAN_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
DENSE_ROWS = (1, 16, 128, 512, 4096)
_SHAPES = [shape for shape in abi.SHAPES if shape != "auto"]
_QUANTIZED = "int4"  # a whole layer in it stands for every format


def _with_shape(shape: str, contender: Contender) -> Contender:
    def run(inputs: Any) -> Sequence[Tensor]:
        with tuning.forced(shape):
            return contender(inputs)

    return run


def _relative_times(
    row: Row | moe_quantized.Row, device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    if isinstance(row, Row):
        case = row.prepare(device, dtype, compiled=False, graphs=True)
    else:
        case = row.prepare(device, dtype, compiled=False)
    shapes = {f"{OURS} {shape}": _with_shape(shape, case.contenders[OURS]) for shape in _SHAPES}
    captured = shapes if OURS in case.captured else ()
    seconds, _ = time_contenders(
        dataclasses.replace(case, contenders=shapes, captured=captured), device
    )
    return {shape: seconds[f"{OURS} {shape}"] / min(seconds.values()) for shape in _SHAPES}


def _dense_speedup(rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """The lesser of the forward pass's, and beyond decoding, a training step's."""
    speedups = []
    for work in ("forward",) if rows <= DECODE_TOKENS else ("forward", "forward+backward"):
        case = LinearRow("bias", rows, work).prepare(device, dtype, compiled=False)
        seconds, _ = time_contenders(case, device)
        speedups.append(seconds.get("torch", math.inf) / seconds[OURS])
    return min(speedups)


def _hands_over_until_tuned(device: torch.device) -> bool:
    return device.type == "xpu"


def _best(label: str, totals: Mapping[int, Counter[str]]) -> dict[int, str]:
    best = {rows: min(times, key=times.__getitem__) for rows, times in totals.items()}
    for rows, times in totals.items():
        ratios = ", ".join(f"{shape} {t / times[best[rows]]:.2f}" for shape, t in times.items())
        print(f"  {label:6} {rows:4} rows a group: {ratios}")
    return best


def main(device: torch.device, dtype: torch.dtype, layers: Sequence[str]) -> int:
    device = torch.empty(0, device=device).device  # with its index
    engine = sycl.choose_engine(device, os.environ.get("ONEDNN_OPS_ENGINE") or "auto")
    parts = "up", "down", _QUANTIZED
    work = [(name, part, rows) for name in layers for part in parts for rows in MEAN_ROWS]
    floats, quantized = ({rows: Counter[str]() for rows in MEAN_ROWS} for _ in range(2))
    with Target("sycl", device.type, engine).forced():
        for name, part, rows in progress(work, lambda item: "{} {}, {} rows".format(*item)):
            tokens = max(1, rows * LAYERS[name].experts // LAYERS[name].top_k)
            if part == _QUANTIZED:
                layer = moe_quantized.Row(name, part, tokens, "uniform")
                quantized[rows].update(_relative_times(layer, device, dtype))
            else:
                product = Row(name, part, tokens, "uniform", "forward")
                floats[rows].update(_relative_times(product, device, dtype))
        sizes = DENSE_ROWS if _hands_over_until_tuned(device) else ()
        speedups = {
            rows: _dense_speedup(rows, device, dtype)
            for rows in progress(sizes, lambda rows: f"dense, {rows} rows")
        }

    print(f"{device_name(device)}, engine {engine}: time over the best shape's")
    best, best_quantized = _best("floats", floats), _best(_QUANTIZED, quantized)
    winners = {rows: OURS if speedup > 1 else "torch" for rows, speedup in speedups.items()}
    for rows, speedup in speedups.items():
        print(f"  {rows:4} dense rows: {speedup:.2f}x torch's speed, so {winners[rows]} runs them")
    dense = {dtype: winners} if winners else None
    print(f"Stored in {tuning.store(device, engine, best, dense, best_quantized)}")
    return 0
