"""Plans each case of `arb check` on the topology that the faults leave, and proves the plan."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from allreduce_bench import __version__
from allreduce_bench.bench.faults.spec import damaged
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import predict
from allreduce_bench.plan.planner import Request
from allreduce_bench.results_format import CORRECT
from allreduce_bench.schedule.flaws import Flaw
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.traffic import link_seconds
from allreduce_bench.studies.offline import Study
from allreduce_bench.studies.sweeps import Sweep

_MOST_RANKS_FOR_AWKWARD_COUNTS = 256
_ELEMENTS_PER_RANK = (1, 2, 3, 4, 6, 8, 12, 16, 24)  # tried for a case that will be shown
_STEPS_SAMPLED = 16


@dataclass(frozen=True)
class Checked:
    """The outcome of checking one case.

    The row's status is `ok` or `recovered` if the case is proved, `wrong` if its schedule is
    broken, and `failed` if the faults leave it without a plan.
    """

    row: Row
    exact: bool = True
    transfers: int | None = None
    busiest_link_bytes: int | None = None  # in one direction, of the link that takes longest
    over_bound: float | None = None  # that link's time, over the bound
    also_proved: tuple[int, ...] = ()  # element counts
    request: Request | None = None  # this and `plan` are not kept for a curve's correct trials
    plan: Plan | None = None
    flaw: Flaw | None = None
    otherwise: str = ""  # the plan at the large size, if it differs from the plan that is shown


def checked(study: Study, shown: bool = False) -> Iterator[Checked]:
    """Prove each case of `study`, and yield the outcomes.

    Without --sizes, a case is proved at one large size and at element counts that often expose
    mistakes, such as 0 and 1. The random trials of a survival curve skip those counts. If the
    schedule will be `shown`, the outcome is for a size that is small enough to read, and the large
    size is still proved.
    """
    for sweep, trials in study.sweeps:
        blank = replace(sweep.blank, library=f"arb {__version__} checker", note="")
        cases, timed = replace(sweep, blank=blank).by_algorithm(), study.is_curve
        awkward = [] if study.options.sizes or timed else _awkward(sweep)
        healthy = [_check(case, timed).row.time_us if timed else None for case in cases]
        for trial in trials:
            left = damaged(sweep.topology, trial.faults)
            survivors = len(left.live_ranks) if sweep.point.fault else None
            for case, before in zip(cases, healthy):
                if shown and awkward:
                    found = _at_a_small_size(case.on(left), awkward)
                else:
                    found = _with_counts(case.on(left), awkward, timed)
                row = replace(found.row, fault=trial.fault, culprit=trial.culprit)
                yield replace(found, row=replace(row, healthy_us=before, survivors=survivors))


def _awkward(sweep: Sweep) -> list[int]:
    """Return element counts that tend to expose mistakes, such as 0, 1 and ranks ± 1.

    For a reduce-scatter, an all-gather or an all-to-all, each count is multiplied by the number of
    ranks, so that every rank's block has such a length. A barrier has no data, so it gets no
    counts.
    """
    if not sweep.point.kind.has_data:
        return []
    few = (ranks := sweep.topology.ranks) <= _MOST_RANKS_FOR_AWKWARD_COUNTS
    blocks = sweep.point.kind.blocks(ranks)
    return [
        n * blocks for n in sorted({0, 1, ranks - 1, ranks + 1, 127, 129, 1009} if few else {1})
    ]


def _at_a_small_size(case: Case, counts: list[int]) -> Checked:
    """Prove `case` at a size that is small enough to show, and also at its own size.

    Return the outcome at the small size. Return the outcome at the case's own size instead if only
    that size is wrong, or if the small size is unsupported.
    """
    small = _with_counts(_resized(case, _readable_count(case)), counts, False)
    if small.row.status == "wrong":
        return small
    if small.row.status not in CORRECT:
        return _with_counts(case, counts, False)
    if (large := _check(case, False)).row.status == "wrong":
        return large
    if large.row.status not in CORRECT:
        return small
    return replace(
        small,
        exact=small.exact and large.exact,
        also_proved=(*small.also_proved, case.request.count),
        otherwise=large.row.plan if large.row.plan != small.row.plan else "",
    )


def _readable_count(case: Case) -> int:
    """Return a small element count at which to show the case's schedule.

    If possible, no transfer is empty at this count, and the transfers cut the buffer into equal
    pieces.
    """
    request, filled = case.request, []
    for count in (each * len(request.topology.live_ranks) for each in _ELEMENTS_PER_RANK):
        with suppress(Unsupported):
            plan = case.registry.plan(
                request.spec, request.topology, count, request.itemsize, None, request.collective
            )
            cuts, empty = np.array([0, count]), False
            for move in (m for step in islice(plan.schedules[0](), _STEPS_SAMPLED) for m in step):
                cuts = np.union1d(cuts, np.concatenate((move.lo, move.hi)))
                if empty := bool((move.lo == move.hi).any()):
                    break
            if not empty and len(np.unique(np.diff(cuts))) <= 1:
                return count
            if not empty:
                filled.append(count)
    return filled[0] if filled else count


def _resized(case: Case, count: int) -> Case:
    return replace(case, request=replace(case.request, count=count))


def _with_counts(case: Case, counts: list[int], timed: bool) -> Checked:
    """Prove `case` at its own size and at each of the element `counts`.

    Return the first outcome that is wrong. If none is wrong, return the outcome at the case's own
    size, with the other proved counts added.
    """
    found = _check(case, timed)
    if found.row.status not in CORRECT:
        return found
    for count in counts:
        other = _check(_resized(case, count), timed)
        if other.row.status == "wrong":
            return other
        if other.row.status in CORRECT:
            proved = (*found.also_proved, count)
            found = replace(found, exact=found.exact and other.exact, also_proved=proved)
    return found


def _check(case: Case, timed: bool) -> Checked:
    """Plan and prove one case, and count its traffic. With `timed`, also simulate its time."""
    left, planned, request = case.request.topology, case.planned, case.request
    if case.wrong:
        return Checked(case.row, request=request, plan=case.wrong.plan, flaw=case.wrong.flaw)
    if not planned:
        lost = case.row.status == "unsupported" and left.damaged and _fits_unharmed(case)
        return Checked(replace(case.row, status="failed") if lost else case.row)
    if planned.unproved:
        return Checked(case.refused(planned.unproved))
    try:
        seconds = predict(planned.plan, left, request.itemsize).seconds if timed else None
    except Unsupported as limit:
        return Checked(case.refused(str(limit)))
    load, bound = planned.traffic, request.bound
    row = replace(
        case.row,
        status="recovered" if left.damaged or planned.replanned else "ok",
        time_us=seconds and seconds * 1e6,
        bound_us=bound * 1e6,
        steps=load.steps,
        sent_bytes=load.sent_bytes,
        note=planned.plan.caution or case.row.note,
    )
    found = Checked(row, planned.exact, load.transfers)
    if not timed:
        found = replace(found, request=request, plan=planned.plan)
    if not bound:
        return found
    times = link_seconds(load.link_bytes, left)
    busiest = int(load.link_bytes[times.argmax()])
    if left.late:  # compare the link's load with the bound that ignores late ranks
        bound = replace(request, topology=replace(left, late=())).bound
    return replace(found, busiest_link_bytes=busiest, over_bound=times.max() / bound)


def _fits_unharmed(case: Case) -> bool:
    """Return whether the case could be planned if the topology had no faults."""
    request, healthy = case.request, case.request.topology.healthy
    try:
        case.registry.plan(
            request.spec, healthy, request.count, request.itemsize, None, request.collective
        )
    except Unsupported:
        return False
    return True
