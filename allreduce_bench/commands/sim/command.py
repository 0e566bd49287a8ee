"""`arb sim`."""

from typing import Any

import click
from rich.console import Console
from rich.progress import track

from allreduce_bench.commands.flags import flags
from allreduce_bench.commands.options import load_options
from allreduce_bench.commands.sim.study import Study
from allreduce_bench.commands.trials import trials_flag
from allreduce_bench.render.table import print_rows


@click.command("sim")
@flags()
@trials_flag
def command(trials: int | None, **given: Any) -> int:
    """Predict the cases of `arb run` from a model, at up to 65,536 ranks.

    Speedup is against the first algorithm named. With --emulate RATE, predict that emulated run.
    Flags that steer only a real launch, such as --backend and --iters, change nothing.
    """
    study = Study.of(load_options(given), trials)
    stderr = Console(stderr=True)
    quiet = not stderr.is_terminal or study.options.csv == "-"
    rows = track(
        study.rows(), "Simulating", study.cases, console=stderr, transient=True, disable=quiet
    )
    folder = study.record(rows)
    if study.options.csv != "-":
        print_rows(folder.rows, study.notes)
    click.echo(f"Results are in {folder.path}", err=True)
    return int(study.failed(folder.rows))
