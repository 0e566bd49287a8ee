"""The standard streams. Stdout carries exports, so it is UTF-8; text for people is `spelled`."""

import io
import os
import sys
from typing import Any

from allreduce_bench.errors import ClosedPipe, InputError

_ASCII = str.maketrans(
    {"µ": "u", "×": "x", "±": "+-", "…": "...", "·": "|", "→": "->", "↔": "<->", "₂": "2"}
    | dict.fromkeys("−–—─", "-")
    | dict.fromkeys(map(chr, range(0x2800, 0x2900)), "*")  # a spinner's dots
)


def _unicode() -> bool:
    stream = sys.__stdout__ or sys.__stderr__
    return stream is None or stream.encoding.startswith("utf")


def spelled(text: str) -> str:
    """`text` as the terminal can show it: in ASCII, unless it has Unicode."""
    if _unicode():
        return text.encode(errors="backslashreplace").decode()
    return text.translate(_ASCII).encode("ascii", "backslashreplace").decode()


def tell(message: str) -> None:
    """Print a line for people on stderr, since stdout may be holding rows."""
    print(message, file=sys.stderr, flush=True)


class _Descriptor(io.FileIO):
    """It fails only once, and not with EPIPE, which click and rich would turn into exit 1."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if isinstance(error, BrokenPipeError):
                raise ClosedPipe from None
            if self.fileno() == 1:
                raise OSError(error.errno, error.strerror, "stdout") from None
            return len(data)  # there is nowhere left to say so


class _Messages(io.TextIOWrapper):
    def write(self, text: str) -> int:
        return super().write(spelled(text))


def attach() -> None:
    """Replace this process's stdout and stderr."""
    before = sys.stdout
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:  # or the next file or socket would take its number
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    out, err = (io.BufferedWriter(_Descriptor(n, "w", closefd=False)) for n in (1, 2))
    by_line = before is None or before.line_buffering or before.write_through  # type: ignore[union-attr]
    sys.stdout = io.TextIOWrapper(out, "utf-8", "surrogateescape", line_buffering=bool(by_line))
    # Not "ascii", which click takes for a mistake, and writes UTF-8 past.
    sys.stderr = _Messages(err, "utf-8" if _unicode() else "latin-1", line_buffering=True)
    if before is None:
        raise InputError("stdout is closed; to discard the output, write >/dev/null")
