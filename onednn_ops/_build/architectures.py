"""Intel's GPU architectures, the engine that each can run, and the least driver."""

from typing import NamedTuple

# compute-runtime 25.35 was the first with IGC 2.18. Earlier compilers miscompile our inline
# assembly, and before February 2025 they end the process at a SPIR-V extension that we use.
MIN_DRIVER = 25, 35, 35096


class Architecture(NamedTuple):
    name: str  # as `ocloc -device` takes it
    engine: str
    binary: str  # the `ocloc -device` whose native code the driver picks for it
    refuses: tuple[str, ...] = ()  # the families of its engine's kernels that it cannot run


# They add offsets to the addresses of block messages: see csrc/sycl/gemm/xe/blocks.hpp.
_FROM_XE2 = ("fused", "through_gate", "packed")


# By the major and minor number of the graphics IP version. The driver looks for native code under
# that version or the card's family name, so only chips of one family can share a binary.
ARCHITECTURES = {
    (12, 55): Architecture("acm-g10", "xe_hpg", "dg2"),
    (12, 56): Architecture("acm-g11", "xe_hpg", "dg2"),
    (12, 57): Architecture("acm-g12", "xe_hpg", "dg2"),
    (12, 60): Architecture("pvc", "xe", "pvc", _FROM_XE2),
    (12, 61): Architecture("pvc-vg", "portable", "pvc-vg"),
    (12, 70): Architecture("mtl-u", "portable", "mtl-u"),
    (12, 71): Architecture("mtl-h", "portable", "mtl-h"),
    (12, 74): Architecture("arl-h", "xe_hpg", "arl-h"),
    (20, 1): Architecture("bmg-g21", "xe", "bmg"),
    (20, 2): Architecture("bmg-g31", "xe", "bmg"),
    (20, 4): Architecture("lnl-m", "xe", "lnl-m"),
    (30, 0): Architecture("ptl-h", "xe", "ptl"),
    (30, 1): Architecture("ptl-u", "xe", "ptl"),
    (30, 3): Architecture("wcl", "xe", "ptl"),
    (30, 4): Architecture("nvl-s", "xe", "nvl-s"),
    (30, 5): Architecture("nvl-u", "xe", "nvl-u"),
    (35, 10): Architecture("nvl-p", "xe", "nvl-p"),
    (35, 11): Architecture("cri", "xe", "cri"),
}


def identify(sycl_architecture: int) -> Architecture | None:
    """From `torch.xpu.get_device_properties().architecture`, which holds the IP version."""
    version = sycl_architecture >> 8
    return ARCHITECTURES.get((version >> 22, version >> 14 & 0xFF))


def is_recent_driver(version: str) -> bool:
    """Level Zero says "1.6.35096+9" and ocloc "25.35.35096.9". The third number always grows."""
    numbers = version.replace("+", ".").split(".")
    return len(numbers) > 2 and numbers[2].isdecimal() and int(numbers[2]) >= MIN_DRIVER[2]
