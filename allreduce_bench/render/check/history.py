"""This module builds the table that shows how a wrong schedule went wrong.

The table follows one piece of the buffer through the transfers that gave it a wrong value.
"""

from collections.abc import Iterator

from allreduce_bench.render import cells
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.schedule.addresses import address_in_words
from allreduce_bench.schedule.flaws import Flaw
from allreduce_bench.schedule.goal import Held
from allreduce_bench.schedule.history import Hop
from allreduce_bench.studies.check.proofs import Checked
from allreduce_bench.studies.check.view import label
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import format_count

HOLDINGS = (
    "Ranks after a + are counted twice. A ? is data that no rank contributed. A dot means no data."
)
ELEMENTS = (
    "A number after @ is the element of their inputs at which the data starts, if that differs "
    "from its offset here."
)


def history(checked: Checked) -> Sheet:
    """Return a table of the transfers that led to the error in a wrong schedule."""
    flaw, request = checked.flaw, checked.request
    assert flaw and request
    topology, lanes = request.topology, any(hop.lane for hop in flaw.hops)
    lines = [
        {
            "step": str(hop.step),
            "lane": str(hop.lane) if lanes else "",
            "line": str(hop.origin.line) if hop.origin else "",
            "transfer": _transfer(hop, topology),
            "carries": breakable(hop.sent),
            "receiver holds": breakable(hop.got) if hop.got else "",
            "flaw": flaw.cause.value if hop == flaw.blamed else "",
        }
        for hop in flaw.hops
    ]
    has_copies = checked.plan and len(checked.plan.schedules) > 1
    copy = f" in copy {flaw.alternative}" if has_copies else ""
    row = checked.row
    what = f"elements [{flaw.span[0]}, {flaw.span[1]})"
    if flaw.node is not None:
        what = f"{address_in_words(flaw.span[0])} of {topology.node_name(flaw.node)}"
    title = [
        f"History of {what}{copy}",
        row.algo,
        format_count(row.ranks or 0, "rank"),
        *cells.kinds([row]),
    ]
    words = "transfer", "carries", "receiver holds", "flaw"
    return sheet([" · ".join(filter(None, title))], lines, words, list(_notes(flaw)))


def _transfer(hop: Hop, topology: Topology) -> str:
    """Describe a transfer, as in "add 0 → 1", or "copy 0 input[4] → 1 output[0]"."""
    ends = [label(topology, hop.src), label(topology, hop.dst)]
    if hop.places:
        ends = [f"{node} {address_in_words(at)}" for node, at in zip(ends, hop.places)]
    return f"{hop.op} {ends[0]} → {ends[1]}"


def breakable(value: Held) -> str:
    """Format the ranks whose inputs a partial sum holds, such as "0-3,6".

    A long list gets a space after each comma, so that it can wrap between numbers.
    """
    text = str(value)
    return text.replace(",", ", ") if len(text) > 18 else text


def _notes(flaw: Flaw) -> Iterator[str]:
    if not flaw.transfers:
        yield "No step moves them."
    elif len(flaw.hops) < flaw.transfers:
        yield f"Of their {flaw.transfers:,} transfers, only those near the flaw are shown."
    for rank, end in flaw.ends:
        yield f"Rank {rank} ends with {end if end.once else 'nothing'}."
    for rank, terms in flaw.sums:
        yield f"Rank {rank} adds {terms}."
    if flaw.hops:
        yield f"Values are the ranks whose contributions they hold. {HOLDINGS}"
    if flaw.hops and flaw.node is not None:
        yield ELEMENTS
