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
    """A progress bar that a study can call as its `Progress`."""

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
    """Show a bar while the block runs.

    The bar has no thread of its own, so it is drawn only between timed calls.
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
    """Yield the same items, while a bar shows how many of `total` have passed."""
    with progress_bar(total) as show:
        show(text)
        for item in items:
            yield item
            show(finished=1)
