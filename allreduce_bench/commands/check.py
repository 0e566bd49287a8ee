"""This module reads the flags of `arb check`."""

from pathlib import Path
from typing import Any

import click

from allreduce_bench.commands.flags import F, flags, trials_flag
from allreduce_bench.errors import InputError
from allreduce_bench.render.check.output import show_proofs, write_export
from allreduce_bench.render.plot_files import require_plot_suffix
from allreduce_bench.render.progress import counted
from allreduce_bench.studies.check.choice import Only, Selection
from allreduce_bench.studies.check.job import check
from allreduce_bench.studies.options import PARAMETERS, load_options

_ONLY = {
    "rank": "Show only these ranks or helpers: 5, 0,4 or 0..7.",
    "lane": "Show only these lanes.",
    "step": "Show only these steps, which count from 0.",
    "piece": "Show only these pieces.",
}


def _only_flags(function: F) -> F:
    """Give the command --only-rank, --only-lane, --only-step and --only-piece."""
    for noun, text in reversed(_ONLY.items()):
        function = click.option(f"--only-{noun}", multiple=True, metavar="N", help=text)(function)
    return function


@click.command("check")
@flags("algo", "topo", "ranks", "collective", *PARAMETERS, "dtype", "op")
@flags("emulate", "fault", "no-replan", "plugin", "seed", "csv")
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
@click.option("--export", metavar="FILE", type=Path, help="Write the schedule as MSCCL's XML.")
@_only_flags
def command(
    trials: int | None, steps: bool, plot: Path | None, export: Path | None, **given: Any
) -> int:
    """Prove schedules correct, and show their steps, traffic and distance from the bound.

    With --fault, prove the schedule for the ranks and links that are left. With random faults
    and --trials, give the survival curve; --csv then writes it. Exit 1 if a schedule is wrong.

    --steps and --plot show a schedule, even a wrong one. They use a small size, or that of --sizes.
    """
    choice = Selection(*(Only.parse(noun, given.pop(f"only_{noun}")) for noun in _ONLY))
    if choice and not plot:
        steps = True
    options = load_options(given)
    if steps and options.csv == "-":
        raise InputError("--steps and --csv - both write to stdout; give --csv a file")
    if plot:
        require_plot_suffix(plot)
    proofs = check(options, trials, steps, plot, counted, export)
    show_proofs(proofs, choice, steps, plot)
    if export:
        write_export(proofs, export)
    return proofs.exit_code
