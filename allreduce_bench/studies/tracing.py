"""`--trace` and `--explain`, for `arb run` and `arb sim` alike."""

import contextlib
import sys
from dataclasses import replace

import click

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.writing import output
from allreduce_bench.errors import InputError
from allreduce_bench.model.timeline import Timeline
from allreduce_bench.render.causes import Traced, cause_sheets, clock_error, clock_note
from allreduce_bench.render.perfetto import write_trace
from allreduce_bench.render.sheet import print_sheets, shown
from allreduce_bench.studies.options import Options
from allreduce_bench.units import format_count, format_size

MAX_CALLS = 200
MAX_SPANS = 400_000  # in a file, and in a real call that is only explained
_NAMED = 3  # cases in a note


class Tracer:
    """Gathers timelines, and writes them only at the end."""

    def __init__(self, options: Options) -> None:
        self.file, self._to_stderr = options.trace, options.csv == "-"
        self._asked = bool(options.trace or options.explain)
        self._calls: list[Traced] = []
        self._missed, self.room = 0, MAX_SPANS
        if str(self.file) == "-":
            raise InputError("--trace: name a file, as trace.json")

    def admits(self) -> bool:
        """Whether to trace a call. Ask once for each."""
        full = len(self._calls) >= MAX_CALLS
        self._missed += full
        return self._asked and not full

    def add(self, row: Row, timeline: Timeline) -> None:
        if timeline.size > self.room:
            timeline = replace(timeline, spans={}, note=f"left out, as past {MAX_SPANS:,} spans")
        elif timeline.spans and not timeline.whole:
            note = f"one span for each rank, as the rest would pass {MAX_SPANS:,} spans"
            timeline = replace(timeline, note=note)
        if not self.file:
            timeline = replace(timeline, spans={})
        self.room -= timeline.size
        self._calls.append((row, timeline))

    def save(self) -> None:
        if self.file and self._calls:
            with output(self.file) as file:
                write_trace(file, self._drawn, self._notes())

    def report(self) -> None:
        """After the rows' own table."""
        if not self._asked:
            return
        with contextlib.redirect_stdout(sys.stderr if self._to_stderr else sys.stdout):
            if sheets := list(cause_sheets(self._calls)):
                print()
                print_sheets(sheets)
        notes = self._notes()
        if self.file and self._calls:
            calls = format_count(len(self._drawn), "call")
            notes.append(f"Trace: {self.file} ({calls}; open it in ui.perfetto.dev)")
        elif self.file or not sheets:
            notes.append("No call was traced." if self.file else "No call has a path to explain.")
        for note in notes:
            click.echo(shown(note), err=True)

    @property
    def _drawn(self) -> list[Traced]:
        return [(row, timeline) for row, timeline in self._calls if timeline.spans]

    def _notes(self) -> list[str]:
        notes = []
        for same in grouped((c for c in self._calls if c[1].note), lambda call: call[1].note):
            named = [f"{row.algo} at {format_size(row.bytes or 0)}" for row, _ in same[:_NAMED]]
            more = f" and {len(same) - _NAMED} more" if len(same) > _NAMED else ""
            notes.append(f"{', '.join(named)}{more}: {same[0][1].note}.")
        if self._missed:
            notes.append(f"Only the first {MAX_CALLS} calls were traced; {self._missed} were not.")
        if (error := clock_error(self._calls)) is not None:
            notes.append(f"Clock error: {clock_note(error)}.")
        return notes
