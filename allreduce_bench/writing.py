"""These functions write a file completely or not at all, so a failure keeps the old content."""

import errno
import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

STDOUT = "-"


def is_stream(target: str | Path) -> bool:
    """Return whether `target` is stdout, a pipe or a device, which cannot be replaced."""
    if target == STDOUT or os.path.abspath(target).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(target) and not os.path.isfile(target)


@contextmanager
def output(target: str | Path) -> Iterator[TextIO]:
    """Open a text file for writing, which replaces `target` when the `with` block ends.

    If the block raises an error, the old file stays as it was. The target '-' means stdout.
    """
    if target == STDOUT:
        yield sys.stdout
        return
    with replacing(target) as file, io.TextIOWrapper(file, "utf-8", newline="") as stream:
        yield stream


def write_file(target: str | Path, content: str | bytes) -> None:
    """Replace `target` with `content`. If writing fails, the old file stays as it was."""
    with replacing(target) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def append(path: Path, text: str) -> None:
    """Append `text` to a file. If the write fails, cut the file back to its old length."""
    size = path.stat().st_size
    try:
        with _open(path, "a", path) as file:
            file.write(text.encode())
    except OSError:
        if path.is_file():
            os.truncate(path, size)
        raise


@contextmanager
def replacing(target: str | Path) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `target` if the `with` block raises nothing.

    A pipe or a device cannot be replaced, so it is written directly.
    """
    if is_stream(target):
        with _open(target, "w", target) as file:
            yield file
        return
    path = Path(os.path.realpath(target))  # a symbolic link stays, and its file is replaced
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".arb-{secrets.token_hex(6)}.new")
    try:
        with _open(draft, "x", target) as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
        with _errors_naming(target):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open(path: str | Path, mode: str, shown: str | Path) -> BinaryIO:
    """Open `path` for writing. Error messages will call the file `shown`."""
    with _errors_naming(shown):
        file = _NamedFile(path, mode)
    file.shown = shown
    return io.BufferedWriter(file)


class _NamedFile(io.FileIO):
    """This is a file that adds its name, `shown`, to the errors of `write` and `close`.

    The system's own errors, such as "disk full", name no file.
    """

    shown: str | Path = ""

    def write(self, data: Any) -> int:
        with _errors_naming(self.shown):
            return super().write(data)

    def close(self) -> None:
        with _errors_naming(self.shown):
            super().close()


@contextmanager
def _errors_naming(path: str | Path) -> Iterator[None]:
    """Set `path` as the file name of any OSError that the `with` block raises."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise
