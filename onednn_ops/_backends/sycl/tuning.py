"""What `bench --tune` found on a device: the best tile shapes, and where our GEMM is ahead."""

import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from ..._runtime import abi, scaling
from ..._runtime.problems import Gemm, Ragged

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onednn_ops", "tuning")
_FORMAT = 1
_IS_OURS = {"onednn_ops": True, "torch": False}
_forced: list[int] = []
# Replaced whenever this module's answers change, so that what was planned before is not used again.
state: tuple[int, ...] = (0,)


class _Tables(NamedTuple):
    """An entry serves products of up to its mean rows a group."""

    shapes: list[tuple[int, int]]
    quantized_shapes: list[tuple[int, int]]
    dense: dict[str, list[tuple[int, bool]]]  # for each type, whether ours is ahead of torch's


def _set_state(stores: int) -> None:
    global state
    state = stores, *_forced[-1:]


def _path(device: torch.device, engine: str) -> Path:
    name = (
        "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    )
    return FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}.{engine}.json"


@functools.cache
def _load(device: torch.device, engine: str) -> _Tables:
    path = _path(device, engine)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is {stored['format']}, and this release reads {_FORMAT}")
        shapes, quantized_shapes = (
            sorted((int(rows), abi.SHAPES[shape]) for rows, shape in table.items())
            for table in (stored["shapes"], stored.get("quantized_shapes", {}))
        )
        dense = {
            dtype: sorted((int(rows), _IS_OURS[winner]) for rows, winner in winners.items())
            for dtype, winners in stored["dense"].items()
        }
        return _Tables(shapes, quantized_shapes, dense)
    except FileNotFoundError:
        return _Tables([], [], {})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        advice = "delete it, or run `python -m onednn_ops bench --tune` again"
        warnings.warn(f"{path} is ignored ({error!r}): {advice}", stacklevel=2)
        return _Tables([], [], {})


def store(
    device: torch.device,
    engine: str,
    shapes: Mapping[int, str],
    dense: Mapping[torch.dtype, Mapping[int, str]] | None = None,
    quantized_shapes: Mapping[int, str] | None = None,
) -> Path:
    """Each shape serves groups of up to its key's mean rows. Above all, the engine chooses.

    `dense` names the faster dense product likewise, and its last entry serves all above it.
    The types that it leaves out keep what they had.
    """
    names = {ours: name for name, ours in _IS_OURS.items()}
    winners: dict[str, Mapping[int, str]] = {
        dtype: {rows: names[ours] for rows, ours in table}
        for dtype, table in _load(device, engine).dense.items()
    }
    winners |= {str(dtype): table for dtype, table in (dense or {}).items()}
    stored = {"format": _FORMAT, "shapes": shapes, "dense": winners}
    stored["quantized_shapes"] = quantized_shapes or {}
    path = _path(device, engine)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(stored, indent=1) + "\n")
    partial.replace(path)
    _load.cache_clear()
    _set_state(stores=state[0] + 1)
    return path


def shape_for(problem: Gemm, device: torch.device, engine: str) -> int:
    if _forced:
        return _forced[-1]
    tables = _load(device, engine)
    table = tables.quantized_shapes if scaling.is_low_precision(problem) else tables.shapes
    if not table or problem.ragged != Ragged.ROWS:
        return abi.SHAPES["auto"]
    rows, groups = problem.out.shape[0], problem.b.shape[0]
    return next((shape for most, shape in table if rows <= most * groups), abi.SHAPES["auto"])


def is_ahead_of_torch(problem: Gemm, device: torch.device, engine: str) -> bool:
    """Whether a dense product like this one was measured, and ours was the faster."""
    table, rows = _load(device, engine).dense.get(str(problem.out.dtype)), problem.out.shape[-2]
    return next((ours for most, ours in table if rows <= most), table[-1][1]) if table else False


@contextmanager
def forced(shape: str) -> Iterator[None]:
    """For the whole process, so that autograd's threads follow."""
    _forced.append(abi.SHAPES[shape])
    _set_state(state[0])
    try:
        yield
    finally:
        _forced.pop()
        _set_state(state[0])
