"""One thread at a time fills the slots, or launches work that reads them."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from ..._core.torch_private import keep_until_backward_ends


class _Claim:
    def __init__(self) -> None:
        self.thread = threading.get_ident()


class Lock:
    """Reentrant. A node of a backward pass can hold it from its pre-hook to its post-hook."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._claim: weakref.ref[_Claim] | None = None

    def _is_open(self) -> bool:
        claim = self._claim() if self._claim else None
        return claim is None or claim.thread == threading.get_ident()

    def _wake(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(self._is_open)
            yield

    def hold_for_node(self) -> None:
        """A node that raises never reaches its post-hook, so the claim ends with its pass too."""
        with self.held():
            claim = _Claim()
            keep_until_backward_ends(claim)
            self._claim = weakref.ref(claim, self._wake)

    def release_node(self) -> None:
        self._claim = None
        self._wake()
