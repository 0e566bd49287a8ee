"""The progress bar, on stderr."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

T = TypeVar("T")


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[..., None]]:
    """It has no thread of its own, so it draws only between timed calls."""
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
    task, drawn = bar.add_task("starting", total=total), 0.0

    def show(text: str | None = None, finished: int = 0) -> None:
        nonlocal drawn
        bar.update(task, description=text, advance=finished)
        if text or time.monotonic() > drawn + 0.25:
            bar.refresh()
            drawn = time.monotonic()

    with bar:
        yield show


def counted(items: Iterable[T], text: str, total: int) -> Iterator[T]:
    with progress_bar(total) as show:
        show(text)
        for item in items:
            yield item
            show(finished=1)
