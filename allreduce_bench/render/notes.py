"""Shows what the package logs while a command runs, such as the progress of long planning."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from allreduce_bench.render.terminal import tell

_ERASE_LINE = "\r\x1b[K"  # a progress bar may be there, and draws itself again later


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._process:  # forked ranks would all repeat the line
            tell((_ERASE_LINE if sys.stderr.isatty() else "") + record.getMessage())


@contextmanager
def showing_notes() -> Iterator[None]:
    """Print the package's log records on stderr while the block runs."""
    log, handler = logging.getLogger("allreduce_bench"), _Notes()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
