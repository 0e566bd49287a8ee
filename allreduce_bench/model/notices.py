"""Models sends that wait until the receiver says that it is ready, as Gloo's sends do.

The receiver sends that notice when it posts the receive, and the receiver's tape decides when that
is. A notice travels as long as a message does. So a receive that was posted a step ahead costs
nothing extra, and otherwise the step pays the route's delay twice.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

from allreduce_bench.model.messages import Messages
from allreduce_bench.model.queues import Floats
from allreduce_bench.schedule.addresses import SPACE, address
from allreduce_bench.schedule.lowering import Fold, Program, Stage, lower, split
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import BufferName, Schedule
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
            own_programs = programs(schedule(), topology, plan.widens)
            for node, tape in enumerate(tapes(own_programs)):
                for receive, done in _posts(own_programs[node], tape):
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


def programs(schedule: Schedule, topology: Topology, widens: bool) -> list[Program]:
    """Return each node's program: what it sends, receives and reduces in `schedule`."""
    return [
        lower(table, node, node >= topology.ranks, widens=widens)
        for node, table in enumerate(split(schedule, topology.nodes))
    ]


def tapes(own_programs: list[Program]) -> list[Tape]:
    """Return each node's list of instructions (tape), as on Gloo or MPI."""
    stages = [stage for program in own_programs for stage in program]
    ends = [sent.hi for stage in stages for sent in stage.sends]
    ends += [fold.hi for stage in stages for fold in stage.folds]
    # Scratch may be longer than the vector, so it does not tell the vector's length.
    count = max((end % SPACE for end in ends if end < address(BufferName.SCRATCH)), default=0)
    return [assemble(program, 2 * count) for program in own_programs]


def _posts(program: Program, tape: Tape) -> Iterator[tuple[tuple[int, int, int], _Done]]:
    """Yield each receive's (step, lane, peer), with the steps that end before it is posted."""
    done: dict[int, int] = {}  # for each lane, the last step that the tape has waited for
    # The tape does not record the step and lane of a local copy or addition, since that has no
    # message. So look them up in the program.
    stages_of: dict[Fold, deque[Stage]] = defaultdict(deque)
    for stage in program:
        for fold in stage.folds:
            if fold.is_local:
                stages_of[fold].append(stage)
    for each in tape.instructions:
        if isinstance(each, Fold) and each in stages_of:
            stage = stages_of[each].popleft()
            done[stage.lane] = stage.step
        if not isinstance(each, Start | Wait):
            continue
        envelope = tape.envelopes[each.envelope]
        if isinstance(each, Wait):
            done[envelope.lane] = envelope.step
        elif not envelope.outgoing:
            earlier = tuple((n, last) for n, last in done.items() if last < envelope.step)
            yield (envelope.step, envelope.lane, envelope.peer), earlier
