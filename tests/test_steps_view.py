"""Looking at a schedule: `--steps`, `--plot`, and what a failed proof shows."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from allreduce_bench import Group, Plan, add
from allreduce_bench.commands.check import command
from allreduce_bench.plan.registry import Registry
from allreduce_bench.render.check.history import breakable
from allreduce_bench.schedule.checker import check
from allreduce_bench.schedule.flaws import MOST_HOPS, Cause, Flawed
from allreduce_bench.schedule.goal import Held, ranges
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
BUGS = """\
import numpy as np
from allreduce_bench import *
def scatter(g):
    for s in range(1, len(g)):
        yield [(copy if s == 2 else add)(g.shard(-s), to=g.shift(1))]  # wipes
@algorithm
def wipes(g, c):
    ring = reordered(range(len(g)), halves(scatter))
    return planned("wipes", parallel([ring_allreduce, pipelined(ring, 2, 2)]), g)
def short(g):
    yield [add(g.shard(-1), to=g.shift(1))]  # backwards
@algorithm
def backwards(g, c):
    return planned("backwards", halves(short), g)
@algorithm
def raw(g, c):
    n = g.node
    yield Move("add", n, np.roll(n, 1), g.lo, g.hi, n, np.roll(n, 1))  # raw
@algorithm
def twice(g, c):
    yield from ring_reduce_scatter(g)
    yield [add(g[1].part(3, 4), to=g[3])]  # twice
    yield from ring_allgather(g)
@algorithm
def forget(g, c):
    yield [add(g[:2], to=g[:2].on(4))]
    yield [add(g[2:], to=g[2:].on(4))]  # forget
    yield [copy(g.on(4), to=g)]
@algorithm
def early(g, c):
    yield [copy(g.on(4), to=g)]  # early
@algorithm
def order(g, c):
    turns = [Group.of(np.roll(g.node, -r), g.count) for r in range(len(g))]
    yield [add(own[1:], to=own[0]) for own in turns]  # order
@algorithm
def clash(g, c):
    yield [add(g[1:], to=g[0])]
    yield [copy(g[:2], to=g[2])]  # clash
    yield [copy(g[0], to=g)]
@algorithm
def lanes(g, c):
    yield [add(g[1:], to=g[0])]
    yield [copy(g[0], to=g[1:])._replace(lane=1)]  # lanes
@algorithm
def dead(g, c):
    yield [add(g, to=g.on(3))]  # dead
@algorithm
def large(g, c):
    return (ring_allreduce if g.count < 9999 else ring_reduce_scatter)(g)
@algorithm
def late(g, c):
    for number, step in enumerate(ring_allreduce(g)):
        yield step + [add(g[30].part(30, 40), to=g[31])] * (number == 60)
"""


@pytest.fixture
def bug(arb, tmp_path):
    (tmp_path / "bugs.py").write_text(BUGS)
    return lambda algo, *flags: arb("check", "--plugin", "bugs.py", "--algo", algo, *flags)


def steps_of(done):
    """For each step that is printed, its lines with single spaces."""
    found = re.findall(r"^Step (\d+).*\n((?:.+\n)+)", done.out, re.MULTILINE)
    return {int(n): [" ".join(line.split()) for line in text.splitlines()] for n, text in found}


def texts_of(path):
    return [node.text for node in ElementTree.parse(path).iter() if node.tag.endswith("text")]


def test_steps_say_who_sends_what_and_what_each_then_holds(arb):
    steps = steps_of(arb("check", "--algo", "ring", "--ranks", 3, "--steps"))
    assert list(steps) == [0, 1, 2, 3]
    assert steps[0] == [
        "rank sends 0 1 2",
        "0 add 2 to 1 0 0,2 0",
        "1 add 0 to 2 1 1 0,1",
        "2 add 1 to 0 1,2 2 2",
    ]
    assert all(line.endswith("all all all") for line in steps[3][1:])


@pytest.mark.parametrize(
    "flags, step, line",
    [
        ("ring --ranks 3 --collective allgather", 0, "1 copy 1 to 2 0 1 ."),
        ("ring --ranks 3 --collective reduce_scatter", 1, "0 add 1 to 1 all 0,2 0"),
        ("switch --topo switch --ranks 4", 1, "switch 4 copy 0 to 0-3 all"),
        ("ring --ranks 4 --fault kill:rank=1", 0, "0 add 2 to 2 0 0,3 0"),
        ("ring --ranks 3 --sizes 1M", 0, "0 add 2 to 1 0 0,2 0"),
        ("halving --ranks 64 --only-rank 5", 2, "5 add 32-39 to 1 pieces 40-47: 0-7"),
        ("halving --ranks 64 --only-rank 5", 2, "(add 40-47 from 1)"),
        ("ring --ranks 40 --only-piece 7 --only-rank 9", 0, "9 (add 7 from 8) 8,9"),
    ],
)
def test_steps_in_other_settings(arb, flags, step, line):
    assert line in steps_of(arb("check", "--steps", "--algo", *flags.split()))[step]


def test_a_lane_and_a_range_of_steps_in_each_copy(arb):
    flags = "--algo hring:copies=2 --topo hypercube:dim=4 --sizes 128 --only-lane 1"
    done = arb("check", *flags.split(), "--only-step", "2..3,7")
    assert re.findall(r"^Step (\d+)", done.out, re.MULTILINE) == ["2", "3", "7"] * 2
    assert "copy 1 of 2" in done.out and set(re.findall(r"in lane (\d)", done.out)) == {"1"}


@pytest.mark.parametrize(
    "algo, flags, step, words",
    [
        ("wipes", "", 1, "overwrites it on rank 3"),
        ("wipes", "--collective reduce_scatter", 1, "overwrites it on"),
        ("backwards", "--collective allgather", 0, "sends them before it has received them"),
        ("raw", "", 0, "that of rank 2 gets no further than rank 1"),
        ("twice", "", 3, "rank 3 gets that of ranks 0, 1 again, from rank 1"),
        ("forget", "--topo switch", 1, "on switch 4, which keeps only what arrives in one step"),
        ("early", "--topo switch", 0, "switch 4 sends them before it has received them"),
        ("order", "", 0, "Rank 0 adds ((0 + 1) + 2) + 3. Rank 1 adds 0 + ((1 + 2) + 3)."),
        ("clash", "", 1, "nodes 0 and 1 both copy"),
        ("lanes", "", 1, "lane 1 in step 1"),
        ("dead", "--fault kill:rank=3", 0, "has no live route"),
    ],
)
def test_a_flaw_has_a_step_a_line_a_history_and_a_mark(bug, algo, flags, step, words):
    done = bug(algo, "--ranks", 4, "--steps", *flags.split())
    line = next(n for n, text in enumerate(BUGS.splitlines(), 1) if text.endswith(f"# {algo}"))
    text = " ".join(done.out.split())
    note = text[text.index(f"{algo} is wrong") : text.index("History of")]
    assert done.code == 1 and words in text
    assert re.search(rf"step {step}\b[^(]*\(bugs.py, line {line}\)", note)
    assert [n for n, rows in steps_of(done).items() if any(r[0] == "!" for r in rows)] == [step]


def test_the_note_of_a_row_is_one_line_in_sim_too(arb, bug):
    (row,) = bug("twice", "--ranks", 4, "--csv", "-").rows
    flags = "--plugin bugs.py --algo twice --ranks 4 --sizes 4M --csv -"
    assert arb("sim", *flags.split()).rows[0]["note"] == row["note"]
    assert "bugs.py, line" in row["note"] and "\n" not in row["note"]


def test_a_small_view_does_not_hide_a_flaw_at_the_large_size(bug):
    done = bug("large", "--ranks", 4, "--steps")
    assert done.code == 1 and "wrong at 4194304 bytes" in done.out and len(steps_of(done)) == 3


def test_a_large_view_is_bounded_and_shows_the_flaw(bug):
    done = bug("late", "--ranks", 40, "--steps")
    assert len(done.out.splitlines()) < 200
    assert "--only-rank" in done.out and "--only-step" in done.out
    assert "! The first flaw (step 60, rank 31, piece 30): doubled." in steps_of(done)[60]


def test_long_lists_of_ranks_are_shortened_or_break_between_numbers():
    assert [ranges(range(1, stop, 2)) for stop in (8, 10)] == ["1,3,5,7", "1,3,…,9"]
    assert ranges([1, 3, 5, 7, 10], 3) == "1,3,5 and 2 more"
    ranks = sum(1 << rank for rank in (100, 200, 400, 800, 1600))
    assert breakable(Held(ranks, 0, 1, 0)) == "100, 200, 400, 800, 1600"


def test_a_long_title_stays_on_the_page(arb, tmp_path):
    flags = "--topo dragonfly:p=2,a=2,h=1,placement=random --fault kill:rank=3 --plot long.png"
    assert arb("check", "--algo", "hring", "--sizes", 44, *flags.split()).code == 0
    assert (imread(tmp_path / "long.png")[:, -10:] == 1).all()


def test_built_in_moves_carry_no_line():
    group = Group.of(range(2), 2)
    assert type(add(group, to=group).op) is str


@given(st.sampled_from(["ring", "halving", "circulant", "twoshot"]), st.data())
def test_a_transfer_that_is_repeated_is_the_one_blamed(name, data):
    ranks = data.draw(st.integers(2, 20))
    topology = load_topology("full", ranks)
    steps = [list(step) for step in REGISTRY.plan(name, topology, 40, 4).schedules[0]()]
    adds = [(n, m) for n, step in enumerate(steps) for m in step if m.op == "add"]
    adds = [(n, m) for n, m in adds if (m.hi > m.lo).any()]
    number, move = data.draw(st.sampled_from(adds))
    at = data.draw(st.sampled_from(np.flatnonzero(move.hi > move.lo).tolist()))
    steps[number].append(type(move)(move.op, *(field[[at]] for field in move[1:7]), move.lane))
    with pytest.raises(Flawed) as error:
        check(Plan(name, (lambda: steps,)), topology, 40)
    flaw, hop = error.value.flaw, error.value.flaw.blamed
    assert (flaw.cause, hop.step, hop.src, hop.dst) == (
        Cause.DOUBLED,
        number,
        move.src[at],
        move.dst[at],
    )
    assert hop in flaw.hops and len(flaw.hops) <= MOST_HOPS


def test_a_plot_has_the_steps_the_nodes_and_the_flaw(arb, bug, tmp_path):
    done = bug("forget,switch", "--ranks", 4, "--topo", "switch", "--plot", "new/steps.svg")
    texts = texts_of(tmp_path / "new/steps.svg")
    assert done.code == 1 and not steps_of(done)
    assert [text for text in texts if text.startswith("step ")] == [f"step {n}" for n in "01201"]
    assert {"rank 3", "switch 4", "add", "copy", "lost"} <= set(texts)
    flags = "--algo halving --ranks 64 --only-rank 5 --only-step 2 --plot one.svg"
    assert arb("check", *flags.split()).code == 0
    texts = set(texts_of(tmp_path / "one.svg"))
    assert {"rank 5", "step 2", "to 1", "from 1"} <= texts and not {"rank 1", "step 1"} & texts


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--only-rank 9", "its ranks are 0-7"),
        ("--only-lane 1", "no such lane"),
        ("--only-step 14", "its steps are 0-13"),
        ("--only-piece 3..1", "rising range"),
        ("--plot steps.txt", ".png, .svg, .pdf"),
        ("--plot steps.png --algo all", "name one --algo"),
        ("--steps --csv -", "both write to stdout"),
        ("--steps --fault cut:link=random --trials 3", "not a survival curve"),
    ],
)
def test_a_bad_view_is_refused(arb, flags, message):
    done = arb("check", "--algo", "ring", *flags.split())
    assert (done.code, done.out) == (2, "") and message in done.err


def test_the_flags_pass_through_torchrun():
    from torch.distributed.run import get_args_parser

    arguments = ["check", *(name for parameter in command.params for name in parameter.opts)]
    parsed = get_args_parser().parse_args(["-m", "allreduce_bench", *arguments])
    assert parsed.training_script_args == arguments
