"""`arb check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.render.check import steps as text
from allreduce_bench.render.check.table import print_curve, print_proofs
from allreduce_bench.commands.flags import flags, trials_flag
from allreduce_bench.errors import InputError
from allreduce_bench.render.progress import counted
from allreduce_bench.studies.check import proofs
from allreduce_bench.studies.check.choice import Choice, choice_flags
from allreduce_bench.studies.check.view import views
from allreduce_bench.studies.offline import Study, if_any_fits
from allreduce_bench.studies.options import load_options

MAX_PRINTED, MAX_DRAWN = 32, 6  # cases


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
@click.option(
    "--steps", is_flag=True, help="Print each step's transfers, and what ranks then hold."
)
@click.option("--plot", metavar="FILE", type=Path, help="Draw the steps: .png, .svg or .pdf.")
@choice_flags
def command(trials: int | None, steps: bool, plot: Path | None, **given: Any) -> int:
    """Prove schedules correct, and show their steps, traffic and distance from the bound.

    With --fault, prove the schedule planned on what is left. With random faults and --trials,
    give the survival curve; --csv then writes the curve. Exit 1 if a schedule is wrong.

    --steps and --plot show a schedule, right or wrong, at a small size unless --sizes names one.
    """
    choice = Choice.taken_from(given)
    steps |= bool(choice) and not plot
    study = Study.of(load_options(given), trials, audit=True)
    _refuse_views(study, steps, plot)
    require_safe_outputs({"--csv": study.options.csv, "--plot": plot}, study.options.input_files)
    found = list(counted(proofs.checked(study, steps or bool(plot)), "Proving", study.cases))
    code = study.exit_code([each.row for each in if_any_fits(found, lambda each: each.row)])
    shown = [v for each in found if steps for v in views(each, choice, text.ROOMY, text.USUAL)]
    drawn = plot and _draw(found, choice, plot)
    if study.options.csv != "-":
        (print_curve if study.is_curve else print_proofs)(found)
    for view in shown:
        text.print_steps(view)
    if study.options.csv:
        proofs.write_csv(study, found, study.options.csv)
    if plot:
        click.echo(f"Wrote {plot}" if drawn else "There is no schedule to draw.", err=True)
    return code


def _refuse_views(study: Study, steps: bool, plot: Path | None) -> None:
    for flag, asked, most in (("--steps", steps, MAX_PRINTED), ("--plot", plot, MAX_DRAWN)):
        if asked and study.is_curve:
            raise InputError(
                f"{flag} shows single schedules, not a survival curve; leave out --trials, and "
                "give the fault one count"
            )
        if asked and study.cases > most:
            raise InputError(
                f"{flag} shows up to {most} cases, and here are {study.cases}; "
                "name one --algo, or fewer sizes and settings"
            )
    if steps and study.options.csv == "-":
        raise InputError("--steps and --csv - both write to stdout; give --csv a file")
    if plot:
        from allreduce_bench.render.figure import SUFFIXES

        if plot.suffix.lower() not in SUFFIXES:
            raise InputError(f"--plot {plot}: end the name with one of {', '.join(SUFFIXES)}")


def _draw(found: Sequence[proofs.Checked], choice: Choice, path: Path) -> bool:
    from allreduce_bench.render.check.drawing import ROOMY, USUAL, draw

    if drawn := [view for each in found for view in views(each, choice, ROOMY, USUAL)]:
        draw(drawn, path)
    return bool(drawn)
