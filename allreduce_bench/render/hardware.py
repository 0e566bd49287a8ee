"""The table of `arb report --topo`: how far the rows are from what the hardware allows."""

from collections.abc import Iterator, Sequence

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.render import cells
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.studies.hardware import BoundingNetwork, Hardware
from allreduce_bench.units import format_count

_SHARED = ("source", "ranks", "hosts", "collective", "parameters")  # by the rows of one table
_LATENCY_BOUND = 16 << 20  # below this many bytes, latency is often most of a call's time


def hardware_sheets(
    largest: Sequence[Row], hardware: Hardware, grouping: Grouping
) -> Iterator[Sheet]:
    """Yield tables that compare the rows' times with the lower bound of the `--topo` network.

    `largest` holds the rows at the largest size of each setting.
    """
    rows = (row for row in largest if row.over_bound and hardware.network_of(row))
    for same in grouped(rows, lambda row: row.cells(_SHARED)):
        network = hardware.network_of(same[0])
        assert network
        topology, columns = network.topology, cells.telling_apart(same)
        lines = [
            {column: str(getattr(row, column)) for column in columns}
            | {
                "size": cells.size(row.bytes),
                "algorithm": grouping.name(row),
                "time": cells.duration(row.time_us),
                "bound": cells.duration(row.bound_us),
                "×bound": cells.ratio(row.over_bound, ""),
                "busbw GB/s": cells.number(row.busbw_gbs),
                "limit GB/s": cells.number(row.at(row.bound_us or 0).busbw_gbs),
            }
            for row in same
        ]
        first = same[0]
        setting = first.source, format_count(topology.ranks, "rank"), first.collective
        title = [
            f"Against the lower bound of {topology.name}",
            " · ".join(filter(None, [*setting, first.parameters])),
        ]
        notes = [*_verdicts(same, network), *_assumptions(same, network), *topology.notes]
        yield sheet(title, lines, (*columns, "algorithm"), notes)


def _verdicts(rows: Sequence[Row], network: BoundingNetwork) -> Iterator[str]:
    """Yield notes on how close the best row comes to the lower bound.

    If the row is faster than the bound, the note gives the possible reasons.
    """
    best = min(rows, key=lambda row: row.over_bound or 0)
    over = best.over_bound or 0
    in_switches = over * network.us_per_byte / network.us_per_byte_in_switches
    name = best.algo if len(rows) == 1 else f"The best, {best.algo},"
    if over >= cells.BEATS_BOUND:
        yield f"{name} reaches {1 / over:.0%} of the bandwidth that these links allow."
    elif in_switches >= cells.BEATS_BOUND:
        yield (
            f"{name} beats the bound. Either the library reduces in its switches, and then it "
            f"reaches {1 / in_switches:.0%} of what these links allow, or the real links are "
            "faster than the topology says."
        )
    else:
        yield (
            f"{name} beats the bound, by more than reducing in switches could explain. The real "
            "network has faster links than the topology, or more of them."
        )
    if over > 1 and (best.bytes or 0) < _LATENCY_BOUND:
        yield "At so small a size, latency may be most of the time. Measure 1G or more."


def _assumptions(rows: Sequence[Row], network: BoundingNetwork) -> Iterator[str]:
    yield (
        "limit is the busbw at the bound. The bound assumes that all links can run at their full "
        "rate, both ways at once, with no latency or headers, and that data is not compressed."
    )
    gain = network.us_per_byte / network.us_per_byte_in_switches
    if gain * cells.BEATS_BOUND > 1:
        row = rows[0]
        limit = cells.number(row.at((row.bound_us or 0) / gain).busbw_gbs)
        yield (
            "It also assumes that the topology's switches only forward. If they reduce and "
            f"multicast, as with NVLS or SHARP, the limit is {limit} GB/s."
        )
    if network.topology.host is not None:
        yield "It counts the PCIe links too, and lets the host's CPU reduce, as few libraries do."
    if not network.topology.rated and not network.topology.notes:
        yield f"{network.topology.name} has arb's default rates. Give your own, in GB/s."
