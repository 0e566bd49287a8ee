"""The collectives' sections of the Intel MPI Benchmarks, and oneCCL's allreduce.

All-gather and reduce-scatter print a block's size. Before 2019, Reduce_scatter had the vector's.
"""

import re
from dataclasses import dataclass, field

from allreduce_bench.bench.results.importers.log import Log, imported, is_number, is_time
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, OUT_OF_PLACE, REDUCE_SCATTER, Kind

_GAVE_UP = re.compile(r"time-out|out-of-mem|int-overflow")
_DTYPES = {"MPI_FLOAT": "float32", "MPI_DOUBLE": "float64", "MPI_INT": "int32", "MPI_CHAR": "int8"}
_KINDS = {"allreduce": ALLREDUCE, "allgather": ALLGATHER}
_KINDS |= dict.fromkeys(("reduce_scatter", "reduce_scatter_block"), REDUCE_SCATTER)
_TIMES = ("t_avg[usec]", "t[usec]", "t_pure[usec]")


@dataclass
class _Section:
    name: str
    ranks: int | None
    is_oneccl: bool
    groups: int = 0
    strided: bool = False
    columns: list[str] = field(default_factory=list)
    sizes: set[str] = field(default_factory=set)

    @property
    def call(self) -> str:
        return self.name.lower().removeprefix("multi-")

    @property
    def kind(self) -> Kind | None:
        kind = _KINDS.get(self.call.removeprefix("i"))
        return kind if kind == ALLREDUCE or not self.is_oneccl else None

    def setting(self, kind: Kind, dtype: str, op: str) -> dict[str, str]:
        tool = "oneCCL" if self.is_oneccl else "IMB"
        setting = {"library": tool if self.is_oneccl else "MPI", "plan": f"{tool} {self.name}"}
        setting |= {"backend": "oneccl" if self.is_oneccl else "mpi", "collective": kind.name}
        setting |= {"mode": "nonblocking" if self.call.startswith("i") else "isolated"}
        setting |= {"dtype": dtype, "op": op} if kind.reduces else {"dtype": "uint8"}
        groups = f"{self.groups} {'strided' if self.strided else 'blocks'}" * (self.groups > 1)
        return setting | {"groups": groups, "placement": OUT_OF_PLACE * (not self.is_oneccl)}


def read(log: Log) -> list[Row] | None:
    sections: list[_Section] = []
    section, dtype, op, rows, version = None, "float32", "sum", [], 2019
    for number, text in log.unrepeated:
        if named := re.search(r"(?:^|# ?)Benchmarking(:?) (\S+)$", text):
            sections.append(section := _Section(named[2], log.hints.ranks, bool(named[1])))
        elif banner := re.search(r"MPI Benchmark(?:s| Suite) V?(\d{1,4})", text):
            version = int(banner[1])
        elif datatype := re.search(r"(?:MPI_Datatype for reductions ?|^datatypes?): (\w+)", text):
            dtype = _DTYPES.get(datatype[1], datatype[1])
        elif reduction := re.fullmatch(r"reductions?: (\w+)", text):
            op = reduction[1]
        elif not section or not (kind := section.kind) or kind not in log.wanted:
            continue
        elif processes := re.match(r"processes(?: =|:) (\d{1,9})", text):
            section.ranks = int(processes[1]) or None
        elif groups := re.search(r"(\d{1,9}) groups of (\d{1,9}) processes each", text):
            section.groups, section.ranks = int(groups[1]), int(groups[2]) or None
        elif members := re.match(r"Group 0: (\d{1,9}) (\d{1,9})", text):
            section.strided = int(members[2]) - int(members[1]) > 1
        elif text.startswith("Group #bytes"):
            log.say("skipped a table with a row for each group; run IMB with -multi 0", number)
            section = None
        elif text.startswith("bytes "):
            if not set(_TIMES) & set(columns := text.split()):
                raise log.error("this IMB header has no t_avg[usec]; was it wrapped?", number)
            section.columns = columns
        elif re.search(r"\bOSU |nThread \d|MPI_Finalize", text):
            section = None
        elif re.match(r"\d{1,15}( \d|$)", text) or (text[:1].isdigit() and _GAVE_UP.search(text)):
            blocks, size = 1, text.split()[0]
            if kind.halves == 1 and (section.call != "reduce_scatter" or version >= 2019):
                blocks = log.vector(1, section.ranks, number)
            setting = section.setting(kind, dtype, op)
            if not (row := _row(section.columns, text, section.ranks, blocks, setting)):
                log.broken("a row that does not fit the table's header", number)
            elif size in section.sizes:
                log.broken("a table that has no title", number)
                section = None
            else:
                section.sizes.add(size)
                rows.append(row)
        else:
            log.stray(text, len(section.columns), number)
    log.skipped([section.name for section in sections if section.kind not in log.wanted])
    if any(row.mode == "nonblocking" for row in rows):
        log.say("a non-blocking call: its time is t_pure, and its mode is nonblocking")
    if any(row.ranks is None for row in rows):
        log.say("no #processes line gives the rank count; give it with --ranks")
    return rows if sections else None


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
    if not all(is_time(word) for name, word in zip(columns, words) if "[usec]" in name):
        return None
    cells = dict(zip(columns, map(float, words)))
    defects, slowest = cells.get("defects"), cells.get("t_max[usec]")
    notes = [
        "not validated" if defects is None else f"defects {defects:g}" if defects else "",
        f"t_max {slowest:.10g} µs" if slowest is not None else "",
    ]
    return imported(
        int(words[0]) * blocks,
        next(cells[name] for name in _TIMES if name in cells),
        ranks,
        status="wrong" if defects else "ok",
        note="; ".join(filter(None, notes)),
        max_error=0.0 if defects == 0 else None,
        samples=int(cells.get("#repetitions", 0)) or None,
        min_us=cells.get("t_min[usec]"),
        **setting,
    )
