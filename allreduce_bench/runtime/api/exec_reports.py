"""This module carries reports from the processes under `arb exec` to `arb exec` itself.

`arb exec` holds a file for these reports, called the inbox. On Linux the file has no name, so that
not even a kill leaves it behind, and processes on the same host append lines to it through /proc.
Processes on other hosts cannot reach it.

A Python that cannot import arb runs this module by its path, to report that failure. So this module
must import nothing else from arb.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import IO

VARIABLE = "ARB_EXEC_REPORTS"  # holds a random word, a colon, and the path of the file


@dataclass(frozen=True)
class Replaced:
    """This report says that a process asked for a Gloo group, and got arb's backend."""

    pid: int
    rank: int  # in the whole job
    ranks: int  # of the group
    hosts: int  # of the group


@dataclass(frozen=True)
class NotReplaced:
    """This report says why a process did not get arb's backend in place of Gloo."""

    pid: int
    cause: str


@dataclass(frozen=True)
class Calls:
    """This report adds up rank 0's calls of one collective on one transport."""

    collective: str
    transport: str  # empty if Gloo ran the calls
    count: int
    bytes: int  # in all, as far as sizes are known
    seconds: float


_KINDS = {kind.__name__: kind for kind in (Replaced, NotReplaced, Calls)}


class Inbox:
    """This class lets `arb exec` read the file to which its command's processes append reports."""

    def __init__(self, file: IO[bytes], word: str, path: str) -> None:
        self._file = file
        self.address = f"{word}:{path}"  # the value for VARIABLE

    def read(self) -> list[Replaced | NotReplaced | Calls]:
        """Return all reports so far. Skip any line that a dying process has left unfinished."""
        reports = []
        self._file.seek(0)
        for line in self._file:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                kind, fields = json.loads(line)
                reports.append(_KINDS[kind](**fields))
        return reports


@contextlib.contextmanager
def open_inbox() -> Iterator[Inbox]:
    """Yield an empty `Inbox` for reports, and delete its file afterwards."""
    word = f"arb-exec-{os.urandom(8).hex()}"
    if sys.platform == "linux" and os.path.exists("/proc/self/fd"):
        with open(os.memfd_create(word), "rb") as unnamed:
            yield Inbox(unnamed, word, f"{os.path.realpath('/proc/self')}/fd/{unnamed.fileno()}")
    else:
        with tempfile.NamedTemporaryFile(prefix=word) as named:
            yield Inbox(named, word, named.name)


def send(*reports: Replaced | NotReplaced | Calls) -> bool:
    """Append `reports` to the file that `arb exec` reads, and return whether that succeeded."""
    word, _, path = os.environ.get(VARIABLE, "").partition(":")
    lines = "".join(json.dumps([type(each).__name__, asdict(each)]) + "\n" for each in reports)
    try:
        # On another host, the same path may lead to some other process's file.
        if not word or word not in os.path.realpath(path):
            return False
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(lines.encode())
    except OSError:
        return False
    return True


def send_obstacle(cause: str) -> None:
    """Tell `arb exec` why this process keeps Gloo. If that fails, print `cause` on stderr."""
    if not send(NotReplaced(os.getpid(), cause)):
        print(f"arb: Gloo was not replaced, because {cause}", file=sys.stderr, flush=True)
