"""Keeps each planned call, since planning takes a hundred times as long as a small kernel.

A key holds an operator, its options and its weight's size, but not the number of rows. Under it
are the tensor layouts that have been planned. Once two calls have differed in their rows alone,
the next plan serves a range of row counts (rows.py). An entry holds no tensor and no address.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._core.torch_private import tensor_guard
from .rows import FixedRowsError, Range, Size, at, linear, stand_in

# Takes a call's tensors and its number of rows, which is 0 where the layouts fix it.
Run = Callable[[list[Tensor], int], Sequence[Tensor]]
_Layout = tuple[Any, ...]  # a tensor's shape, strides, dtype and device
MAX_ENTRIES, _MAX_FOR_A_KEY = 4096, 64


class Pattern:
    """The layouts of a call's tensors. With a range, their sizes and strides may be Sizes."""

    def __init__(self, layouts: list[_Layout], range: Range | None = None) -> None:
        self.layouts, self.range = layouts, range
        # The first is the number of rows itself.
        self._varying: list[Any] = [
            (read, index, dim, size.slope, size.base)
            for part, read in enumerate([Tensor.size, Tensor.stride])
            for index, layout in enumerate(layouts)
            for dim, size in enumerate(layout[part])
            if isinstance(size, Size)
        ]

    def rows_of(self, tensors: Sequence[Tensor]) -> int | None:
        """For tensors that match in all that is fixed. None if the rest does not."""
        if (span := self.range) is None:
            return 0
        rows = None
        for read, index, dim, slope, base in self._varying:
            value = read(tensors[index], dim)
            if rows is None:
                rows = value
                if not span.low <= rows <= span.high:
                    return None
            elif value != slope * rows + base:
                return None
        return rows

    def match(self, tensors: Sequence[Tensor], layouts: list[_Layout]) -> int | None:
        """`rows_of`, for any tensors."""
        if any(
            len(mine[0]) != len(its[0]) for mine, its in zip(self.layouts, layouts, strict=True)
        ):
            return None
        rows = self.rows_of(tensors)
        return rows if rows is not None and at(self.layouts, rows) == layouts else None

    def guard(self, tensors: Sequence[Tensor]) -> Callable[..., bool]:
        sizes, strides = (
            [[None if isinstance(n, Size) else n for n in layout[part]] for layout in self.layouts]
            for part in (0, 1)
        )
        return tensor_guard(tensors, sizes, strides)

    def extended_to(self, layouts: list[_Layout]) -> "Pattern | None":
        """The pattern of this one's call and another, if their rows alone tell them apart."""
        pairs = list(
            zip(at(self.layouts, self.range.rows if self.range else 0), layouts, strict=True)
        )
        if any(len(old[0]) != len(new[0]) or old[2:] != new[2:] for old, new in pairs):
            return None
        sizes = [pair for old, new in pairs for pair in zip(old[0], new[0], strict=True)]
        strides = [pair for old, new in pairs for pair in zip(old[1], new[1], strict=True)]
        before, rows = next(((old, new) for old, new in sizes if old != new), (0, 0))
        step, span = rows - before, Range(rows)
        if rows < span.low or any((b - a) % step or (b - a) * step < 0 for a, b in sizes + strides):
            return None

        def line(old: int, new: int) -> Any:
            slope = (new - old) // step
            return linear(slope, new - slope * rows, span)

        return Pattern(
            [
                (tuple(map(line, a[0], b[0])), tuple(map(line, a[1], b[1])), *b[2:])
                for a, b in pairs
            ],
            span,
        )

    def stand_ins(self) -> list[Tensor]:
        for shape, strides, *_ in self.layouts if self.range else ():
            # These comparisons narrow the range.
            if any(isinstance(n, Size) and n < 2 for n in (*shape, *strides)):
                raise FixedRowsError
        return [stand_in(size, step, dtype, self.range) for size, step, dtype, _ in self.layouts]


class Entry(NamedTuple):
    guard: Callable[..., bool]
    pattern: Pattern
    run: Run


_entries: dict[Hashable, list[Entry]] = {}
_count = 0


def clear() -> None:
    global _count
    _entries.clear()
    _count = 0


def add(key: Hashable, entry: Entry) -> None:
    global _count
    if _count >= MAX_ENTRIES:
        clear()
    earlier = _entries.get(key, [])
    _count += len(earlier) < _MAX_FOR_A_KEY
    _entries[key] = [entry, *earlier[: _MAX_FOR_A_KEY - 1]]  # a new list: other threads read it


def find(key: Hashable, tensors: Sequence[Tensor]) -> tuple[Entry, int] | None:
    """The entry and the rows, for tensors that the dispatcher would treat as it did the entry's."""
    try:
        entries = _entries[key]
    except (KeyError, TypeError):  # a wrong argument, or a tracer's, may have no hash
        return None
    for entry in entries:
        if entry.guard(*tensors):
            rows = 0 if entry.pattern.range is None else entry.pattern.rows_of(tensors)
            if rows is not None:
                return entry, rows
    return None


def find_or_plan(
    key: Hashable, tensors: Sequence[Tensor], plan: Callable[[list[Tensor]], Run]
) -> tuple[Entry, int]:
    """After `find` has failed. `plan` gets a meta tensor for each real one."""
    layouts = [(tuple(t.shape), t.stride(), t.dtype, t.device) for t in tensors]
    entries = _entries.get(key, [])
    for entry in entries:
        # The layout is known, and something else differs, such as requires_grad.
        if (rows := entry.pattern.match(tensors, layouts)) is not None:
            entry = entry._replace(guard=entry.pattern.guard(tensors))
            if entry.guard(*tensors):  # always, where torch has the guard
                add(key, entry)
            return entry, rows

    run = None
    if pattern := next(filter(None, (e.pattern.extended_to(layouts) for e in entries)), None):
        # torch meets a Size with errors of many kinds. One of the call's own comes again below.
        with contextlib.suppress(Exception):
            run = plan(pattern.stand_ins())
    if run is None or pattern is None:
        pattern = Pattern(layouts)
        run = plan(pattern.stand_ins())
    entry = Entry(pattern.guard(tensors), pattern, run)
    add(key, entry)
    return entry, pattern.range.rows if pattern.range else 0
