"""This module reads the flags of `arb examples`."""

from pathlib import Path

import click

from allreduce_bench.shipped import copy_into


@click.command("examples")
@click.argument("folder", type=Path, default=".", metavar="[DIR]")
def command(folder: Path) -> int:
    """Copy the manual's configs/ and examples/ into DIR, to read, edit and run."""
    copies = copy_into(folder)
    click.echo(f"Wrote {' and '.join(map(str, copies))}", err=True)
    return 0
