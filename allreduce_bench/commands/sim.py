"""`arb sim`."""

from typing import Any

import click

from allreduce_bench.bench.results.folder import stored_details
from allreduce_bench.commands.flags import flags, trials_flag
from allreduce_bench.render.progress import counted
from allreduce_bench.render.table import print_rows
from allreduce_bench.results_format import RESULTS
from allreduce_bench.studies.offline import Study
from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.sim.rows import record, simulated
from allreduce_bench.studies.tracing import Tracer


@click.command("sim")
@flags()
@trials_flag
def command(trials: int | None, **given: Any) -> int:
    """Predict the cases of `arb run` from a model, at up to 65,536 ranks.

    Speedup is against the first algorithm named. With --emulate RATE, predict that emulated run.
    Flags that steer only a real launch, such as --iters, change nothing; --backend matters only
    to an emulated latency.
    A plugin's plan is proved first; exit 1 if it is wrong.
    """
    study = Study.of(load_options(given), trials)
    tracer = Tracer(study.options)
    try:
        folder = record(study, counted(simulated(study, tracer), "Simulating", study.cases))
    finally:
        tracer.save()
    if study.options.csv != "-":
        streams = any(point.mode == "stream" for point in study.options.points)
        note = "The model times one call by itself, so --mode stream is simulated as isolated."
        print_rows(folder.rows, [note] * streams, stored_details([folder.path / RESULTS]))
    tracer.report()
    click.echo(f"Results are in {folder.path}", err=True)
    return study.exit_code(folder.rows)
