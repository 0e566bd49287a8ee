"""Run a schedule that another tool wrote in MSCCL's XML.

Source: the format of the MSCCL runtime, which msccl-tools, TACCL and ForestColl write.
Restrictions: the file's own collective and number of ranks. Cost: that of the file's messages.

document.py parses a file. waits.py, memory.py and data.py prove the file as it is written, so that
an error message can name a rank, a thread block and a step. slots.py finds whether MSCCL's runtime
would hang. rounds.py, postponing.py, lanes.py, slices.py and moves.py turn the file into a schedule
of ours, which the checker proves again for each size. export.py writes one of our schedules as such
a file, with the help of chunking.py and blocks.py.
"""

from dataclasses import replace
from functools import partial

from allreduce_bench.algorithms.msccl import files
from allreduce_bench.algorithms.msccl.document import KINDS
from allreduce_bench.algorithms.msccl.moves import Moves
from allreduce_bench.algorithms.msccl.slices import slice_count, sliced
from allreduce_bench.algorithms.shared.context import Context, algorithm
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group
from allreduce_bench.shipped import located
from allreduce_bench.specs import Spec
from allreduce_bench.units import format_count

MSCCL = "msccl"


@algorithm(collectives=[kind.name for kind in KINDS.values()])
def msccl(group: Group, context: Context, file: str) -> Plan:
    """A schedule in MSCCL's XML, as msccl-tools, TACCL and ForestColl write it."""
    document, digest = files.load(context.attachment or files.read(located(file)))
    kind, nodes = context.collective, context.topology.live_ranks
    if kind.name != document.collective.name:
        raise Unsupported(
            f"{file} is a schedule for {document.collective.name}, not for {kind.name}"
        )
    if not kind.is_even:
        raise Unsupported(f"the chunks of {file} are equally long; leave out --matrix")
    if len(nodes) != document.ranks:
        ranks = format_count(document.ranks, "rank")
        raise Unsupported(f"{file} is a schedule for {ranks}, and not for {len(nodes)}")
    if document.root not in (None, getattr(kind, "root", None)):
        raise Unsupported(f"the root of {file} is rank {document.root}; give that as --root")
    title = "".join(filter(str.isprintable, document.name))[:60]
    name = " ".join(filter(None, (MSCCL, title, f"(file {digest})")))
    plan = Plan(name, (list,), plugin=digest, collective=kind, choices=MSCCL)
    verdict = files.verdict(document, kind)
    if isinstance(verdict, str):
        return replace(plan, defect=verdict)
    block = group.count // kind.blocks(len(nodes))
    proved = replace(plan, same_bits=verdict.same_bits, caution=verdict.caution)

    def plan_of(form: Moves) -> Plan:
        steps = form.schedule(nodes, group.count, block)
        return replace(proved, schedules=(partial(iter, steps),), cite=form.cite)

    plans = list(map(plan_of, verdict.forms))
    whole = context.fastest_fitted(plans)
    form = verdict.forms[plans.index(whole)]
    if (slices := slice_count(document, form, group.count * context.itemsize)) == 1:
        return whole
    pipelined = plan_of(sliced(form, slices)).remarked(f"each chunk in {slices} slices")
    return context.fastest_fitted([whole, pipelined])


def file_of(spec: Spec) -> str | None:
    """Return the path in a spec such as `msccl:file=PATH`, or None for any other spec."""
    return dict(spec.values).get("file") if spec.name == MSCCL else None
