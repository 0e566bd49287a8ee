"""This module reads the flags of `arb report`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from allreduce_bench.bench.results.acceptance import parse_ratio
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.row import CONTEST
from allreduce_bench.bench.results.survival import SHARES
from allreduce_bench.collectives import COLLECTIVES, Kind
from allreduce_bench.errors import InputError
from allreduce_bench.render.plot_files import require_plot_suffix
from allreduce_bench.render.terminal import tell

if TYPE_CHECKING:
    from allreduce_bench.render.report import Outputs
    from allreduce_bench.studies.report import Query

PLOT_KINDS = ("time", "busbw", "speedup", "bound", "scaling", "reliability", "spread", "soak")
EXPORTS = ("csv", "wide", "json", "markdown", "latex", "html")
WIDTHS = {"column": 3.1, "page": 6.4}  # inches, in a two-column article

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
    help=f"{', '.join(COLLECTIVES)} or all. [default: a log's allreduce, if any]",
)


def parse_collective_flag(collectives: Sequence[str]) -> tuple[tuple[Kind, ...], tuple[str, ...]]:
    """Return the named collectives, and the `--where` conditions that keep only their rows."""
    from allreduce_bench.studies.options import parse_collectives

    names = dict.fromkeys(name for text in collectives for name in parse_collectives(text))
    if not names:
        return (), ()
    return tuple(COLLECTIVES[name] for name in names), (f"collective={','.join(names)}",)


@click.command("report")
@click.argument("paths", nargs=-1, required=True, type=Path, metavar="PATH...")
@where_flag
@click.option(
    "--group-by",
    metavar="COLUMNS",
    multiple=True,
    help="Give one summary line for each value of these columns.",
)
@click.option(
    "--versus",
    metavar="COLUMNS",
    multiple=True,
    help="Rank rows in one table although they differ in these columns, such as library.",
)
@click.option("--baseline", metavar="ALGO", help="Give speedups against this algorithm.")
@click.option(
    "--topo",
    metavar="SPEC|FILE",
    help="The network, which gives a lower bound to rows without one, such as a log's.",
)
@click.option(
    "--within",
    metavar="RATIO",
    help="Exit 1 if a case takes over RATIO × its bound at the largest size.",
)
@click.option("--no-pool", is_flag=True, help="Keep repeated launches apart.")
@click.option("--csv", metavar="FILE", help="Write the rows; '-' puts an export alone on stdout.")
@click.option("--wide", metavar="FILE", help="Write CSV with a column for each algorithm.")
@click.option(
    "--metric",
    metavar="COLUMN",
    help="What --wide, --pivot and --plot show: a column, over_bound or slowdown. "
    "[default: time_us]",
)
@click.option("--json", metavar="FILE", help="Write the rows as JSON.")
@click.option("--markdown", metavar="FILE", help="Write the tables as Markdown.")
@click.option("--latex", metavar="FILE", help="Write the tables as LaTeX (booktabs).")
@click.option("--pivot", is_flag=True, help="Tables with sizes down and algorithms across.")
@click.option("--html", metavar="FILE", help="Write one page with findings, plots and tables.")
@click.option("--plot", metavar="FILE", type=Path, help="Draw a .png, .svg or .pdf file.")
@click.option(
    "--kind",
    type=click.Choice(PLOT_KINDS, case_sensitive=False),
    help="What to plot. [default: what fits the rows]",
)
@click.option("--title", metavar="TEXT", help="The heading of the plot and of the page.")
@click.option(
    "--figsize",
    metavar="SIZE",
    help="The size of a panel: column, page, or inches as 3.3x2.4. [default: for a screen]",
)
@ranks_flag
@in_place_flag
@collective_flag
@click.option("--label", metavar="TEXT", help="A name for logs' rows. [default: each file's path]")
def command(ranks: int | None, in_place: bool, label: str | None, **flags: Any) -> int:
    """Aggregate run folders, CSV files, and nccl-tests, OSU and IMB logs."""
    # These load pandas, which --help does not need.
    from allreduce_bench.bench.results import select
    from allreduce_bench.render.report import Outputs, show_report
    from allreduce_bench.studies.report import Query, report

    kinds, of_kinds = parse_collective_flag(flags["collective"])
    query = Query(
        paths=flags["paths"],
        where=[select.condition(text) for text in flags["where"] + of_kinds],
        group_by=select.columns(flags["group_by"]),
        versus=tuple(column for column in select.columns(flags["versus"]) if column != "algo"),
        baseline=flags["baseline"],
        no_pool=flags["no_pool"],
        topo=flags["topo"],
        within=_ratio(flags["within"]),
    )
    outputs = Outputs(
        exports={form: flags[form] for form in EXPORTS if flags[form]},
        metric=select.metric(flags["metric"]) if flags["metric"] else None,
        plot=flags["plot"],
        kind=flags["kind"],
        pivot=flags["pivot"],
        title=flags["title"],
        inches=_inches(flags["figsize"]) if flags["figsize"] else (),
    )
    _require_consistent_flags(query, outputs)
    found = report(query, Hints(ranks, in_place, label, kinds), outputs.files, tell)
    show_report(found, outputs)
    return int(found.acceptance is not None and not found.acceptance.passed)


def _ratio(text: str | None) -> float | None:
    try:
        return None if text is None else parse_ratio(text)
    except InputError as error:
        raise InputError(f"--within: {error}") from None


def _require_consistent_flags(query: "Query", outputs: "Outputs") -> None:
    allowed = [c for c in (*CONTEST, "plan", "variant", "run") if c not in ("bytes", "fault")]
    if wrong := [column for column in query.versus if column not in allowed]:
        raise InputError(f"--versus cannot take {wrong[0]}; choose from {', '.join(allowed)}")
    if outputs.metric in SHARES and outputs.tabulates:
        raise InputError(f"--metric {outputs.metric} is only for a plot; the usual table has it")
    if (outputs.kind or outputs.title) and not (outputs.plot or "html" in outputs.exports):
        flag = "--kind says what to plot" if outputs.kind else "--title is for a plot or a page"
        raise InputError(f"{flag}; add --plot FILE or --html FILE")
    if outputs.inches and not outputs.plot:
        raise InputError("--figsize is for a plot; add --plot FILE")
    if outputs.pivot and query.group_by:
        raise InputError("--pivot and --group-by each shape the tables; keep one")
    if outputs.plot:
        require_plot_suffix(outputs.plot)


def _inches(text: str) -> tuple[float, ...]:
    """Parse `--figsize` into inches: (width,) for `column` or `page`, or else (width, height)."""
    if width := WIDTHS.get(text.lower()):
        return (width,)
    sides = re.fullmatch(r"(\d{1,2}\.?\d*)[xX×](\d{1,2}\.?\d*)", text)
    if not sides or not all(1.5 <= float(side) <= 20 for side in sides.groups()):
        raise InputError(
            f"--figsize: '{text}' is not column, page, or two sides of 1.5 to 20 inches, as 3.3x2.4"
        )
    return float(sides[1]), float(sides[2])
