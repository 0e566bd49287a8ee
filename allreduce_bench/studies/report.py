"""The work of `arb report`: read rows, filter them, and merge repeated launches of a case."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.results import select
from allreduce_bench.bench.results.acceptance import SERIES, Acceptance, acceptance, at_largest_size
from allreduce_bench.bench.results.cases import pooled, with_speedups
from allreduce_bench.bench.results.columns import numbered
from allreduce_bench.bench.results.frame import load, to_rows
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.bench.results.row import LIKE, Row
from allreduce_bench.bench.results.sources import Source, find_sources
from allreduce_bench.bench.results.wording import listed
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT
from allreduce_bench.studies.hardware import Hardware, with_bounds
from allreduce_bench.tables import Tell, cell


@dataclass(frozen=True)
class Query:
    """Which rows are wanted, and which of them are compared with each other."""

    paths: Sequence[Path]  # as the user named them
    where: Sequence[select.Condition] = ()
    group_by: tuple[str, ...] = ()
    versus: tuple[str, ...] = ()  # rows that differ in these columns are ranked in one table
    baseline: str | None = None
    no_pool: bool = False
    topo: str | None = None  # the network that gives a bound to rows without one
    within: float | None = None  # the largest ratio of time to lower bound that passes


@dataclass(frozen=True)
class Report:
    query: Query
    sources: Sequence[Source]
    launches: pd.DataFrame  # the chosen rows, as they were stored
    cases: pd.DataFrame  # the same rows, pooled unless the query needs them apart
    hardware: Hardware  # the networks of `query.topo`
    largest: list[Row]  # with `topo` or `within`, the correct cases at their largest sizes
    acceptance: Acceptance | None  # the outcome of `query.within`


def read_launches(sources: Sequence[Source], hints: Hints, tell: Tell, named: Path) -> pd.DataFrame:
    """Return every row of the sources. If there is none, the error points at the path `named`."""
    launches = load(sources, hints, tuning_variables, tell)
    if launches.empty:
        raise InputError(f"{named}: no rows to report; did the run finish a case?")
    return launches


def report(
    query: Query, hints: Hints, outputs: Mapping[str, str | Path | None], tell: Tell
) -> Report:
    """Read the query's files, keep the rows that it selects, and merge repeated launches.

    `outputs` maps each output flag to the file that the caller will write. Before any row is read,
    an output is refused if it would overwrite an input.
    """
    sources = find_sources(query.paths)
    inputs = [source.path for source in sources]
    if query.topo:  # its parameters, if it has any, follow the last colon
        inputs += map(Path, filter(os.path.isfile, [query.topo, query.topo.rpartition(":")[0]]))
    require_safe_outputs(outputs, inputs)
    launches = _where(read_launches(sources, hints, tell, query.paths[0]), query.where)
    hardware = Hardware()
    if query.topo:
        folders = list(dict.fromkeys(source.path.parent for source in sources))
        launches, hardware = with_bounds(launches, query.topo, folders, tell)
    if query.baseline and not (launches["algo"] == query.baseline).any():
        known = listed(launches["algo"].drop_duplicates(), 12)
        raise InputError(
            f"--baseline: no row has the algorithm {query.baseline}; choose from {known}"
        )
    # Grouping by something that differs between launches, such as `run`, must see each launch.
    apart = query.no_pool or not {*query.group_by, *query.versus} <= {*LIKE, "status"}
    cases = launches if apart else pooled(launches)
    if not apart or query.baseline:
        cases = with_speedups(cases, query.baseline)
    decisive = _decisive(cases) if query.topo or query.within else []
    accepted = acceptance(decisive, query.within) if query.within else None
    return Report(query, sources, launches, cases, hardware, at_largest_size(decisive), accepted)


def _decisive(cases: pd.DataFrame) -> list[Row]:
    """Return the rows that `--within` judges: wrong and failed rows, and each largest size."""
    ran = cases[cases["status"] != "unsupported"]
    sizes = ran["bytes"].fillna(0)
    is_largest = sizes == sizes.groupby(numbered(ran, SERIES)).transform("max")
    return to_rows(ran[is_largest | ~ran["status"].isin(CORRECT)])


def _where(frame: pd.DataFrame, conditions: Sequence[select.Condition]) -> pd.DataFrame:
    """Return the matching rows. If there are none, the error shows what the columns hold."""
    if len(kept := select.matching(frame, conditions)):
        return kept
    held = (
        f"{name} is {listed(map(cell, frame[name].drop_duplicates()[:1000]), 8) or 'empty'}"
        for name in dict.fromkeys(one.column for one in conditions)
    )
    raise InputError(f"--where: no row matches; {'; '.join(held)}")
