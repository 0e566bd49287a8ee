"""`stable` adds in one fixed order, whatever the length, the position and the collective.

The order is a binary tree over the ranks of each host, and then one over the hosts, as
schedule/order.py defines it. Four forms follow that tree, and a formula chooses one for each size:

- `oneshot` and `twoshot` exchange whole vectors or shards among all members at once.
- `doubling` and `halving` do so in stages, among 2, 4 or 8 members at a time.

Where hosts have several ranks, each host first reduces shards in one step, the form runs across the
hosts on each shard, and one more step hands the shards out. Long vectors then go in chunks, so that
the links within hosts and those between them are busy together.

A partial sum of 16-bit floats is kept and sent as a float32, so the result is rounded only once.

A reduce keeps the transfers of the allreduce that the root needs, so it gives the same bits. An
all-to-all, a sendrecv and a broadcast reduce nothing, and ignore the form. The first two send each
block straight to its receiver. A broadcast reaches one rank on each host: straight from the root,
along a binomial tree, or along a pipelined chain. That rank passes the data to the rest of its
host.

Source: our own. Restrictions: at most 4,096 ranks on one of several hosts. No pair that the form
joins may be cut, since relabelling the ranks would change the order.
Cost: that of the algorithm that the form is named after, plus two steps within hosts. Wide partial
sums take twice the bytes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Literal, NamedTuple

import numpy as np

from allreduce_bench.algorithms.oneshot import exchange
from allreduce_bench.algorithms.rmult import multiplying
from allreduce_bench.algorithms.shared import rooted
from allreduce_bench.algorithms.shared.context import Chunks, Context, algorithm, planned
from allreduce_bench.algorithms.shared.direct import (
    DIRECT,
    MAX_ALL_TO_ALL,
    direct,
    require_all_to_all,
)
from allreduce_bench.algorithms.twoshot import direct_allreduce
from allreduce_bench.collectives import ALLREDUCE, BROADCAST
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.combinators import folded, framed, nested, pipelined, reordered
from allreduce_bench.schedule.halves import wrapped
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Mark, Move, Pattern, Schedule, Step, add, copy
from allreduce_bench.topology.graph import Costs
from allreduce_bench.transport_names import shares_memory, uses_sockets

Form = Literal["oneshot", "twoshot", "doubling", "halving"]
_DIRECT: tuple[Form, ...] = ("oneshot", "twoshot")
_IN_STAGES: tuple[Form, ...] = ("doubling", "halving")
_RADIX_BITS = (1, 2, 3)  # a stage of doubling or halving joins 2, 4 or 8 members
_MOST_CHUNKS = 8
# TCP flows that share a link end at different times, and the link is partly idle in between. On
# emulated links, steps with three peers took a few percent longer than steps with one.
_UNEVEN_FLOWS = 1.04
_MEMORY_BANDWIDTH = 10e9  # bytes per second between two ranks that share memory
_MOST_TRANSFERS = 1 << 18  # in one step of all to all, where the form is left to the formula


class _Stages(NamedTuple):
    """This class describes the stages in which `members` members run one form, such as `halving`.

    In stage i, groups of `factors[i]` members exchange data. Members beyond the product of the
    `factors` send their input first, and get the result last.
    """

    form: Form
    members: int
    factors: tuple[int, ...]

    @property
    def in_shards(self) -> bool:
        """Whether the form exchanges shards, and not whole vectors."""
        return self.form in ("twoshot", "halving")


class _Choice(NamedTuple):
    """A choice is one way to run `stable`, with its estimated time."""

    seconds: float
    stages: _Stages
    shards: int = 0  # how many each host first reduces; 0 if the stages run on all ranks
    chunks: int = 1


@algorithm(collectives=["allreduce", "broadcast", *DIRECT])
def stable(
    group: Group, context: Context, form: Form | None = None, chunks: Chunks | None = None
) -> Plan:
    """The same bits at any length and in any collective; 16-bit floats are rounded once."""
    kind = context.collective
    if kind.name in DIRECT:
        return planned("stable", direct(kind, context.topology), group).remarked("direct")
    hosts = _members_by_host(group, context)
    if kind.name == BROADCAST.name:
        return _broadcast(group, context, hosts, chunks)
    if not kind.in_blocks:  # a reduce and a barrier are made from the allreduce
        context = replace(context, collective=ALLREDUCE)
    choices = list(_choices(hosts, context.size(group), context, form))
    if not choices:
        raise Unsupported(
            f"stable:form={form} has no {context.collective.title}; "
            "use form=twoshot or form=halving, or leave it out"
        )
    _, stages, shards, best_chunks = min(choices, key=lambda choice: choice.seconds)
    chunks = chunks or best_chunks
    require_all_to_all(max(stages.factors, default=1))

    pattern, remarks = _pattern(stages), []
    if len(stages.factors) > 1:
        remarks.append(f"stages of {'x'.join(map(str, stages.factors))}")
    if shards:
        require_all_to_all(max(map(len, hosts)))
        pattern = framed(pattern, partial(_across_hosts, list(map(len, hosts)), shards))
        remarks.append(f"across {len(hosts)} hosts")
    pattern = wrapped(pattern, lambda each: lambda members: _marked(each(members)))
    name = f"stable:form={stages.form}"
    if chunks > 1:
        pattern, name = pipelined(pattern, chunks, chunks), f"{name},chunks={chunks}"
    if (order := list(chain(*hosts))) != list(range(len(group))):
        pattern = reordered(order, pattern)
    plan = planned(name, pattern, group).remarked(", ".join(remarks))
    return replace(plan, widens=context.itemsize == 2)


def _members_by_host(group: Group, context: Context) -> list[list[int]]:
    """Return each host's members in rank order, with hosts ordered by their lowest rank.

    If the ranks do not really run on several hosts, the topology's servers or leaf switches count
    as hosts.
    """
    topology, nodes = context.topology, group.node.tolist()
    host_of: Sequence[int] = context.case.hosts if context.case else ()
    if len(set(host_of)) < 2:
        host_of = topology.homes
        if host_of and topology.slots:
            host_of = [host_of[slot] for slot in topology.slots]
    hosts = defaultdict(list)
    for member in sorted(range(len(nodes)), key=nodes.__getitem__):
        hosts[host_of[nodes[member]] if host_of else 0].append(member)
    return list(hosts.values())


def _broadcast(group: Group, context: Context, hosts: list[list[int]], chunks: int | None) -> Plan:
    """Return a broadcast that sends the data to one member of each host, which passes it on.

    `hosts` lists the members on each host. The hosts are joined by a star, a binomial tree or a
    chain, whichever is estimated to be fastest.
    """
    if len(hosts) == 1 and not (context.case and shares_memory(context.case.transport)):
        # Without shared memory, every message costs its sender a copy, so treat each rank as a
        # host.
        hosts = [[member] for member in hosts[0]]
    root = rooted.root_of(group, context)
    hosts = sorted(hosts, key=lambda own: root not in own)
    leaders = np.array([root, *(own[0] for own in hosts[1:])])
    parent = np.empty(len(group), np.int64)
    parent[list(chain(*hosts))] = np.repeat(leaders, list(map(len, hosts)))

    shapes = {
        "direct": rooted.star_tree,
        "binomial": rooted.binomial_tree,
        "chain": rooted.chain_tree,
    }
    trees = {name: shape(len(hosts)) for name, shape in shapes.items()}

    def estimate(name: str) -> rooted.Estimate:
        children = np.count_nonzero(trees[name] == 0)  # the root has the most children of any node
        per_byte = children / context.bandwidth
        return rooted.estimate(group, context, trees[name][None], per_byte, chunks)

    best = min(trees, key=estimate)
    parent[leaders] = np.where(trees[best] < 0, -1, leaders[trees[best]])
    count = estimate(best).chunks
    name = f"stable:chunks={count}" if count > 1 else "stable"
    across = f" across {len(hosts)} hosts" if 1 < len(hosts) < len(group) else ""
    pattern = rooted.pipeline(parent[None], count, reduces=False)
    return planned(name, pattern, group).remarked(best + across)


# The schedule


def _pattern(stages: _Stages) -> Pattern:
    """Return the pattern that runs `stages`. `_marked` later sets the order of its additions."""
    if not stages.in_shards:
        pattern = multiplying(stages.factors) if len(stages.factors) > 1 else exchange
    else:
        pattern = direct_allreduce
        for factor in reversed(stages.factors[:-1]):
            pattern = nested(factor, direct_allreduce.scatter, pattern, direct_allreduce.gather)
    return folded(math.prod(stages.factors), pattern)


def _across_hosts(
    sizes: list[int], shards: int, inner: Pattern, reduces: bool, gathers: bool, group: Group
) -> Schedule:
    """Reduce shards within each host, run `inner` across the hosts, and distribute the shards.

    `sizes` gives the number of ranks on each host. Every host cuts the vector into `shards` shards,
    and divides them among its ranks. So on a small host, one rank owns several shards.
    """
    counts, shard = np.array(sizes)[:, None], np.arange(shards)
    owners = np.cumsum(counts)[:, None] - counts + shard * counts // shards  # by host and shard
    host = np.repeat(np.arange(len(sizes)), sizes)
    member, part = np.nonzero(owners[host] != np.arange(len(group))[:, None])
    others = group[member].part(part, shards)
    served_by = group[owners[host[member], part]].within(others)
    if reduces:
        yield [add(others, to=served_by)]
    yield from inner(group[owners].part(shard, shards))
    if gathers:
        yield [copy(served_by, to=others)]


def _marked(schedule: Schedule) -> Iterator[Step]:
    """Yield the steps of `schedule`, with flags that tell the executor how to add; see `Mark`.

    Every addition is flagged to follow the fixed tree order. Its result is flagged as unfinished if
    the next step also adds. Its input is flagged as a partial sum if the sender has added before.
    This relies on all sums being completed in the last step that adds.
    """
    has_added = np.empty(0, np.int64)
    for step, following in pairwise(chain(schedule, [[]])):
        marks = Mark.TREE
        if any(move.op == "add" for move in following):
            marks |= Mark.UNFINISHED
        moves: list[Move] = []
        for move in step:
            if move.op == "copy":
                moves.append(move)
            elif not len(has_added) or not (is_partial := np.isin(move.src, has_added)).any():
                moves.append(move._replace(marks=marks))
            else:
                moves.append(move.only(is_partial)._replace(marks=marks | Mark.PARTIAL))
                if not is_partial.all():
                    moves.append(move.only(~is_partial)._replace(marks=marks))
        if marks & Mark.UNFINISHED:
            has_added = np.unique(np.concatenate([has_added, *(move.dst for move in step)]))
        yield moves


# The choice of a form


@dataclass(frozen=True)
class _Links:
    """This class estimates the time of steps in which all members send over equal links."""

    context: Context
    bandwidth: float
    in_memory: bool = False  # the members share memory, so the network's costs do not apply
    on_sockets: bool = False

    def shared_by(self, senders: int) -> "_Links":
        """Return these links with the bandwidth that each of a host's `senders` ranks gets.

        Over sockets the ranks share one network interface. Otherwise the bandwidth is unchanged.
        """
        case = self.context.case
        if case and uses_sockets(case.transport, len(set(case.hosts))):
            return replace(self, bandwidth=self.bandwidth / senders, on_sockets=True)
        return self

    def step(self, peers: int, size: float, adds: bool) -> float:
        """Return the seconds in which each member sends `size` bytes to each of its `peers`."""
        if not peers:
            return 0.0
        costs, overhead = self.context.costs, self.context.overhead
        if self.in_memory:
            costs, overhead = Costs(), Costs.overhead
        latency = costs.latency * (3 if size > costs.eager else 1)
        carrying, adding = size / self.bandwidth, size / costs.reduce_rate if adds else 0.0
        if self.on_sockets and peers > 1:
            carrying *= _UNEVEN_FLOWS
        # Each message passes three queues in turn, and the slowest of them sets the pace.
        queues = [overhead, carrying, adding]
        if costs.by_cores:  # the receiver does all the work but the sending
            queues = [overhead, sum(queues)]
        elif self.on_sockets:  # the thread that drives the sockets also adds
            queues = [overhead, carrying + adding]
        return latency + sum(queues) + (peers - 1) * max(queues)

    def run(self, stages: _Stages, size: float, is_partial: bool) -> float:
        """Return the estimated seconds that `stages` take on a vector of `size` bytes.

        `is_partial` says that the inputs are already partial sums, which may take twice the bytes.
        """
        kind = self.context.collective
        wide = 2 if self.context.itemsize == 2 else 1  # the size of a partial sum, in elements
        width = wide if is_partial else 1  # the size of the values that are sent next
        seconds = 0.0

        def both_ways(peers: int, size: float, returns: bool) -> float:
            there = self.step(peers, size * width, adds=True) if kind.reduces else 0.0
            back = self.step(peers, size, adds=False) if kind.is_replicated and returns else 0.0
            return there + back

        if math.prod(stages.factors) < stages.members:
            seconds += both_ways(1, size, returns=True)
            if kind != ALLREDUCE:  # the blocks must be handed over
                seconds += self.step(2, size / stages.members, adds=False)
            width = wide
        for factor in stages.factors:
            if stages.in_shards:
                size /= factor
            seconds += both_ways(factor - 1, size, returns=stages.in_shards)
            width = wide
        return seconds


def _choices(
    hosts: list[list[int]], size: int, context: Context, form: Form | None
) -> Iterator[_Choice]:
    """Yield each way to run `stable` on `hosts`, with its estimated time for `size` bytes.

    `hosts` lists the members on each host. If `form` is given, only that form is considered.
    """
    sizes = set(map(len, hosts))
    ranks, largest = sum(map(len, hosts)), max(sizes)
    is_flat = len(hosts) == 1 or largest == 1
    rates = context.topology.bandwidth
    is_even = len(rates) > 0 and rates.min() == rates.max()  # then no route need be looked up
    between = _Links(context, float(rates[0]) if is_even else context.bandwidth)
    # Over equal hosts of 2, 4, 8, … ranks, the tree is the same as that over all ranks.
    if is_flat or (len(sizes) == 1 and largest.bit_count() == 1):
        for stages in _forms(ranks, 1, context, form):
            if is_flat or not stages.in_shards:
                seconds = between.shared_by(largest).run(stages, size, is_partial=False)
                yield _Choice(seconds, stages)
    if is_flat:
        return

    first, second = context.topology.live_ranks[max(hosts, key=len)[:2]].tolist()
    within = _Links(context, context.bandwidth_between(first, second))
    if context.case and shares_memory(context.case.transport) and len(set(context.case.hosts)) > 1:
        within = _Links(context, _MEMORY_BANDWIDTH, in_memory=True)
    shard_counts = (largest, 1) if context.collective == ALLREDUCE else (largest,)
    for shards in shard_counts:
        # The ranks of the smallest host own the most shards each, and send them all.
        owned = -(-shards // min(sizes)) / shards
        gathering = _Stages("twoshot", largest, (largest,))
        for stages in _forms(len(hosts), shards, context, form):
            chunk_counts = (1, 2, 4, _MOST_CHUNKS) if stages.in_shards and shards > 1 else (1,)
            for chunks in chunk_counts:
                inside = within.run(gathering, size / chunks * largest / shards, is_partial=False)
                across = between.shared_by(min(shards, *sizes))
                outside = across.run(stages, size / chunks * owned, is_partial=True)
                seconds = inside + outside + (chunks - 1) * max(inside, outside)
                # A real executor overlaps less than the model, so chunks must gain clearly.
                yield _Choice(seconds * (1 + chunks / 50), stages, shards, chunks)


def _forms(members: int, siblings: int, context: Context, form: Form | None) -> Iterator[_Stages]:
    """Yield the possible stages for `members` members: of `form`, or of every form if it is None.

    `siblings` such groups run at once. That count limits the size of an all-to-all step.
    """
    bits = members.bit_length() - 1
    stages = []
    if form or (members <= MAX_ALL_TO_ALL and members**2 * siblings <= _MOST_TRANSFERS):
        stages += [_Stages(name, members, (members,)) for name in _DIRECT]
    for radix in _RADIX_BITS:
        whole, rest = divmod(bits, radix)
        factors = (1 << radix,) * whole + ((1 << rest,) if rest else ())
        if radix == 1 or len(factors) > 1:
            stages += [_Stages(name, members, factors) for name in _IN_STAGES]
    for each in stages:
        if form in (None, each.form) and (each.in_shards or context.collective == ALLREDUCE):
            yield each
