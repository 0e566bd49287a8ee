"""Tapes, replayed under the harshest rules: nothing is buffered, and data lands when it can."""

from collections import deque
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from conftest import HALVES_AND_WHOLE

from allreduce_bench.collectives import ALLREDUCE
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.tape.placing import Frame, placed
from allreduce_bench.schedule.lowering import OWN, Fold, Message, lower, split
from allreduce_bench.schedule.steps import Group, add, copy
from allreduce_bench.schedule.tape import Area, Combine, Start, Wait, assemble, batched
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
HOMES = {"switch": "switch", "rail": "rail", "collab": "nvlink"}  # these refuse `full`
CASES = [
    *((a, HOMES.get(a, "full"), ranks) for a in REGISTRY.candidates() for ranks in (1, 2, 5, 6)),
    ("hring:width=2,lanes=6", "hypercube", 8),
    ("tree:chunks=5", "hypercube", 8),
    ("switch:mode=burst,chunks=9,window=2", "switch:radix=2", 4),
    ("collab:share=0.5", "nvlink:gpus=3", 3),
]
COUNTS = (0, 1, 5, 127, 1000, 4099)
HOSTS = {
    "apart": lambda a, b: False,
    "one": lambda a, b: True,
    "pairs": lambda a, b: a // 2 == b // 2,
}
INPUTS = np.random.default_rng(0).integers(1 << 40, size=(16, max(COUNTS)))
POISON = 1 << 50


def programs_of(algo, topo, ranks, count, longest=1 << 62):
    topology = load_topology(topo, ranks)
    tables = split(REGISTRY.plan(algo, topology, count, 4).schedules[0](), topology.nodes)
    return [lower(table, node, node >= ranks, longest) for node, table in enumerate(tables)]


def replay(tapes, operands, tagged, early, racing):
    """A message moves as soon as both ends have started it (`early`), or only once waited for.

    A shared one is copied to a slot as it starts, and the receiver's folds read that slot. One
    slot serves all who get a span in a step, so only the first of those starts fills it.
    Nodes take turns, each for one instruction, or until it must wait (`racing`).
    """
    scratch = [np.full(tape.scratch, POISON) for tape in tapes]
    slots, filled, packed = {}, {}, {}
    for node, tape in enumerate(tapes):
        for sent in (e for e in tape.envelopes if e.shared and e.outgoing):
            slots[node, sent.peer, sent.tag] = (node, sent.step, sent.lo, sent.hi)
    left = [deque(tape.instructions) for tape in tapes]
    started, matched, done = {}, {}, set()

    def memory(node, location, length):
        if location.area != Area.SLOT:
            whole = dict(zip(Area, (*operands[node], scratch[node])))[location.area]
            assert 0 <= location.at <= len(whole) - length
            return whole[location.at :][:length]
        envelope = tapes[node].envelopes[location.envelope]
        blank = np.full(envelope.hi - envelope.lo, POISON)
        if envelope.outgoing:
            return packed.setdefault(slots[node, envelope.peer, envelope.tag], blank)[
                location.at :
            ][:length]
        return filled.get(slots[envelope.peer, node, envelope.tag], blank)[location.at :][:length]

    def view(node, number):
        envelope = tapes[node].envelopes[number]
        return memory(node, envelope.location, envelope.hi - envelope.lo)

    def deliver(end):
        send, receive = matched[end]
        view(*receive)[:] = view(*send)
        done.update((send, receive))

    def advance(node):
        each = left[node][0]
        envelope = None if isinstance(each, Combine) else tapes[node].envelopes[each.envelope]
        if envelope and envelope.shared:
            if envelope.outgoing and isinstance(each, Start):
                span = view(node, each.envelope)
                filled.setdefault(slots[node, envelope.peer, envelope.tag], span.copy())
            awaited = not envelope.outgoing and isinstance(each, Wait)
            if awaited and slots[envelope.peer, node, envelope.tag] not in filled:
                return False
        elif isinstance(each, Start):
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
            total = sum(memory(node, source, each.length) for source in each.sources)
            memory(node, each.target, each.length)[:] = total
        left[node].popleft()
        return True

    def turn(node):
        moved = advance(node)
        while racing and left[node] and advance(node):
            pass
        return moved

    while any(left):
        assert sum(turn(node) for node in range(len(tapes)) if left[node]), "deadlock"


def require_the_sum(tapes, ranks, count, tagged=True, early=True, racing=True):
    buffers = INPUTS[: len(tapes), :count].copy()
    tapes = [placed(tape, Frame(count)) for tape in tapes]
    replay(tapes, [(buffer, buffer) for buffer in buffers], tagged, early, racing)
    assert (buffers[:ranks] == INPUTS[:ranks, :count].sum(axis=0)).all(), "wrong sum"


def tapes_of(programs, room, together):
    """The nodes of one host, which are `together`, share memory."""
    nodes = range(len(programs))
    return [assemble(programs[a], room, {b for b in nodes if together(a, b)}) for a in nodes]


@pytest.mark.parametrize(("algo", "topo", "ranks"), CASES)
def test_every_layout_gives_the_sum_without_deadlock(algo, topo, ranks):
    for count, longest in [*product(COUNTS, [1 << 30]), (127, 100), (1000, 100)]:
        programs = programs_of(algo, topo, ranks, count, longest)
        for (layout, room), hosts in product(
            {"ahead": 2 * count, "tight": count // 4 + 1, "batched": 0}.items(), HOSTS
        ):
            if layout == "batched" and hosts != "apart":
                continue  # no backend that batches has shared slots
            stages = list(map(batched, programs)) if layout == "batched" else programs
            tapes = tapes_of(stages, room, HOSTS[hosts])
            assert all(p.hi - p.lo <= longest for tape in tapes for p in tape.envelopes)
            timings = (True,) if hosts == "one" else (True, False)  # slots know no `early`
            for early, racing in product(timings, (True, False) if hosts == "apart" else (True,)):
                print(count, longest, layout, hosts, early, racing)
                require_the_sum(tapes, ranks, count, layout != "batched", early, racing)


@pytest.mark.parametrize("kind", HALVES_AND_WHOLE, ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("algo", "topo", "ranks"),
    [
        *((a, "full", n) for a in ("ring", "halving", "circulant", "twoshot") for n in (1, 2, 6)),
        ("hring:width=1,lanes=3", "hypercube", 8),
        ("rail:group=1", "rail:servers=2,gpus=2", 4),
    ],
)
def test_each_collective_reads_its_input_and_fills_its_output(algo, topo, ranks, kind):
    """Also as a tile, whose blocks lie further apart than they are long."""
    topology, blocks = load_topology(topo, ranks), 1 if kind == ALLREDUCE else ranks
    for block, gap, in_place, hosts, early in product(
        (1, 131), (0, 3), (True, False), HOSTS, (True, False)
    ):
        count, pitch = block * blocks, block + gap
        plan = REGISTRY.plan(algo, topology, count, 4, None, kind)
        programs = [lower(table, n) for n, table in enumerate(split(plan.schedules[0](), ranks))]
        vectors = INPUTS[:ranks, : pitch * blocks].reshape(ranks, blocks, pitch)
        right = vectors.sum(0) if kind.reduces else vectors[range(ranks), range(ranks)]
        operands, tapes = [], tapes_of(programs, 2 * count, HOSTS[hosts])
        for rank, vector in enumerate(vectors):
            given, own = vector.copy(), rank % blocks
            owed = given if in_place else np.full_like(given, POISON)
            operands.append(
                (given if kind.reduces else given[own], owed if kind.is_replicated else owed[own])
            )
            frame = Frame(count, kind, in_place, plan.layout(0), own, block, pitch, ranks=ranks)
            tapes[rank] = placed(tapes[rank], frame)
        replay(tapes, [(a.ravel(), b.ravel()) for a, b in operands], True, early, True)
        for rank, (given, owed) in enumerate(operands):
            assert (owed == (right if kind.is_replicated else right[rank]))[..., :block].all()
            assert (
                in_place
                or (given == (vectors[rank] if kind.reduces else vectors[rank, rank])).all()
            )


def test_out_of_place_a_ring_copies_nothing():
    tape = assemble(programs_of("ring", "full", 4, 4000)[1], 8000)
    combines = [
        each
        for each in placed(tape, Frame(4000, in_place=False)).instructions
        if isinstance(each, Combine)
    ]
    assert [len(each.sources) for each in combines] == [2] * 3


def matches(tape, each, kind, outgoing):
    return isinstance(each, kind) and tape.envelopes[each.envelope].outgoing == outgoing


def never_waits_for_a_receive(tape):
    return [each for each in tape.instructions if not matches(tape, each, Wait, outgoing=False)]


def sends_everything_at_once(tape):
    return sorted(tape.instructions, key=lambda each: not matches(tape, each, Start, outgoing=True))


def waits_before_it_sends(tape):
    return sorted(tape.instructions, key=lambda each: matches(tape, each, Start, outgoing=True))


@pytest.mark.parametrize("hosts", HOSTS)
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (never_waits_for_a_receive, "wrong sum"),
        (sends_everything_at_once, "wrong sum"),
        (waits_before_it_sends, "deadlock"),
    ],
)
def test_the_replay_finds_a_planted_fault(fault, symptom, hosts):
    tapes = tapes_of(programs_of("ring", "full", 5, 1000), 2000, HOSTS[hosts])
    require_the_sum(tapes, 5, 1000)
    with pytest.raises(AssertionError, match=symptom):
        require_the_sum([replace(t, instructions=tuple(fault(t))) for t in tapes], 5, 1000)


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
