"""Moves that name their buffers: the proof and the tapes, against a plain reading of the steps."""

import random
from itertools import product

import numpy as np
import pytest
from test_tape import HOSTS, POISON, replay

from allreduce_bench import Group, Plan, add, copy
from allreduce_bench.collectives import ALLREDUCE, ALLTOALL, COLLECTIVES
from allreduce_bench.collectives.alltoall import Alltoall
from allreduce_bench.collectives.kind import EVERY
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.tape.layout import Role, lay_out
from allreduce_bench.schedule.checker import Demands, ScheduleError, check
from allreduce_bench.schedule.lowering import Piece, Transfer, lower, split
from allreduce_bench.schedule.steps import BufferName
from allreduce_bench.schedule.terms import with_terms
from allreduce_bench.topology.load import load_topology

ANY_ORDER = Demands(one_order=False)
SCRATCH = 16  # vectors


def random_case(draw):
    ranks = draw.randint(1, 4)
    kind = draw.choice([kind for kind in COLLECTIVES.values() if kind.has_data])
    if kind == ALLTOALL and draw.random() < 0.5:
        rows = [[draw.choice([0, 0, 1, 3]) for _ in range(ranks)] for _ in range(ranks)]
        kind = Alltoall(tuple(map(tuple, rows)))
    return kind, ranks, kind.length(draw.randint(ranks, 40), ranks)


def random_schedule(draw, kind, ranks, count):
    """Each part of each block takes its own way, through scratch and at its own pace."""
    nodes = [Group.of([rank], count) for rank in range(ranks)]
    steps, used = [[] for _ in range(24)], [0] * ranks

    def carry(place, now):
        for _ in range(draw.randint(0, 2)):
            via, length = draw.randrange(ranks), place.count
            if used[via] + length <= SCRATCH * count:
                stop = nodes[via].scratch(used[via], used[via] + length)
                used[via] += length
                steps[now].append(copy(place, to=stop))
                place, now = stop, now + 1
        return place, now

    for rank, lo, hi, source, element in zip(*kind.deliveries(ranks, count)):
        middle = draw.randint(lo, hi)
        for start, end in ((lo, middle), (middle, hi)):
            now, span = draw.randint(0, 3), (element + start - lo, element + end - lo)
            senders = draw.sample(range(ranks), ranks) if source == EVERY else [source]
            for number, sender in enumerate(senders):
                place, arrival = carry(nodes[sender].input(*span), draw.randint(0, 3))
                now = max(now, arrival) + draw.randint(0, 1)
                steps[now].append((add if number else copy)(place, nodes[rank].output(start, end)))
    return steps


def given(kind, ranks, count):
    lengths = [kind.input_edges(rank, ranks, count)[-1] for rank in range(ranks)]
    return [np.random.default_rng(rank).integers(1 << 40, size=n) for rank, n in enumerate(lengths)]


def reference(kind, ranks, count):
    """Written out for each collective, and not taken from the definitions."""
    inputs, root = given(kind, ranks, count), 0
    if kind.name == "alltoall":
        ends = np.cumsum(kind.block_lengths(ranks, count), axis=1)
        parts = [np.split(own, edges[:-1]) for own, edges in zip(inputs, ends)]
        return [np.concatenate(column) for column in zip(*parts)]
    nothing = np.empty(0, np.int64)
    return {
        "allreduce": lambda: [sum(inputs)] * ranks,
        "reduce_scatter": lambda: np.split(sum(inputs), ranks),
        "allgather": lambda: [np.concatenate(inputs)] * ranks,
        "broadcast": lambda: [inputs[root]] * ranks,
        "reduce": lambda: [sum(inputs)] + [nothing] * (ranks - 1),
        "sendrecv": lambda: inputs[-1:] + inputs[:-1],
    }[kind.name]()


def gives_the_result(steps, kind, ranks, count):
    """Follow the steps on numbers, where each step reads the state from before it."""
    right = reference(kind, ranks, count)
    state = {}
    for rank, own in enumerate(given(kind, ranks, count)):
        state[rank, BufferName.INPUT] = own
        state[rank, BufferName.OUTPUT] = np.full_like(right[rank], POISON)
        state[rank, BufferName.SCRATCH] = np.full(SCRATCH * count, POISON)
    for step in steps:
        sent = [state[m.src[0], m.src_buffer][m.lo[0] : m.hi[0]].copy() for m in step]
        for move, data in sorted(zip(step, sent), key=lambda pair: pair[0].op != "copy"):
            target = state[move.dst[0], move.dst_buffer][move.dst_lo[0] :][: len(data)]
            target[:] = data if move.op == "copy" else target + data
    return all(np.array_equal(state[n, BufferName.OUTPUT], right[n]) for n in range(ranks))


def prove(steps, kind, ranks, count, demands=ANY_ORDER):
    plan = Plan("mine", (lambda: steps,), collective=kind)
    return check(plan, load_topology("full", ranks), count, demands=demands)


def run_tapes(steps, kind, ranks, count, in_place, hosts, how):
    reduction = Reduction("int64", "sum", ranks, kind, in_place)
    tapes, operands = [], []
    for rank, table in enumerate(split(steps, ranks)):
        shared = {peer for peer in range(ranks) if HOSTS[hosts](rank, peer)}
        role = Role(rank, rank, False, shared, how != "batched", 56, how == "early", None, False)
        piece = Piece(table, count, schedule=lambda: steps)
        tapes.append(lay_out([piece], reduction, role).tiles[0].tape)
        made = reduction.operands(count, rank)
        source, target = made.input.data.view(np.int64), made.output.data.view(np.int64)
        target[:] = POISON
        source[:] = given(kind, ranks, count)[rank]
        operands.append((source, target))
    replay(tapes, operands, how != "batched", early=how == "early", racing=True)
    for (source, target), own, right in zip(
        operands, given(kind, ranks, count), reference(kind, ranks, count)
    ):
        assert target.tolist() == right.tolist()
        assert in_place or source.tolist() == own.tolist()


@pytest.mark.parametrize("seed", range(60))
def test_a_right_schedule_is_proved_and_its_tapes_give_the_result(seed):
    draw = random.Random(seed)
    case = kind, _, _ = random_case(draw)
    steps = random_schedule(draw, *case)
    assert gives_the_result(steps, *case) and prove(steps, *case).exact
    ways = [*product(HOSTS, ("late", "early")), ("apart", "batched")]
    for in_place, way in product({False, kind.has_in_place}, ways):
        run_tapes(steps, *case, in_place, *way)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_proof_accepts_is_right(seed):
    draw, refused = random.Random(seed), 0
    kind, ranks, _ = case = random_case(draw)
    for _ in range(10):
        steps = random_schedule(draw, *case)
        step = draw.choice([step for step in steps if step])
        move = step.pop(draw.randrange(len(step)))
        changed = [
            move._replace(dst_lo=move.dst_lo + 1),
            move._replace(lo=move.lo + 1, hi=move.hi + 1),
            move._replace(src=(move.src + 1) % ranks),
            move._replace(dst=(move.dst + 1) % ranks),
            move._replace(op="add" if move.op == "copy" else "copy"),
            move,
        ]
        draw.choice([step, steps[0], steps[-1]]).append(draw.choice(changed))
        try:
            prove(steps, *case)
        except ScheduleError:
            refused += 1
            continue
        assert gives_the_result(steps, *case)
        run_tapes(steps, *case, kind.has_in_place, draw.choice([*HOSTS]), "early")
    assert refused or not kind.is_even


A, B = Group.of([0], 4), Group.of([1], 4)
KEEP = [copy(A.input(0, 2), to=A.output(0, 2)), copy(B.input(2, 4), to=B.output(2, 4))]
TO_B, TO_A = copy(A.input(2, 4), to=B.output(0, 2)), copy(B.input(0, 2), to=A.output(2, 4))
OWN = [copy(each.input(0, 4), to=each.output(0, 4)) for each in (A, B)]
SWAP = [add(A.input(0, 4), to=B.output(0, 4)), add(B.input(0, 4), to=A.output(0, 4))]


@pytest.mark.parametrize(
    ("kind", "steps", "words"),
    [
        (
            ALLTOALL,
            [[*KEEP, TO_B]],
            "output[2:4] of rank 0 must end with input[0:2] of rank 1, but nothing writes it",
        ),
        (
            ALLTOALL,
            [[*KEEP, TO_B], [copy(B.input(2, 4), to=A.output(2, 4))]],
            "but it gets input[2:4] of rank 1; it is last written in step 1",
        ),
        (ALLTOALL, [[copy(A.scratch(0, 2), to=B.output(0, 2))]], "scratch[0:2] of rank 0, which"),
        (ALLTOALL, [[copy(A.input(3, 5), to=B.output(0, 2))]], "outside the input of rank 0"),
        (ALLTOALL, [[copy(A.input(0, 2), to=B.input(0, 2))]], "it writes the input of rank 1"),
        (ALLTOALL, [[TO_B, TO_B]], "and so does the transfer in step 0"),
        (ALLTOALL, [[copy(A, to=B)]], "each move must name its buffers"),
        (ALLTOALL, [[TO_B], [copy(A, to=B)]], "in step 1, it mixes moves"),
        (ALLREDUCE, [[add(A, to=B)], [TO_B]], "in step 1, it mixes moves"),
        (ALLREDUCE, [SWAP], "which nothing has written yet; that takes a copy"),
        (ALLREDUCE, [OWN, SWAP, SWAP], "in step 2, output[0:4] of rank 1 comes to hold"),
        (ALLREDUCE, [OWN, [add(A.input(0, 2), B.output(2, 4))]], "input[0:2] to data from input[2"),
        (ALLREDUCE, [OWN, [m._replace(lane=1) for m in SWAP]], "lanes do not wait for each other"),
        (ALLREDUCE, [OWN, [*SWAP, copy(A.output(0, 4), A.scratch(0, 4))]], "use two steps"),
    ],
)
def test_a_wrong_schedule_gets_a_message_that_names_the_place(kind, steps, words):
    with pytest.raises(ScheduleError) as error:
        prove(steps, kind, 2, 4)
    assert words in str(error.value)


def test_ranks_that_add_in_different_orders_are_found():
    group = Group.of(range(3), 4)
    steps = [[copy(group.input(0, 4), to=group.output(0, 4))]]
    steps += [[add(group.input(0, 4), to=group.shift(n).output(0, 4))] for n in (1, 2)]
    assert prove(steps, ALLREDUCE, 3, 4).exact
    with pytest.raises(ScheduleError, match="in different orders"):
        prove(steps, ALLREDUCE, 3, 4, Demands())


def test_a_move_names_its_buffers_at_both_ends_or_at_neither():
    with pytest.raises(InputError, match="only one end"):
        copy(A.input(0, 2), to=B)


def test_an_average_knows_how_many_inputs_each_partial_sum_holds():
    a, b, c = (Group.of([rank], 4) for rank in range(3))
    steps = [
        [copy(b.input(0, 4), to=b.scratch(4, 8)), add(a.input(0, 2), to=b.scratch(4, 6))],
        [copy(c.input(0, 4), to=c.output(0, 4))],
        [add(b.scratch(4, 8), to=c.output(0, 4))],
    ]
    rows = map(Transfer._make, with_terms(split(steps, 3)[2], 2, lambda: steps, ()).tolist())
    found = [(row.hi - row.lo, row.terms, row.own_terms) for row in rows if row.step == 2]
    assert found == [(2, 2, 1), (2, 1, 1)]


def test_in_an_average_both_ends_agree_on_the_messages_although_the_receiver_cuts_them():
    a, b = (Group.of([rank], 4) for rank in range(2))
    steps = [
        [copy(b.input(0, 2), to=b.output(0, 2)), copy(b.input(2, 4), to=b.output(2, 4))],
        [add(a.input(0, 4), to=b.output(0, 4)), copy(a.input(1, 3), to=b.scratch(0, 2))],
    ]
    sender, receiver = (
        lower(with_terms(table, node, lambda: steps, ()), node)[-1]
        for node, table in enumerate(split(steps, 2))
    )
    lengths = [[each.hi - each.lo for each in end] for end in (sender.sends, receiver.receives)]
    assert lengths == [[4, 2], [4, 2]]


def test_a_helper_that_nobody_waits_for_must_acknowledge_slots_even_in_an_allreduce():
    """Ranks 0 and 1 exchange their vectors, and also send them to a helper that never answers."""
    pair = Group.of([0, 1], 4)
    steps = [[add(pair, to=pair.shift(1)), add(pair, to=pair.on(2))]]
    role = Role(0, 0, False, {0, 1, 2}, True, 1 << 20, False, None, False)
    piece = Piece(split(steps, 3)[0], 4, helpers=(2,))
    assert lay_out([piece], Reduction("int64", "sum", 2), role).tiles[0].unheard == {2}
