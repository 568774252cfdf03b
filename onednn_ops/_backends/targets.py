"""Finds every way of running the operators that this machine has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from .._build.sycl import XMX_ENGINES
from . import cpu, sycl
from .library import UnavailableError


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    engine: str = "auto"
    missing: str = ""  # why it cannot run here

    @property
    def emulated(self) -> bool:
        return self.device == "cpu" and self.engine in XMX_ENGINES

    def __str__(self) -> str:
        parts = dict.fromkeys([self.backend, self.device, self.engine])
        return "-".join(part for part in parts if part != "auto")

    @contextmanager
    def forced(self) -> Iterator[None]:
        variables = {"ONEDNN_OPS_BACKEND": self.backend, "ONEDNN_OPS_ENGINE": self.engine}
        with mock.patch.dict(os.environ, variables):
            yield


def _cpu_targets() -> list[Target]:
    try:
        return [Target("cpu", "cpu", variant) for variant in reversed(cpu.variants())]
    except UnavailableError as error:
        return [Target("cpu", "cpu", missing=str(error))]


def _sycl_targets(device: torch.device) -> list[Target]:
    try:
        return [Target("sycl", device.type, engine) for engine in sycl.engines(device)]
    except UnavailableError as error:
        return [Target("sycl", device.type, missing=str(error))]


def find_targets() -> list[Target]:
    gpus = [name for name in ("xpu", "cuda") if getattr(torch, name).is_available()]
    found = [target for name in gpus for target in _sycl_targets(torch.device(name, 0))]
    return [
        *found,
        *_cpu_targets(),
        *_sycl_targets(torch.device("cpu")),
        Target("reference", "cpu"),
    ]
