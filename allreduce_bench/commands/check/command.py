"""`arb check`."""

from typing import Any

import click
from rich.console import Console
from rich.progress import track

from allreduce_bench.commands.check import proofs as check
from allreduce_bench.commands.check.table import print_curve, print_proofs
from allreduce_bench.commands.flags import flags
from allreduce_bench.commands.options import load_options
from allreduce_bench.commands.sim.study import Study
from allreduce_bench.commands.trials import trials_flag


@click.command("check")
@flags("algo", "topo", "ranks", "dtype", "emulate", "fault", "plugin", "seed", "csv")
@click.option(
    "--sizes",
    multiple=True,
    metavar="BYTES",
    help="Bytes per rank: 8,1K,4M or 8..64M[:FACTOR]. [default: 4M and awkward counts]",
)
@trials_flag
def command(trials: int | None, **given: Any) -> int:
    """Prove schedules correct, and show their steps, traffic and distance from the bound.

    With --fault, prove the schedule planned on what is left. With random faults and --trials,
    give the survival curve; --csv then writes the curve. Exit 1 if a schedule is wrong.
    """
    study = Study.of(load_options(given), trials)
    stderr = Console(stderr=True)
    total = check.cases(study)
    progress = track(
        check.verdicts(study),
        "Proving",
        total,
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
    )
    found = list(progress)
    code = check.exit_code(study, found)
    if study.options.csv != "-":
        (print_curve if study.is_curve else print_proofs)(found)
    if study.options.csv:
        check.write_csv(study, found, study.options.csv)
    return code
