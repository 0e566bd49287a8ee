"""`arb check`: plan every case, on what the faults leave, and prove it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from allreduce_bench import __version__
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.commands.study import Study
from allreduce_bench.commands.sweeps import Sweep
from allreduce_bench.errors import Unsupported
from allreduce_bench.faults.spec import damaged
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.cases import Case
from allreduce_bench.results import survival
from allreduce_bench.results.csv_file import RowWriter, output
from allreduce_bench.results.row import CORRECT, Row
from allreduce_bench.schedule.traffic import link_seconds

_MOST_RANKS_FOR_AWKWARD_COUNTS = 256


@dataclass(frozen=True)
class Checked:
    """One case. A proved one is `ok` or `recovered`, a broken one `wrong`, and one that the faults
    leave without a plan `failed`."""

    row: Row
    exact: bool = True
    transfers: int | None = None
    busiest_link_bytes: int | None = None  # in one direction, of the link that takes longest
    over_bound: float | None = None  # that link's time, over the bound
    also_proved: tuple[int, ...] = ()  # element counts


def checked(study: Study) -> Iterator[Checked]:
    """Without --sizes, a case is one large size and, unless it is a trial, the awkward counts."""
    for sweep, trials in study.sweeps:
        blank = replace(sweep.blank, library=f"arb {__version__} checker", note="")
        cases, timed = replace(sweep, blank=blank).by_algorithm(), study.is_curve
        awkward = [] if study.options.sizes or timed else _awkward(sweep)
        healthy = [_check(case, timed).row.time_us if timed else None for case in cases]
        for trial in trials:
            left = damaged(sweep.topology, trial.faults)
            survivors = len(left.live_ranks) if sweep.point.fault else None
            for case, before in zip(cases, healthy):
                found = _with_counts(case.on(left), awkward, timed)
                row = replace(found.row, fault=trial.fault, culprit=trial.culprit)
                yield replace(found, row=replace(row, healthy_us=before, survivors=survivors))


def write_csv(study: Study, found: list[Checked], target: str) -> None:
    """The survival curve of a study that has one, else a row for each case."""
    if study.is_curve:
        survival.write_curve(survival.survival(each.row for each in found), target)
        return
    with output(target) as stream:
        writer = RowWriter(stream)
        for case, verdict in enumerate(found):
            writer.add(replace(verdict.row, case=case))


def _awkward(sweep: Sweep) -> list[int]:
    """Where there are blocks, it is they that have awkward lengths."""
    few = (ranks := sweep.topology.ranks) <= _MOST_RANKS_FOR_AWKWARD_COUNTS
    blocks = 1 if COLLECTIVES[sweep.point.collective].halves == 2 else ranks
    return [
        n * blocks for n in sorted({0, 1, ranks - 1, ranks + 1, 127, 129, 1009} if few else {1})
    ]


def _with_counts(case: Case, counts: list[int], timed: bool) -> Checked:
    """The outcome of `case`, unless its algorithm is wrong on one of `counts` elements."""
    found = _check(case, timed)
    for count in counts if found.row.status in CORRECT else ():
        other = _check(replace(case, request=replace(case.request, count=count)), timed)
        if other.row.status == "wrong":
            return other
        if other.row.status in CORRECT:
            proved = (*found.also_proved, count)
            found = replace(found, exact=found.exact and other.exact, also_proved=proved)
    return found


def _check(case: Case, timed: bool) -> Checked:
    left, planned, request = case.request.topology, case.planned, case.request
    if not planned:
        lost = case.row.status == "unsupported" and left.damaged and _fits_unharmed(case)
        return Checked(replace(case.row, status="failed") if lost else case.row)
    if planned.unproved:
        return Checked(case.refused(planned.unproved))
    try:
        seconds = simulate(planned.plan, left, request.itemsize) if timed else None
    except Unsupported as limit:
        return Checked(case.refused(str(limit)))
    load, bound = planned.traffic, request.bound
    row = replace(
        case.row,
        status="recovered" if left.damaged else "ok",
        time_us=seconds and seconds * 1e6,
        bound_us=bound * 1e6,
        steps=load.steps,
        sent_bytes=load.sent_bytes,
    )
    if not bound:
        return Checked(row, planned.exact, load.transfers)
    times = link_seconds(load.link_bytes, left)
    busiest = int(load.link_bytes[times.argmax()])
    return Checked(row, planned.exact, load.transfers, busiest, times.max() / bound)


def _fits_unharmed(case: Case) -> bool:
    request, healthy = case.request, case.request.topology.healthy
    try:
        case.registry.plan(
            request.spec, healthy, request.count, request.itemsize, None, request.collective
        )
    except Unsupported:
        return False
    return True
