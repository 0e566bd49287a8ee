"""This module sets up stdout and stderr.

Stdout is always UTF-8, because exports such as CSV are written to it. Text for people goes through
`spelled`, which falls back to ASCII on a terminal without Unicode.
"""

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
    """Return `text` as the terminal can show it: in ASCII, unless the terminal has Unicode."""
    if _unicode():
        return text.encode(errors="backslashreplace").decode()
    return text.translate(_ASCII).encode("ascii", "backslashreplace").decode()


def tell(message: str) -> None:
    """Print a message for the user on stderr, since stdout may be in use for CSV output."""
    print(message, file=sys.stderr, flush=True)


class _Descriptor(io.FileIO):
    """This is the raw file under stdout or stderr. It discards all output after a write error.

    So an error is raised at most once. A broken pipe raises `ClosedPipe`, because click and rich
    would turn EPIPE into exit status 1.
    """

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if isinstance(error, BrokenPipeError):
                raise ClosedPipe from None
            if self.fileno() == 1:
                raise OSError(error.errno, error.strerror, "stdout") from None
            return len(data)  # stderr itself failed, so the error cannot be reported


class _Messages(io.TextIOWrapper):
    """Stderr, which passes all its text through `spelled`."""

    def write(self, text: str) -> int:
        return super().write(spelled(text))


def attach() -> None:
    """Replace this process's stdout and stderr with streams that suit the `arb` command.

    The new stdout writes UTF-8, and the new stderr falls back to ASCII if the terminal needs that.
    On both, a broken pipe raises `ClosedPipe`. Raise InputError if stdout is closed.
    """
    before = sys.stdout
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:  # fill the closed descriptor, or a later file or socket would get it
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    out, err = (io.BufferedWriter(_Descriptor(n, "w", closefd=False)) for n in (1, 2))
    by_line = before is None or before.line_buffering or before.write_through  # type: ignore[union-attr]
    sys.stdout = io.TextIOWrapper(out, "utf-8", "surrogateescape", line_buffering=bool(by_line))
    # Do not use "ascii" here: click takes that for a mistake, and then writes UTF-8 anyway.
    sys.stderr = _Messages(err, "utf-8" if _unicode() else "latin-1", line_buffering=True)
    if before is None:
        raise InputError("stdout is closed; to discard the output, write >/dev/null")
