"""`arb run`"""

from contextlib import ExitStack
from typing import Any

import click

from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.results.folder import stored_details
from allreduce_bench.commands.flags import LaunchedCommand, flags
from allreduce_bench.render.details import interval_line
from allreduce_bench.render.progress import progress_bar
from allreduce_bench.render.table import print_rows
from allreduce_bench.results_format import RESULTS
from allreduce_bench.studies.launched import start
from allreduce_bench.studies.options import Options, load_options
from allreduce_bench.studies.run.job import Run
from allreduce_bench.units import format_count


@click.command("run", cls=LaunchedCommand)
@flags()
@click.option("--resume", metavar="DIR", help="Run the cases that this run folder still lacks.")
def command(**given: Any) -> int:
    """Measure real collectives, beside the library's own (vendor) in the same processes.

    \b
    arb run --algo hring --topo hypercube
    arb run --algo all --backend mpi --ranks 4 --sizes 8..1M:8
    torchrun --nproc-per-node 8 -m allreduce_bench run --algo ring
    """
    return start(lambda: load_options(given), _run, given["resume"])


def _run(options: Options, allocation: Allocation) -> int:
    with ExitStack() as stack:
        run = Run(options, allocation, stack)
        seconds = run.seconds
        click.echo(
            format_count(run.cases, "case") + f", about {seconds:.0f} s" * bool(seconds), err=True
        )
        tableless = run.notes if options.csv == "-" else []
        for note in [*run.warnings, *tableless]:
            click.echo(note, err=True)
        try:
            with progress_bar(run.cases * options.runs) as progress:
                return run.measure(progress, lambda *each: progress.say(interval_line(*each)))
        finally:
            run.record.tracer.save()
            if rows := run.record.rows:
                if options.csv != "-":
                    print_rows(rows, run.notes, stored_details([run.record.folder.path / RESULTS]))
                run.record.tracer.report()
                click.echo(f"Results: {run.record.folder.path}", err=True)
