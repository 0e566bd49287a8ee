"""The cost model, which predicts the time of any schedule on any topology.

Two costs recur below. α_r (`Costs.overhead`) is the time that a sender is busy with one message.
α_p (`Costs.latency`) is the time that a message is in flight, during which the sender is free.

A message passes three kinds of queue. Each queue serves its messages in (step, lane) order.

1. The sender spends α_r on the message, once the sender's transfers in the lane's earlier steps are
   done. On an emulated fabric with a delay, a Gloo message then waits until its receiver is ready:
   see notices.py.
2. Every link on the route carries the message's bytes, in that direction. Routing is cut-through:
   the message has left when its slowest link has carried it. It arrives α_p later, plus one hop
   delay for each node that forwarded it. A message above the library's eager limit pays these
   delays three times, because of the handshake. A message that is queued behind a late one waits no
   longer than the link takes to carry all earlier messages.
3. For an `add`, the receiver reduces the message at the reduction rate.

A copy or an addition between the buffers of one node passes only the third queue, once the lane's
earlier steps are done on that node. A copy is as fast as an addition.

Where CPU cores move the bytes, as within a host, the receiver does the work of all three queues. If
a message is larger than `Costs.cache`, the receiver must also read it from memory a second time to
reduce it.

Nothing else waits. So steps are not barriers, and lanes overlap wherever the queues allow. A late
rank (`Topology.late`) starts all its lanes that much later.

A reducing switch is hardware: it pays one hop delay in place of α_r and α_p, and reduces as fast as
its links deliver. On the emulated fabric, such a switch is a process and pays what a rank pays.
There, a call also takes at least the α_r of all its messages, divided by the machine's cores. And
long messages are played a second time, in the order of time and not of steps: see playback.py.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.model import playback
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.limits import MAX_CROSSINGS, Budget
from allreduce_bench.model.messages import LocalWork, Messages, batches, local_work, messages
from allreduce_bench.model.notices import Notices
from allreduce_bench.model.queues import Floats, Queues
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Ints, Move, Step
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Prediction:
    """A prediction is the outcome of simulating one call."""

    seconds: float  # until the last rank has its result
    steps: int
    sent_bytes: int  # by the busiest rank
    # When each node is done, if links keep the order of the steps.
    finished: Floats = field(compare=False)
    disorder: float = 0.0  # the part of `seconds` that is lost because links do not keep that order


class _Routes(NamedTuple):
    """These are the routes that the messages of one batch take through the network."""

    src: Ints
    dst: Ints
    # For each hop, this has the indices of the messages still under way, and the link of each.
    hops: list[tuple[Ints | slice, Ints]]
    delay: Floats  # each message's seconds from leaving to arriving


class Passage(NamedTuple):
    """A passage records when each message of a batch was sent, carried and reduced.

    The arrays have one entry per message, except for the last two. In `batch`, a message's lane is
    the number of its row of clocks.
    """

    batch: Messages
    overhead: Floats  # the seconds that the sender spent on the message
    issued: Floats  # when the sender had finished that work
    cleared: Floats  # when the message could leave: after the receiver's notice, if it needs one
    link: Ints  # the link that was the last to finish carrying the message
    on_link: Floats  # the seconds that this link took, without the time in its queue
    left: Floats  # when this link finished
    arrived: Floats  # when the message reached the receiver
    busy: NDArray[np.bool_]  # whether the receiver has work to do on the message
    work: Floats  # the seconds of that work
    reducing: Floats  # the part of `work` that is reduction
    ended: Floats  # when the receiver had finished with the message
    ready: Floats  # all clocks, by row and node, before this step
    done: Floats  # all clocks, by row and node, after this batch


class LocalPassage(NamedTuple):
    """This records when the nodes did a batch of copies and additions between their own buffers.

    The simulation gives it to its watchers, as it gives them a `Passage` for a batch of messages.
    """

    batch: LocalWork
    work: Floats  # the seconds of each copy or addition
    ended: Floats
    ready: Floats  # all clocks, by row and node, before this step
    done: Floats  # all clocks, by row and node, after this batch


class Watcher:
    """A watcher observes a simulation as it runs. Subclasses override the methods they need."""

    def grown(self, rows: int) -> None:
        """Note that the simulation now has room for `rows` lanes, each with a clock per node."""

    def sent(self, passage: Passage) -> None:
        """Note that a batch of messages has gone through the queues."""

    def worked(self, passage: LocalPassage) -> None:
        """Note that nodes have done a batch of copies and additions between their own buffers."""

    def stepped(self, rows: list[int]) -> None:
        """Note that a step has ended. `rows` are the rows of clocks whose lanes had moves in it."""


class _Beaten(Exception):
    """The plan is already slower than the time to beat."""


def simulate(
    plan: Plan,
    topology: Topology,
    itemsize: int,
    to_beat: float = math.inf,
    effort: int = MAX_CROSSINGS,
    plays_back: bool = False,
) -> float:
    """Return the seconds that `plan` takes on `topology`.

    Two arguments let a planner compare candidates cheaply. The simulation stops and returns
    infinity as soon as the plan is known to take longer than `to_beat` seconds. It raises
    Unsupported if it needs more than `effort` link crossings.

    `plays_back` adds the slower, more exact simulation of the emulated fabric in playback.py, as
    `predict` always does. Algorithms leave it off when they tune their parameters on every worker.
    """
    try:
        simulation = Simulation(plan, topology, itemsize, to_beat, effort)
        return simulation.run(plays_back=plays_back).seconds
    except _Beaten:
        return math.inf


def predict(plan: Plan, topology: Topology, itemsize: int) -> Prediction:
    """Simulate `plan`, and return its time, its steps and the bytes that it sends.

    If the plan has several redundant schedules, they all load the network at the same time, and
    each rank is done when it finishes the first of them.
    """
    return Simulation(plan, topology, itemsize).run()


class Simulation:
    """A simulation plays one plan through the queues that the module's docstring describes.

    It keeps a clock for each lane on each node. A row of clocks belongs to one lane of one
    alternative, which is one of the plan's schedules, and has a column for each node.
    """

    def __init__(
        self,
        plan: Plan,
        topology: Topology,
        itemsize: int,
        to_beat: float = math.inf,
        effort: int = MAX_CROSSINGS,
    ) -> None:
        self._budget = Budget(plan.name, plan.collective, topology, effort)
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
        for rank, seconds in topology.late:
            self.start[rank] = seconds
        self.rows: dict[tuple[int, int], int] = {}  # the row for each (alternative, lane)
        self._ready = np.empty((0, nodes))  # the clocks as they were before the current step
        self._done = np.empty((0, nodes))  # the clocks, including the current step so far
        self._sent = np.zeros(nodes, dtype=np.int64)  # the elements that each node has sent
        self._messages = 0
        self._last_routes: _Routes | None = None
        # Without a delay, the fitted figures already include the cost of notices.
        waits = isinstance(costs, FabricCosts) and costs.notices and any(costs.delays)
        self._notices = Notices(plan, topology, self.rows, self.start) if waits else None

    def run(self, watchers: Sequence[Watcher] = (), plays_back: bool = True) -> Prediction:
        """Play all steps of the plan, report them to `watchers`, and return the prediction."""
        self._watchers = watchers
        schedules = [start() for start in self._plan.schedules]
        steps = sum(map(self._advance, itertools.zip_longest(*schedules, fillvalue=())))
        finished = np.min([self._finished(number) for number in range(len(schedules))], axis=0)
        ranks = self._topology.live_ranks
        sent_bytes = int(self._sent[ranks].max()) * self._itemsize
        seconds = float(finished[ranks].max())
        costs, disorder = self._topology.costs, 0.0
        if isinstance(costs, FabricCosts):
            seconds = max(seconds, self._messages * costs.overhead / costs.cores)
            total_bytes = int(self._sent.sum()) * self._itemsize
            is_wanted = plays_back and len(schedules) == 1 and seconds < self._to_beat
            if is_wanted and playback.is_worthwhile(self._messages, total_bytes):
                played = playback.play(self._plan, self._topology, self._itemsize)
                disorder = max(0.0, played - seconds)
        return Prediction(seconds + disorder, steps, sent_bytes, finished, disorder)

    def last_row(self, node: int) -> int | None:
        """Return the row of clocks for the lane in which `node` finished last.

        Of several redundant schedules, only the one that the node completed first counts. Return
        None if that schedule has no lanes.
        """
        first = min(range(len(self._plan.schedules)), key=lambda n: self._finished(n)[node])
        rows = (row for (number, _), row in self.rows.items() if number == first)
        return max(rows, key=lambda row: self._done[row, node], default=None)

    def _advance(self, alternatives: Sequence[Step]) -> bool:
        """Play the next step of each redundant schedule. Return whether it moved any data."""
        # From here on, a move's `lane` is its row of clocks, so that alternatives stay apart.
        moves = [
            Move(*move[:7], self._row(number, move.lane), *move[8:])
            for number, step in enumerate(alternatives)
            for move in sorted(step, key=attrgetter("lane"))
        ]
        self._budget.begin_step(sum(len(move.src) for move in moves))
        moved = False
        for batch in batches(moves):
            found = messages(batch, self._topology.nodes, self._plan.widens)
            transfers = sum(len(move.src) for move in batch)
            self._budget.begin_batch(transfers, int(found.elements.sum()), found.length)
            if local := local_work(batch):
                self._work(local)
                moved = True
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
        """Return when each node has finished all lanes of schedule number `alternative`."""
        rows = [row for (number, _), row in self.rows.items() if number == alternative]
        return np.maximum(self._done[rows].max(axis=0, initial=0.0), self.start)

    def _row(self, alternative: int, lane: int) -> int:
        """Return the row of clocks for `lane` of schedule number `alternative`, or add one."""
        row = self.rows.setdefault((alternative, lane), len(self.rows))
        if row == len(self._ready):
            self._budget.check_clocks(row + 1, len(self.start))
            fresh = np.tile(self.start, (row // 2 + 1, 1))
            self._ready, self._done = (np.vstack((a, fresh)) for a in (self._ready, self._done))
            for watcher in self._watchers:
                watcher.grown(len(self._ready))
        return row

    def _work(self, batch: LocalWork) -> None:
        """Queue a batch of local copies and additions at their nodes, and advance the clocks."""
        ready, done = self._ready.reshape(-1), self._done.reshape(-1)
        clock = batch.lane * self._topology.nodes + batch.node
        if self._topology.costs.by_cores:  # this costs as much per byte as a message, but no α_r
            work = batch.elements * self._wire_time.max(initial=0)
            work += batch.added * self._reduce_time[batch.node]
        else:
            work = batch.elements * self._reduce_time[batch.node]
        ended = self._reducers.serve(batch.node, ready[clock], work)
        if ended.max() > self._to_beat:
            raise _Beaten
        np.maximum.at(done, clock, ended)
        for watcher in self._watchers:
            watcher.worked(LocalPassage(batch, work, ended, ready, done))

    def _send(self, batch: Messages) -> None:
        """Queue a batch of messages at senders, links and receivers, and advance the clocks."""
        src, dst = batch.src, batch.dst
        ready, done = self._ready.reshape(-1), self._done.reshape(-1)
        row = batch.lane * self._topology.nodes
        sender, receiver = row + src, row + dst
        issued = self._senders.serve(src, ready[sender], self._overhead[src])
        route = self._route(src, dst)
        costs = self._topology.costs
        work = np.multiply(batch.added, self._reduce_time[dst])
        # Only watchers need to know each message's slowest link and its seconds on that link.
        slowest = (np.zeros_like(src), np.zeros(len(src))) if self._watchers else None
        cleared = issued
        if self._notices:
            cleared = np.maximum(issued, self._notices.sent(batch) + route.delay)
        if costs.by_cores:
            left = issued
            fetched_again = batch.added * (batch.elements > costs.cache // self._itemsize)
            work += (batch.elements + fetched_again) * self._wire_time.max() + costs.overhead
        else:
            left = self._carry(route, batch.elements.astype(float), cleared, slowest)
        arrived = left + route.delay
        if (eager := costs.eager // self._itemsize) < batch.elements.max():
            arrived += 2 * route.delay * (batch.elements > eager)
        # From here on, `arrived` includes the receiver's work, and watchers need the time before.
        reached = arrived.copy() if slowest else arrived
        busy = batch.elements if costs.by_cores else batch.added
        if busy_count := np.count_nonzero(busy):
            adds = slice(None) if busy_count == len(src) else np.flatnonzero(busy)
            start = np.maximum(arrived[adds], ready[receiver[adds]])
            arrived[adds] = self._reducers.serve(dst[adds], start, work[adds])
        if arrived.max() > self._to_beat:
            raise _Beaten
        np.maximum.at(done, sender, left)
        np.maximum.at(done, receiver, arrived)
        np.add.at(self._sent, src, batch.elements)
        self._messages += len(src)
        if slowest:
            slowest_link, on_link = slowest
            passage = Passage(
                batch=batch,
                overhead=self._overhead[src],
                issued=issued,
                cleared=cleared,
                link=slowest_link,
                on_link=on_link,
                left=left,
                arrived=reached,
                busy=busy > 0,
                work=work,
                reducing=np.multiply(self._reduce_time[dst], batch.added, dtype=float),
                ended=arrived,
                ready=ready,
                done=done,
            )
            for watcher in self._watchers:
                watcher.sent(passage)

    def _route(self, src: Ints, dst: Ints) -> _Routes:
        """Return the routes from `src` to `dst`, reusing the last batch's if they are the same."""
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
        """Queue the messages on every link of their routes, and return when each has left.

        A message has left when its slowest link has carried it. If the two arrays of `slowest` are
        given, they are filled with that link and with the seconds that the link took.
        """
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
