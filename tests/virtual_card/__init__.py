"""A virtual Intel GPU: Intel's own driver on a mock card, and an interpreter of the code it builds.

`scripts/on-card` starts a process that has one. docs/virtual-card.md describes it.
"""

import os

# The card of this process, if it has one.
CARD = os.environ.get("VIRTUAL_CARD")
# Whether that card is behind a stand-in for torch.xpu, and not behind CPU tensors.
HAS_XPU = bool(os.environ.get("VIRTUAL_CARD_XPU"))
# The exit status of scripts/on-card on a host that cannot have the card.
UNAVAILABLE = 77
