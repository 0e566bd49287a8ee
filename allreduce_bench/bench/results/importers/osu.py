"""This module imports the collective tables of the OSU micro-benchmarks.

OSU never prints the rank count or the root. Its all-gather and all-to-all print the size of one
block, and its reduce-scatter prints the size of the whole vector. Its barrier prints no size.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property

from allreduce_bench.bench.results.importers.log import (
    CRASH,
    NOT_VALIDATED,
    Log,
    imported,
    is_number,
    is_time,
    marked_wrong,
)
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    REDUCE,
    REDUCE_SCATTER,
    Kind,
)

_TITLE = re.compile(r"(?:^|# ?)OSU ((?:MPI|NCCL|Open|UPC|RCCL|XCCL).*?)(?: Test)?(?: v[\d.]+\S*)?$")
_COLUMN = re.compile(r"Iterations|Validation|[A-Z][\w. ]*?\((?:us|%)\)")
_HEADER = re.compile(r"Size (.*)")
_BARRIER_HEADER = re.compile(r"(?:Size )?((?:Avg Latency|Latency|Overall) ?\(us\).*)")
_DTYPES = {"MPI_CHAR": "int8", "MPI_INT": "int32", "MPI_FLOAT": "float32", "MPI_DOUBLE": "float64"}
_INVALID = re.compile(r"DATA VALIDATION ERROR(?:.*message size (\d{1,15}))?")
_TIMES = ("Avg Latency(us)", "Latency(us)", "Pure Comm.(us)")
# The patterns by which a table's title names its collective. The first match counts, so "reduce"
# comes after "allreduce" and "reduce-scatter". OSU has no sendrecv: its point-to-point tests are
# ping-pongs, or send in one direction.
_KINDS = {
    r"all[-_ ]?reduce": ALLREDUCE,
    r"reduce[-_ ]?scatter(?:_block)?": REDUCE_SCATTER,
    r"all[-_ ]?gather": ALLGATHER,
    r"all[-_ ]?to[-_ ]?all": ALLTOALL,
    r"broadcast|bcast": BROADCAST,
    r"reduce(?![- ](?:scatter|local))": REDUCE,
    r"barrier": BARRIER,
}


@dataclass
class _OsuTable:
    """This holds what has been read so far of one table in the log."""

    title: str
    dtype: str = ""
    columns: list[str] = field(default_factory=list)
    largest: int = -1  # the largest size so far
    first_row: int = 0  # the index of its first row among all the log's rows

    @cached_property
    def kind(self) -> Kind | None:
        """Return the collective that the title names, or None if arb has no such collective."""
        title = self.title.lower()
        found = (kind for name, kind in _KINDS.items() if re.search(rf"\b(?:{name})\b", title))
        kind = next(found, None)
        # These libraries give some names other meanings: OpenSHMEM's "Reduce" is an allreduce.
        if title.startswith(("openshmem", "upc")) and kind not in (ALLREDUCE, ALLGATHER):
            return None
        return None if "neighbor" in title else kind

    @property
    def nonblocking(self) -> bool:
        return "non-blocking" in self.title.lower()


def read(log: Log) -> list[Row] | None:
    """Return the rows of the log's OSU tables, or None if the log has no OSU table."""
    tables: list[_OsuTable] = []
    table: _OsuTable | None = None
    rows: list[Row] = []
    fresh = False
    for number, text in log.unrepeated:
        if title := _TITLE.search(text):
            tables.append(table := _OsuTable(title[1], first_row=len(rows)))
        elif not table or not (kind := table.kind) or kind not in log.wanted:
            continue
        elif datatype := re.match(r"Datatype: (\w+)", text):
            table.dtype = _DTYPES.get(datatype[1], datatype[1])
            fresh = True  # one title serves the tables of several types
        elif header := (_HEADER if kind.has_data else _BARRIER_HEADER).match(text):
            table.columns = [name.replace(" (", "(") for name in _COLUMN.findall(header[1])]
            if not set(table.columns) & set(_TIMES):
                raise log.error("this OSU header has no latency column; was it wrapped?", number)
            if table.largest >= 0 and not fresh:
                table = _untitled(log, number)
            else:
                table.largest, table.first_row, fresh = -1, len(rows), False
        elif re.search(r"Benchmarking \w|nThread \d", text):
            table = None  # another tool's output begins
        elif invalid := _INVALID.search(text):
            size = int(invalid[1]) * _blocks(kind, log, number) if invalid[1] else None
            blank = imported(size, None, log.hints.ranks, **_setting(table, kind))
            rows[table.first_row :] = _with_wrong_size(rows[table.first_row :], blank)
        elif crash := CRASH.search(text):
            if rows[table.first_row :]:
                log.cut_short(crash[0], number)
            else:
                failure = _setting(table, kind) | {"status": "failed", "note": crash[0]}
                rows.append(imported(None, None, log.hints.ranks, **failure))
            table = None
        elif words := _cells(text, kind):
            blocks = _blocks(kind, log, number)
            if not (row := _row(table, kind, words, log.hints.ranks, blocks)):
                log.broken("a row that does not fit the table's header", number)
            elif int(words[0]) <= table.largest:
                table = _untitled(log, number)
            else:
                table.largest = int(words[0])
                rows.append(row)
        else:
            log.stray(text, len(table.columns) + 1, number)
    log.skipped([(table.title, table.kind) for table in tables])
    if any(table.kind in log.wanted and table.nonblocking for table in tables):
        log.say("a non-blocking call: its time is Pure Comm., and its mode is nonblocking")
    if rows and not log.hints.ranks:
        log.say("OSU does not print the rank count; give it with --ranks to get busbw")
    return rows if tables else None


def _cells(text: str, kind: Kind) -> list[str]:
    """Return the size and the other cells of a table's row, or nothing if `text` is not a row."""
    if not kind.has_data and re.match(r"\d{1,19}\.\d+( \d|$)", text):
        return ["0", *text.split()]
    return text.split() if re.match(r"\d{1,15}( \d|$)", text) else []


def _blocks(kind: Kind, log: Log, line: int) -> int:
    """Return the factor that turns a printed size into the size of the whole vector."""
    return log.vector(1, log.hints.ranks, line) if kind in (ALLGATHER, ALLTOALL) else 1


def _with_wrong_size(rows: list[Row], blank: Row) -> list[Row]:
    """Return `rows`, with the row for the size that failed validation marked as wrong.

    `blank` is a row that has that size and no time. It is added if `rows` has no row of that size.
    """
    if blank.bytes is None and any(row.status == "wrong" for row in rows):
        return rows
    if all(row.bytes != blank.bytes for row in rows):
        rows = [*rows, blank]
    return [marked_wrong(r, "validation failed") if r.bytes == blank.bytes else r for r in rows]


def _setting(table: _OsuTable, kind: Kind) -> dict[str, str]:
    """Return the result columns that are the same in all rows of the table."""
    backend = "nccl" if "NCCL" in table.title else "mpi"
    return {
        "library": backend.upper(),
        "plan": f"OSU {table.title}",
        "backend": backend,
        "device": "cuda" if "CUDA" in table.title or backend == "nccl" else "",
        "dtype": table.dtype if kind.has_data else "",
        "op": "sum" if kind.has_operator else "",
        "collective": kind.name,
        "mode": "nonblocking" if table.nonblocking else "isolated",
    }


def _untitled(log: Log, line: int) -> "_OsuTable | None":
    """Report a table that has no title. Return None, so that the caller skips the table's rows."""
    log.broken("a table that has no title", line)
    return None


def _row(
    table: _OsuTable, kind: Kind, words: list[str], ranks: int | None, blocks: int
) -> Row | None:
    """Return the row for one line's words, or None if the words do not fit the table's header."""
    if not table.columns or len(words) != len(table.columns) + 1:
        return None
    cells = dict(zip(table.columns, words[1:]))
    verdict = cells.pop("Validation", "")
    if verdict not in ("", "Pass", "Fail") or not all(
        is_time(word) if "(us)" in name else is_number(word) for name, word in cells.items()
    ):
        return None
    time = float(cells.pop(next(name for name in _TIMES if name in cells)))
    iterations = int(float(cells.pop("Iterations", 0)))
    least = cells.get("Min Latency(us)", cells.get("Min Comm.(us)"))
    checked = {"": NOT_VALIDATED, "Pass": ""}.get(verdict, "validation failed")
    others = ", ".join(f"{name} {value}" for name, value in cells.items())
    return imported(
        int(words[0]) * blocks,
        time,
        ranks,
        status="ok" if verdict in ("", "Pass") else "wrong",
        note="; ".join(filter(None, [checked, others])),
        max_error=0.0 if verdict == "Pass" else None,
        samples=iterations or None,
        min_us=float(least) if least else None,
        **_setting(table, kind),
    )
