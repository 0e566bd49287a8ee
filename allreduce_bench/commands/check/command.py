"""`arb check`."""

from typing import Any

import click

from allreduce_bench.commands.check import proofs
from allreduce_bench.commands.check.table import print_curve, print_proofs
from allreduce_bench.commands.flags import flags, trials_flag
from allreduce_bench.commands.options import load_options
from allreduce_bench.commands.study import Study, if_any_fits
from allreduce_bench.render.progress import counted


@click.command("check")
@flags("algo", "topo", "ranks", "collective", "dtype", "op")
@flags("emulate", "fault", "plugin", "seed", "csv")
@click.option(
    "--sizes",
    multiple=True,
    metavar="BYTES",
    help="Bytes in the vector: 8,1K,4M or 8..64M[:FACTOR]. [default: 4M and awkward counts]",
)
@trials_flag
def command(trials: int | None, **given: Any) -> int:
    """Prove schedules correct, and show their steps, traffic and distance from the bound.

    With --fault, prove the schedule planned on what is left. With random faults and --trials,
    give the survival curve; --csv then writes the curve. Exit 1 if a schedule is wrong.
    """
    study = Study.of(load_options(given), trials, audit=True)
    found = list(counted(proofs.checked(study), "Proving", study.cases))
    code = study.exit_code([each.row for each in if_any_fits(found, lambda each: each.row)])
    if study.options.csv != "-":
        (print_curve if study.is_curve else print_proofs)(found)
    if study.options.csv:
        proofs.write_csv(study, found, study.options.csv)
    return code
