"""This module imports logs of the Intel MPI Benchmarks (IMB) and of oneCCL's allreduce benchmark.

IMB's all-gather, all-to-all and reduce-scatter print the size of one block. Before the 2019
version, Reduce_scatter printed the size of the whole vector. The barrier prints no size.
"""

import re
from dataclasses import dataclass, field, replace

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
    IN_PLACE,
    OUT_OF_PLACE,
    REDUCE,
    REDUCE_SCATTER,
    SENDRECV,
    Kind,
)
from allreduce_bench.collectives.kind import Rooted

_HEADER = re.compile(r"(Group #?)?(bytes .*)")
_BARRIER_HEADER = re.compile(r"(Group #?)?(repetitions .*)")
_GAVE_UP = re.compile(r"time-out|out-of-mem|int-overflow")
_DTYPES = {"MPI_FLOAT": "float32", "MPI_DOUBLE": "float64", "MPI_INT": "int32", "MPI_CHAR": "int8"}
_KINDS = {
    "allreduce": ALLREDUCE,
    "reduce_scatter": REDUCE_SCATTER,
    "reduce_scatter_block": REDUCE_SCATTER,
    "allgather": ALLGATHER,
    "alltoall": ALLTOALL,
    "bcast": BROADCAST,
    "reduce": REDUCE,
    "sendrecv": SENDRECV,
    "barrier": BARRIER,
}
_TIMES = ("t_avg[usec]", "t[usec]", "t_pure[usec]")
# An IMB that was built with validation prints _CHECK_FAILED at the size that failed, and
# _BENCHMARK_FAILED in its summary.
_CHECK_FAILED = re.compile(r"Error [^,]{1,60}, ?size = (\d{1,15})")
_BENCHMARK_FAILED = re.compile(r"(\S+) ?: FAILED")
_FIRST_YEAR_OF_BLOCKS = 2019


@dataclass
class _Section:
    """This holds what has been read so far about one benchmark at one rank count."""

    name: str
    ranks: int | None
    is_oneccl: bool
    dtype: str = "float32"
    op: str = "sum"
    shifts_root: bool = False  # whether the run's command line has `-root_shift on`
    blocks: int = 1  # the size of the whole vector divided by the printed size
    groups: int = 0
    strided: bool = False
    columns: list[str] = field(default_factory=list)
    lists_groups: bool = False  # each size has a line for each group, which starts with its number
    lines: dict[int, dict[int, Row]] = field(default_factory=dict)  # by printed size and group
    failed_checks: dict[tuple[int, int], None] = field(default_factory=dict)  # see `_wrong_sizes`
    failed_somewhere: bool = False
    crash: str = ""

    @property
    def call(self) -> str:
        return self.name.lower().removeprefix("multi-")

    @property
    def kind(self) -> Kind | None:
        kind = _KINDS.get(self.call.removeprefix("i"))
        return kind if kind == ALLREDUCE or not self.is_oneccl else None

    @property
    def mode(self) -> str:
        if self.call.startswith("i"):
            return "nonblocking"
        return "stream" if self.kind == SENDRECV else "isolated"  # Sendrecv has no barriers

    @property
    def placement(self) -> str:
        if self.is_oneccl or self.kind == BARRIER:
            return ""
        return IN_PLACE if self.kind == BROADCAST else OUT_OF_PLACE  # MPI_Bcast has one buffer

    @property
    def setting(self) -> dict[str, str]:
        """Return the result columns that are the same in all rows of the section."""
        assert self.kind
        tool = "oneCCL" if self.is_oneccl else "IMB"
        layout = "strided" if self.strided else "blocks"
        dtype = self.dtype if self.kind.reduces else "uint8"
        return {
            "library": tool if self.is_oneccl else "MPI",
            "plan": f"{tool} {self.name}",
            "backend": "oneccl" if self.is_oneccl else "mpi",
            "collective": self.kind.name,
            "mode": self.mode,
            "dtype": dtype if self.kind.has_data else "",
            "op": self.op if self.kind.has_operator else "",
            "groups": f"{self.groups} {layout}" if self.groups > 1 else "",
            "placement": self.placement,
        }


def read(log: Log) -> list[Row] | None:
    """Return the rows of the log's IMB or oneCCL sections, or None if it has no such section."""
    sections = _sections(log)
    rows = [row for each in sections if each.kind in log.wanted for row in _rows(each, log)]
    log.skipped([(section.name, section.kind) for section in sections])
    if any(row.mode == "nonblocking" for row in rows):
        log.say("a non-blocking call: its time is t_pure, and its mode is nonblocking")
    if any(row.ranks is None for row in rows):
        log.say("no #processes line gives the rank count; give it with --ranks")
    return rows if sections else None


def _sections(log: Log) -> list[_Section]:
    """Split the log into sections, and read the tables of the wanted collectives."""
    sections: list[_Section] = []
    section = None
    dtype, op = "float32", "sum"
    year = _FIRST_YEAR_OF_BLOCKS
    shifts_root = False
    first_of_run = 0  # one file may hold several runs, each with its banner and its summary
    for number, text in log.unrepeated:
        if named := re.search(r"(?:^|# ?)Benchmarking(:?) (\S+)$", text):
            section = _Section(named[2], log.hints.ranks, is_oneccl=bool(named[1]))
            section.shifts_root = shifts_root
            sections.append(section)
        elif banner := re.search(r"MPI Benchmark(?:s| Suite) V?(\d{1,4})", text):
            year = int(banner[1])
            first_of_run = len(sections)
            section, shifts_root = None, False
        elif re.search(r"-root_shift (?:on|yes|enable|1)\b(?! or off)", text):
            shifts_root = True
        elif datatype := re.search(r"(?:MPI_Datatype for reductions ?|^datatypes?): (\w+)", text):
            dtype = _DTYPES.get(datatype[1], datatype[1])
        elif reduction := re.fullmatch(r"reductions?: (\w+)", text):
            op = reduction[1]
        elif "FAILED" in text and (failed := _BENCHMARK_FAILED.search(text)):
            _blame([each for each in sections[first_of_run:] if each.call == failed[1].lower()])
        elif section and section.kind in log.wanted:
            if not section.lines:
                section.dtype, section.op = dtype, op
            if not _read_line(section, text, year, log, number):
                section = None
    return sections


def _blame(sections: list[_Section]) -> None:
    """Handle a benchmark that IMB's summary lists as FAILED, given the benchmark's `sections`.

    If no section shows at which size validation failed, set `failed_somewhere` on every section, so
    that all their rows become `wrong`.
    """
    rows = (row for each in sections for groups in each.lines.values() for row in groups.values())
    if not any(each.failed_checks for each in sections) and all(r.status != "wrong" for r in rows):
        for section in sections:
            section.failed_somewhere = True


def _read_line(section: _Section, text: str, year: int, log: Log, number: int) -> bool:
    """Add one line to its section. Return False if the line shows that the section has ended."""
    if processes := re.match(r"processes(?: =|:) (\d{1,9})", text):
        section.ranks = int(processes[1]) or None
    elif groups := re.search(r"(\d{1,9}) groups of (\d{1,9}) processes each", text):
        section.groups, section.ranks = int(groups[1]), int(groups[2]) or None
    elif members := re.match(r"Group 0: (\d{1,9}) (\d{1,9})", text):
        section.strided = int(members[2]) - int(members[1]) > 1
    elif header := (_HEADER if section.kind != BARRIER else _BARRIER_HEADER).match(text):
        section.lists_groups, section.columns = bool(header[1]), header[2].split()
        # The barrier's table has no sizes. It is read as if it had a column with the size 0.
        if section.kind == BARRIER:
            section.columns[:1] = ["bytes", "#repetitions"]
        if not set(_TIMES) & set(section.columns):
            raise log.error("this IMB header has no t_avg[usec]; was it wrapped?", number)
    elif re.search(r"\bOSU |nThread \d|entering MPI_Finalize", text):
        return False
    elif check := _CHECK_FAILED.search(text):
        section.failed_checks[int(check[1]), len(section.lines)] = None
    elif crash := CRASH.search(text):
        section.crash = section.crash or crash[0]
    elif re.match(r"\d{1,15}( \d|$)", text) or (text[:1].isdigit() and _GAVE_UP.search(text)):
        in_blocks = section.kind and section.kind.in_blocks
        if in_blocks and (section.call != "reduce_scatter" or year >= _FIRST_YEAR_OF_BLOCKS):
            section.blocks = log.vector(1, section.ranks, number)
        return _read_figures(section, text, log, number)
    else:
        log.stray(text, len(section.columns), number)
    return True


def _read_figures(section: _Section, text: str, log: Log, number: int) -> bool:
    """Parse one line of figures, and add it to `section`.

    Return False if the section already has that size for that group. The line then belongs to a new
    table, whose title is missing.
    """
    group = 0
    if section.lists_groups and (numbered := re.match(r"(\d{1,9}) (\d.*)", text)):
        group, text = int(numbered[1]), numbered[2]
    if section.kind == BARRIER:
        text = f"0 {text}"
    if not (row := _row(section.columns, text, section.ranks, section.blocks, section.setting)):
        log.broken("a row that does not fit the table's header", number)
        return True
    by_group = section.lines.setdefault(int(text.split()[0]), {})
    if group in by_group:
        log.broken("a table that has no title", number)
        return False
    by_group[group] = row
    return True


def _rows(section: _Section, log: Log) -> list[Row]:
    """Return the section's rows, with the failures that were reported outside its table."""
    rows = {}
    for size, by_group in section.lines.items():
        row = _slowest(list(by_group.values()))
        if section.lists_groups and len(by_group) < section.groups and row.status == "ok":
            log.say(f"skipped size {size}, which lacks a group's line; was the log cut short?")
        else:
            rows[size] = row
    for size in _wrong_sizes(section):
        blank = imported(size * section.blocks, None, section.ranks, **section.setting)
        rows[size] = marked_wrong(rows.get(size, blank), "a rank reported an invalid buffer")
    found = list(rows.values())
    if section.shifts_root and isinstance(section.kind, Rooted):
        found = [row.noted("each call had the next rank as its root") for row in found]
    if section.failed_somewhere:
        why = "the run failed its validation, without saying at which size"
        return [marked_wrong(row, why) for row in found]
    if section.crash and found:
        log.cut_short(section.crash)
    elif section.crash:
        outcome = {"status": "failed", "note": section.crash}
        found.append(imported(None, None, section.ranks, **section.setting | outcome))
    return found


def _wrong_sizes(section: _Section) -> list[int]:
    """Return the printed sizes whose check failed.

    Each key of `failed_checks` holds the size in the error message, and how many sizes the table
    had at that point. The message comes just before or just after its row, and may give the size of
    the whole vector instead of the printed size.
    """
    printed, wrong = list(section.lines), []
    for size, place in section.failed_checks:
        near = [*printed[place : place + 1], *printed[max(place - 1, 0) : place]]
        wrong.append(next((each for each in near if size in (each, each * section.blocks)), size))
    return list(dict.fromkeys(wrong))


def _slowest(groups: list[Row]) -> Row:
    """Return one row for several groups of ranks that ran the same size at the same time.

    This is the row with the worst status, and among those the slowest, as in `arb run --groups`.
    Its `min_us` is the least of all groups.
    """
    least = min((row.min_us for row in groups if row.min_us is not None), default=None)
    return replace(max(groups, key=lambda row: (row.severity, row.time_us or 0)), min_us=least)


def _row(
    columns: list[str], text: str, ranks: int | None, blocks: int, setting: dict[str, str]
) -> Row | None:
    """Return the row for one line of a table, or None if the line does not fit the header."""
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
    notes = []
    if defects is None:
        notes.append(NOT_VALIDATED)
    elif defects:
        notes.append(f"defects {defects:g}")
    if slowest is not None:
        notes.append(f"t_max {slowest:.10g} µs")
    return imported(
        int(words[0]) * blocks,
        next(cells[name] for name in _TIMES if name in cells),
        ranks,
        status="wrong" if defects else "ok",
        note="; ".join(notes),
        max_error=0.0 if defects == 0 else None,
        samples=int(cells.get("#repetitions", 0)) or None,
        min_us=cells.get("t_min[usec]"),
        **setting,
    )
