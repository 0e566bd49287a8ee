"""Run a function on a separate thread, for library calls that may block.

The caller can then handle signals while it waits for the result, and can stop waiting.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> Future[T]:
    """Start `function` on a new thread, which does not keep the process alive."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="arb", daemon=True).start()
    return result
