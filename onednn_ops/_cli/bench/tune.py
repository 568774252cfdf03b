"""Times each tile shape at each size of group, and stores the best for this device."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends import abi, sycl, tuning
from ..._backends.targets import Target
from ..hardware import device_name
from ..progress import progress
from .grouped_gemm import Row
from .layers import LAYERS
from .measure import OURS, Contender, time_contenders

MEAN_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SHAPES = [shape for shape in abi.SHAPES if shape != "auto"]


def _with_shape(shape: str, contender: Contender) -> Contender:
    def run(inputs: Any) -> Sequence[Tensor]:
        with tuning.forced(shape):
            return contender(inputs)

    return run


def _relative_times(row: Row, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    case = row.prepare(device, dtype, compiled=False, graphs=True)
    shapes = {f"{OURS} {shape}": _with_shape(shape, case.contenders[OURS]) for shape in _SHAPES}
    captured = shapes if OURS in case.captured else ()
    seconds, _ = time_contenders(
        dataclasses.replace(case, contenders=shapes, captured=captured), device
    )
    return {shape: seconds[f"{OURS} {shape}"] / min(seconds.values()) for shape in _SHAPES}


def main(device: torch.device, dtype: torch.dtype, layers: Sequence[str]) -> int:
    device = torch.empty(0, device=device).device  # with its index
    engine = sycl.choose_engine(device, os.environ.get("ONEDNN_OPS_ENGINE") or "auto")
    work = [(n, side, rows) for n in layers for side in ("up", "down") for rows in MEAN_ROWS]
    totals: dict[int, Counter[str]] = {rows: Counter() for rows in MEAN_ROWS}
    with Target("sycl", device.type, engine).forced():
        for name, side, rows in progress(work, lambda item: "{} {}, {} rows".format(*item)):
            tokens = max(1, rows * LAYERS[name].experts // LAYERS[name].top_k)
            totals[rows].update(
                _relative_times(Row(name, side, tokens, "uniform", "forward"), device, dtype)
            )

    best = {rows: min(times, key=times.__getitem__) for rows, times in totals.items()}
    print(f"{device_name(device)}, engine {engine}: time over the best shape's")
    for rows, times in totals.items():
        ratios = ", ".join(f"{shape} {t / times[best[rows]]:.2f}" for shape, t in times.items())
        print(f"  {rows:4} rows a group: {ratios}")
    print(f"Stored in {tuning.store(device, engine, best)}")
    return 0
