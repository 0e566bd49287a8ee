"""The Allreduce sections of the Intel MPI Benchmarks."""

import re

from allreduce_bench.results.importers.log import Log, imported, is_number
from allreduce_bench.results.row import Row

_GAVE_UP = re.compile(r"time-out|out-of-mem|int-overflow")
_DTYPES = {"MPI_FLOAT": "float32", "MPI_DOUBLE": "float64", "MPI_INT": "int32", "MPI_CHAR": "int8"}


def read(log: Log) -> list[Row] | None:
    sections: list[str] = []
    columns: list[str] = []
    wanted, ranks, dtype, rows = False, None, "float32", []
    for number, text in log.lines():
        if section := re.search(r"# ?Benchmarking (\S+)", text):
            sections.append(section[1])
            wanted, ranks, columns = section[1] == "Allreduce", log.hints.ranks, []
        elif datatype := re.search(r"MPI_Datatype for reductions ?: (\w+)", text):
            dtype = _DTYPES.get(datatype[1], datatype[1])
        elif not wanted:
            continue
        elif processes := re.search(r"#processes = (\d{1,9})", text):
            ranks = int(processes[1]) or None
        elif text.startswith("#bytes"):
            columns = text.split()
            if not {"t_avg[usec]", "t[usec]"} & set(columns):
                raise log.error("this IMB header has no t_avg[usec] column", number)
        elif re.search(r"# ?OSU |nThread \d|MPI_Finalize", text):
            wanted = False
        elif re.match(r"\d{1,15}( \d|$)", text) or (text[:1].isdigit() and _GAVE_UP.search(text)):
            if row := _row(columns, text, ranks, dtype):
                rows.append(row)
            else:
                log.say("skipped a row that does not fit the table's header", number)
    log.skipped([name for name in sections if name != "Allreduce"])
    if any(row.ranks is None for row in rows):
        log.say("no #processes line gives the rank count; give it with --ranks")
    return rows if sections else None


def _row(columns: list[str], text: str, ranks: int | None, dtype: str) -> Row | None:
    words = text.split()
    setting = {"library": "MPI", "plan": "IMB Allreduce", "backend": "mpi", "mode": "isolated"}
    setting |= {"dtype": dtype, "op": "sum"}
    if not words[0].isdecimal():
        return None
    if gave_up := _GAVE_UP.search(text):
        return imported(int(words[0]), None, ranks, status="failed", note=gave_up[0], **setting)
    if len(words) != len(columns) or not all(is_number(w) and w[0] != "-" for w in words):
        return None
    cells = dict(zip(columns, map(float, words)))
    defects, slowest = cells.get("defects"), cells.get("t_max[usec]")
    notes = [
        "not validated" if defects is None else f"defects {defects:g}" if defects else "",
        f"t_max {slowest:.10g} µs" if slowest is not None else "",
    ]
    return imported(
        int(words[0]),
        cells.get("t_avg[usec]", cells.get("t[usec]")),
        ranks,
        status="wrong" if defects else "ok",
        note="; ".join(filter(None, notes)),
        max_error=0.0 if defects == 0 else None,
        samples=int(cells.get("#repetitions", 0)) or None,
        min_us=cells.get("t_min[usec]"),
        **setting,
    )
