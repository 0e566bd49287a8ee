"""The schedules of the probes that time messages between pairs of nodes."""

from collections.abc import Sequence

from allreduce_bench.bench.measure.commands import Exchange
from allreduce_bench.plan.planner import Part
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Step, copy

BURST = 16  # messages; a burst needs twice as many elements


def exchange(call: Exchange, count: int) -> Part:
    """Return the schedule of a ping-pong between each pair of nodes in `call`.

    The first node sends one message, or a burst of `BURST` messages, and gets one message back.
    """
    first, second = (Group.of(nodes, count) for nodes in zip(*call.pairs))
    if not call.burst:
        return _part([[copy(first, second)], [copy(second, first)]], count)
    spans = [first.part(2 * n, 2 * BURST) for n in range(BURST)]  # if they touched, they would join
    out, back = [copy(span, second) for span in spans], [copy(second.part(0, 2 * BURST), first)]
    return _part([out, back], count)


def _part(steps: Sequence[Step], count: int) -> Part:
    return Part(Plan("", (lambda: steps,)), count)
