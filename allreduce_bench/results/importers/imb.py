"""The collectives' sections of the Intel MPI Benchmarks.

All-gather and reduce-scatter print a block's size. Before 2019, Reduce_scatter had the vector's.
"""

import re

from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, OUT_OF_PLACE, REDUCE_SCATTER, Kind
from allreduce_bench.results.importers.log import Log, imported, is_number
from allreduce_bench.results.row import Row

_GAVE_UP = re.compile(r"time-out|out-of-mem|int-overflow")
_DTYPES = {"MPI_FLOAT": "float32", "MPI_DOUBLE": "float64", "MPI_INT": "int32", "MPI_CHAR": "int8"}
_SECTIONS = {"Allreduce": ALLREDUCE, "Allgather": ALLGATHER}
_SECTIONS |= dict.fromkeys(("Reduce_scatter", "Reduce_scatter_block"), REDUCE_SCATTER)


def read(log: Log) -> list[Row] | None:
    sections: list[str] = []
    columns: list[str] = []
    wanted, ranks, dtype, rows, version = False, None, "float32", [], 2019
    for number, text in log.lines():
        if section := re.search(r"# ?Benchmarking (\S+)", text):
            sections.append(section[1])
            wanted, ranks, columns = _SECTIONS.get(section[1]) in log.wanted, log.hints.ranks, []
        elif banner := re.search(r"MPI Benchmark(?:s| Suite) V?(\d{1,4})", text):
            version = int(banner[1])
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
            kind, blocks = _SECTIONS[name := sections[-1]], 1
            if kind.halves == 1 and (name != "Reduce_scatter" or version >= 2019):
                blocks = log.vector(1, ranks, number)
            if row := _row(columns, text, ranks, blocks, _setting(name, kind, dtype)):
                rows.append(row)
            else:
                log.say("skipped a row that does not fit the table's header", number)
    log.skipped([name for name in sections if _SECTIONS.get(name) not in log.wanted])
    if any(row.ranks is None for row in rows):
        log.say("no #processes line gives the rank count; give it with --ranks")
    return rows if sections else None


def _setting(section: str, kind: Kind, dtype: str) -> dict[str, str]:
    setting = {"library": "MPI", "plan": f"IMB {section}", "backend": "mpi", "mode": "isolated"}
    setting |= {"dtype": dtype, "op": "sum"} if kind.reduces else {"dtype": "uint8"}
    return setting | {"collective": kind.name, "placement": OUT_OF_PLACE}


def _row(
    columns: list[str], text: str, ranks: int | None, blocks: int, setting: dict[str, str]
) -> Row | None:
    words = text.split()
    if not words[0].isdecimal():
        return None
    if gave_up := _GAVE_UP.search(text):
        return imported(
            int(words[0]) * blocks, None, ranks, status="failed", note=gave_up[0], **setting
        )
    if len(words) != len(columns) or not all(is_number(w) and w[0] != "-" for w in words):
        return None
    cells = dict(zip(columns, map(float, words)))
    defects, slowest = cells.get("defects"), cells.get("t_max[usec]")
    notes = [
        "not validated" if defects is None else f"defects {defects:g}" if defects else "",
        f"t_max {slowest:.10g} µs" if slowest is not None else "",
    ]
    return imported(
        int(words[0]) * blocks,
        cells.get("t_avg[usec]", cells.get("t[usec]")),
        ranks,
        status="wrong" if defects else "ok",
        note="; ".join(filter(None, notes)),
        max_error=0.0 if defects == 0 else None,
        samples=int(cells.get("#repetitions", 0)) or None,
        min_us=cells.get("t_min[usec]"),
        **setting,
    )
