"""Sends that wait for their receiver's notice, as Gloo's do.

The notice leaves when the receive is posted, which the receiver's tape decides, and takes as long
as a message. If it was posted a step ahead it costs nothing; if not, the step pays its delay twice.
"""

from collections.abc import Iterator, Mapping

from allreduce_bench.model.messages import Messages
from allreduce_bench.model.queues import Floats
from allreduce_bench.schedule.lowering import Program, lower, split
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.tape import Start, Wait, assemble
from allreduce_bench.topology.graph import Topology

_Done = tuple[tuple[int, int], ...]  # lanes, each with the last step that it has finished


class Notices:
    def __init__(
        self, plan: Plan, topology: Topology, rows: Mapping[tuple[int, int], int], start: Floats
    ) -> None:
        """`rows` are those of the simulation's clocks, by alternative and lane, as they come."""
        self._rows, self._start = rows, start
        self._clocks: list[Floats] = []  # after each step
        self._posted: dict[tuple[int, ...], _Done] = {}
        for number, schedule in enumerate(plan.schedules):
            tables = split(schedule(), topology.nodes)
            programs = [
                lower(table, node, node >= topology.ranks, widens=plan.widens)
                for node, table in enumerate(tables)
            ]
            stages = (stage for program in programs for stage in program)
            count = max((sent.hi for stage in stages for sent in stage.sends), default=0)
            for node, program in enumerate(programs):
                for receive, done in _posts(program, 2 * count):
                    self._posted[number, node, *receive] = done

    def stepped(self, clocks: Floats) -> None:
        self._clocks.append(clocks.copy())

    def sent(self, batch: Messages) -> Floats:
        """When the notice for each of this step's messages left its receiver."""
        step, lanes, times = len(self._clocks), list(self._rows), self._start[batch.dst]
        for index, (row, src, dst) in enumerate(zip(*(each.tolist() for each in batch[:3]))):
            number, lane = lanes[row]
            for other, last in self._posted[number, dst, step, lane, src]:
                clock = self._clocks[last][self._rows[number, other], dst]
                times[index] = max(times[index], clock)
        return times


def _posts(program: Program, room: int) -> Iterator[tuple[tuple[int, int, int], _Done]]:
    """Each receive's step, lane and peer, with the earlier steps that its posting waits for."""
    tape, done = assemble(program, room), dict[int, int]()
    for each in tape.instructions:
        if not isinstance(each, Start | Wait):
            continue
        envelope = tape.envelopes[each.envelope]
        if isinstance(each, Wait):
            done[envelope.lane] = envelope.step
        elif not envelope.outgoing:
            earlier = tuple((n, last) for n, last in done.items() if last < envelope.step)
            yield (envelope.step, envelope.lane, envelope.peer), earlier
