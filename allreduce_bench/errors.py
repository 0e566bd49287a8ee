"""The errors that reach users as one message instead of a traceback."""

import re
import signal
import sys
from collections.abc import Callable
from typing import Any

INTERRUPTED = 130  # the exit code that shells report for SIGINT
CLOSED_PIPE = 141  # the exit code that shells report for SIGPIPE
_MAX_ERROR_CHARACTERS = 800  # a library's error message is shortened to about this length


class ArbError(Exception):
    """Something failed. The message names the cause and, where there is one, the fix."""

    exit_code = 1
    # When `allreduce_bench.run` raises the error, this is a DataFrame of the finished rows.
    results: Any = None


class InputError(ArbError, ValueError):
    """A flag, spec or file is wrong."""

    exit_code = 2


class Interrupted(ArbError):
    """A signal stopped the command. The exit code is 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


class Unsupported(InputError):
    """The request is valid, but cannot be met in this setup. The message says what would work."""


class ClosedPipe(SystemExit):
    """The program that reads our output has exited, as `head` does. No message is printed."""

    def __init__(self) -> None:
        super().__init__(CLOSED_PIPE)


def as_public(error: ArbError | OSError) -> ArbError:
    """Return a new error with the same message, of a class that the manual names.

    The new error can be pickled, and its traceback has none of the library's inner calls.
    """
    if isinstance(error, OSError):
        return InputError(describe(error))
    kind = next(kind for kind in (Unsupported, InputError, ArbError) if isinstance(error, kind))
    return kind(str(error))


def guard(action: Callable[[], int | None]) -> int:
    """Run `action` and return its exit code.

    If `action` raises an error that users should see, print the error as one message and return the
    error's exit code.
    """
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
    except UnicodeEncodeError as error:  # for example, a file name that goes into a row
        near = error.object[max(0, error.start - 20) : error.end + 20]
        message, code = f"{near!a} is not {error.encoding.upper()} text", InputError.exit_code
        message += "; use names in UTF-8, and a UTF-8 locale"
    print(f"arb: {message}", file=sys.stderr, flush=True)
    return code


def one_line(error: BaseException | str) -> str:
    """Return a library's error message as one line, without torch's C++ stack trace.

    A long message is cut in the middle, because NCCL gives the cause in its last line.
    """
    stack = r"^\s*(Exception raised from |frame #\d|C\+\+ CapturedTraceback:|#\d+ ).*"
    text = " ".join(re.sub(stack, "", str(error), flags=re.MULTILINE).split())
    if len(text) > _MAX_ERROR_CHARACTERS:
        half = _MAX_ERROR_CHARACTERS // 2
        return f"{text[:half]} ... {text[-half:]}"
    if text or isinstance(error, str):
        return text
    return type(error).__name__


def describe(error: OSError) -> str:
    """Return the message for an OS error: "FILE: cause", or only the cause if it names no file."""
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
