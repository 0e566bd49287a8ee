"""The OSU micro-benchmarks' tables of collectives. They never print the rank count.

All-gather prints a block's size. Reduce-scatter prints the vector's, which the ranks share.
"""

import re
from dataclasses import dataclass, field

from allreduce_bench.bench.results.importers.log import Log, imported, is_number, is_time
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import ALIASES, ALLGATHER, COLLECTIVES, Kind

_TITLE = re.compile(r"(?:^|# ?)OSU ((?:MPI|NCCL|Open|UPC|RCCL|XCCL).*?)(?: Test)?(?: v[\d.]+\S*)?$")
_COLUMN = re.compile(r"Iterations|Validation|[A-Z][\w. ]*?\((?:us|%)\)")
_DTYPES = {"MPI_CHAR": "int8", "MPI_INT": "int32", "MPI_FLOAT": "float32", "MPI_DOUBLE": "float64"}
_TIMES = ("Avg Latency(us)", "Latency(us)", "Pure Comm.(us)")


@dataclass
class _Table:
    title: str
    dtype: str = ""
    columns: list[str] = field(default_factory=list)
    largest: int = -1  # of the sizes so far

    @property
    def kind(self) -> Kind | None:
        words = re.findall(
            r"\w+", re.sub(r"reduce[ -]scatter", "reduce_scatter", self.title.lower())
        )
        found = (COLLECTIVES.get(ALIASES.get(word, word)) for word in words)
        return None if "neighborhood" in words else next(filter(None, found), None)

    @property
    def nonblocking(self) -> bool:
        return "non-blocking" in self.title.lower()


def read(log: Log) -> list[Row] | None:
    tables: list[_Table] = []
    table: _Table | None = None
    rows, fresh = [], False
    for number, text in log.unrepeated:
        if title := _TITLE.search(text):
            tables.append(table := _Table(title[1]))
        elif not table or not (kind := table.kind) or kind not in log.wanted:
            continue
        elif datatype := re.match(r"Datatype: (\w+)", text):
            table.dtype = _DTYPES.get(datatype[1], datatype[1])
            fresh = True  # one title serves the tables of several types
        elif header := re.match(r"Size (.*)", text):
            table.columns = [name.replace(" (", "(") for name in _COLUMN.findall(header[1])]
            if not set(table.columns) & set(_TIMES):
                raise log.error("this OSU header has no latency column; was it wrapped?", number)
            if table.largest >= 0 and not fresh:
                table = _untitled(log, number)
            else:
                table.largest, fresh = -1, False
        elif re.search(r"Benchmarking \w|nThread \d", text):
            table = None  # another tool's output begins
        elif re.match(r"\d{1,15}( \d|$)", text):
            blocks = log.vector(1, log.hints.ranks, number) if kind == ALLGATHER else 1
            if not (row := _row(table, kind, words := text.split(), log.hints.ranks, blocks)):
                log.broken("a row that does not fit the table's header", number)
            elif int(words[0]) <= table.largest:
                table = _untitled(log, number)
            else:
                table.largest = int(words[0])
                rows.append(row)
        else:
            log.stray(text, len(table.columns) + 1, number)
    log.skipped([table.title for table in tables if table.kind not in log.wanted])
    if any(table.kind in log.wanted and table.nonblocking for table in tables):
        log.say("a non-blocking call: its time is Pure Comm., and its mode is nonblocking")
    if rows and not log.hints.ranks:
        log.say("OSU does not print the rank count; give it with --ranks to get busbw")
    return rows if tables else None


def _untitled(log: Log, line: int) -> "_Table | None":
    log.broken("a table that has no title", line)
    return None


def _row(table: _Table, kind: Kind, words: list[str], ranks: int | None, blocks: int) -> Row | None:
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
    checked = {"": "not validated", "Pass": ""}.get(verdict, "validation failed")
    others = ", ".join(f"{name} {value}" for name, value in cells.items())
    backend = "nccl" if "NCCL" in table.title else "mpi"
    return imported(
        int(words[0]) * blocks,
        time,
        ranks,
        library=backend.upper(),
        plan=f"OSU {table.title}",
        backend=backend,
        device="cuda" if "CUDA" in table.title or backend == "nccl" else "",
        dtype=table.dtype,
        op="sum" * kind.reduces,
        collective=kind.name,
        mode="nonblocking" if table.nonblocking else "isolated",
        status="ok" if verdict in ("", "Pass") else "wrong",
        note="; ".join(filter(None, [checked, others])),
        max_error=0.0 if verdict == "Pass" else None,
        samples=iterations or None,
        min_us=float(least) if least else None,
    )
