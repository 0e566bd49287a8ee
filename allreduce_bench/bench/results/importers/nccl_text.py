"""This module imports the text output of nccl-tests, in every layout since NCCL 1.

nccl-tests prints a row in three writes, so NCCL's debug messages can land inside the row. The
messages are cut out, and the row's figures are gathered from all the lines that they were spread
over.
"""

import itertools
import math
import re
from dataclasses import dataclass, field
from decimal import Decimal

from allreduce_bench.bench.results.importers import nccl_run
from allreduce_bench.bench.results.importers.log import CRASH, Log, is_number
from allreduce_bench.bench.results.importers.nccl_run import NcclResult, NcclRun, NcclTiming
from allreduce_bench.bench.results.row import Row

_TYPE = r"char|half|float|double|u?int\d*|b?float\d+|fp?8\w+"
_ROW = re.compile(rf"(?:^| )(\d{{1,15}}) (\d{{1,15}}) ({_TYPE})\b ?([a-z]+\b)?(.*)")
_DEBUG_MESSAGE = re.compile(r"(?<!\S)(\S*?):\d+:\d+ \[\d+\] .*?NCCL [A-Z]+\b.*")
_GLUED = re.compile(r"N/A|-?[\d.]+(?:e[-+]\d\d)?|sum|prod|min|max|avg|")
_PROGRAM = re.compile(
    r"\b(all_reduce|all_gatherv?|reduce_scatter|reduce|broadcast|alltoallv?|gather|scatter"
    r"|sendrecv|hypercube|bisection)_(?:perf|test)"
)
_DEVICE = re.compile(
    r"(?:^|# ?)(?:Rank|Device) (\d{1,7})(?: Group (\d{1,7}))?.*?(?: on (\S+).*?)? \[[\w:.]+\] (.*)"
)
_VERSION = re.compile(r"nccl-library=(\d{4,6})|([NR]CCL) version(?: ?:)? (\d+\.\d+\.\d+)")
_FAILURE = re.compile(r"Test (?:\w+ )?(?:failure|timeout).*\w\.\w+:\d+.*")
_FIGURE = re.compile(r"root|(?:cpu)?time|\w+bw|res|error|#wrong|i_\S+")
_GROUP = ["time", "algbw", "busbw"]
# With no header, the number of figures after the operator tells the layout.
_LAYOUTS = {
    4: [*_GROUP, "error"],
    5: ["root", *_GROUP, "#wrong"],
    8: [*_GROUP, "error"] * 2,
    9: ["root", *[*_GROUP, "#wrong"] * 2],
    11: ["root", *[*_GROUP, "copybw", "#wrong"] * 2],
    17: ["root", *[*_GROUP, "#wrong", "i_min", "i_max", "i_p99", "i_cv%"] * 2],
}


@dataclass
class _Table:
    """This holds the table of one nccl-tests run, before its numbers are parsed.

    Each item of `rows` holds a line number, the match of `_ROW` on that line, and the row's
    remaining numbers as text.
    """

    run: NcclRun
    header: list[str] = field(default_factory=list)  # the columns after type and operator
    placements: list[str] = field(default_factory=list)
    rows: list[tuple[int, re.Match[str], list[str]]] = field(default_factory=list)
    ended: bool = False


def read(log: Log) -> list[Row] | None:
    """Return the rows of the log's nccl-tests runs, or None if the log has no such run."""
    tables = [t for t in _tables(log) if t.rows or t.header or t.run.failure or t.run.devices]
    rows = []
    for table in tables:
        if not table.run.program or nccl_run.kind_of(table.run.program) in log.wanted:
            _fill(table, log)
        own = nccl_run.rows(table.run, log)
        if own and table.run.results and not table.ended:
            cause = f": {table.run.failure}" if table.run.failure else ""
            log.say(f"this run has no footer, so it may have been cut short{cause}", table.run.line)
        elif not table.rows and not table.run.failure:
            log.say("this run has no complete row: it hung, or its log was cut", table.run.line)
        rows += own
    return rows if tables else None


def _tables(log: Log) -> list[_Table]:
    """Split the log into one table for each run, and gather each run's settings and figures."""
    lines = log.lines
    hosts = {match[1] for _, text in lines if (match := _DEBUG_MESSAGE.match(text))}
    tables, program = [_Table(NcclRun())], ""
    for number, whole in lines:
        text = _without_debug_message(whole, hosts)
        table, words = tables[-1], text.split()
        is_header = "algbw" in words and "busbw" in words
        opens = re.search(r"nccl-tests version|test starting|nThread \d|Using devices", text)
        row = _ROW.search(text)
        over = table.ended or (opens and table.run.failure)
        if (table.rows and (opens or is_header)) or (over and (opens or is_header or row)):
            tables.append(table := _Table(NcclRun()))
        run = table.run
        named = set(_PROGRAM.findall(text))
        if named and not re.search("concluded|Linking|Compiling", text):
            program = named.pop() if len(named) == 1 else ""
        if (is_header or row) and not run.line:
            run.line = number
            run.program = program
            program = ""
        if version := _VERSION.search(whole):
            run.library = (
                nccl_run.library(int(version[1])) if version[1] else " ".join(version.group(2, 3))
            )
        elif "rccl-tests" in text:
            run.library = run.library or "RCCL"
        running = run.devices and not table.ended
        if not run.failure:
            failure = _FAILURE.search(text)
            if not failure and running:
                failure = CRASH.search(text)
            if failure:
                run.failure = failure[0]
                if not run.line:
                    run.line = number
                    run.program = program
                    program = ""
        if row:
            table.rows.append((number, row, _figures(row[5])))
        elif is_header:
            first = next((i for i, w in enumerate(words) if w in ("root", "time", "cputime")), 0)
            table.header = list(itertools.takewhile(_FIGURE.fullmatch, words[first:]))
            run.has_operator_column = "redop" in words
        elif device := _DEVICE.search(text):
            run.devices[int(device[1])] = (int(device[2] or 0), device[3] or "", device[4])
        elif "-place" in text and not table.rows:
            table.placements = re.findall("out-of-place|in-place", text)
        elif iterations := re.search(r"warmup iters: \d+ iters: (\d{1,9})", text):
            run.iterations = int(iterations[1])
        elif "Blocking Enabled" in text:
            run.blocking = "no barrier" not in text
        elif "Out of bounds values" in text:
            table.ended, run.out_of_bounds = True, "FAILED" in text
        elif table.rows and not table.ended and len(figures := _figures(text)) >= 4:
            table.rows[-1][2].extend(figures)
    return tables


def _without_debug_message(text: str, hosts: set[str]) -> str:
    """Return the line without the NCCL debug message at its end, if it has one.

    A message starts with its host's name, which may follow the row's last figure with no space
    between them.
    """
    if "NCCL" not in text or not (match := _DEBUG_MESSAGE.search(text)):
        return text
    word = match[1]
    if host := max((h for h in hosts if word.endswith(h)), key=len, default=""):
        return text[: match.start()] + word.removesuffix(host)
    glued = _GLUED.match(word)
    return text[: match.start()] + (glued[0] if glued else "")


def _figures(text: str) -> list[str]:
    """Return the words at the start of `text` that are numbers, N/A, inf or nan."""

    def fits(word: str) -> bool:
        return is_number(word) or word.lstrip("-").lower() in ("n/a", "inf", "nan")

    return list(itertools.takewhile(fits, text.split()))


def _fill(table: _Table, log: Log) -> None:
    """Parse the rows of `table`, and append them to `table.run.results`.

    A row that is cut short, or whose numbers disagree, is skipped with a warning.
    """
    if not table.rows:
        return
    most = max(len(figures) for _, _, figures in table.rows)
    header = table.header or _guessed_header(table, most)
    starts = [index for index, name in enumerate(header) if name in ("time", "cputime")]
    placements = ["out-of-place", "in-place"]
    if len(starts) == 1:  # with one timing per row, only the caption says if it is in place
        placements = table.placements[:1] or ["one placement"]
    elif starts[1:] == [most]:  # a fork that prints one placement under both headings
        header, starts = header[:most], starts[:1]
    table.run.cpu_time = "cputime" in header
    scale = 1e3 if "res" in header or (not table.header and _in_milliseconds(table)) else 1
    if not table.header:
        unit = "µs" if scale == 1 else "ms"
        log.say(
            "the table has no header, so its columns were guessed from their number, "
            f"and its times read as {unit}",
            table.run.line,
        )
    found = []
    for number, row, figures in table.rows:
        groups = [dict(zip(header[a:b], figures[a:b])) for a, b in zip(starts, [*starts[1:], None])]
        timings = [_timing(group, scale) for group in groups]
        bad_root = "root" in header and not re.match(r"(-1|\d{1,7})( |$)", " ".join(figures))
        if len(figures) != len(header) or not timings or None in timings or bad_root:
            log.broken(f"the row for size {row[1]}, which is cut short or garbled", number)
            continue
        root = int(figures[0]) if "root" in header else None
        by_placement = {name: timing for name, timing in zip(placements, timings) if timing}
        result = NcclResult(int(row[1]), int(row[2]), row[3], row[4] or "", root, by_placement)
        found.append((number, result))
    agreed = nccl_run.agreeing([result for _, result in found], table.run.cpu_time)
    for (number, result), agrees in zip(found, agreed):
        if agrees:
            table.run.results.append(result)
        else:
            log.broken(
                f"the row for size {result.size}, whose time, algbw and busbw disagree", number
            )


def _guessed_header(table: _Table, figures: int) -> list[str]:
    """Return the columns of a table that has no header, and whose rows have `figures` figures.

    Until 2022, the table of a broadcast or a reduce had as many columns as it has today. But its
    last column was the largest error, such as `0e+00` or `2e-07`, and not the number of wrong
    elements. A count is never printed in such a form, so the form tells the two apart.
    """
    header = _LAYOUTS.get(figures, [])
    if any(re.fullmatch(r"0e\+00|\de-\d\d", row[-1]) for _, _, row in table.rows if row):
        return ["error" if name == "#wrong" else name for name in header]
    return header


def _in_milliseconds(table: _Table) -> bool:
    """Return whether a table with no header gives its times in milliseconds.

    Only the oldest versions of nccl-tests do that. The sign of it is that algbw times the time,
    read as µs, gives about a thousandth of the row's size.
    """
    _, row, figures = max(table.rows, key=lambda entry: (len(entry[2]), int(entry[1][1])))
    if len(figures) != 8 or not all(map(is_number, figures[:2])):
        return False
    return 0 < float(figures[0]) * float(figures[1]) * 1e3 < int(row[1]) / 30


def _timing(cells: dict[str, str], scale: float) -> NcclTiming | None:
    """Return the timing in a row's in-place or out-of-place `cells`, or None if it is incomplete.

    The printed time is multiplied by `scale` to give µs.
    """
    values = {name: None if text.upper() == "N/A" else float(text) for name, text in cells.items()}
    time = values.get("time", values.get("cputime"))
    algbw, busbw = values.get("algbw"), values.get("busbw")
    if time is None or algbw is None or busbw is None or not 0 <= time < math.inf:
        return None
    error = values.get("error", values.get("res"))
    return NcclTiming(
        time_us=round(time * scale, 6),
        algbw=algbw if 0 <= algbw < math.inf else 0.0,
        busbw=busbw if 0 <= busbw < math.inf else 0.0,
        wrong=values.get("#wrong"),
        error=error,
        time_rounding=_rounding(cells.get("time", "0")) * scale,
        rate_rounding=max(_rounding(cells["algbw"]), _rounding(cells["busbw"])),
    )


def _rounding(text: str) -> float:
    """Return the largest rounding error of a printed number: half a unit of its last digit."""
    exponent = Decimal(text).as_tuple().exponent
    return 10.0**exponent / 2 if isinstance(exponent, int) else math.inf
