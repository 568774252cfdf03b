"""Finds every way of running the operators that this machine has."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from .._runtime.library import UnavailableError
from . import cpu, sycl
from .choice import variables_set

_RENDER_NODES, _INTEL = Path("/sys/class/drm"), "0x8086"


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    engine: str = "auto"
    missing: str = ""  # why it cannot run here

    def __str__(self) -> str:
        parts = dict.fromkeys([self.backend, self.device, self.engine])
        return "-".join(part for part in parts if part != "auto")

    def forced(self) -> AbstractContextManager[None]:
        return variables_set(ONEDNN_OPS_BACKEND=self.backend, ONEDNN_OPS_ENGINE=self.engine)


def _cpu_targets() -> list[Target]:
    try:
        return [Target("cpu", "cpu", variant) for variant in reversed(cpu.variants())]
    except UnavailableError as error:
        return [Target("cpu", "cpu", missing=str(error))]


def _sycl_targets(device: torch.device) -> list[Target]:
    name = str(device) if device.index else device.type
    try:
        return [Target("sycl", name, engine) for engine in sycl.engines(device)]
    except UnavailableError as error:
        return [Target("sycl", name, missing=str(error))]


def _has_intel_gpu() -> bool:
    vendors = _RENDER_NODES.glob("renderD*/device/vendor")
    return any(vendor.read_text().strip() == _INTEL for vendor in vendors)


def find_targets() -> list[Target]:
    found = [
        target
        for kind in ("xpu", "cuda")
        for index in range(getattr(torch, kind).device_count())
        for target in _sycl_targets(torch.device(kind, index))
    ]
    if torch.version.xpu and not torch.xpu.device_count() and _has_intel_gpu():
        cause = "torch cannot see this machine's Intel GPU: install its Level Zero driver, and "
        found.append(Target("sycl", "xpu", missing=cause + "join the group `render`"))
    return [
        *found,
        *_cpu_targets(),
        *_sycl_targets(torch.device("cpu")),
        Target("reference", "cpu"),
    ]
