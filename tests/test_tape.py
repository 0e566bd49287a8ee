"""Tapes, replayed under the harshest rules: nothing is buffered, and data lands when it can."""

from collections import deque

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.lowering import OWN, Fold, Message, lower, split
from allreduce_bench.schedule.steps import Group, add, copy
from allreduce_bench.schedule.tape import Start, Wait, assemble, batched
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
CASES = [
    *((algo, "full", ranks) for algo in REGISTRY.candidates for ranks in (1, 2, 5, 6)),
    ("hring:width=2,lanes=6", "hypercube", 8),
    ("tree:chunks=5", "hypercube", 8),
    ("switch:mode=burst,chunks=9,window=2", "switch:radix=2", 4),
    ("collab:share=0.5", "nvlink:gpus=3", 3),
]


def programs_of(algo, topo, ranks, count, longest=1 << 62):
    topology = load_topology(topo, ranks)
    tables = split(REGISTRY.plan(algo, topology, count, 4).schedules[0](), topology.nodes)
    return [lower(table, node, node >= ranks, longest) for node, table in enumerate(tables)]


def replay(tapes, buffers, tagged, early):
    """A message moves as soon as both ends have started it (`early`), or only once waited for."""
    scratch = [np.zeros(tape.scratch, int) for tape in tapes]
    left = [deque(tape.instructions) for tape in tapes]
    started, matched, done = {}, {}, set()

    def view(node, number, lo=None, hi=None):
        envelope = tapes[node].envelopes[number]
        lo, hi = (envelope.lo, envelope.hi) if lo is None else (lo, hi)
        if number == OWN or envelope.scratch is None:
            return buffers[node][lo:hi]
        return scratch[node][envelope.scratch + lo - envelope.lo :][: hi - lo]

    def deliver(end):
        send, receive = matched[end]
        view(*receive)[:] = view(*send)
        done.update((send, receive))

    def advance(node):
        each = left[node][0]
        if isinstance(each, Start):
            envelope = tapes[node].envelopes[each.envelope]
            pair = (node, envelope.peer) if envelope.outgoing else (envelope.peer, node)
            queues = started.setdefault((*pair, tagged and envelope.tag), (deque(), deque()))
            queues[not envelope.outgoing].append((node, each.envelope))
            if all(queues):
                ends = tuple(queue.popleft() for queue in queues)
                matched.update(dict.fromkeys(ends, ends))
                if early:
                    deliver(ends[0])
        elif isinstance(each, Wait):
            if (node, each.envelope) not in matched:
                return False
            if (node, each.envelope) not in done:
                deliver((node, each.envelope))
        else:
            buffers[node][each.lo : each.hi] = sum(view(node, s, *each[:2]) for s in each.sources)
        left[node].popleft()
        return True

    while any(left):
        assert sum(advance(node) for node in range(len(tapes)) if left[node]), "deadlock"


@given(
    case=st.sampled_from(CASES),
    count=st.sampled_from([0, 1, 5, 127, 1000, 4099]),
    layout=st.sampled_from(["ahead", "tight", "batched"]),
    longest=st.sampled_from([100, 1 << 30]),
    early=st.booleans(),
)
def test_every_layout_gives_the_sum_without_deadlock(case, count, layout, longest, early):
    try:
        programs = programs_of(*case, count, longest)
    except Unsupported:
        assume(False)
    room = {"ahead": 2 * count, "tight": count // 4 + 1, "batched": 0}[layout]
    tapes = [assemble(batched(p) if layout == "batched" else p, room) for p in programs]
    buffers = list(np.random.default_rng(0).integers(1 << 40, size=(len(tapes), count)))
    right = sum(buffers[: case[2]])
    replay(tapes, buffers, tagged=layout != "batched", early=early)
    assert all((buffer == right).all() for buffer in buffers[: case[2]])
    assert all(p.hi - p.lo <= longest for tape in tapes for p in tape.envelopes)


def test_a_ring_posts_its_receives_ahead_within_one_buffer():
    tape = assemble(programs_of("ring", "full", 8, 8192)[3], room=2 * 8192)
    first_wait = next(i for i, each in enumerate(tape.instructions) if isinstance(each, Wait))
    posted = [tape.envelopes[each.envelope] for each in tape.instructions[:first_wait]]
    assert sum(not envelope.outgoing for envelope in posted) == 7
    assert tape.scratch == 7 * 1024
    assert sum(isinstance(each, Fold) for each in tape.instructions) == 7  # copies land in place


def test_touching_spans_for_one_peer_are_one_message():
    group = Group.of([0, 1], 10)
    step = [add(group[0].part(0, 2), to=group[1]), copy(group[0].part(1, 2), to=group[1])]
    (stage,) = lower(split([step], 2)[1], 1)
    assert stage.receives == (Message(0, 0, 10),)
    assert stage.folds == (Fold(0, 5, (0, OWN)), Fold(5, 10, (0,)))


def test_values_combine_by_position_not_by_node():
    group = Group.of([2, 0, 1], 4)
    step = [add(group, to=group.shift(distance)) for distance in (1, 2)]
    for node, table in enumerate(split([step], 3)):
        (stage,) = lower(table, node)
        holders = [node if s == OWN else stage.receives[s].peer for s in stage.folds[0].sources]
        assert holders == [2, 0, 1]
