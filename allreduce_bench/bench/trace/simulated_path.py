"""The critical path of a simulated call.

The simulation has a clock for each lane of each node. For each clock we keep six totals: the
seconds of latency, queueing, transfer, reduction, copying and late start on the critical path to
that clock. The code calls this row of totals a `chain`, though it lists no messages. Only the waits
for links are stored one by one, since they show where the path queued. A row's last entry is the
index of the path's latest wait.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import Unsupported
from allreduce_bench.model import timeline
from allreduce_bench.model.queues import Floats
from allreduce_bench.model.simulate import LocalPassage, Passage, Watcher
from allreduce_bench.model.timeline import CriticalPath
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.topology.graph import Topology

MAX_CLOCKS = 10_000_000  # lanes times nodes
MAX_WAITS = 50_000_000
_CAUSES = (
    timeline.LATENCY,
    timeline.QUEUEING,
    timeline.TRANSFER,
    timeline.REDUCTION,
    timeline.COPYING,
    timeline.LATE,
)
_LATENCY, _QUEUEING, _TRANSFER, _REDUCTION, _COPYING, _LATE, _LAST_WAIT = range(7)
_WAIT = np.dtype([("link", np.int32), ("before", np.int32), ("seconds", np.float64)])
ROUNDING = 1e-11  # a wait below this share of a clock's value is a rounding error


class TooLong(Unsupported):
    """The call is too large to trace, though it may still be small enough to simulate."""


class _Servers:
    """This tracks the critical path through nodes that send, or reduce, one message at a time.

    If a message has to wait for its node, its path goes through the node's previous message. So it
    takes over that message's totals of seconds by cause.
    """

    def __init__(self, nodes: int) -> None:
        self._free, self._chains = np.full(nodes, -np.inf), np.zeros((nodes, _LAST_WAIT + 1))

    def serve(self, node: Ints, chain: Floats, ready: Floats, work: Floats, end: Floats) -> Floats:
        """Return each job's totals of seconds by cause, at the time when the job ends.

        `chain` holds the totals when the job became `ready`, and `work` what the job itself adds.
        """
        waited = np.flatnonzero(self._free[node] > ready)
        chain[waited] = self._chains[node[waited]]
        if np.bincount(node).max() == 1:
            chain += work
        else:
            order = np.argsort(node, kind="stable")
            follows = (node[order[1:]] == node[order[:-1]]) & (end[order[:-1]] > ready[order[1:]])
            first = np.maximum.accumulate(np.arange(len(node)) * np.append(True, ~follows))
            total = np.cumsum(work := work[order], axis=0)
            chain[order] = chain[order[first]] + (total - (total - work)[first])
        self._free[node], self._chains[node] = end, chain  # each node's last job is kept
        return chain


class Chains(Watcher):
    """This watcher keeps, for each lane of each node, its critical path's seconds by cause."""

    def __init__(self, topology: Topology, start: Floats) -> None:
        self._topology = topology
        self._senders, self._reducers = _Servers(topology.nodes), _Servers(topology.nodes)
        self._fresh = np.zeros((topology.nodes, _LAST_WAIT + 1))
        self._fresh[:, _LATE] = start
        self._ready = self._done = np.empty((0, *self._fresh.shape))
        self._waits, self._count = np.zeros(1, _WAIT), 1  # entry 0 means "no wait"

    def grown(self, rows: int) -> None:
        if rows * len(self._fresh) > MAX_CLOCKS:
            raise TooLong(f"the number of lanes times the number of nodes is above {MAX_CLOCKS:,}")
        fresh = np.tile(self._fresh, (rows - len(self._ready), 1, 1))
        self._ready, self._done = (np.vstack((a, fresh)) for a in (self._ready, self._done))

    def stepped(self, rows: list[int]) -> None:
        self._ready[rows] = self._done[rows]

    def sent(self, passage: Passage) -> None:
        p, nodes = passage, len(self._fresh)
        ready, done = (a.reshape(-1, _LAST_WAIT + 1) for a in (self._ready, self._done))
        sender, receiver = (p.batch.lane * nodes + node for node in (p.batch.src, p.batch.dst))
        src, dst, costs = p.batch.src, p.batch.dst, self._topology.costs
        work = np.zeros((len(src), _LAST_WAIT + 1))
        work[:, _LATENCY] = p.overhead
        chain = self._senders.serve(
            src, ready.take(sender, axis=0), p.ready[sender], work, p.issued
        )
        chain[:, _TRANSFER] += p.on_link
        chain[:, _LATENCY] += p.cleared - p.issued
        self._queue(chain, p.link, p.left - p.cleared - p.on_link, p.left)
        _keep(done, sender, chain, p.done[sender] == p.left)

        chain[:, _LATENCY] += p.arrived - p.left
        if p.busy.any():
            held = np.flatnonzero(p.busy & (p.ready[receiver] > p.arrived))  # by its receiver
            chain[held] = ready[receiver[held]]
            work[:, _LATENCY], work[:, _REDUCTION] = costs.overhead * costs.by_cores, p.reducing
            work[:, _TRANSFER] = p.work - p.reducing - work[:, _LATENCY]
            start = np.maximum(p.arrived, p.ready[receiver])
            busy = slice(None) if p.busy.all() else np.flatnonzero(p.busy)
            jobs = dst[busy], chain[busy], start[busy], work[busy], p.ended[busy]
            chain[busy] = self._reducers.serve(*jobs)
        _keep(done, receiver, chain, p.done[receiver] == p.ended)

    def worked(self, passage: LocalPassage) -> None:
        p, batch = passage, passage.batch
        ready, done = (a.reshape(-1, _LAST_WAIT + 1) for a in (self._ready, self._done))
        clock = batch.lane * len(self._fresh) + batch.node
        work = np.zeros((len(clock), _LAST_WAIT + 1))
        work[np.arange(len(clock)), np.where(batch.added, _REDUCTION, _COPYING)] = p.work
        chain = self._reducers.serve(batch.node, ready[clock], p.ready[clock], work, p.ended)
        _keep(done, clock, chain, p.done[clock] == p.ended)

    def _queue(self, chain: Floats, link: Ints, seconds: Floats, clock: Floats) -> None:
        """Store each message's wait for its `link`, and add it to the totals in `chain`."""
        waited = np.flatnonzero(seconds > ROUNDING * clock)
        first, self._count = self._count, self._count + len(waited)
        if self._count > MAX_WAITS:
            raise TooLong(f"more than {MAX_WAITS:,} of its messages queue")
        if self._count > len(self._waits):
            self._waits.resize(min(MAX_WAITS, self._count * 3 // 2), refcheck=False)
        new = self._waits[first : self._count]
        new["link"], new["seconds"] = link[waited], seconds[waited]
        new["before"] = chain[waited, _LAST_WAIT]
        chain[waited, _QUEUEING] += seconds[waited]
        chain[waited, _LAST_WAIT] = np.arange(first, self._count)

    def path(self, row: int | None, node: int, further: Mapping[str, float]) -> CriticalPath:
        """Return the critical path that ends at the clock of `node` in lane `row`.

        `further` adds waits on the emulated fabric that the lanes' clocks leave out. It maps what
        was waited for, such as "the machine's cores", to the seconds.
        """
        chain = self._fresh[node] if row is None else self._done[row, node]
        causes = dict(zip(_CAUSES, chain.tolist()))
        causes[timeline.QUEUEING] += sum(further.values())
        places = defaultdict(float, further)
        wait = int(chain[_LAST_WAIT])
        while wait:
            link, wait, seconds = self._waits[wait].item()
            places[self._name(link)] += seconds
        return CriticalPath(causes, dict(places))

    def _name(self, link: int) -> str:
        name, ends = self._topology.node_name, self._topology.links.ravel()
        return f"{name(int(ends[link]))} → {name(int(ends[link ^ 1]))}"


def _keep(done: Floats, clocks: Ints, chain: Floats, latest: NDArray[np.bool_]) -> None:
    """Copy the messages' totals from `chain` to the rows `clocks` of `done`.

    Only the messages marked `latest` are copied, since those determined their clocks' values.
    """
    if latest.all():
        done[clocks] = chain
    else:
        done[clocks[latest]] = chain[latest]
