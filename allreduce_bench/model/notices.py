"""Models sends that wait until the receiver says that it is ready, as Gloo's sends do.

The receiver sends that notice when it posts the receive, and the receiver's tape decides when that
is. A notice travels as long as a message does. So a receive that was posted a step ahead costs
nothing extra, and otherwise the step pays the route's delay twice.
"""

from collections.abc import Iterator, Mapping

from allreduce_bench.model.messages import Messages
from allreduce_bench.model.queues import Floats
from allreduce_bench.schedule.lowering import lower, split
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Schedule
from allreduce_bench.schedule.tape import Start, Tape, Wait, assemble
from allreduce_bench.topology.graph import Topology

_Done = tuple[tuple[int, int], ...]  # pairs of a lane and the last step that it has finished


class Notices:
    """This class tells a simulation when each receiver says that it is ready for a message."""

    def __init__(
        self, plan: Plan, topology: Topology, rows: Mapping[tuple[int, int], int], start: Floats
    ) -> None:
        """Find out from every node's tape which earlier steps each receive waits for.

        `rows` maps (alternative, lane) to a row of the simulation's clocks. The simulation adds to
        that mapping as it runs. `start` is the time at which each node starts.
        """
        self._rows, self._start = rows, start
        self._clocks: list[Floats] = []  # a copy of the simulation's clocks after each step
        # The key is (alternative, receiver, step, lane, sender).
        self._posted: dict[tuple[int, ...], _Done] = {}
        for number, schedule in enumerate(plan.schedules):
            for node, tape in enumerate(tapes(schedule(), topology, plan.widens)):
                for receive, done in _posts(tape):
                    self._posted[number, node, *receive] = done

    def stepped(self, clocks: Floats) -> None:
        """Record the simulation's clocks at the end of a step."""
        self._clocks.append(clocks.copy())

    def sent(self, batch: Messages) -> Floats:
        """Return, for each message in `batch`, when its receiver said that it was ready."""
        step = len(self._clocks)
        lanes = list(self._rows)
        times = self._start[batch.dst]
        channels = zip(batch.lane.tolist(), batch.src.tolist(), batch.dst.tolist())
        for index, (row, src, dst) in enumerate(channels):
            number, lane = lanes[row]
            for other, last in self._posted[number, dst, step, lane, src]:
                clock = self._clocks[last][self._rows[number, other], dst]
                times[index] = max(times[index], clock)
        return times


def tapes(schedule: Schedule, topology: Topology, widens: bool) -> list[Tape]:
    """Return each node's list of instructions (tape) for `schedule`, as on Gloo or MPI."""
    programs = [
        lower(table, node, node >= topology.ranks, widens=widens)
        for node, table in enumerate(split(schedule, topology.nodes))
    ]
    stages = (stage for program in programs for stage in program)
    count = max((sent.hi for stage in stages for sent in stage.sends), default=0)
    return [assemble(program, 2 * count) for program in programs]


def _posts(tape: Tape) -> Iterator[tuple[tuple[int, int, int], _Done]]:
    """Yield each receive's (step, lane, peer), with the steps that end before it is posted."""
    done: dict[int, int] = {}  # for each lane, the last step that the tape has waited for
    for each in tape.instructions:
        if not isinstance(each, Start | Wait):
            continue
        envelope = tape.envelopes[each.envelope]
        if isinstance(each, Wait):
            done[envelope.lane] = envelope.step
        elif not envelope.outgoing:
            earlier = tuple((n, last) for n, last in done.items() if last < envelope.step)
            yield (envelope.step, envelope.lane, envelope.peer), earlier
