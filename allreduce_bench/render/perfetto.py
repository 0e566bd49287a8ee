"""This module writes the timelines of traced calls in Chrome's JSON format, for Perfetto.

Each call appears as a process, and each node as a thread of that process.
"""

import heapq
import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from allreduce_bench import __version__
from allreduce_bench.bench.results.row import CASE, Row, grouped
from allreduce_bench.model.timeline import CALL, Span, Timeline
from allreduce_bench.render.causes import Traced, clock_error, clock_note
from allreduce_bench.units import format_size

Event = dict[str, Any]
_MARKS = Span._fields[3:]


def write_trace(file: TextIO, calls: Sequence[Traced], notes: Sequence[str]) -> None:
    error = clock_error(calls)
    about = {
        "arb": __version__,
        "source": ", ".join(dict.fromkeys(row.source for row, _ in calls)),
        **({} if error is None else {"clock_error_us": error * 1e6}),
        "notes": notes,
        "calls": [_facts(pid, *each) for pid, each in enumerate(calls, 1)],
    }
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)},\n"traceEvents": [')
    events = (event for pid, each in enumerate(calls, 1) for event in _events(pid, *each))
    for number, event in enumerate(events):
        file.write(("," if number else "") + "\n" + json.dumps(event, separators=(",", ":")))
    file.write("\n]}\n")


def _facts(pid: int, row: Row, timeline: Timeline) -> dict[str, Any]:
    """Return what the trace's metadata says about one call."""
    facts = {"pid": pid} | {c: getattr(row, c) for c in ("label", *CASE, "plan", "status")}
    facts["note"] = timeline.note
    if timeline.clock_error is not None:
        facts["clock_error_us"] = timeline.clock_error * 1e6
    if path := timeline.path:
        for key, parts in (("critical_path_us", path.causes), ("places_us", path.places)):
            facts[key] = {name: seconds * 1e6 for name, seconds in parts.items()}
    return {key: value for key, value in facts.items() if value not in ("", None)}


def _title(row: Row, timeline: Timeline) -> str:
    parts = (
        f"{row.algo} at {format_size(row.bytes or 0)}",
        row.source,
        " ".join(filter(None, [row.collective, row.parameters, row.dtype, row.op])),
        f"{row.ranks} ranks in {row.groups} groups" if row.groups else f"{row.ranks} ranks",
        row.topo,
        f"{row.backend} {row.transport}".strip(),
        row.fault and f"after {row.fault}",
        row.label,
        timeline.clock_error and f"clock error {clock_note(timeline.clock_error)}",
    )
    return " · ".join(str(part) for part in parts if part)


def _events(pid: int, row: Row, timeline: Timeline) -> Iterator[Event]:
    """Yield the events of one call. Every call begins at time 0, so that calls can be compared."""

    def meta(name: str, tid: int, /, **args: object) -> Event:
        return {"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}

    yield meta("process_name", 0, name=_title(row, timeline))
    yield meta("process_sort_index", 0, sort_index=pid)
    origin = min(own[0].start for own in timeline.spans.values())
    tracks = (
        (node, track)
        for node, own in timeline.spans.items()
        for track in grouped(own, lambda span: span.copy)
    )
    # Perfetto takes thread 0 for the kernel's idle task, and needs a unique number for each thread.
    for tid, (node, spans) in enumerate(tracks, pid * 1_000_000):
        copy = spans[0].copy
        name = timeline.names[node] + ("" if copy is None else f", copy {copy}")
        yield meta("thread_name", tid, name=name)
        yield meta("thread_sort_index", tid, sort_index=tid)
        for start, end, span, continued in _nested(spans, origin):
            args: Event = {key: value for key, value in zip(_MARKS, span[3:]) if value is not None}
            if span.kind == CALL:
                args = {"node": node, "bytes": row.bytes, "source": row.source}
            yield {
                "ph": "X",
                "name": row.algo if span.kind == CALL else span.kind,
                "cat": span.kind,
                "pid": pid,
                "tid": tid,
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "args": args | ({"continued": True} if continued else {}),
            }


def _nested(spans: Sequence[Span], origin: float) -> Iterator[tuple[int, int, Span, bool]]:
    """Yield (start, end, span, continued) for each span, in nanoseconds after `origin`.

    Perfetto needs the time spans on a track to nest: it drops a span B that begins inside a span A
    and ends after A. So B is cut where A ends, and the rest of B is yielded with `continued` set.
    """
    waiting = [
        (round((span.start - origin) * 1e9), -round((span.end - origin) * 1e9), number, False)
        for number, span in enumerate(spans)
    ]
    heapq.heapify(waiting)
    ends: list[int] = []
    while waiting:
        start, minus_end, number, continued = heapq.heappop(waiting)
        while ends and ends[-1] <= start:
            ends.pop()
        if ends and ends[-1] < -minus_end:
            heapq.heappush(waiting, (ends[-1], minus_end, number, True))
            minus_end = -ends[-1]
        ends.append(-minus_end)
        yield start, -minus_end, spans[number], continued
