"""Which line of a plugin made a move.

The line rides on the move's `op`, so it stays with the move however that is copied or changed.
Built-in algorithms are not watched, and their `op` is a plain string.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby
from types import FrameType
from typing import Any, NamedTuple

_watched: ContextVar[str | None] = ContextVar("watched", default=None)


class Origin(NamedTuple):
    path: str
    line: int


class _Op(str):
    origin: Origin


def lines(origins: Iterable[Origin]) -> str:
    """As 'mine.py, lines 7, 9'."""
    files = groupby(sorted(set(origins)), lambda origin: origin.path)
    numbers = {path: [str(origin.line) for origin in same] for path, same in files}
    return "; ".join(
        f"{path}, line{'s' * (len(n) > 1)} {', '.join(n)}" for path, n in numbers.items()
    )


@contextmanager
def watching(path: str) -> Iterator[None]:
    """Meanwhile, each new move remembers the line of this file that asked for it."""
    token = _watched.set(path)
    try:
        yield
    finally:
        _watched.reset(token)


def caller() -> Origin | None:
    """The innermost line of the watched file that is running."""
    if (path := _watched.get()) is None:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != path:
        frame = frame.f_back
    return Origin(path, frame.f_lineno) if frame else None


def yielder(steps: object, path: str) -> Origin | None:
    """The innermost line of that file at which a generator is suspended."""
    found = None
    while frame := getattr(steps, "gi_frame", None):
        if frame.f_code.co_filename == path:
            found = Origin(path, frame.f_lineno)
        steps = getattr(steps, "gi_yieldfrom", None)
    return found


def stamped(op: str, origin: Origin | None) -> Any:
    """A string equal to `op`, from which `origin_of` reads the origin."""
    if origin is None:
        return op
    marked = _Op(op)
    marked.origin = origin
    return marked


def origin_of(op: str) -> Origin | None:
    return op.origin if isinstance(op, _Op) else None
