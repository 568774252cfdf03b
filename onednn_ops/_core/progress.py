"""A progress bar on stderr, if that is a terminal."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    with tqdm(items, leave=False, disable=None) as bar:
        for item in bar:
            bar.set_description(label(item))
            yield item
