"""This module reads the flags of `arb compare`."""

import re
from pathlib import Path

import click

from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.commands.report import (
    collective_flag,
    in_place_flag,
    parse_collective_flag,
    ranks_flag,
    where_flag,
)
from allreduce_bench.errors import InputError
from allreduce_bench.render.terminal import tell


@click.command("compare")
@click.argument("old", type=Path)
@click.argument("new", type=Path)
@click.option(
    "--threshold",
    metavar="PERCENT",
    default="10%",
    show_default=True,
    help="A slowdown is a regression if it is larger than this and than the noise.",
)
@click.option(
    "--metric",
    type=click.Choice(["time", "speedup"], case_sensitive=False),
    default="time",
    show_default=True,
    help="speedup compares each time's ratio to vendor's, which suits shared CI machines.",
)
@where_flag
@click.option("--markdown", metavar="FILE", help="Also write the tables as Markdown.")
@ranks_flag
@in_place_flag
@collective_flag
def command(
    old: Path,
    new: Path,
    threshold: str,
    metric: str,
    where: tuple[str, ...],
    markdown: str | None,
    ranks: int | None,
    in_place: bool,
    collective: tuple[str, ...],
) -> int:
    """Say what changed beyond noise between two run folders, CSV files or logs.

    Exits 1 on a regression. A case that was ok, and is now missing or not ok, counts as one.
    """
    # These load pandas, which --help does not need.
    from allreduce_bench.render.compare import show_comparison
    from allreduce_bench.studies.compare.changes import compare

    kinds, condition = parse_collective_flag(collective)
    limit, hints = _parse_threshold(threshold), Hints(ranks, in_place, "", kinds)
    comparison = compare((old, new), metric, limit, where + condition, hints, tell, markdown)
    show_comparison(comparison, markdown)
    return int(comparison.regressed)


def _parse_threshold(text: str) -> float:
    """Turn "10%" or "10" into 0.1. Refuse "0.1", which could mean either 10% or 0.1%."""
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*(%?)\s*", text)
    if not match or (not match[2] and 0 < float(match[1]) < 1):
        raise InputError(f"--threshold: '{text}' is not clearly a percentage; write it as 10%")
    return float(match[1]) / 100
