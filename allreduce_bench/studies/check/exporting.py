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
    """This is a file, and how closely its traffic matches that of the exported schedule."""

    file: Exported
    difference: int  # the most bytes by which they differ on a link, at the exported size
    exact_size: int | None  # if they differ, a size nearby at which they were found not to


def exported(proofs: Proofs) -> Export:
    """Return the one proved schedule in MSCCL's XML. Raise ArbError if it cannot be written."""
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
    """Return the nearest size that the file's chunks divide, if the traffic is the same there.

    The traffic may still differ, because an algorithm can choose another plan at another size.
    """
    count = max(1, round(request.count / file.chunks)) * file.chunks
    topology, itemsize = request.topology, request.itemsize
    with suppress(Unsupported):
        plan = registry.plan(request.spec, topology, count, itemsize, None, request.collective)
        if not file.difference(plan, topology, count, itemsize):
            return count * itemsize
    return None
