"""Record which line of a user's algorithm file made each move, so that errors can cite that line.

The line is stored on the move's `op`, so it stays with the move when the move is copied or changed.
No line is recorded for built-in algorithms, and their `op` is a plain string.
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
    """An origin is the file and line that made a move."""

    path: str
    line: int


class _Op(str):
    """This string is 'add' or 'copy', and also carries an origin."""

    origin: Origin


def lines(origins: Iterable[Origin]) -> str:
    """Write origins as text, such as 'mine.py, lines 7, 9'."""
    files = groupby(sorted(set(origins)), lambda origin: origin.path)
    numbers = {path: [str(origin.line) for origin in same] for path, same in files}
    texts = []
    for path, in_file in numbers.items():
        noun = "lines" if len(in_file) > 1 else "line"
        texts.append(f"{path}, {noun} {', '.join(in_file)}")
    return "; ".join(texts)


@contextmanager
def watching(path: str) -> Iterator[None]:
    """Within this context, each new move remembers the line of `path` that made it."""
    token = _watched.set(path)
    try:
        yield
    finally:
        _watched.reset(token)


def caller() -> Origin | None:
    """Return the innermost line on the call stack that is in the file given to `watching`.

    Return None outside `watching`, or if that file is not on the stack.
    """
    if (path := _watched.get()) is None:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != path:
        frame = frame.f_back
    return Origin(path, frame.f_lineno) if frame else None


def yielder(steps: object, path: str) -> Origin | None:
    """Return the innermost line of `path` at which the generator `steps` is suspended."""
    found = None
    while frame := getattr(steps, "gi_frame", None):
        if frame.f_code.co_filename == path:
            found = Origin(path, frame.f_lineno)
        steps = getattr(steps, "gi_yieldfrom", None)
    return found


def stamped(op: str, origin: Origin | None) -> Any:
    """Return a string equal to `op`, from which `origin_of` can read `origin`."""
    if origin is None:
        return op
    marked = _Op(op)
    marked.origin = origin
    return marked


def origin_of(op: str) -> Origin | None:
    return op.origin if isinstance(op, _Op) else None
