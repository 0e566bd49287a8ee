"""`arb compare`."""

from pathlib import Path

import click

from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.bench.results.sources import find_sources
from allreduce_bench.bench.results.writing import output
from allreduce_bench.commands.report import (
    chosen,
    collective_flag,
    in_place_flag,
    ranks_flag,
    tell,
    where_flag,
)
from allreduce_bench.render.markup import markdown as as_markdown
from allreduce_bench.render.sheet import print_sheets


@click.command("compare")
@click.argument("old", type=Path)
@click.argument("new", type=Path)
@click.option(
    "--threshold",
    metavar="PERCENT",
    default="10%",
    show_default=True,
    help="A slowdown past this, and beyond noise, is a regression.",
)
@click.option(
    "--metric",
    type=click.Choice(["time", "speedup"], case_sensitive=False),
    default="time",
    show_default=True,
    help="speedup compares ratios to vendor, for shared runners.",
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

    Exits 1 on a regression, which a case that was ok and is now missing or not ok also is.
    """
    from allreduce_bench.studies.compare import changes as compare  # --help needs no pandas

    sources = find_sources([old]) + find_sources([new])
    require_safe_outputs({"--markdown": markdown}, (source.path for source in sources))
    kinds, condition = chosen(collective)
    limit, hints = compare.parse_threshold(threshold), Hints(ranks, in_place, "", kinds)
    comparison = compare.compare((old, new), metric, limit, where + condition, hints, tell)
    for warning in comparison.warnings:
        tell(f"warning: {warning}")
    sheets = list(compare.comparison_sheets(comparison))
    if markdown:
        with output(markdown) as stream:
            stream.writelines(as_markdown(sheets))
    if markdown != "-":
        print_sheets(sheets)
    return int(comparison.regressed)
