"""`arb report`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.collectives import COLLECTIVES, Kind

KINDS = ("time", "busbw", "speedup", "scaling", "reliability", "spread", "soak")
EXPORTS = ("csv", "wide", "json", "markdown", "latex", "html")

tell = functools.partial(click.echo, err=True)
where_flag = click.option(
    "--where",
    metavar="CONDITION",
    multiple=True,
    help="Keep rows such as algo=ring,hring or 'bytes>=1M'; any column.",
)
ranks_flag = click.option(
    "--ranks",
    type=click.IntRange(1, 1 << 30),
    metavar="N",
    help="The rank count of logs that print none.",
)
in_place_flag = click.option(
    "--in-place", is_flag=True, help="Take nccl-tests' in-place times, not the out-of-place ones."
)
collective_flag = click.option(
    "--collective",
    metavar="NAME",
    multiple=True,
    help="allreduce, reduce_scatter, allgather or all. [default: a log's allreduce, if any]",
)


def chosen(collectives: Sequence[str]) -> tuple[tuple[Kind, ...], tuple[str, ...]]:
    """What `--collective` names, and the condition that keeps arb's own rows to that."""
    from allreduce_bench.studies.options import parse_collectives

    names = dict.fromkeys(name for text in collectives for name in parse_collectives(text))
    return tuple(map(COLLECTIVES.__getitem__, names)), (f"collective={','.join(names)}",) * bool(
        names
    )


@click.command("report")
@click.argument("paths", nargs=-1, required=True, type=Path, metavar="PATH...")
@where_flag
@click.option("--group-by", metavar="COLUMNS", multiple=True, help="Sum up by these columns.")
@click.option(
    "--versus",
    metavar="COLUMNS",
    multiple=True,
    help="Rank rows that differ in these, such as library, in one table.",
)
@click.option("--baseline", metavar="ALGO", help="Give speedups against this algorithm.")
@click.option("--no-pool", is_flag=True, help="Keep repeated launches apart.")
@click.option("--csv", metavar="FILE", help="Write the rows; '-' puts an export alone on stdout.")
@click.option("--wide", metavar="FILE", help="Write CSV with a column for each algorithm.")
@click.option(
    "--metric",
    metavar="COLUMN",
    default="time_us",
    help="What --wide and --pivot hold.",
    show_default=True,
)
@click.option("--json", metavar="FILE", help="Write the rows as JSON.")
@click.option("--markdown", metavar="FILE", help="Write the tables as Markdown.")
@click.option("--latex", metavar="FILE", help="Write the tables as LaTeX (booktabs).")
@click.option("--pivot", is_flag=True, help="Tables with sizes down and algorithms across.")
@click.option("--html", metavar="FILE", help="Write one page with findings, plots and tables.")
@click.option("--plot", metavar="FILE", type=Path, help="Draw a .png, .svg or .pdf file.")
@click.option(
    "--kind",
    type=click.Choice(KINDS, case_sensitive=False),
    help="What to plot. [default: what fits the rows]",
)
@click.option("--title", metavar="TEXT", help="The heading of the plot and of the page.")
@click.option(
    "--figsize",
    metavar="SIZE",
    help="Of a plot's panel: column, page, or inches as 3.3x2.4. [default: for a screen]",
)
@ranks_flag
@in_place_flag
@collective_flag
@click.option("--label", metavar="TEXT", help="A name for logs' rows. [default: each file's path]")
def command(ranks: int | None, in_place: bool, label: str | None, **flags: Any) -> int:
    """Aggregate run folders, CSV files, and nccl-tests, OSU and IMB logs."""
    from allreduce_bench.render.report import Request, report  # --help needs no pandas

    exports = {form: target for form in EXPORTS if (target := flags.pop(form))}
    kinds, condition = chosen(flags.pop("collective"))
    flags["where"] += condition
    report(Request(hints=Hints(ranks, in_place, label, kinds), exports=exports, **flags), tell)
    return 0
