"""The errors that reach users as one message instead of a traceback."""

import re
import signal
import sys
from collections.abc import Callable
from typing import Any

INTERRUPTED, CLOSED_PIPE = 130, 141  # as shells report SIGINT and SIGPIPE
_LONGEST = 800  # characters of a library's error


class ArbError(Exception):
    """Something failed. The message names the cause and, where there is one, the fix."""

    exit_code = 1
    results: Any = None  # from `allreduce_bench.run`, a DataFrame of the rows that were finished


class InputError(ArbError, ValueError):
    """A flag, spec or file is wrong."""

    exit_code = 2


class Interrupted(ArbError):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


class Unsupported(InputError):
    """A well-formed request that does not fit here. The message says what would fit."""


class ClosedPipe(SystemExit):
    """The reader of our output has left, as `head` does. That is no failure to report."""

    def __init__(self) -> None:
        super().__init__(CLOSED_PIPE)


def guard(action: Callable[[], int | None]) -> int:
    """The exit code of `action`, or of the error that ended it, once that has been printed."""
    try:
        return action() or 0
    except ClosedPipe:
        return CLOSED_PIPE
    except KeyboardInterrupt:
        message, code = "interrupted", INTERRUPTED
    except ArbError as error:
        message, code = str(error), error.exit_code
    except OSError as error:
        message, code = describe(error), InputError.exit_code
    except UnicodeEncodeError as error:  # as from a file's name that a row is to hold
        near = error.object[max(0, error.start - 20) : error.end + 20]
        message, code = f"{near!a} is not {error.encoding.upper()} text", InputError.exit_code
        message += "; use names in UTF-8, and a UTF-8 locale"
    print(f"arb: {message}", file=sys.stderr, flush=True)
    return code


def one_line(error: BaseException | str) -> str:
    """A library's error, less torch's C++ stack. NCCL gives the cause in the last of its lines."""
    stack = r"^\s*(Exception raised from |frame #\d|C\+\+ CapturedTraceback:|#\d+ ).*"
    text = " ".join(re.sub(stack, "", str(error), flags=re.MULTILINE).split())
    if len(text) > _LONGEST:
        return f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return text or ("" if isinstance(error, str) else type(error).__name__)


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
