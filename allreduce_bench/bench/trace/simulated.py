"""Build the timeline of a simulated call: what each node did, and the critical path."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from allreduce_bench.bench.trace.simulated_path import ROUNDING, Chains, TooLong
from allreduce_bench.model.simulate import (
    LocalPassage,
    Passage,
    Prediction,
    Simulation,
    Watcher,
    predict,
)
from allreduce_bench.model.timeline import CALL, COPY, REDUCE, SEND, WAIT, Span, Timeline
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.topology.graph import Topology


def trace(
    plan: Plan, topology: Topology, itemsize: int, room: int = 0
) -> tuple[Prediction, Timeline]:
    """Simulate `plan` as `predict` does, and return the prediction with a timeline.

    The timeline has the critical path. It also has a span for each send, wait, reduction and copy,
    if there are at most `room` spans in all. A call too large to trace gets only a note.
    """
    simulation = Simulation(plan, topology, itemsize)
    chains = Chains(topology, simulation.start)
    recorder = _Recorder(simulation, itemsize, room - topology.nodes, len(plan.schedules) > 1)
    try:
        prediction = simulation.run([chains, recorder])
    except TooLong as limit:
        return predict(plan, topology, itemsize), Timeline(note=f"not traced: {limit}")
    ranks, finished = topology.live_ranks, prediction.finished
    last = int(ranks[finished[ranks].argmax()])
    in_order = prediction.seconds - prediction.disorder
    further = {
        "the machine's cores": in_order - float(finished[last]),
        "messages of other steps": prediction.disorder,
    }
    further = {cause: s for cause, s in further.items() if s > ROUNDING * prediction.seconds}
    path = chains.path(simulation.last_row(last), last, further)
    spans = {
        node: [
            Span(CALL, float(simulation.start[node]), float(finished[node])),
            *_around_work(recorder.spans.get(node, [])),
        ]
        for node in sorted({*ranks.tolist(), *recorder.spans} if room else ())
    }
    names = {node: topology.node_name(node) for node in spans}
    note = ""
    if room and further:
        note = f"the spans leave out the queueing for {' and for '.join(further)}"
    return prediction, Timeline(spans, names, path, whole=recorder.room >= 0, note=note)


class _Recorder(Watcher):
    """A recorder turns simulated messages into spans. It keeps none if there are over `room`."""

    def __init__(self, simulation: Simulation, itemsize: int, room: int, copies: bool) -> None:
        self._simulation, self._itemsize, self._copies = simulation, itemsize, copies
        self.room, self._step = room, 0
        self.spans: dict[int, list[Span]] = defaultdict(list)

    def stepped(self, rows: list[int]) -> None:
        self._step += 1

    def sent(self, passage: Passage) -> None:
        p, batch, simulation = passage, passage.batch, self._simulation
        self.room -= 2 * len(p.busy) + int(np.count_nonzero(p.busy))
        if self.room < 0:
            self.spans.clear()
            return
        lanes = list(simulation.rows)
        ready = p.ready[batch.lane * len(simulation.start) + batch.dst]
        kinds = (
            (SEND, batch.src, batch.dst, p.issued - p.overhead, p.issued, True),
            (WAIT, batch.dst, batch.src, np.minimum(ready, p.arrived), p.arrived, True),
            (REDUCE, batch.dst, batch.src, p.ended - p.work, p.ended, batch.added > 0),
            (COPY, batch.dst, batch.src, p.ended - p.work, p.ended, p.busy & (batch.added == 0)),
        )
        for kind, *columns, wanted in kinds:
            sizes = (batch.added if kind == REDUCE else batch.elements) * self._itemsize
            lines = (each[wanted].ravel().tolist() for each in (*columns, batch.lane, sizes))
            for node, peer, start, end, row, size in zip(*lines):
                number, lane = lanes[row]
                copy = number if self._copies else None
                span = Span(kind, start, end, self._step, lane, peer, size, copy=copy)
                self.spans[node].append(span)

    def worked(self, passage: LocalPassage) -> None:
        self.room -= len(passage.work)
        if self.room < 0:
            self.spans.clear()
            return
        lanes = list(self._simulation.rows)
        columns = (*passage.batch, passage.ended - passage.work, passage.ended)
        for row, node, elements, added, start, end in zip(*(each.tolist() for each in columns)):
            number, lane = lanes[row]
            kind, size = REDUCE if added else COPY, elements * self._itemsize
            copy = number if self._copies else None
            self.spans[node].append(Span(kind, start, end, self._step, lane, None, size, copy=copy))


def _around_work(spans: Sequence[Span]) -> Iterator[Span]:
    """Yield a node's spans, with its waits trimmed to look like those of a real executor.

    A simulated node waits for many messages at once, and also while it works. In the result, the
    node waits only for the message that arrives next, and no wait starts or ends during its work.
    """
    work = sorted((span for span in spans if span.kind != WAIT), key=attrgetter("start"))
    yield from work
    starts, ends = [-np.inf], [-np.inf]
    for span in work:
        if span.start <= ends[-1] * (1 + 1e-12):
            ends[-1] = max(ends[-1], span.end)
        else:
            starts.append(span.start)
            ends.append(span.end)
    before: dict[int | None, float] = defaultdict(float)
    for wait in sorted((span for span in spans if span.kind == WAIT), key=attrgetter("end")):
        start, busy = max(wait.start, before[wait.copy]), bisect_left(starts, wait.end) - 1
        start = max(start, ends[bisect_right(starts, start * (1 + 1e-12)) - 1])
        end = starts[busy] if wait.end < ends[busy] else wait.end
        before[wait.copy] = wait.end
        yield wait._replace(start=start, end=end) if start < end else wait._replace(start=wait.end)
