"""This module loads a workload from a list of calls, an `ARB_STATS` file or a profiler trace."""

import functools
import gzip
import hashlib
import zlib
from dataclasses import replace
from pathlib import Path

from allreduce_bench.bench.workloads import listing, trace
from allreduce_bench.bench.workloads.calls import MAX_CALLS, MAX_DISTINCT, Workload
from allreduce_bench.errors import InputError
from allreduce_bench.units import format_size

MAX_BYTES = 1 << 30


def load_workload(path: Path) -> Workload:
    """Return the workload in a file.

    The most recently read file is cached, and is read again only if it has changed.
    """
    now = path.stat()
    return _load(path, (now.st_dev, now.st_ino, now.st_mtime_ns, now.st_size))


@functools.lru_cache(maxsize=1)
def _load(path: Path, version: tuple[int, ...]) -> Workload:
    """Read the file and check the limits. `version` is only there to be a part of the cache key."""
    try:
        digest, text = _read(path)
        is_json = text[:100].lstrip().startswith(("{", "["))
        workload = trace.read(text) if is_json else listing.read(text)
        for count, limit, what in (
            (len(workload.calls), MAX_CALLS, "calls"),
            (len(set(workload.calls)), MAX_DISTINCT, "different calls"),
        ):
            if count > limit:
                raise InputError(
                    f"{count:,} {what} are above the limit of {limit:,}; keep one step"
                )
    except InputError as error:
        raise InputError(f"--replay: {path}: {error}") from None
    return replace(workload, name=f"{path.name} {digest}")


def _read(path: Path) -> tuple[str, str]:
    """Return the hash of the file's content, and its text. A .gz file is decompressed first."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(
                f"it holds more than the limit of {format_size(MAX_BYTES)}, uncompressed; "
                "record one step, without stacks"
            )
        return hashlib.sha256(content).hexdigest()[:8], content.decode("utf-8-sig")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"it cannot be decompressed: {error}") from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; if it is compressed, end its name in .gz") from None
