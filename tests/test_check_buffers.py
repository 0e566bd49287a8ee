"""What `arb check` shows of the other collectives, and of moves that name their buffers."""

import pytest
from conftest import ROOT

from allreduce_bench import Group, Plan, add, copy
from allreduce_bench.collectives import ALLREDUCE
from allreduce_bench.schedule.checker import check
from allreduce_bench.schedule.flaws import Cause, Flawed
from allreduce_bench.topology.load import load_topology

SHIFTS = (ROOT / "examples/shifts.py").read_text()
ALLTOALL = ["--algo", "shifts", "--collective", "alltoall", "--ranks", 3, "--plugin", "mine.py"]


def lines(done):
    return [" ".join(line.split()) for line in done.out.splitlines()]


def test_the_steps_of_an_all_to_all_show_where_each_piece_lands_and_came_from(arb, tmp_path):
    (tmp_path / "mine.py").write_text(SHIFTS)
    assert SHIFTS in (ROOT / "docs/writing-algorithms.md").read_text()
    done = arb("check", *ALLTOALL, "--steps", "--plot", "steps.svg")
    assert done.code == 0 and (tmp_path / "steps.svg").stat().st_size
    assert "The input is pieces 0-2; the output is pieces 3-5. A piece has 1 element." in lines(
        done
    )
    assert lines(done)[-3:] == [
        "0 copy 2 to 2 as 3 0 0 0 0 1@0 2@0",
        "1 copy 0 to 0 as 4 1 1 1 0@1 1 2@1",
        "2 copy 1 to 1 as 5 2 2 2 0@2 1@2 2",
    ]
    narrowed = lines(arb("check", *ALLTOALL, "--only-piece", 3, "--only-step", 1))
    assert narrowed[-3:] == ["0 copy 1 to 1 as 3 0", "1 0@1", "2 ."]


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (
            "output(me * block, (me + 1) * block)",
            "output(peer * block, (peer + 1) * block)",
            [
                "2 15 copy 1 input[0] → 0 output[0] 1 1 wrong result",
                "! The first flaw (step 2, rank 0, piece 3): wrong result.",
            ],
        ),
        ("range(ranks):", "range(1, ranks):", ["No step moves them."]),
        (
            "group.input(",
            "group.scratch(",
            ["0 15 copy 0 scratch[0] → 0 output[0] . nothing received yet"],
        ),
        ("output(me * block", "output(9 + me * block", ["It cannot be shown"]),
    ],
)
def test_a_wrong_all_to_all_has_a_history_and_can_be_shown(arb, tmp_path, old, new, expected):
    (tmp_path / "mine.py").write_text(SHIFTS.replace(old, new))
    done = arb("check", *ALLTOALL, "--steps")
    assert done.code == 1
    assert all(any(line.startswith(each) for line in lines(done)) for each in expected), done.out


def test_a_history_follows_the_wrong_value_back_through_scratch():
    zero, one = (Group.of([rank], 4) for rank in range(2))
    steps = [
        [copy(zero.input(0, 4), one.scratch(4, 8)), copy(one.input(0, 4), one.output(0, 4))],
        [add(one.scratch(4, 8), one.output(0, 4)), copy(zero.input(0, 4), zero.output(0, 4))],
        [add(zero.input(2, 4), one.output(2, 4))],
    ]
    with pytest.raises(Flawed) as caught:
        check(Plan("mine", (lambda: steps,), collective=ALLREDUCE), load_topology("full", 2), 4)
    flaw = caught.value.flaw
    assert (flaw.cause, flaw.node, flaw.blamed) == (Cause.DOUBLED, 1, flaw.hops[-1])
    assert [(hop.step, hop.src, str(hop.sent), str(hop.got)) for hop in flaw.hops] == [
        (0, 0, "0", "0@2"),
        (0, 1, "1", "1"),
        (1, 1, "0@2", "all"),
        (2, 0, "0", "all+0"),
    ]


@pytest.mark.parametrize(
    "flags, last",
    [
        ("doubling --collective broadcast --root 1", ["0 1", "1 copy 0 to 2 1", "2 1"]),
        ("oneshot --collective reduce --root 1", ["0 add 0 to 1 0", "1 all", "2 add 0 to 1 2"]),
        ("circulant --collective barrier", [f"{n} add 0 to {(n + 2) % 3} all" for n in range(3)]),
    ],
)
def test_the_steps_of_the_other_collectives_end_with_their_goal(arb, flags, last):
    done = arb("check", "--algo", *flags.split(), "--ranks", 3, "--steps")
    assert done.code == 0 and lines(done)[-3:] == last


def test_a_sendrecv_on_one_vector_shows_whose_data_each_rank_holds(arb, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from allreduce_bench import algorithm, copy\n"
        "@algorithm(collectives='sendrecv')\n"
        "def mine(group, context):\n"
        "    yield [copy(group, to=group.shift(1))]\n"
    )
    flags = "--plugin mine.py --algo mine --collective sendrecv --ranks 3 --steps"
    assert lines(arb("check", *flags.split()))[-3:] == [
        f"{n} copy 0 to {(n + 1) % 3} {(n - 1) % 3}" for n in range(3)
    ]


def test_uneven_blocks_are_shown_with_the_start_of_each_piece(arb):
    flags = "--algo oneshot --collective alltoall --matrix examples/experts.csv --ranks 4 --steps"
    done = arb("check", *flags.split())
    assert done.code == 0 and "start at input[0], input[" in " ".join(lines(done))
