"""This module makes a workload from the file that `ARB_STATS` writes.

That file says how often a job made each kind and size of call, but not in which order. A long job
also has more calls and sizes than a replay can hold. So the replay is a model of the job: close
sizes are merged, counts are scaled down, and the calls are mixed evenly.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from allreduce_bench.bench.workloads import cells, merging, table
from allreduce_bench.bench.workloads.calls import (
    AS_EVEN,
    MAX_CALLS,
    NO_CALL,
    RecordedCall,
    Workload,
    counted,
    dtype_named,
)
from allreduce_bench.bench.workloads.table import ColumnRole, HeaderLine
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.elements import FLOATS, OPS
from allreduce_bench.errors import InputError

SCALED_CALLS = 10_000  # about how many calls are left of a job that made more than MAX_CALLS
_COLUMNS = {
    ColumnRole.COLLECTIVE,
    ColumnRole.DTYPE,
    ColumnRole.OP,
    ColumnRole.SIZE,
    ColumnRole.RANKS,
    ColumnRole.COUNT,
    ColumnRole.TIME,
}


@dataclass(frozen=True)
class _Line:
    """This is one line of the file: a call, and how often the job made it."""

    call: RecordedCall
    count: int
    time_us: float  # the total time that the job spent in these calls


def is_stats(header: HeaderLine) -> bool:
    """Return whether a table has all the columns that `ARB_STATS` writes."""
    return set(header.roles) >= _COLUMNS


def read(text_lines: Sequence[str], header: HeaderLine) -> Workload:
    """Return a workload that models the job, with a note for each simplification."""
    lines = []
    skipped = Counter[str]()
    ranks = uneven = 0
    for number, row in table.rows(text_lines, header):
        given = dict(zip(header.roles, row))
        try:
            if missing := sorted(role.value for role in _COLUMNS - set(given)):
                raise InputError(f"it has no {missing[0]}; is the file cut short?")
            count = cells.count(given[ColumnRole.COUNT], header.separator)
            group = cells.count(given[ColumnRole.RANKS], header.separator)
            ranks = max(ranks, group)
            if unsupported := _unsupported_name(given):
                skipped[unsupported] += count
            elif count:
                lines.append(
                    _Line(_call(given, group, header), count, _time(given[ColumnRole.TIME]))
                )
                if given.get(ColumnRole.SPLITS):
                    uneven += count
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    if not lines:
        only = f", only {counted(skipped)}" if skipped else ""
        raise InputError(f"{NO_CALL}{only}")

    notes = ["the file does not give the order of its calls, so they are mixed evenly"]
    if skipped:
        notes.append(f"skipped {counted(skipped)}")
    if uneven:
        notes.append(f"of the all-to-alls, {uneven:,} had uneven splits: {AS_EVEN}")
    if any(line.call.group not in (1, ranks) for line in lines):
        notes.append(
            "the file gives only each group's size, "
            "so smaller groups run as blocks of consecutive ranks"
        )
    if any(isinstance(line.call.collective, Rooted) and line.call.root is None for line in lines):
        notes.append("the file gives no roots, so its broadcasts and reduces use the default")
    lines = _with_close_sizes_merged(lines, notes)
    lines = _scaled_down(lines, notes)
    return Workload(_mixed_evenly(lines), ranks or None, tuple(notes))


def _unsupported_name(given: dict[ColumnRole, str]) -> str:
    """Return a name for the line's calls if a replay cannot run them, or else the empty string."""
    kind, op = cells.collective_named(given[ColumnRole.COLLECTIVE]), given[ColumnRole.OP].lower()
    if not given[ColumnRole.COLLECTIVE]:
        raise InputError("its collective is empty; complete the line or delete it")
    if not kind:
        return given[ColumnRole.COLLECTIVE].lower()
    if not kind.has_data:
        return ""
    if not given[ColumnRole.SIZE]:
        return f"{kind.title} of no recorded size"
    if not (dtype := dtype_named(given[ColumnRole.DTYPE])):
        return f"{kind.title} of {given[ColumnRole.DTYPE].lower()}"
    if _op(op) not in (None, *OPS) or (op == "avg" and dtype not in FLOATS):
        return f"{kind.title} of {dtype} with {op}"
    return ""


def _op(name: str) -> str | None:
    return "prod" if name == "product" else name or None


def _call(given: dict[ColumnRole, str], group: int, header: HeaderLine) -> RecordedCall:
    kind = cells.collective_named(given[ColumnRole.COLLECTIVE])
    if kind and not kind.has_data:
        return RecordedCall(0, collective=kind, group=group or None)
    return RecordedCall(
        size=cells.size(given[ColumnRole.SIZE], header.unit, header.separator),
        dtype=dtype_named(given[ColumnRole.DTYPE]),
        collective=kind,
        group=group or None,
        op=_op(given[ColumnRole.OP].lower()),
        **table.parameters(given, kind),
    )


def _time(cell: str) -> float:
    """Read a total time. The time is used only in a note, so an invalid cell counts as 0."""
    try:
        time = float(cell.replace(",", "."))
    except ValueError:
        return 0.0
    return time if 0 <= time < math.inf else 0.0


def _with_close_sizes_merged(lines: list[_Line], notes: list[str]) -> list[_Line]:
    """Return `lines` with equal calls merged into one line.

    If there are too many different calls, calls of similar size are merged too, and a note is
    appended to `notes`.
    """
    counts = Counter[RecordedCall]()
    for line in lines:
        counts[line.call] += line.count
    stand_ins = merging.stand_ins(counts, notes)
    merged: dict[RecordedCall, _Line] = {}
    for line in lines:
        call = stand_ins[line.call]
        so_far = merged.get(call, _Line(call, 0, 0.0))
        merged[call] = _Line(call, so_far.count + line.count, so_far.time_us + line.time_us)
    return list(merged.values())


def _scaled_down(lines: list[_Line], notes: list[str]) -> list[_Line]:
    """Divide all counts by one factor if there are too many calls, and say so in `notes`."""
    total = sum(line.count for line in lines)
    if total <= MAX_CALLS:
        return lines
    divisor = math.ceil(total / SCALED_CALLS)
    scaled = [replace(line, count=round(line.count / divisor)) for line in lines]
    notes.append(
        f"the counts of its {total:,} calls are divided by {divisor:,}, "
        f"so the job's time is about {divisor:,} times the replay's"
    )
    if rare := [line for line, now in zip(lines, scaled) if not now.count]:
        note = f"that leaves out the {sum(line.count for line in rare):,} rarest calls"
        if time := sum(line.time_us for line in lines):
            note += f", which took {sum(line.time_us for line in rare) / time:.1%} of the time"
        notes.append(note)
    return scaled


def _mixed_evenly(lines: list[_Line]) -> tuple[RecordedCall, ...]:
    """Return the sequence of calls to replay, with each call's repeats spread evenly over it."""
    placed = [((n + 0.5) / line.count, line.call) for line in lines for n in range(line.count)]
    return tuple(call for _, call in sorted(placed, key=lambda pair: pair[0]))
