"""Picks a backend, as the environment variables ask."""

import functools
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .._runtime import abi
from .._runtime.library import UnavailableError
from . import cpu, sycl

_BACKENDS = ("auto", "cpu", "sycl", "reference")
_ENGINES = (*abi.ENGINES, *cpu.VARIANTS)
Environment = tuple[bytes | None, ...]


class Settings(NamedTuple):
    backend: str
    engine: str
    verbose: bool


# These are read at every call, so from os.environ's own dict, which is twenty times as fast.
_get = os.environ._data.get  # type: ignore[attr-defined]


def environment() -> Environment:
    return (
        _get(b"ONEDNN_OPS_BACKEND"),
        _get(b"ONEDNN_OPS_ENGINE"),
        _get(b"ONEDNN_OPS_VERBOSE"),
        _get(b"ONEDNN_OPS_CHECK"),
    )


def is_set(variable: str) -> bool:
    return _get(variable.encode()) not in (None, b"", b"0")


@contextmanager
def variables_set(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _choice(variable: str, choices: Collection[str]) -> str:
    value = os.environ.get(variable) or "auto"
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}; got {value!r}")
    return value


def settings() -> Settings:
    return Settings(
        _choice("ONEDNN_OPS_BACKEND", _BACKENDS),
        _choice("ONEDNN_OPS_ENGINE", _ENGINES),
        is_set("ONEDNN_OPS_VERBOSE"),
    )


@functools.cache
def _automatic(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    try:
        sycl.library_for(device)
    except UnavailableError as error:
        warnings.warn(f"{device} tensors get plain PyTorch, which is slow. {error}", stacklevel=2)
        return "reference"
    return "sycl"


def backend_for(device: torch.device, float64: bool, settings: Settings) -> str:
    forced = settings.backend
    if forced == "auto":
        backend = "reference" if float64 else _automatic(device)
        if backend == "reference" and not float64 and settings.engine != "auto":
            raise UnavailableError(
                f"ONEDNN_OPS_ENGINE={settings.engine} cannot run on {device}, which has no kernels"
            )
        return backend
    if forced != "reference" and float64:
        raise UnavailableError(f"ONEDNN_OPS_BACKEND={forced} has no float64: unset the variable")
    if forced == "cpu" and device.type != "cpu":
        raise UnavailableError(f"ONEDNN_OPS_BACKEND=cpu cannot take tensors on {device}")
    return forced
