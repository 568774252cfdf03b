"""Runs a plan for a whole range of row counts at once.

The plan sees sizes of the form `slope * rows + base`. Each comparison gives the answer for the
call at hand, and narrows the range to the counts that would give the same. So the resulting
program equals the one that would be planned for any count in the range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class FixedRowsError(Exception):
    """The plan needs the exact number of rows, so it serves no other."""


@dataclass
class Range:
    rows: int  # of the call that is being planned
    low: int = 2  # torch treats sizes of 0 and 1 specially
    high: int = 2**62


class Size:
    """`slope * rows + base`, for a slope other than 0."""

    def __init__(self, slope: int, base: int, range: Range) -> None:
        self.slope, self.base, self.range = slope, base, range

    def _is_negative(self) -> bool:
        if self.slope < 0:
            return not Size(-self.slope, -self.base - 1, self.range)._is_negative()
        span, first_at_zero = self.range, -(self.base // self.slope)
        if span.rows < first_at_zero:
            span.high = min(span.high, first_at_zero - 1)
        else:
            span.low = max(span.low, first_at_zero)
        if span.low >= span.high:
            raise FixedRowsError
        return span.rows < first_at_zero

    def __add__(self, other: Any) -> Any:
        slope, base = (other.slope, other.base) if isinstance(other, Size) else (0, other)
        return linear(self.slope + slope, self.base + base, self.range)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Size):
            raise FixedRowsError
        return linear(self.slope * other, self.base * other, self.range)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        if isinstance(divisor, int) and not self.slope % divisor:
            return Size(self.slope // divisor, self.base // divisor, self.range)
        return self._constant_quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> int:
        return self._constant_quotient(dividend, self)

    def _constant_quotient(self, dividend: Any, divisor: Any) -> int:
        quotient = at(dividend, self.range.rows) // at(divisor, self.range.rows)
        if not quotient * divisor <= dividend < (quotient + 1) * divisor:  # narrows the range
            raise FixedRowsError
        return quotient

    def __mod__(self, divisor: Any) -> int:
        if self.slope % divisor:
            raise FixedRowsError
        return self.base % divisor

    def __lt__(self, other: Any) -> bool:
        difference = self - other
        return difference._is_negative() if isinstance(difference, Size) else difference < 0

    def __le__(self, other: Any) -> bool:
        return self < other + 1

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (int, Size)):
            return False
        below = at(self, self.range.rows) < at(other, self.range.rows)
        return self >= other if below else self <= other and self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        raise FixedRowsError

    __hash__ = __index__

    def __repr__(self) -> str:
        return str(at(self, self.range.rows))


def linear(slope: int, base: int, range: Range) -> Any:
    return Size(slope, base, range) if slope else base


def at(value: Any, rows: int) -> Any:
    """The value for a number of rows. Sizes may be nested in tuples, lists and slices."""
    kind = type(value)
    if kind is Size:
        return value.slope * rows + value.base
    if kind is tuple or kind is list:
        return kind([at(item, rows) for item in value])
    return slice(*at((value.start, value.stop, value.step), rows)) if kind is slice else value


class Resizable(Tensor):
    """A meta tensor whose layout holds Sizes. torch makes each view twice, one row count apart."""

    pair: tuple[Tensor, Tensor]
    range: Range
    _layout: Any

    @staticmethod
    def of(first: Tensor, second: Tensor, range: Range) -> "Resizable":
        new = first.as_subclass(Resizable)
        new.pair, new.range = (first, second), range
        new._layout = _through(
            (first.shape, first.stride()), (second.shape, second.stride()), range
        )
        if sum(isinstance(size, Size) for size in new.shape) > 1:  # its strides could be quadratic
            raise FixedRowsError
        return new

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._layout[0]

    def stride(self, dim: int | None = None) -> Any:
        return self._layout[1] if dim is None else self._layout[1][dim]

    def __len__(self) -> int:
        return self.shape[0]

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.pair[0].untyped_storage()

    def both(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rows = self.range.rows
        first = function(self.pair[0], *at(args, rows), **kwargs)
        try:
            second = function(self.pair[1], *at(args, rows + 1), **kwargs)
        except (IndexError, RuntimeError) as error:  # two sizes were equal by chance
            raise FixedRowsError from error
        return _through(first, second, self.range)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].both(function, *args[1:], **kwargs or {})


def _taking_sizes(name: str) -> Callable[..., Any]:
    """torch would refuse a Size before it called __torch_function__."""
    return lambda self, *args, **kwargs: self.both(getattr(Tensor, name), *args, **kwargs)


for _name in [
    "__getitem__",
    "as_strided",
    "expand",
    "new_empty",
    "new_empty_strided",
    "split",
    "view",
]:
    setattr(Resizable, _name, _taking_sizes(_name))


def _through(first: Any, second: Any, range: Range) -> Any:
    """What is `first` at the range's rows, and `second` at one more."""
    if isinstance(first, Tensor):
        return Resizable.of(first, second, range)
    if isinstance(first, tuple):
        return tuple([_through(a, b, range) for a, b in zip(first, second, strict=True)])
    if type(first) is int:
        return linear(second - first, first - (second - first) * range.rows, range)
    if first != second:
        raise FixedRowsError
    return first


def stand_in(shape: Any, strides: Any, dtype: torch.dtype, range: Range | None) -> Tensor:
    def meta(rows: int) -> Tensor:
        return torch.empty_strided(*at((shape, strides), rows), dtype=dtype, device="meta")

    return Resizable.of(meta(range.rows), meta(range.rows + 1), range) if range else meta(0)


def storage_bytes(tensor: Tensor) -> int:
    def read(meta: Tensor) -> int:
        return meta.untyped_storage().nbytes()

    return tensor.both(read) if isinstance(tensor, Resizable) else read(tensor)
