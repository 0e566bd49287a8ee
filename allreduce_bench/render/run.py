"""What `arb run` prints before, while and after it measures."""

from collections.abc import Iterator
from contextlib import contextmanager

from allreduce_bench.bench.results.folder import stored_details
from allreduce_bench.render.details import interval_line
from allreduce_bench.render.progress import progress_bar
from allreduce_bench.render.table import print_rows
from allreduce_bench.render.terminal import tell
from allreduce_bench.render.tracing import print_critical_paths, save_trace
from allreduce_bench.results_format import RESULTS
from allreduce_bench.studies.run.job import Observer, Run
from allreduce_bench.units import format_count


@contextmanager
def showing_run(run: Run) -> Iterator[Observer]:
    """Announce the run, and yield an observer that shows its progress.

    When the `with` block ends, even by an error or Ctrl-C, print the rows that were finished.
    """
    has_table = run.options.csv != "-"
    announce(run)
    if not has_table:  # otherwise the notes are printed with the table
        for note in run.notes:
            tell(note)
    try:
        with progress_bar(run.cases * run.options.runs) as bar:
            yield Observer(bar, lambda row, interval: bar.say(interval_line(row, interval)))
    finally:
        record = run.record
        save_trace(record.tracer)
        if record.rows:
            if has_table:
                print_rows(record.rows, run.notes, stored_details([record.folder.path / RESULTS]))
            print_critical_paths(record.tracer, to_stderr=not has_table)
            tell(f"Results: {record.folder.path}")


def announce(run: Run) -> None:
    """Print the number of cases, their duration if it is known, and the run's warnings."""
    cases, seconds = format_count(run.cases, "case"), run.seconds
    tell(f"{cases}, about {seconds:.0f} s" if seconds else cases)
    for warning in run.warnings:
        tell(warning)
