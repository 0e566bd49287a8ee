"""The progress bar, on stderr."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from allreduce_bench.render.sheet import shown

T = TypeVar("T")


class Bar:
    """This is a progress bar. Call it to set its text, or to count `finished` more items."""

    def __init__(self, progress: Progress, total: int | None) -> None:
        self._progress, self._task = progress, progress.add_task("starting", total=total)
        self._drawn = 0.0

    def __call__(self, text: str | None = None, finished: int = 0) -> None:
        self._progress.update(self._task, description=text, advance=finished)
        if text or time.monotonic() > self._drawn + 0.25:
            self._progress.refresh()
            self._drawn = time.monotonic()

    def say(self, line: str) -> None:
        """Print a line above the bar."""
        self._progress.console.print(Text(shown(line)), soft_wrap=True)


@contextmanager
def progress_bar(total: int | None) -> Iterator[Bar]:
    """Show a progress bar on stderr while the `with` block runs, if stderr is a terminal.

    The bar has no thread of its own. It is redrawn only when it is called, so it cannot disturb a
    timed collective.
    """
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    with bar:
        yield Bar(bar, total)


def counted(items: Iterable[T], text: str, total: int) -> Iterator[T]:
    """Yield `items` unchanged, while a progress bar counts them up to `total`."""
    with progress_bar(total) as show:
        show(text)
        for item in items:
            yield item
            show(finished=1)
