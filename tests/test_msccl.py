"""MSCCL's XML, in and out. test_msccl_runs.py runs such files on real ranks."""

import json
import random
import re
from itertools import product

import numpy as np
import pytest
from conftest import ROOT
from test_addressed import prove, run_tapes

import allreduce_bench
from allreduce_bench.algorithms.msccl import document, files
from allreduce_bench.algorithms.msccl.export import export_plan
from allreduce_bench.algorithms.msccl.slices import sliced
from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import ScheduleError, check
from allreduce_bench.schedule.lowering import lower, split
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
EXAMPLE = "msccl:file=examples/ring4.xml"


def xml(*gpus, coll="allreduce", chunks=1, inplace=1, scratch=4, more=""):
    """Write a file. A rank is a list of thread blocks, each (send, recv, channel, steps…).

    A step is text such as "rrc i0 o0 x2 after1.0 signals": its type, src, dst, cnt and dependency.
    """
    lines = [
        f'<algo name="t" nchunksperloop="{chunks}" ngpus="{len(gpus)}" coll="{coll}" '
        f'inplace="{inplace}" {more}>'
    ]
    for rank, blocks in enumerate(gpus):
        lines.append(f'<gpu id="{rank}" i_chunks="0" o_chunks="0" s_chunks="{scratch}">')
        for number, (send, recv, channel, *steps) in enumerate(blocks):
            lines.append(f'<tb id="{number}" send="{send}" recv="{recv}" chan="{channel}">')
            for index, step in enumerate(steps):
                kind, src, dst, *_ = step.split()
                count = re.search(r" x(\d+)|$", step)[1] or 1
                depid, deps = re.search(r" after(\d+)\.(\d+)|$", step).groups(-1)
                lines.append(
                    f'<step s="{index}" type="{kind}" srcbuf="{src[0]}" srcoff="{src[1:]}" '
                    f'dstbuf="{dst[0]}" dstoff="{dst[1:]}" cnt="{count}" depid="{depid}" '
                    f'deps="{deps}" hasdep="{int("signals" in step)}"/>'
                )
            lines.append("</tb>")
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>"])


def pair(first, second, **attributes):
    """Write a file for two ranks, with one thread block each."""
    return xml([(1, 1, 0, *first)], [(0, 0, 0, *second)], **attributes)


SWAP = ["s i0 i0", "rrc i0 i0"]


def planned(text, count, folder, topology=None, kind=None):
    path = folder / "file.xml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    read = files.load(files.read(path)).document
    topology = topology or load_topology("full", read.ranks)
    plan = REGISTRY.plan(f"msccl:file={path}", topology, count, 8, None, kind or read.collective)
    check(plan, topology, count)
    return plan


def messages(plan, ranks):
    programs = (lower(own, rank) for rank, own in enumerate(split(plan.schedules[0](), ranks)))
    return sum(len(stage.sends) for program in programs for stage in program)


def random_allreduce(draw):
    """Partial sums wander through all buffers, with every type of step, and are received late."""
    ranks, groups, width, in_place = (draw.randint(*r) for r in ((2, 4), (1, 3), (1, 2), (0, 1)))
    steps = [[] for _ in range(ranks)]  # of each rank, in the order in which it runs them
    slots = [(b, n * width) for b in ("is" if in_place else "ios") for n in range(groups)]
    slots += [("s", n * width) for n in range(groups, 16)]
    at = {(rank, ("i", n * width)): n for rank in range(ranks) for n in range(groups)}
    flying = []  # (receiver, sender, channel, group); each message has its own channel
    channels = iter(range(10_000))

    def emit(rank, kind, src=("i", -1), dst=("o", -1), send=-1, recv=-1, channel=0):
        parts = (
            [(0, width)] if send + recv > -2 or draw.random() < 0.5 else [(0, 1), (1, width - 1)]
        )
        for skip, count in parts:
            text = f"{kind} {src[0]}{src[1] + skip} {dst[0]}{dst[1] + skip} x{count} signals"
            after = f" after{len(steps[rank]) - 1}.0" if steps[rank] else ""
            steps[rank].append((send, recv, channel, text + after))

    def free(rank):
        return draw.choice([slot for slot in slots if (rank, slot) not in at][:3])

    def other(rank):
        return draw.choice([each for each in range(ranks) if each != rank])

    def land():
        rank, sender, channel, group = flying.pop(draw.randrange(len(flying)))
        own = [slot for (r, slot), held in at.items() if (r, held) == (rank, group)]
        kind = draw.choice(["r", "rrc", "rrs"] if own else ["r"])
        src = draw.choice(own) if kind != "r" else ("i", -1)
        at.pop((rank, src), None)
        if kind == "rrs":
            flying.append((other(rank), rank, channel + 10_000, group))
            emit(rank, "rrc", src, dst := free(rank), recv=sender, channel=channel)
            emit(rank, "s", dst, send=flying[-1][0], channel=channel + 10_000)
        else:
            emit(rank, kind, src, dst := free(rank), recv=sender, channel=channel)
            at[rank, dst] = group

    while flying or len(at) > groups:
        if flying and (not at or draw.random() < 0.4):
            land()
            continue
        (rank, slot), group = draw.choice(list(at.items()))
        own = [s for (r, s), held in at.items() if (r, held) == (rank, group) and s != slot]
        if own:
            emit(rank, "re", slot, own[0])
        elif draw.random() < 0.2:
            emit(rank, "cpy", slot, dst := free(rank))
            at[rank, dst] = group
        elif [*at.values(), *(message[3] for message in flying)].count(group) > 1:
            flying.append((other(rank), rank, next(channels), group))
            emit(rank, "s", slot, send=flying[-1][0], channel=flying[-1][2])
        else:
            continue
        del at[rank, slot]
    for (rank, slot), group in at.items():
        emit(rank, "cpy", slot, ("s", (16 + group) * width))
    for (rank, _), group in at.items():
        result, home = ("s", (16 + group) * width), ("o", group * width)
        emit(rank, "cpy", result, home)
        for peer in set(range(ranks)) - {rank}:
            emit(rank, "s", result, send=peer, channel=(channel := next(channels)))
            emit(peer, "r", dst=home, recv=rank, channel=channel)
    return ranks, xml(*steps, chunks=groups * width, inplace=in_place, scratch=20 * width)


@pytest.mark.parametrize("seed", range(24))
def test_any_correct_file_gives_the_right_result_at_any_count(seed):
    draw = random.Random(seed)
    ranks, text = random_allreduce(draw)
    count = draw.choice([1, 7, 60])
    way = draw.choice([("apart", "late"), ("apart", "batched"), ("one", "early")])
    forms = files.prove(document.parse(text.encode()), ALLREDUCE).forms
    for form in (*forms, sliced(draw.choice(forms), 2)):
        steps = form.schedule(np.arange(ranks), count, count)
        assert prove(steps, ALLREDUCE, ranks, count).exact
        run_tapes(steps, ALLREDUCE, ranks, count, bool(seed % 2), *way)


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_file_is_refused_or_still_right(seed):
    draw, text = random.Random(seed), (ROOT / "examples/ring4.xml").read_text()
    values, refused = list(re.finditer(r'="([^"]*)"', text)), 0
    for value in draw.sample(values, 40):
        new = draw.choice(["-1", "0", "1", "2", "3"] if value[1][-1].isdigit() else ["s", "o", "r"])
        damaged = text[: value.start(1)] + new + text[value.end(1) :]
        try:
            read = document.parse(damaged.encode())
            form, *_ = files.prove(read, ALLREDUCE).forms
        except (InputError, ScheduleError):
            refused += 1
        else:
            run_tapes(form.schedule(np.arange(4), 9, 9), ALLREDUCE, 4, 9, True, "apart", "late")
    assert 0 < refused < 40


def test_each_type_of_step_uses_the_fields_that_the_runtime_uses(tmp_path):
    """The fields that a step ignores point nowhere. The input is summed along a chain and back."""
    chain = xml(
        [(1, -1, 0, "s i0 s99"), (-1, 1, 1, "r s99 o0")],
        [(2, 0, 0, "rrs i0 s99"), (0, 2, 1, "rcs s99 o0")],
        [
            (1, 1, 0, "nop i-1 o-1", "rrc i0 s1 signals"),
            (1, -1, 1, "cpy s1 o0 after0.1", "s o0 s9"),
        ],
        inplace=0,
    )
    plan = planned(chain, 5, tmp_path)
    assert messages(plan, 3) == 4 and plan.same_bits
    run_tapes(list(plan.schedules[0]()), ALLREDUCE, 3, 5, False, "apart", "late")
    there_and_back = pair(["s i0 s9", "r s9 o0"], ["rrcs i0 o0"], inplace=0)
    assert messages(planned(there_and_back, 5, tmp_path), 2) == 2


@pytest.mark.parametrize(
    "coll, steps",
    [
        ("allgather", [["s i0 o0", "r i0 o1"], ["s o1 o0", "r i0 o0"]]),
        ("reduce_scatter", [["s i1 o0", "rrc i0 o0"], ["s i0 o0", "rrc o0 i1"]]),
        ("ReduceScatter", [["s i1 o0", "rrc i0 i0"], ["s i0 o0", "rrc i1 o0"]]),
        ("alltoall", [["s i1 o0", "r i0 o1"], ["s o0 o0", "r i0 i0"]]),
        ("broadcast", [["s i0 o0 x2"], ["r i0 i0 x2"]]),
        ("reduce", [["rrc i0 o0 x2"], ["s o0 o0 x2"]]),
    ],
)
def test_in_place_the_buffers_overlap_as_in_nccl(coll, steps, tmp_path):
    plan = planned(pair(*steps, coll=coll, chunks=2), 6, tmp_path)
    for in_place in {False, plan.collective.has_in_place}:
        run_tapes(list(plan.schedules[0]()), plan.collective, 2, 6, in_place, "apart", "late")
    with pytest.raises(ScheduleError):
        planned(pair(*steps, coll=coll, chunks=2, inplace=0), 6, tmp_path)


def test_a_copy_element_as_taccl_writes_it_is_a_local_copy(tmp_path):
    text = pair(
        ["s i1 o0", "r i0 o1"], ["s i0 o1", "r i1 o0"], coll="alltoall", chunks=2, inplace=0
    )
    for rank in "01":
        copy = f'<copy i_off="{rank}" o_off="{rank}"/>'
        text = re.sub(f'(<gpu id="{rank}".*>)', rf"\1{copy}", text)
    assert messages(planned(text, 4, tmp_path), 2) == 2


def test_independent_chunks_get_lanes_and_a_received_chunk_is_added_as_it_arrives(tmp_path):
    def blocks(peer):
        return [(peer, peer, n, f"s i{n} s{n}", f"r i{n} s{n}", f"re s{n} i{n}") for n in range(3)]

    plan = planned(xml(blocks(1), blocks(0), chunks=3), 9, tmp_path)
    (step,) = plan.schedules[0]()
    remote = [move for move in step if (move.src != move.dst).any()]
    assert len({move.lane for move in remote}) >= 3 and {move.op for move in remote} == {"add"}
    assert messages(plan, 2) == 6


def test_a_copy_element_comes_before_the_steps_that_read_its_target(tmp_path):
    text = pair(
        ["s o0 o0", "r o1 o1"], ["s o1 o1", "r o0 o0"], coll="allgather", chunks=2, inplace=0
    )
    for rank in "01":
        text = re.sub(f'(<gpu id="{rank}".*>)', rf'\1<copy i_off="0" o_off="{rank}"/>', text)
    plan = planned(text, 4, tmp_path)
    run_tapes(list(plan.schedules[0]()), plan.collective, 2, 4, False, "apart", "late")


def test_long_chunks_follow_each_other_down_a_chain_in_slices(tmp_path):
    middle = [[(rank + 1, rank - 1, 0, "rcs o0 o0")] for rank in (1, 2, 3)]
    ranks = [(1, -1, 0, "s o0 o0")], *middle, [(-1, 3, 0, "r o0 o0")]
    text, topology = xml(*ranks, coll="broadcast"), load_topology("full", 5)
    assert messages(planned(text, 1 << 18, tmp_path), 5) == 4  # 2 MiB is one message in MSCCL
    plan = planned(text, count := (1 << 23) + 1, tmp_path)
    assert "each chunk in 32 slices" in plan.name and messages(plan, 5) == 4 * 32
    assert simulate(plan, topology, 8) < 1.15 * 8 * count / topology.bandwidth.max()
    assert traffic(plan, topology, 8).sent_bytes == 8 * count


def sending_first(sends, chunks_each, more):
    """Write an allreduce in which both ranks send everything before they receive anything."""
    spans = [f"i{n * chunks_each} i{n * chunks_each} x{chunks_each}" for n in range(sends)]
    steps = [f"{kind} {span}" for kind in ("s", "rrc") for span in spans]
    return pair(steps, steps, chunks=sends * chunks_each, more=more)


@pytest.mark.parametrize(
    "sends, chunks_each, more, sizes",
    [
        (2, 1, 'proto="Simple"', None),
        (3, 1, 'proto="Simple"', "at any size"),
        (8, 1, 'proto="LL"', None),
        (9, 1, 'proto="LL"', "at any size"),
        (1, 3, 'proto="Simple" maxBytes="1099511627776"', "at large sizes"),
        (1, 3, 'proto="Simple" maxBytes="1048576"', None),
    ],
)
def test_sends_that_would_block_on_the_runtime_are_found(sends, chunks_each, more, sizes, tmp_path):
    caution = planned(sending_first(sends, chunks_each, more), 9, tmp_path).caution
    assert f"would hang {sizes}" in caution if sizes else not caution


def test_check_proves_a_file_that_would_hang_on_the_runtime_and_names_the_steps(arb, tmp_path):
    (tmp_path / "eager.xml").write_text(sending_first(3, 1, 'proto="Simple"'))
    done = arb("check", "--algo", "msccl:file=eager.xml")
    text = " ".join(done.out.split())
    assert done.code == 0 and "is proved, but note: the MSCCL runtime would hang" in text
    assert (
        "rank 0, thread block 0, step 2 (s, line 6) cannot send while its receiver stands at "
        "rank 1, thread block 0, step 2 (s, line 16)"
    ) in text


@pytest.mark.parametrize(
    "name, collective, topo, ranks",
    [
        ("twoshot", "allreduce", "full", 8),
        ("doubling", "allreduce", "full", 8),
        ("tree:chunks=8", "allreduce", "full", 8),
        ("halving", "reduce_scatter", "full", 6),
        ("halving", "broadcast", "full", 6),
        ("swing", "broadcast", "hypercube", 8),
        ("circulant", "allgather", "hypercube", 8),
    ],
)
def test_a_schedule_is_hardly_slower_for_having_been_a_file(
    name, collective, topo, ranks, tmp_path
):
    topology, count = load_topology(topo, ranks), 3 << 17
    ours = REGISTRY.plan(name, topology, count, 8, None, COLLECTIVES[collective])
    theirs = planned(export_plan(ours, topology, count).content, count, tmp_path)
    assert simulate(theirs, topology, 8) < 1.05 * simulate(ours, topology, 8)


def test_ranks_may_add_in_different_orders(tmp_path):
    def blocks(rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        first = after, before, 0, "s i0 o0", "rrc i0 o0 signals"
        return [first, (before, after, 0, "s i0 o0", "rrc o0 o0 after0.1")]

    assert not planned(xml(*map(blocks, range(3)), inplace=0), 4, tmp_path).same_bits


def two_blocks(*steps):
    return xml([(1, -1, 0, steps[0]), (-1, 1, 0, steps[1])], [(0, 0, 0, *SWAP)])


WRONG = {
    "missing": (
        pair(SWAP, ["s i0 i0", "r i0 i0"]),
        r"o\[0\] of rank 1 must end with i\[0\] of ranks 0,1, but rank 1, thread block 0, step 1 "
        r"\(r, line 11\) leaves i\[0\] of rank 0 there",
    ),
    "doubled": (
        pair(["rrcs i0 i0"], SWAP),
        r"rank 1, thread block 0, step 1 .* counts rank 1 twice",
    ),
    "mixed": (
        pair(["s i1 i0", "rrc i0 i0"], SWAP, chunks=2),
        r"rank 1, thread block 0, step 1 .* adds i\[1\] of rank 0 to i\[0\] of rank 1",
    ),
    "unset": (pair(["s s2 i0", "rrc i0 i0"], SWAP), r"block 0, step 0 .* s\[2\], which nothing"),
    "unwritten": (pair(SWAP, SWAP, inplace=0), r"o\[0\] of rank 0 .* no step writes it; the last"),
    "both": (pair(SWAP, SWAP, more='outofplace="1"'), "but out of place, o.0. of rank 0"),
    "reduces": (pair(SWAP, SWAP, coll="allgather", chunks=2), "step 1 .* only copies"),
    "unmatched": (
        pair([*SWAP, "s i0 i0"], SWAP),
        "rank 0, thread block 0, step 2 .* no matching receive: on channel 0, rank 0 sends 2",
    ),
    "unequal": (
        pair(["s i0 i0 x2", "rrc i0 i0"], SWAP, chunks=2),
        "rank 0, thread block 0, step 0 .* 2 chunks, but rank 1, .* step 1 .* expects 1",
    ),
    "range": (
        pair(SWAP, ["s i0 i0", "rrc i0 s4"]),
        r"rank 1, .* step 1 .* s\[4\], but .* 4 chunks",
    ),
    "whole vector as an all-gather's input": (
        pair(["s i0 o0", "r o1 o1"], ["s i1 o1", "r o0 o0"], coll="allgather", chunks=2, inplace=0),
        r"rank 1, .* step 0 .* uses i\[1\], .* only the rank's own part.* with inplace=True",
    ),
    "negative": (pair(SWAP, ["s i-1 i0", "rrc i0 i0"]), r"rank 1, .* step 0 .* uses i\[-1\]"),
    "overlap": (pair([*SWAP, "cpy s0 s1 x2"], SWAP), "step 2 .* overlap only in part"),
    "no peer": (two_blocks("rrc i0 i0", "rrc i0 i0"), 'thread block 0, step 0 .* recv="-1"'),
    "shared": (
        xml([(1, 1, 0, *SWAP), (1, -1, 0, "s i0 i0")], [(0, 0, 0, *SWAP)]),
        'thread block 0, step 0 .* thread block 1, step 0 .* both have send="1"',
    ),
    "no step": (
        two_blocks("s i0 i0 signals", "rrc i0 i0 after0.1"),
        "rank 0, thread block 1, step 0 .* on step 1 of thread block 0, which does not exist",
    ),
    "no hasdep": (
        two_blocks("s i0 i0", "rrc i0 i0 after0.0"),
        "thread block 1, step 0 .* depends on rank 0, thread block 0, step 0 .* lacks hasdep",
    ),
    "race": (
        two_blocks("s i0 i0", "rrc i0 o0"),
        r"a race: rank 0, thread block 0, step 0 .* reads i\[0\], and rank 0, thread block 1, "
        r"step 0 .* writes o\[0\], which is the same memory in place",
    ),
    "cycle": (
        pair(SWAP[::-1], SWAP[::-1]),
        "a wait cycle: rank 0, thread block 0, step 0 .* waits for the message from rank 1, thread "
        "block 0, step 1 .*; rank 1, thread block 0, step 0 .* from rank 0, thread block 0, step 1",
    ),
    "cycle of dependencies": (
        two_blocks("s i0 i0 after1.0 signals", "rrc i0 i0 after0.0 signals"),
        "a wait cycle: .*block 0, step 0 .* depends on .*; .*block 1, step 0 .* depends on",
    ),
}


@pytest.mark.parametrize("text, words", WRONG.values(), ids=WRONG)
def test_a_wrong_file_gets_a_message_that_names_the_step(text, words, tmp_path):
    with pytest.raises(ScheduleError, match=words):
        planned(text, 0, tmp_path)  # even a call that moves nothing is refused


def test_an_order_through_another_rank_is_no_race(tmp_path):
    text = xml([(1, -1, 0, "s i0 i0"), (-1, 1, 0, "r i0 i0")], [(0, 0, 0, "rrcs i0 i0")])
    assert planned(text, 3, tmp_path).same_bits
    assert planned(two_blocks("s i0 i0 signals", "rrc i0 i0 after0.0"), 3, tmp_path).same_bits


GOOD = pair(SWAP, SWAP)
MALFORMED = [
    ("", "cannot be read as XML"),
    (GOOD[:-30], "cannot be read as XML: .* line 1[12]"),
    ('<!DOCTYPE a [<!ENTITY b "c">]>' + GOOD, "line 1: a DOCTYPE is not allowed"),
    ('<?xml version="1.0" encoding="none"?>' + GOOD, "cannot be read as XML"),
    ("<system/>", "<system> does not belong here"),
    (GOOD.replace("allreduce", "custom"), "unknown collective 'custom'"),
    (GOOD.replace('"rrc"', '"ra"'), 'line 5: rank 0, thread block 0, step 1 has type="ra"'),
    (GOOD.replace('s="1"', 's="2"'), 'step 1 has s="2"'),
    (GOOD.replace('srcbuf="i"', 'srcbuf="x"'), "must be i, o or s"),
    (GOOD.replace(' chan="0"', ""), "rank 0, thread block 0 lacks the attribute chan"),
    (GOOD.replace('cnt="1"', 'cnt="1e9"'), 'cnt="1e9"; it must be a whole number'),
    (GOOD.replace('cnt="1"', 'cnt="500000"'), "more than the limit"),
    (GOOD.replace("depid", "depId"), "step 0 has the attribute depId; write it as depid"),
    (GOOD.replace("inplace", "inPlace"), "has the attribute inPlace"),
    (GOOD.replace('ngpus="2"', 'ngpus="3"'), "no <gpu> has the id 2"),
    (GOOD.replace('ngpus="2"', 'ngpus="99999"'), "from 1 to 1,024"),
    (GOOD.replace('gpu id="1"', 'gpu id="0"'), "rank 0 has a second <gpu>"),
    (GOOD.replace('send="1"', 'send="0"'), "its own rank as a peer"),
    (pair(SWAP, SWAP, coll="allgather", chunks=3), "an equal block"),
]


@pytest.mark.parametrize("text, words", MALFORMED, ids=[words for _, words in MALFORMED])
def test_a_malformed_file_is_refused_with_its_line(text, words, tmp_path):
    with pytest.raises(InputError, match=f"file.xml: .*{words}"):
        planned(text, 4, tmp_path)


def test_the_limits_on_size_hold(tmp_path, monkeypatch):
    with open(tmp_path / "large.xml", "wb") as file:
        file.truncate(document.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 48 MiB"):
        files.read(tmp_path / "large.xml")
    monkeypatch.setattr(document, "MAX_STEPS", 3)
    with pytest.raises(InputError, match="line 11: the file passes the limit of 3 steps"):
        document.parse(GOOD.encode())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_read(encoding, tmp_path):
    text = ("<!-- é -->\n" + GOOD).replace("\n", "\r\n")
    assert messages(planned(text.encode(encoding), 4, tmp_path), 2) == 2


@pytest.mark.slow
def test_every_sample_is_proved_and_keeps_its_messages(samples, tmp_path):
    paths = sorted((samples / "msccl").glob("*.xml"))
    assert paths
    for path in paths:
        read = document.parse(path.read_bytes())
        plan = planned(path.read_bytes(), 1009 * read.collective.blocks(read.ranks), tmp_path)
        assert messages(plan, read.ranks) == sum(step.action.sends for step in read.steps)
        assert not plan.caution


def exportable():
    """Draw cases from every algorithm for every collective that the format has."""
    draw = random.Random(0)
    networks = ["full:2", "full:3", "ring:4", "ring:5", "full:6", "hypercube:8"]
    for kind in document.KINDS.values():
        for name in REGISTRY.candidates(kind):
            for network in draw.sample(networks, 3):
                yield name, kind.name, *network.split(":")


@pytest.mark.parametrize(
    "name, collective, topo, ranks",
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (n % 8 > 0))
        for n, case in enumerate(exportable())
    ],
)
def test_an_export_is_proved_and_moves_the_same_bytes_over_the_same_links(
    name, collective, topo, ranks, tmp_path
):
    topology, kind = load_topology(topo, int(ranks)), COLLECTIVES[collective]
    count = 120 * kind.blocks(topology.ranks)
    try:
        ours = REGISTRY.plan(name, topology, count, 8, None, kind)
    except Unsupported:
        return  # as `rail` is on these networks
    file = export_plan(ours, topology, count)
    if count % file.chunks:  # unequal pieces are rounded in other places, so make them equal
        count = 12 * file.chunks
        ours = REGISTRY.plan(name, topology, count, 8, None, kind)
        file = export_plan(ours, topology, count)
    theirs = planned(file.content, count, tmp_path, topology)
    before, after = (traffic(plan, topology, 8) for plan in (ours, theirs))
    assert np.array_equal(before.link_bytes, after.link_bytes) and before.link_bytes.any()
    assert theirs.same_bits or not ours.same_bits
    assert not theirs.caution
    run_tapes(list(theirs.schedules[0]()), kind, topology.ranks, count, False, "apart", "late")
    for form in files.prove(document.parse(file.content), kind).forms:  # not only the fastest
        steps = form.schedule(topology.live_ranks, count, count // kind.blocks(topology.ranks))
        prove(steps, kind, topology.ranks, count)


@pytest.mark.slow
def test_an_export_keeps_to_what_the_runtime_accepts():
    topology = load_topology("hypercube", 8)
    for name in ("hring", "halving", "oneshot", "tree:chunks=40"):
        file = export_plan(REGISTRY.plan(name, topology, 1 << 20, 4), topology, 1 << 20)
        read = document.parse(file.content)
        assert not file.excess and max(step.count for step in read.steps) < 72
        for step in read.steps:
            assert step.type != "nop" or step.block.steps[step.number + 1].depends
    topology = load_topology("full", 40)
    file = export_plan(REGISTRY.plan("twoshot", topology, 40, 4), topology, 40)
    assert file.excess == "39 peers on a channel (the limit is 32)"


def test_the_example_is_what_export_writes(arb, tmp_path):
    done = arb("check", "--algo", "ring", "--ranks", 4, "--export", "ring4.xml")
    assert (
        done.code == 0
        and "Wrote ring4.xml: in place, on a vector of 4 chunks" in done.out + done.err
    )
    assert (tmp_path / "ring4.xml").read_bytes() == (ROOT / "examples/ring4.xml").read_bytes()


def test_an_export_that_rounds_differently_names_a_size_at_which_it_is_exact(arb, tmp_path):
    flags = "check", "--algo", "hring", "--topo", "hypercube", "--export", "h.xml"
    text = " ".join(arb(*flags).err.split())
    assert "differs by up to 12 bytes" in text and "With --sizes 4194240, it sends the same" in text
    assert "proved, and sends the same bytes" in arb(*flags, "--sizes", 4194240).err
    topology, count = load_topology("hypercube", 8), 4194240 // 4
    plans = (REGISTRY.plan(algo, topology, count, 4) for algo in ("hring", "msccl:file=h.xml"))
    assert np.array_equal(*(traffic(plan, topology, 4).link_bytes for plan in plans))


def test_a_comma_in_the_path_is_named_as_the_cause(arb, tmp_path):
    (tmp_path / "k=1,inst=2.xml").write_text(GOOD)
    done = arb("check", "--algo", "msccl:file=k=1,inst=2.xml")
    assert done.code == 2 and "a comma ends the path in a spec; rename k=1,inst=2.xml" in done.err


@pytest.mark.parametrize(
    "flags, code, words",
    [
        ("--algo ring,tree", 2, "here are 2 cases"),
        ("--algo oneshot --collective sendrecv", 2, "the format has no sendrecv"),
        ("--algo oneshot --collective barrier", 2, "the format has no barrier"),
        ("--algo switch --topo switch", 2, "a file has only ranks"),
        ("--algo hring:copies=2 --topo torus:shape=3x3 --sizes 1K", 2, "no redundant schedules"),
        ("--algo ring --fault kill:rank=1", 2, "a rank is dead"),
        ("--algo ring --sizes 0", 2, "the vector is empty"),
        ("--algo butterfly --plugin examples/butterfly_bug.py", 1, "is not proved"),
        ("--algo msccl:file=kept.xml", 2, "is being read"),
    ],
)
def test_a_failed_export_says_why_and_keeps_the_old_file(arb, tmp_path, flags, code, words):
    (tmp_path / "kept.xml").write_text(GOOD)
    done = arb("check", *flags.split(), "--export", "kept.xml")
    assert done.code == code and words in done.err
    assert (tmp_path / "kept.xml").read_text() == GOOD


def test_the_file_gives_the_collective_the_ranks_and_the_root(arb):
    flags = "--algo oneshot --collective broadcast --ranks 3 --root 2 --export b.xml"
    assert arb("check", *flags.split()).code == 0
    (row,) = allreduce_bench.check(algo="msccl:file=b.xml").itertuples()
    assert (row.collective, row.ranks, row.parameters, row.status) == (
        "broadcast",
        3,
        "root=2",
        "ok",
    )
    for flags, words in {
        "--ranks 4": "b.xml is a schedule for 3 ranks; leave out --ranks",
        "--collective allreduce": "b.xml holds broadcast; leave out --collective",
        "--topo hypercube": "for 3 ranks, but --topo hypercube cannot have that many",
        "--collective broadcast --root 1": "the root of b.xml is rank 2",
    }.items():
        done = arb("sim", "--algo", "msccl:file=b.xml", *flags.split())
        assert done.code == 2 and words in done.err


def test_a_simulation_has_the_hash_a_copy_and_the_time_of_the_original(arb, tmp_path):
    frame = allreduce_bench.simulate(algo=["ring", EXAMPLE], sizes="1M", out="run")
    ours, theirs = frame.itertuples()
    assert theirs.time_us == pytest.approx(ours.time_us) and theirs.ranks == 4
    digest = files.load(files.read(ROOT / "examples/ring4.xml")).digest
    assert digest in theirs.plan and digest in theirs.variant
    assert json.loads((tmp_path / "run/run.json").read_text())["copies"] == ["ring4.xml"]
    (tmp_path / "wrong.xml").write_text(WRONG["cycle"][0])
    for command, flags in product(("sim", "check"), ([], ["--csv", "wrong.xml"])):
        done = arb(command, "--algo", "msccl:file=wrong.xml", *flags)
        assert done.code == (2 if flags else 1)
        assert ("is being read" if flags else "a wait cycle") in " ".join(
            (done.out + done.err).split()
        )


def test_all_and_auto_leave_it_out():
    assert all("msccl" not in REGISTRY.candidates(kind) for kind in COLLECTIVES.values())
