"""Writes the file of `--trace`, and prints the tables of `--explain`."""

import contextlib
import sys

from allreduce_bench.bench.results.row import grouped
from allreduce_bench.render.causes import Traced, cause_sheets, clock_error, clock_note
from allreduce_bench.render.perfetto import write_trace
from allreduce_bench.render.sheet import print_sheets, shown
from allreduce_bench.render.terminal import tell
from allreduce_bench.studies.tracing import Tracer
from allreduce_bench.units import format_count, format_size
from allreduce_bench.writing import output

_CASES_IN_A_NOTE = 3


def save_trace(tracer: Tracer) -> None:
    """Write the timelines for Perfetto, if a file was asked for and any call was traced."""
    if tracer.file and tracer.calls:
        with output(tracer.file) as file:
            write_trace(file, _calls_with_spans(tracer), _notes(tracer))


def print_critical_paths(tracer: Tracer, to_stderr: bool) -> None:
    """Print the tables of what each traced call spent its time on, and notes on the trace.

    Do nothing unless `--trace` or `--explain` was given.
    """
    if not tracer.is_wanted:
        return
    sheets = list(cause_sheets(tracer.calls))
    if sheets:
        with contextlib.redirect_stdout(sys.stderr if to_stderr else sys.stdout):
            print()
            print_sheets(sheets)
    notes = _notes(tracer)
    if tracer.file and tracer.calls:
        calls = format_count(len(_calls_with_spans(tracer)), "call")
        notes.append(f"Trace: {tracer.file} ({calls}; open it in ui.perfetto.dev)")
    elif tracer.file:
        notes.append("No call was traced.")
    elif not sheets:
        notes.append("No call has a path to explain.")
    for note in notes:
        tell(shown(note))


def _calls_with_spans(tracer: Tracer) -> list[Traced]:
    return [(row, timeline) for row, timeline in tracer.calls if timeline.spans]


def _notes(tracer: Tracer) -> list[str]:
    notes = []
    with_a_note = [(row, timeline.note) for row, timeline in tracer.calls if timeline.note]
    for same in grouped(with_a_note, lambda call: call[1]):
        cases = [f"{row.algo} at {format_size(row.bytes or 0)}" for row, _ in same]
        named = ", ".join(cases[:_CASES_IN_A_NOTE])
        if len(cases) > _CASES_IN_A_NOTE:
            named += f" and {len(cases) - _CASES_IN_A_NOTE} more"
        notes.append(f"{named}: {same[0][1]}.")
    if tracer.missed:
        traced = len(tracer.calls)
        notes.append(f"Only the first {traced} calls were traced; {tracer.missed} were not.")
    if (error := clock_error(tracer.calls)) is not None:
        notes.append(f"Clock error: {clock_note(error)}.")
    return notes
