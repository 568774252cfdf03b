"""A progress bar on stderr."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_BAR_WIDTH = 20
_PLAIN_LINES = 10
_ERASE_LINE = "\r\x1b[K"


def progress(items: Sequence[T], label: Callable[[T], str] | str) -> Iterator[T]:
    """Yields the items, and shows how many are done beside the label of the one in hand.

    A terminal gets one line, redrawn and at last erased. A log gets about ten plain lines.
    """
    terminal = sys.stderr.isatty()
    total = len(items)
    start = time.monotonic()
    try:
        for done, item in enumerate(items):
            starts_a_tenth = done * _PLAIN_LINES % total < _PLAIN_LINES
            if terminal or starts_a_tenth:
                bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
                text = label if isinstance(label, str) else label(item)
                line = f"[{bar}] {done}/{total} {time.monotonic() - start:.0f}s {text}"
                if terminal:  # a line that wrapped could not be erased
                    _write(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])
                else:
                    _write(line + "\n")
            yield item
    finally:
        if terminal:
            _write(_ERASE_LINE)


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
