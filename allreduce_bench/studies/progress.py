"""The callbacks through which a command reports its progress. The caller decides what to show."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    def __call__(self, text: str | None = None, finished: int = 0) -> None:
        """Show what is running now, and count `finished` more cases as done."""


class Counting(Protocol):
    def __call__(self, items: Iterable[T], text: str, total: int) -> Iterable[T]:
        """Yield the same items, and show how many of `total` have passed."""


def no_progress(text: str | None = None, finished: int = 0) -> None:
    """Show nothing. This is the default `Progress` callback."""


def no_counting(items: Iterable[T], text: str, total: int) -> Iterable[T]:
    """Return `items` and show nothing. This is the default `Counting` callback."""
    return items
