"""The cards that can be mocked. A real one's firmware gives the counts; these are typical."""

from typing import NamedTuple


class Card(NamedTuple):
    """native/card.hpp reads the fields in this order."""

    device_id: int
    revision: int
    ip_major: int  # 0 for a card from before the hardware reported its IP version
    ip_minor: int
    ip_revision: int
    slices: int
    cores: int
    engines_per_core: int
    threads_per_engine: int
    memory_gib: int  # 0 for an integrated GPU
    register_bytes: int
    iga_platform: str
    engine: str  # the one that onednn_ops must choose


CARDS = {
    "b580": Card(0xE20B, 0, 20, 1, 0, 5, 20, 8, 8, 12, 64, "2", "xe"),
    "b70": Card(0xE223, 0, 20, 2, 0, 8, 32, 8, 8, 32, 64, "2", "xe"),
    "a770": Card(0x56A0, 8, 0, 0, 0, 8, 32, 16, 8, 16, 32, "12p71", "xe_hpg"),
    "lnl": Card(0x64A0, 4, 20, 4, 4, 2, 8, 8, 8, 0, 64, "2", "xe"),
    "ptl": Card(0xB080, 4, 30, 0, 4, 2, 12, 8, 10, 0, 64, "3", "xe"),
    "pvc": Card(0x0BDA, 0x2F, 0, 0, 0, 4, 56, 8, 8, 48, 64, "12p72", "xe"),
    "arl": Card(0x7D51, 3, 12, 74, 4, 2, 8, 16, 8, 0, 32, "12p71", "xe_hpg"),
    "mtl": Card(0x7D55, 8, 12, 71, 4, 2, 8, 16, 8, 0, 32, "12p71", "portable"),
}
# One for each XMX engine. The others' tests run with `make test ALL=1`.
USUAL = ["b580", "a770"]
