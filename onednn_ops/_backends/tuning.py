"""The tile shapes that `bench --tune` found best on a device, by the mean rows of a group."""

import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from . import abi
from .problems import Product, Ragged

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onednn_ops", "tuning")
_FORMAT = 1
_forced: list[int] = []
# Replaced whenever shape_for's answers change, so that what was planned before is not used again.
state: tuple[int, ...] = (0,)


def _set_state(stores: int) -> None:
    global state
    state = stores, *_forced[-1:]


def _path(device: torch.device, engine: str) -> Path:
    name = (
        "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    )
    return FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}.{engine}.json"


@functools.cache
def _load(device: torch.device, engine: str) -> list[tuple[int, int]]:
    path = _path(device, engine)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is {stored['format']}, and this release reads {_FORMAT}")
        return sorted((int(rows), abi.SHAPES[shape]) for rows, shape in stored["shapes"].items())
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        advice = "delete it, or run `python -m onednn_ops bench --tune` again"
        warnings.warn(f"{path} is ignored ({error!r}): {advice}", stacklevel=2)
        return []


def store(device: torch.device, engine: str, shapes: Mapping[int, str]) -> Path:
    """Each shape serves groups of up to its key's mean rows. Above all, the engine chooses."""
    path = _path(device, engine)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps({"format": _FORMAT, "shapes": shapes}, indent=1) + "\n")
    partial.replace(path)
    _load.cache_clear()
    _set_state(stores=state[0] + 1)
    return path


def shape_for(problem: Product, device: torch.device, engine: str) -> int:
    if _forced:
        return _forced[-1]
    table = _load(device, engine)
    if not table or problem.ragged != Ragged.ROWS:
        return abi.SHAPES["auto"]
    rows, groups = len(problem.out), len(problem.b)
    return next((shape for most, shape in table if rows <= most * groups), abi.SHAPES["auto"])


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
