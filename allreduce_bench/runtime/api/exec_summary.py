"""This module turns the reports of processes into the summary that `arb exec` prints.

It is part of the library because rank 0 prints the summary if `arb exec` runs on another host.
"""

from collections import defaultdict
from collections.abc import Sequence

from allreduce_bench.runtime.api.exec_reports import Calls, NotReplaced, Replaced
from allreduce_bench.units import format_count, format_time

Report = Replaced | NotReplaced | Calls
_MAX_CAUSES = 3  # different causes that are shown


def summary(reports: Sequence[Report]) -> list[str]:
    """Return the lines of the summary that `arb exec` prints.

    The lines say in how many processes arb did not replace Gloo and why, and for how many ranks it
    did. If rank 0 has reported, a table gives the count, bytes and time of its collective calls.
    """
    kept: dict[str, set[int]] = defaultdict(set)
    for report in reports:
        if isinstance(report, NotReplaced):
            kept[report.cause].add(report.pid)
    lines = [
        f"arb: Gloo was not replaced in {_processes(len(pids))}, because {cause}"
        for cause, pids in list(kept.items())[:_MAX_CAUSES]
    ]
    replaced = [report for report in reports if isinstance(report, Replaced)]
    if of_rank_0 := [each for each in replaced if each.rank == 0]:
        calls = [report for report in reports if isinstance(report, Calls)]
        lines += [_heading(of_rank_0), *_calls_of_rank_0(calls)]
    elif replaced:
        here = _processes(len({each.pid for each in replaced}))
        lines.append(f"arb: replaced Gloo in {here} on this host. Only rank 0 counts its calls.")
    return lines


def added_up(calls: Sequence[Calls]) -> list[Calls]:
    """Merge the reports that have the same collective and transport, by adding their numbers."""
    by_kind: dict[tuple[str, str], list[Calls]] = defaultdict(list)
    for each in calls:
        by_kind[each.collective, each.transport].append(each)
    return [
        Calls(
            collective,
            transport,
            count=sum(each.count for each in found),
            bytes=sum(each.bytes for each in found),
            seconds=sum(each.seconds for each in found),
        )
        for (collective, transport), found in by_kind.items()
    ]


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count:,} processes"


def _heading(of_rank_0: Sequence[Replaced]) -> str:
    largest = max(of_rank_0, key=lambda each: each.ranks)
    shape = f"{format_count(largest.ranks, 'rank')} on {format_count(largest.hosts, 'host')}"
    if (jobs := len({each.pid for each in of_rank_0})) > 1:
        return f"arb: replaced Gloo in {jobs:,} jobs, of which the largest had {shape}."
    return f"arb: replaced Gloo for {shape}."


def _calls_of_rank_0(calls: Sequence[Calls]) -> list[str]:
    """Return a table with a line for each collective and transport, the slowest first."""
    if not calls:
        return ["Rank 0 finished no collective, or it ended before it could count them."]
    rows = [("collective", "calls", "data", "time", "ran on")]
    for each in sorted(added_up(calls), key=lambda each: each.seconds, reverse=True):
        numbers = f"{each.count:,}", _amount(each.bytes), format_time(each.seconds)
        runner = f"arb, over {each.transport}" if each.transport else "Gloo"
        rows.append((each.collective, *numbers, runner))
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), runner])
        for name, *numbers, runner in rows
    ]
    total = format_time(sum(each.seconds for each in calls))
    return [f"The collectives of rank 0 took {total}, with its waits for other ranks:", *table]


def _amount(size: int) -> str:
    """Format `size` bytes as rounded text, such as '1.5 MiB'. Zero gives an empty string."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> power:
            return f"{size / (1 << power):,.1f} {unit}"
    return f"{size} B" if size else ""
