"""Intel's GPU architectures, and the engine that each can run."""

from typing import NamedTuple


class Architecture(NamedTuple):
    name: str  # as `ocloc -device` takes it
    engine: str


# By the major and minor number of the graphics IP version.
ARCHITECTURES = {
    (12, 55): Architecture("acm-g10", "xe_hpg"),
    (12, 56): Architecture("acm-g11", "xe_hpg"),
    (12, 57): Architecture("acm-g12", "xe_hpg"),
    (12, 60): Architecture("pvc", "xe"),
    (12, 61): Architecture("pvc-vg", "portable"),
    (12, 70): Architecture("mtl-u", "portable"),
    (12, 71): Architecture("mtl-h", "portable"),
    (12, 74): Architecture("arl-h", "xe_hpg"),
    (20, 1): Architecture("bmg-g21", "xe"),
    (20, 2): Architecture("bmg-g31", "xe"),
    (20, 4): Architecture("lnl-m", "xe"),
    (30, 0): Architecture("ptl-h", "xe"),
    (30, 1): Architecture("ptl-u", "xe"),
    (30, 3): Architecture("wcl", "xe"),
}


def identify(sycl_architecture: int) -> Architecture | None:
    """From `torch.xpu.get_device_properties().architecture`, which holds the IP version."""
    version = sycl_architecture >> 8
    return ARCHITECTURES.get((version >> 22, version >> 14 & 0xFF))
