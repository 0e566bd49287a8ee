"""This module finds the files behind the paths that a user names, and reads each file as rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.bench.results.csv_file import find_header, parse_rows
from allreduce_bench.bench.results.importers.detect import import_log
from allreduce_bench.bench.results.importers.log import Hints, Log
from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import RESULTS
from allreduce_bench.tables import Tell, read_text
from allreduce_bench.units import format_size

MAX_BYTES = 1 << 30
_SUFFIXES = (".csv", ".tsv", ".log", ".txt", ".out", ".json")


@dataclass(frozen=True)
class Source:
    """This is a file that may hold results or another tool's log."""

    path: Path
    named: bool  # named by the user, or a results.csv; any other file is skipped if unreadable


def find_sources(paths: Iterable[Path]) -> list[Source]:
    """Return the files to read for these paths, each file once.

    For a folder, these are all files named results.csv at any depth below it. If there is no such
    file, they are the CSV files and logs that are directly in the folder.
    """
    found: dict[Path, Source] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not path.is_dir():
            sources = [Source(path, True)]
        elif not (sources := [Source(file, True) for file in sorted(path.rglob(RESULTS))]):
            files = (file for file in sorted(path.iterdir()) if file.suffix.lower() in _SUFFIXES)
            sources = [Source(file, False) for file in files if file.is_file()]
        if not sources:
            raise InputError(f"{path}: no {RESULTS}, CSV file or log here; name a run folder")
        for source in sources:
            found.setdefault(source.path.resolve(), source)
    if sum(source.path.stat().st_size for source in found.values()) > MAX_BYTES:
        raise InputError(f"the files are above the limit of {format_size(MAX_BYTES)}; name fewer")
    return list(found.values())


def read_source(source: Source, hints: Hints, tell: Tell) -> list[Row]:
    """Return the rows of a results file or of another tool's log, told apart by their content.

    A file with no usable rows raises InputError if `source.named` is true. Otherwise the file is
    skipped with a message.
    """
    path, text = source.path, read_text(source.path)
    said: list[str] = []
    try:
        if find_header(text) and not text.lstrip().startswith(("{", "[{")):
            return parse_rows(text, path, tell)
        rows = import_log(Log(path, text, hints, said.append))
    except InputError as error:
        if source.named:
            raise
        tell(f"skipped {error}")
        return []
    if rows:
        for message in said:
            tell(message)
        return rows
    if rows is not None:
        wanted = hints.collectives
        left = f"no {wanted[0].title} row is left" if len(wanted) == 1 else "no row is left"
        problem = f"{said[0]}; {left}" if said else f"{path}: no complete row"
    elif text.strip():
        problem = f"{path}, line 1: neither arb's results nor an nccl-tests, OSU or IMB log"
    else:
        problem = f"{path}, line 1: the file is empty"
    if source.named:
        raise InputError(problem)
    tell(f"skipped {problem}")
    return []
