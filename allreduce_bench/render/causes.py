"""This module builds the tables of `--explain`, which say where a call's time went.

The time of the call's critical path is split by cause, such as latency or queueing.
"""

from collections.abc import Iterator, Sequence
from shutil import get_terminal_size

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.model.timeline import CAUSES, COPYING, LATE, OTHER, CriticalPath, Timeline
from allreduce_bench.render import cells
from allreduce_bench.render.grouping import TUNED, Grouping, tuning_names
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.units import format_time

Traced = tuple[Row, Timeline]
_NOTE_ON_REAL_CALLS = (
    "These are single calls, slowed by tracing. A timeline cannot split the messages' time into "
    "latency, queueing and transfer; `arb sim --explain` does."
)


def clock_error(calls: Sequence[Traced]) -> float | None:
    """Return the largest uncertainty in aligning the hosts' clocks, in seconds.

    Return None if none of the traced calls records that uncertainty.
    """
    return max((t.clock_error for _, t in calls if t.clock_error is not None), default=None)


def clock_note(error: float) -> str:
    return (
        f"±{format_time(error)} between hosts" if error else "none, because the ranks share a clock"
    )


def cause_sheets(calls: Sequence[Traced]) -> Iterator[Sheet]:
    """Yield the critical-path tables for each setting and fault."""
    grouping = Grouping(tunings=tuning_names(row.cells(TUNED) for row, _ in calls))
    paths = [(row, each.path) for row, each in calls if each.path and each.path.seconds]
    for same in grouped(
        paths, lambda p: (grouping.setting(p[0]), grouping.shape(p[0]), p[0].fault)
    ):
        yield from _sheets(same, grouping)


def _sheets(same: Sequence[tuple[Row, CriticalPath]], grouping: Grouping) -> Iterator[Sheet]:
    """Yield the table of critical-path times by cause, for the traced calls of one setting.

    If the terminal is too narrow, the last column, which says where the path spent most time,
    becomes a second table.
    """
    rows = [row for row, _ in same]
    real, fault = rows[0].source != "simulated", rows[0].fault
    place = "longest messages" if real else "longest queue"
    rare = {
        cause
        for cause in (COPYING, LATE, OTHER)
        if all(path.causes.get(cause, 0) < 0.005 * path.seconds for _, path in same)
    }
    shown = [c for c in CAUSES if c not in rare and any(c in path.causes for _, path in same)]
    size = cells.sizes(rows)
    cases = [{"size": size(row.bytes), "algorithm": grouping.name(row)} for row in rows]
    shares = [
        case
        | {"time": cells.duration(path.seconds * 1e6)}
        | {cause: _share(path.causes.get(cause, 0), path) for cause in shown}
        for case, (_, path) in zip(cases, same)
    ]
    places = [case | {place: _slowest_place(path)} for case, (_, path) in zip(cases, same)]
    first, *rest = grouping.heading(rows)
    title = [f"Critical path · {first}", *rest]
    if fault:
        title.append(f"after fault {fault}")
    words = ("algorithm", place)
    notes = [_NOTE_ON_REAL_CALLS] if real else []
    whole = sheet(title, [left | right for left, right in zip(shares, places)], words, notes)
    if place not in whole.columns or whole.width <= get_terminal_size().columns:
        yield whole
    else:
        yield sheet(title, shares, words)
        yield sheet(["Where on that path"], [line for line in places if line[place]], words, notes)


def _share(seconds: float, path: CriticalPath) -> str:
    return f"{max(0.0, seconds) / path.seconds:.0%}"


def _slowest_place(path: CriticalPath) -> str:
    """Return where the critical path spends most time, with that share of the call's time.

    This is a queue for a simulated call, and the awaited messages for a real call. Return the empty
    string if the share is below 0.5%.
    """
    place, seconds = max(path.places.items(), key=lambda each: each[1], default=("", 0.0))
    return f"{place} ({_share(seconds, path)})" if seconds >= 0.005 * path.seconds else ""
