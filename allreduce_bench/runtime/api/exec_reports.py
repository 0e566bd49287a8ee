"""How the processes under `arb exec` tell it what they ran.

`arb exec` holds a file that has no name, so that not even a kill leaves it behind. The processes of
its host append lines to that file through /proc. Those of other hosts cannot reach it.

A Python that cannot load arb runs this file to say so. The file must import nothing else of arb.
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
    """A process asked for a Gloo group, and got arb."""

    pid: int
    rank: int  # in the whole job
    ranks: int  # of the group
    hosts: int  # of the group


@dataclass(frozen=True)
class NotReplaced:
    """A process kept Gloo."""

    pid: int
    cause: str


@dataclass(frozen=True)
class Calls:
    """Rank 0 made these calls of one collective, in a group that has ended."""

    collective: str
    transport: str  # empty if Gloo ran the calls
    count: int
    bytes: int  # in all, as far as sizes are known
    seconds: float


_KINDS = {kind.__name__: kind for kind in (Replaced, NotReplaced, Calls)}


class Inbox:
    """This is the file on the side of `arb exec`."""

    def __init__(self, file: IO[bytes], word: str, path: str) -> None:
        self._file = file
        self.address = f"{word}:{path}"  # the value for VARIABLE

    def read(self) -> list[Replaced | NotReplaced | Calls]:
        """Return the reports so far, without any that a dying process has left unfinished."""
        reports = []
        self._file.seek(0)
        for line in self._file:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                kind, fields = json.loads(line)
                reports.append(_KINDS[kind](**fields))
        return reports


@contextlib.contextmanager
def open_inbox() -> Iterator[Inbox]:
    """Give a new inbox. Only on Linux is its file without a name."""
    word = f"arb-exec-{os.urandom(8).hex()}"
    if sys.platform == "linux" and os.path.exists("/proc/self/fd"):
        with open(os.memfd_create(word), "rb") as unnamed:
            yield Inbox(unnamed, word, f"{os.path.realpath('/proc/self')}/fd/{unnamed.fileno()}")
    else:
        with tempfile.NamedTemporaryFile(prefix=word) as named:
            yield Inbox(named, word, named.name)


def send(*reports: Replaced | NotReplaced | Calls) -> bool:
    """Append the reports to the inbox, and return whether this process could reach it."""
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
    """Say why this process keeps Gloo: to `arb exec` if that is in reach, and else on stderr."""
    if not send(NotReplaced(os.getpid(), cause)):
        print(f"arb: Gloo was not replaced, because {cause}", file=sys.stderr, flush=True)
