"""The work of `arb check --export`: make the file, and compare its traffic with the original's."""

from contextlib import suppress
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.export import Exported, export_plan
from allreduce_bench.errors import ArbError, Unsupported
from allreduce_bench.plan.planner import Request
from allreduce_bench.plan.registry import Registry
from allreduce_bench.results_format import CORRECT
from allreduce_bench.studies.check.job import Proofs


class Export(NamedTuple):
    """This is an exported file, and how closely its traffic matches the original schedule's."""

    file: Exported
    difference: int  # the largest difference in bytes on any link, at the exported size
    exact_size: int | None  # if there is a difference, a nearby size at which there is none


def exported(proofs: Proofs) -> Export:
    """Return the only schedule of `proofs` as a file in MSCCL's XML. Nothing is written yet.

    Raise ArbError if the schedule is not proved, or if the format cannot express it.
    """
    (case,) = proofs.cases
    if case.row.status not in CORRECT or not (case.plan and case.request):
        raise ArbError(f"--export: {case.row.algo} is not proved, so no file is written")
    request = case.request
    count = request.collective.length(request.count, len(request.topology.live_ranks))
    try:
        file = export_plan(case.plan, request.topology, count)
        difference = file.difference(case.plan, request.topology, count, request.itemsize)
    except Unsupported as reason:
        raise Unsupported(f"--export: MSCCL's XML cannot hold {case.row.algo}: {reason}") from None
    sweep, _ = proofs.study.sweeps[0]
    exact_size = _exact_size(file, request, sweep.registry) if difference else None
    return Export(file, difference, exact_size)


def _exact_size(file: Exported, request: Request, registry: Registry) -> int | None:
    """Return a size at which the file and the algorithm send the same bytes, or None.

    Only one size is tried: the nearest whose element count is a multiple of the file's number of
    chunks. Even there the traffic may differ, because an algorithm can choose another plan at
    another size.
    """
    count = max(1, round(request.count / file.chunks)) * file.chunks
    topology, itemsize = request.topology, request.itemsize
    with suppress(Unsupported):
        plan = registry.plan(request.spec, topology, count, itemsize, None, request.collective)
        if not file.difference(plan, topology, count, itemsize):
            return count * itemsize
    return None
