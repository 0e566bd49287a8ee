"""What `arb report` does: read, choose, pool, then print and export."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.results import select
from allreduce_bench.bench.results.cases import following, pooled, with_speedups
from allreduce_bench.bench.results.columns import numbered
from allreduce_bench.bench.results.csv_file import KINDS
from allreduce_bench.bench.results.details import Interval
from allreduce_bench.bench.results.folder import INFO, read_info, stored_details
from allreduce_bench.bench.results.frame import load, to_rows
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.bench.results.row import CONTEST, LIKE, Row
from allreduce_bench.bench.results.sources import Source, find_sources
from allreduce_bench.bench.results.writing import output
from allreduce_bench.errors import InputError
from allreduce_bench.render import cells, exports, markup
from allreduce_bench.render.details import Details, detail_sheets
from allreduce_bench.render.findings import findings
from allreduce_bench.render.grouping import SHARED, TUNED, Grouping, tuning_names
from allreduce_bench.render.pivot import pivots
from allreduce_bench.render.sheet import Sheet, print_sheets
from allreduce_bench.render.summary import summary
from allreduce_bench.render.table import sheets
from allreduce_bench.results_format import RESULTS
from allreduce_bench.tables import Tell, cell

MAX_LINES = 1000  # beyond these, the tables give way to a summary
MAX_TABLES = 100
MAX_ROWS_SHOWN = 100_000  # in tables, where a line may stand for many trials, or in a plot
MAX_ROWS_ON_A_PAGE = 20_000
WIDTHS = {"column": 3.1, "page": 6.4}  # inches, in a two-column article
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Request:
    paths: Sequence[Path]
    hints: Hints
    where: Sequence[str]
    group_by: Sequence[str]
    versus: Sequence[str]
    baseline: str | None
    no_pool: bool
    exports: Mapping[str, str]  # a file or '-', by format
    metric: str
    plot: Path | None
    kind: str | None
    pivot: bool
    title: str | None
    figsize: str | None


def report(request: Request, tell: Tell) -> None:
    conditions = [select.condition(text) for text in request.where]
    group_by, metric = select.columns(request.group_by), select.column(request.metric)
    versus = tuple(column for column in select.columns(request.versus) if column != "algo")
    sources = find_sources(request.paths)
    _check(request, versus, metric, sources)
    inches = _inches(request.figsize) if request.figsize else ()

    launches = load(sources, request.hints, tuning_variables, tell)
    if launches.empty:
        raise InputError(f"{request.paths[0]}: no rows to report; did the run finish a case?")
    launches = _where(launches, conditions)
    if request.baseline and not (launches["algo"] == request.baseline).any():
        known = cells.listed(launches["algo"].drop_duplicates(), 12)
        raise InputError(
            f"--baseline: no row has the algorithm {request.baseline}; choose from {known}"
        )
    # Grouping by something that differs between launches, such as `run`, must see each launch.
    apart = request.no_pool or not {*group_by, *versus} <= {*LIKE, "status"}
    frame = launches if apart else pooled(launches)
    if not apart or request.baseline:
        frame = with_speedups(frame, request.baseline)
    tunings = tuning_names(map(tuple, frame[list(TUNED)].drop_duplicates().to_numpy()))
    mixed = frame["collective"].nunique() > 1
    grouping = Grouping(versus, following(frame, versus), detail=True, tunings=tunings, mixed=mixed)

    details = stored_details(source.path for source in sources)
    detailed = _with_details(launches, details)
    soaked = any(isinstance(each, Interval) for row in detailed for each in details(row))
    kind = request.kind or ("soak" if soaked and len(detailed) == len(launches) else None)
    shown = launches if kind in ("spread", "soak") else frame
    del launches
    for limit, flag, asked in (
        (MAX_ROWS_SHOWN, "--plot", request.plot),
        (MAX_ROWS_ON_A_PAGE, "--html", "html" in request.exports),
        (MAX_ROWS_ON_A_PAGE, "--pivot", request.pivot),
    ):
        if asked and len(shown) > limit:
            raise InputError(f"{flag} is limited to {limit:,} rows; narrow with --where")
    if request.plot:
        from allreduce_bench.render import figure  # matplotlib takes a while to import

        panels = _panels(kind, to_rows(shown), grouping, sources, needed=True)
        height = figure.draw(panels, request.plot, figure.Look(request.title, *inches))
        if len(inches) == 1 and height > figure.TALLEST + 0.1:
            tell(f"--plot: at {height:.1f} inches it is taller than a page; narrow with --where")
    more = [] if group_by else [*detail_sheets(detailed, details, grouping)][:MAX_TABLES]
    if request.pivot:
        tables = [*pivots(to_rows(frame), grouping, metric), *more]
    else:
        tables = [*_tables(frame, grouping, group_by, tell), *more]

    def html() -> Iterable[str]:
        from allreduce_bench.render.page import page

        rows = to_rows(frame)
        panels = _panels(kind, rows if shown is frame else to_rows(shown), grouping, sources)
        if not kind and len({row.bytes for row in rows}) > 1:  # so that each kind gets its share
            others = (_panels(each, rows, grouping, sources) for each in ("speedup", "busbw"))
            panels = [p for same in zip_longest(panels, *others) for p in same if p]
        whole = tables if request.pivot or group_by else [*sheets(rows, grouping), *more]
        folders = (source.path.parent for source in sources if source.path.name == RESULTS)
        runs = [read_info(folder) for folder in folders if (folder / INFO).is_file()]
        title, command = request.title or "Results of arb", ["arb", *sys.argv[1:]]
        return page(title, findings(rows, grouping), panels, whole, runs, command)

    for form, target in request.exports.items():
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
    if "-" not in request.exports.values():
        print_sheets(tables)


def _with_details(launches: pd.DataFrame, details: Details) -> list[Row]:
    rows = to_rows(launches) if len(launches) <= MAX_LINES else []
    return [row for row in rows if details(row)]


def _check(request: Request, versus: Sequence[str], metric: str, sources: Sequence[Source]) -> None:
    allowed = [c for c in (*CONTEST, "plan", "variant", "run") if c not in ("bytes", "fault")]
    if wrong := [column for column in versus if column not in allowed]:
        raise InputError(f"--versus cannot take {wrong[0]}; choose from {', '.join(allowed)}")
    if KINDS[metric] is str:
        raise InputError(f"--metric: {metric} holds text; choose a number, as busbw_gbs")
    if (request.kind or request.title) and not (request.plot or "html" in request.exports):
        flag = "--kind says what to plot" if request.kind else "--title is for a plot or a page"
        raise InputError(f"{flag}; add --plot FILE or --html FILE")
    if request.figsize and not request.plot:
        raise InputError("--figsize is a plot's; add --plot FILE")
    if request.pivot and request.group_by:
        raise InputError("--pivot and --group-by each shape the tables; keep one")
    if request.plot and request.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot: {request.plot} must end in {', '.join(PLOT_SUFFIXES)}")
    outputs = {f"--{form}": target for form, target in request.exports.items()}
    require_safe_outputs({"--plot": request.plot, **outputs}, (source.path for source in sources))


def _where(frame: pd.DataFrame, conditions: Sequence[select.Condition]) -> pd.DataFrame:
    """The matching rows, or if there are none, an error that shows what the columns hold."""
    if len(kept := select.matching(frame, conditions)):
        return kept
    held = (
        f"{name} is {cells.listed(map(cell, frame[name].drop_duplicates()[:1000]), 8) or 'empty'}"
        for name in dict.fromkeys(one.column for one in conditions)
    )
    raise InputError(f"--where: no row matches; {'; '.join(held)}")


def _tables(
    frame: pd.DataFrame, grouping: Grouping, by: tuple[str, ...], tell: Tell
) -> list[Sheet]:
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


def _inches(text: str) -> tuple[float, ...]:
    if width := WIDTHS.get(text.lower()):
        return (width,)
    sides = re.fullmatch(r"(\d{1,2}\.?\d*)[xX×](\d{1,2}\.?\d*)", text)
    if not sides or not all(1.5 <= float(side) <= 20 for side in sides.groups()):
        raise InputError(
            f"--figsize: '{text}' is not column, page, or two sides of 1.5 to 20 inches, as 3.3x2.4"
        )
    return float(sides[1]), float(sides[2])


def _panels(
    kind: str | None,
    rows: Sequence[Row],
    grouping: Grouping,
    sources: Sequence[Source],
    needed: bool = False,
) -> list[Any]:
    from allreduce_bench.render import plots

    kind = kind or plots.fitting_kind(rows)
    panels, needs = {
        "time": (plots.time(rows, grouping), "a correct result at a size above 0"),
        "busbw": (plots.busbw(rows, grouping), "a correct result with a size and a rank count"),
        "speedup": (
            plots.speedup(rows, grouping),
            "a baseline beside another algorithm (--baseline)",
        ),
        "scaling": (plots.scaling(rows, grouping), "a correct result with a rank count"),
        "reliability": (plots.reliability(rows, grouping), "trials of random faults"),
        "spread": (plots.spread(rows, grouping, sources), "a run folder with its samples.csv"),
        "soak": (plots.soak(rows, grouping, sources), "the folder of a run with --duration"),
    }[kind]
    if not (drawn := list(panels)) and needed:
        raise InputError(f"--plot: a {kind} plot needs {needs}, and these rows have none")
    return drawn
