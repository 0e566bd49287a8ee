"""One cost model for every schedule.

A message passes three kinds of queue, each of which serves in (step, lane) order:

1. Its sender spends α_r on it, once the sender's transfers in the lane's earlier steps are done.
   On a fabric with a delay, Gloo's then waits for its receiver's notice: see notices.py.
2. Every link on its route carries its bytes, in that direction. Routing is cut-through: the
   message has left when its slowest link has carried it, and arrives α_p later, plus a hop delay
   for each node that forwarded it. One above the library's eager limit pays those three times.
   Behind a message that is late, it waits no longer than the link takes for all earlier ones.
3. For an `add`, its receiver reduces it at the reduction rate.

Where cores move the bytes, as within a host, the receiver does the work of all three.

Nothing else waits, so steps are not barriers and lanes overlap wherever the queues let them.
A reducing switch is hardware: it pays one hop delay in place of α_r and α_p, and reduces as fast
as its links deliver. On the emulated fabric it is a process and pays what a rank pays, and no
call is shorter than all its messages' α_r spread over the machine's cores.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.limits import MAX_CROSSINGS, Budget
from allreduce_bench.model.messages import Messages, batches, messages
from allreduce_bench.model.notices import Notices
from allreduce_bench.model.queues import Floats, Queues
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Ints, Move, Step
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Prediction:
    seconds: float  # until the last rank has its result
    steps: int
    sent_bytes: int  # by the busiest rank
    finished: Floats = field(compare=False)  # when each node is done


class _Routes(NamedTuple):
    src: Ints
    dst: Ints
    hops: list[tuple[Ints | slice, Ints]]  # the messages under way, and the link of each
    delay: Floats  # from leaving to arriving


class Passage(NamedTuple):
    """When a batch of messages passed each queue. A message's lane is the row of its clocks."""

    batch: Messages
    overhead: Floats  # seconds of its sender's
    issued: Floats
    cleared: Floats  # to leave, by its receiver's notice if it needs one
    link: Ints  # the last to have carried it
    on_link: Floats  # seconds, without the wait for it
    left: Floats
    arrived: Floats
    busy: NDArray[np.bool_]  # whether its receiver has work to do on it
    work: Floats  # seconds of its receiver's
    reducing: Floats  # of those
    ended: Floats
    ready: Floats  # all clocks, by row and node, before this step
    done: Floats  # and after this batch


class Watcher:
    """It is told what a simulation does."""

    def grown(self, rows: int) -> None:
        """There are now that many rows of clocks."""

    def sent(self, passage: Passage) -> None:
        pass

    def stepped(self, rows: list[int]) -> None:
        """A step has ended, in which these rows moved."""


class _Beaten(Exception):
    """The plan is already slower than the time to beat."""


def simulate(
    plan: Plan,
    topology: Topology,
    itemsize: int,
    to_beat: float = math.inf,
    effort: int = MAX_CROSSINGS,
) -> float:
    """The seconds that `plan` takes on `topology`.

    A planner that compares candidates gets infinity as soon as one is known to miss `to_beat`,
    and Unsupported if one needs more than `effort` link crossings.
    """
    try:
        return Simulation(plan, topology, itemsize, {}, to_beat, effort).run().seconds
    except _Beaten:
        return math.inf


def predict(
    plan: Plan, topology: Topology, itemsize: int, late: Mapping[int, float] = {}
) -> Prediction:
    """Simulate `plan`, with each rank in `late` starting that many seconds after the others.

    A plan's alternatives load the network together; each rank takes the first that it finishes.
    """
    return Simulation(plan, topology, itemsize, late).run()


class Simulation:
    """The queues, and a clock for each lane on each node."""

    def __init__(
        self,
        plan: Plan,
        topology: Topology,
        itemsize: int,
        late: Mapping[int, float],
        to_beat: float = math.inf,
        effort: int = MAX_CROSSINGS,
    ) -> None:
        self._budget = Budget(plan.name, topology, effort)
        self._plan = plan
        self._to_beat = to_beat if len(plan.schedules) == 1 else math.inf
        self._topology, self._itemsize = topology, itemsize
        nodes, costs = topology.nodes, topology.costs
        hardware = np.zeros(nodes, dtype=bool)
        if topology.host is None and not isinstance(costs, FabricCosts):
            hardware[list(topology.helpers)] = True
        self._overhead = np.where(hardware, 0.0, costs.overhead)
        self._latency = np.where(hardware, costs.hop_delay, costs.latency)
        self._reduce_time = np.where(hardware, 0.0, itemsize / costs.reduce_rate)
        self._wire_time = np.repeat(itemsize / topology.bandwidth, 2)
        self._senders, self._reducers = Queues(nodes), Queues(nodes)
        self._links = Queues(len(self._wire_time), overtaking=True)
        self.start = np.zeros(nodes)
        self.start[list(late)] = list(late.values())
        self.rows: dict[tuple[int, int], int] = {}  # by alternative and lane
        self._ready = np.empty((0, nodes))  # as it was before this step
        self._done = np.empty((0, nodes))
        self._sent = np.zeros(nodes, dtype=np.int64)  # elements
        self._messages = 0
        self._last_routes: _Routes | None = None
        waits = isinstance(costs, FabricCosts) and costs.notices
        self._notices = Notices(plan, topology, self.rows, self.start) if waits else None

    def run(self, watchers: Sequence[Watcher] = ()) -> Prediction:
        self._watchers = watchers
        schedules = [start() for start in self._plan.schedules]
        steps = sum(map(self._advance, itertools.zip_longest(*schedules, fillvalue=())))
        finished = np.min([self._finished(number) for number in range(len(schedules))], axis=0)
        ranks = self._topology.live_ranks
        sent_bytes = int(self._sent[ranks].max()) * self._itemsize
        seconds, costs = float(finished[ranks].max()), self._topology.costs
        if isinstance(costs, FabricCosts):
            seconds = max(seconds, self._messages * costs.overhead / costs.cores)
        return Prediction(seconds, steps, sent_bytes, finished)

    def last_row(self, node: int) -> int | None:
        """The row of the clock at which a node has finished; None if it had nothing to do."""
        first = min(range(len(self._plan.schedules)), key=lambda n: self._finished(n)[node])
        rows = (row for (number, _), row in self.rows.items() if number == first)
        return max(rows, key=lambda row: self._done[row, node], default=None)

    def _advance(self, alternatives: Sequence[Step]) -> bool:
        """Play the next step of every alternative. True if anything moved."""
        moves = [
            Move(*move[:7], self._row(number, move.lane), move.marks)
            for number, step in enumerate(alternatives)
            for move in sorted(step, key=attrgetter("lane"))
        ]
        self._budget.begin_step(sum(len(move.src) for move in moves))
        moved = False
        for batch in batches(moves):
            found = messages(batch, self._topology.nodes, self._plan.widens)
            transfers = sum(len(move.src) for move in batch)
            self._budget.begin_batch(transfers, int(found.elements.sum()), found.length)
            if len(found.src):
                self._send(found)
                moved = True
        rows = list({move.lane for move in moves})
        self._ready[rows] = self._done[rows]
        for watcher in self._watchers:
            watcher.stepped(rows)
        if self._notices:
            self._notices.stepped(self._ready)
        return moved

    def _finished(self, alternative: int) -> Floats:
        """When each node is done with all lanes of one alternative."""
        rows = [row for (number, _), row in self.rows.items() if number == alternative]
        return np.maximum(self._done[rows].max(axis=0, initial=0.0), self.start)

    def _row(self, alternative: int, lane: int) -> int:
        row = self.rows.setdefault((alternative, lane), len(self.rows))
        if row == len(self._ready):
            self._budget.hold(row + 1, len(self.start))
            fresh = np.tile(self.start, (row // 2 + 1, 1))
            self._ready, self._done = (np.vstack((a, fresh)) for a in (self._ready, self._done))
            for watcher in self._watchers:
                watcher.grown(len(self._ready))
        return row

    def _send(self, batch: Messages) -> None:
        src, dst = batch.src, batch.dst
        ready, done = self._ready.reshape(-1), self._done.reshape(-1)
        row = batch.lane * self._topology.nodes
        sender, receiver = row + src, row + dst
        issued = self._senders.serve(src, ready[sender], self._overhead[src])
        route = self._route(src, dst)
        costs, work = self._topology.costs, np.multiply(batch.added, self._reduce_time[dst])
        slowest = (np.zeros_like(src), np.zeros(len(src))) if self._watchers else None
        cleared = issued
        if self._notices:
            cleared = np.maximum(issued, self._notices.sent(batch) + route.delay)
        if costs.by_cores:
            left = issued
            work += batch.elements * self._wire_time.max() + costs.overhead
        else:
            left = self._carry(route, batch.elements.astype(float), cleared, slowest)
        arrived = left + route.delay
        if (eager := costs.eager // self._itemsize) < batch.length:
            arrived += 2 * route.delay * (batch.elements > eager)
        reached = arrived.copy() if slowest else arrived
        if reducing := np.count_nonzero(busy := batch.elements if costs.by_cores else batch.added):
            adds = slice(None) if reducing == len(src) else np.flatnonzero(busy)
            start = np.maximum(arrived[adds], ready[receiver[adds]])
            arrived[adds] = self._reducers.serve(dst[adds], start, work[adds])
        if arrived.max() > self._to_beat:
            raise _Beaten
        np.maximum.at(done, sender, left)
        np.maximum.at(done, receiver, arrived)
        np.add.at(self._sent, src, batch.elements)
        self._messages += len(src)
        if slowest:
            adding = np.multiply(self._reduce_time[dst], batch.added, dtype=float)
            sending = self._overhead[src], issued, cleared, *slowest, left
            receiving = reached, busy > 0, work, adding, arrived
            for watcher in self._watchers:
                watcher.sent(Passage(batch, *sending, *receiving, ready, done))

    def _route(self, src: Ints, dst: Ints) -> _Routes:
        last = self._last_routes
        if last and np.array_equal(last.dst, dst) and np.array_equal(last.src, src):
            self._budget.spend(sum(len(link) for _, link in last.hops))
            return last  # a ring's steps all take the same routes
        hops: list[tuple[Ints | slice, Ints]] = []
        delay = self._latency[src]
        for index, link in self._topology.hops(src, dst):
            self._budget.spend(len(link))
            if hops and self._topology.costs.hop_delay:
                delay[index] += self._topology.costs.hop_delay
            hops.append((slice(None) if len(index) == len(src) else index, link))
        self._last_routes = _Routes(src, dst, hops, delay)
        return self._last_routes

    def _carry(
        self, route: _Routes, elements: Floats, issued: Floats, slowest: tuple[Ints, Floats] | None
    ) -> Floats:
        """When each message has left its slowest link. `slowest` gets that link and its work."""
        left = issued.copy()
        for index, link in route.hops:
            work = elements[index] * self._wire_time[link]
            end = self._links.serve(link, issued[index], work)
            if slowest:
                later = end > left[index]
                for column, values in zip(slowest, (link, work)):
                    column[index] = np.where(later, values, column[index])
            left[index] = np.maximum(left[index], end)
        return left
