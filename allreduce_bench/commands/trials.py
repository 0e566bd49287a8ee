"""`--trials`, kept out of flags.py so that only `check` and `sim` import what it needs."""

import click

from allreduce_bench.commands.reliability import DEFAULT_TRIALS, MAX_TRIALS

trials_flag = click.option(
    "--trials",
    type=click.IntRange(1, MAX_TRIALS),
    metavar="N",
    help=f"Draws of the random faults. [default: {DEFAULT_TRIALS} for count=A..B, else 1]",
)
