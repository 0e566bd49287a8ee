"""This module reads the flags of `arb doctor`."""

import click

from allreduce_bench.render.doctor import print_verdicts
from allreduce_bench.studies.doctor.checks import CHECKS, examine
from allreduce_bench.studies.options import load_options


@click.command("doctor", epilog=f"Checks: {', '.join(CHECKS)}.")
@click.argument("checks", nargs=-1, metavar="[CHECK]...")
@click.option(
    "--timeout", metavar="TIME", default="60s", help="How long each check may take. [default: 60s]"
)
def command(checks: tuple[str, ...], timeout: str) -> int:
    """Try each backend, transport and launcher for real, and give the fix for each that fails.

    Exits 1 only if something that is present is broken.
    """
    with examine(checks, load_options({"timeout": timeout}).timeout) as verdicts:
        return int(print_verdicts(verdicts)["failed"] > 0)
