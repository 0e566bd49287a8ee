"""What `arb report` prints, draws and exports."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from allreduce_bench.bench.results.cases import following
from allreduce_bench.bench.results.columns import numbered
from allreduce_bench.bench.results.details import Interval
from allreduce_bench.bench.results.folder import INFO, read_info, stored_details
from allreduce_bench.bench.results.frame import to_rows
from allreduce_bench.bench.results.row import LIKE, Row
from allreduce_bench.errors import InputError
from allreduce_bench.render import exports, markup
from allreduce_bench.render.acceptance import print_acceptance
from allreduce_bench.render.details import Details, detail_sheets
from allreduce_bench.render.findings import findings
from allreduce_bench.render.grouping import SHARED, TUNED, Grouping, tuning_names
from allreduce_bench.render.hardware import hardware_sheets
from allreduce_bench.render.ordering import in_order
from allreduce_bench.render.pivot import pivots
from allreduce_bench.render.sheet import Sheet, print_sheets
from allreduce_bench.render.summary import summary
from allreduce_bench.render.table import sheets
from allreduce_bench.render.terminal import tell
from allreduce_bench.results_format import RESULTS
from allreduce_bench.studies.report import Report
from allreduce_bench.writing import output

MAX_LINES = 1000  # with more lines or tables than these limits, a summary is shown instead
MAX_TABLES = 100
MAX_ROWS_SHOWN = 100_000  # in tables, where a line may stand for many trials, or in a plot
MAX_ROWS_ON_A_PAGE = 20_000
# These kinds of plot show a metric against the size.
_KIND_OF_METRIC: Mapping[str | None, str] = {
    "time_us": "time",
    "busbw_gbs": "busbw",
    "speedup": "speedup",
    "over_bound": "bound",
}


@dataclass(frozen=True)
class Outputs:
    """The tables, files and plot that the user asked for."""

    exports: Mapping[str, str]  # a file or '-', by format
    metric: str | None  # the figure that wide exports, pivot tables and plots hold
    plot: Path | None
    kind: str | None  # the kind of plot, or None to choose one that suits the rows
    pivot: bool
    title: str | None
    inches: tuple[float, ...]  # the size of a plot's panel: (), (width,) or (width, height)

    @property
    def files(self) -> dict[str, str | Path | None]:
        """Return the files that will be written, by the flags that name them."""
        return {"--plot": self.plot} | {f"--{form}": file for form, file in self.exports.items()}

    @property
    def tabulates(self) -> bool:
        """Return whether `--pivot` or `--wide` was given. Both make a table of `metric`."""
        return self.pivot or "wide" in self.exports


def show_report(report: Report, outputs: Outputs) -> None:
    """Draw the plot, write the exports, and print the tables of `arb report`.

    The tables are not printed if an export is written to stdout.
    """
    launches, frame, sources = report.launches, report.cases, report.sources
    group_by, versus = report.query.group_by, report.query.versus
    metric, inches = outputs.metric or "time_us", outputs.inches
    tunings = tuning_names(map(tuple, frame[list(TUNED)].drop_duplicates().to_numpy()))
    mixed = frame["collective"].nunique() > 1
    grouping = Grouping(versus, following(frame, versus), detail=True, tunings=tunings, mixed=mixed)

    details = stored_details(source.path for source in sources)
    detailed = _with_details(launches, details)
    has_soak = any(isinstance(each, Interval) for row in detailed for each in details(row))
    kind = outputs.kind or ("soak" if has_soak and len(detailed) == len(launches) else None)
    shown = launches if kind in ("spread", "soak") else frame
    for limit, flag, asked in (
        (MAX_ROWS_SHOWN, "--plot", outputs.plot),
        (MAX_ROWS_ON_A_PAGE, "--html", "html" in outputs.exports),
        (MAX_ROWS_ON_A_PAGE, "--pivot", outputs.pivot),
    ):
        if asked and len(shown) > limit:
            raise InputError(f"{flag} is limited to {limit:,} rows; narrow with --where")
    if outputs.metric and not (outputs.tabulates or outputs.plot or "html" in outputs.exports):
        tell("--metric changes nothing here; add --wide, --pivot or --plot")
    if outputs.plot:
        from allreduce_bench.render import figure  # matplotlib takes a while to import

        panels = _panels(kind, to_rows(shown), grouping, report, outputs, needed=True)
        height = figure.draw(panels, outputs.plot, figure.Look(outputs.title, *inches))
        if len(inches) == 1 and height > figure.TALLEST + 0.1:
            tell(f"--plot: at {height:.1f} inches it is taller than a page; narrow with --where")
    more = [] if group_by else [*detail_sheets(detailed, details, grouping)][:MAX_TABLES]
    if outputs.pivot:
        tables = list(pivots(to_rows(frame), grouping, metric))
    else:
        tables = _tables(frame, grouping, group_by)
    limits = [*hardware_sheets(report.largest[:MAX_LINES], report.hardware, grouping)]
    tables = [*_in_order(tables), *more, *limits]

    def html() -> Iterable[str]:
        from allreduce_bench.render.page import page

        rows = to_rows(frame)
        drawn = rows if shown is frame else to_rows(shown)
        panels = _panels(kind, drawn, grouping, report, outputs)
        if not kind and not outputs.metric and len({row.bytes for row in rows}) > 1:
            others = (_panels(k, rows, grouping, report, outputs) for k in ("speedup", "busbw"))
            # The page shows only the first few panels. If the rows have several collectives, those
            # panels should show each collective. Otherwise they should show each kind of plot.
            if mixed:
                panels = [*panels, *chain(*others)]
            else:
                panels = [p for same in zip_longest(panels, *others) for p in same if p]
        whole = tables
        if not outputs.pivot and not group_by:
            whole = [*_in_order(sheets(rows, grouping)), *more]
        folders = (source.path.parent for source in sources if source.path.name == RESULTS)
        runs = [read_info(folder) for folder in folders if (folder / INFO).is_file()]
        title, command = outputs.title or "Results of arb", ["arb", *sys.argv[1:]]
        return page(title, [*limits, *findings(rows, grouping)], panels, whole, runs, command)

    for form, target in outputs.exports.items():
        pieces: Iterable[str] = {
            "csv": lambda: exports.tidy_csv(frame),
            "wide": lambda: exports.wide_csv(frame, grouping, metric),
            "json": lambda: exports.as_json(frame, grouping),
            "markdown": lambda: markup.markdown(tables),
            "latex": lambda: markup.latex(tables),
            "html": lambda: list(html()),
        }[form]()
        with output(target) as stream:
            stream.writelines(pieces)
    if "-" not in outputs.exports.values():
        print_sheets(tables)
    if report.acceptance:
        print_acceptance(report.acceptance)


def _in_order(tables: Iterable[Sheet]) -> list[Sheet]:
    return in_order(list(tables), lambda table: table.title)


def _with_details(launches: pd.DataFrame, details: Details) -> list[Row]:
    """Return the rows that have lines in soak.csv, stalls.csv or replay.csv.

    Return an empty list if there are more than `MAX_LINES` rows in all.
    """
    rows = to_rows(launches) if len(launches) <= MAX_LINES else []
    return [row for row in rows if details(row)]


def _tables(frame: pd.DataFrame, grouping: Grouping, by: tuple[str, ...]) -> list[Sheet]:
    """Return the tables that list every case, or else one summary table.

    The summary is used if `by` names columns to group by, or if there are too many cases to list.
    """
    if by:
        return [summary(frame, by, grouping.free)]
    if len(frame) <= MAX_ROWS_SHOWN:
        struck = frame["fault"] != ""
        lines = (~struck).sum() + numbered(frame[struck], LIKE).max(initial=-1) + 1
        if (
            lines <= MAX_LINES
            and numbered(frame, set(SHARED) - set(grouping.free)).max() < MAX_TABLES
        ):
            return list(sheets(to_rows(frame), grouping))
    tell(f"{len(frame):,} cases are too many to list; narrow with --where, or use --group-by")
    return [summary(frame, ("algo", *grouping.versus), grouping.free)]


def _panels(
    kind: str | None,
    rows: Sequence[Row],
    grouping: Grouping,
    report: Report,
    outputs: Outputs,
    needed: bool = False,
) -> list[Any]:
    """Return the panels of the plot `kind`, or of the kind that suits the rows if it is None.

    If `needed` is true and the rows give no panel, raise InputError.
    """
    from allreduce_bench.render import fault_plot, plots

    # A metric that is given for a table does not choose the kind of plot.
    sources, metric = report.sources, None if outputs.tabulates else outputs.metric
    if not kind:
        kind = plots.fitting_kind(rows, grouping)
        if kind == "time":
            kind = _KIND_OF_METRIC.get(metric, kind)
    shows_metric = _KIND_OF_METRIC.get(metric) == ("time" if kind == "scaling" else kind)
    if metric and kind != "reliability" and not shows_metric:
        tell(f"--metric changes nothing here, since a {kind} plot cannot show {metric}")
    panels, needs = {
        "time": (plots.time(rows, grouping), "a correct result at a size above 0"),
        "busbw": (plots.busbw(rows, grouping), "a correct result with a size and a rank count"),
        "speedup": (
            plots.speedup(rows, grouping),
            "a baseline beside another algorithm (--baseline)",
        ),
        "bound": (plots.over_bound(rows, grouping), "a correct result with a bound (--topo)"),
        "scaling": (plots.scaling(rows, grouping), "a correct result with a rank count"),
        "reliability": (
            fault_plot.reliability(rows, grouping, outputs.metric, bool(report.query.baseline)),
            f"{outputs.metric or 'results'} under random faults, or faults of several amounts",
        ),
        "spread": (plots.spread(rows, grouping, sources), "a run folder with its samples.csv"),
        "soak": (plots.soak(rows, grouping, sources), "the folder of a run with --duration"),
    }[kind]
    if not (drawn := list(panels)) and needed:
        raise InputError(f"--plot: a {kind} plot needs {needs}, and these rows have none")
    return in_order(drawn, lambda panel: panel.title)
