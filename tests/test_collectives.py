"""Real ranks: each collective in place and out of place, and in groups."""

import pytest
import real
from conftest import ROOT, THREE

from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.runtime.tape import layout
from allreduce_bench.topology.groups import Groups

QUICK = "-n 1 -w 0"
PLUGIN = f"--plugin {ROOT}/examples/halves.py"


def statuses(done):
    assert done.rows, done.err
    return {(row["status"], row["note"] * (row["status"] != "ok")) for row in done.rows}


@pytest.mark.parametrize("placement", ["", "--out-of-place"])
@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 3), ("mpi", 4)])
def test_every_collective_is_right(backend, ranks, placement, tmp_path):
    if backend == "mpi":
        real.need_mpi()
    line = f"{QUICK} {PLUGIN} --backend {backend} --ranks {ranks} --transport p2p,shm {placement}"
    line += f" {THREE} --algo halving,circulant,twoshot,both_ways --sizes 0,100,600K --op avg"
    done = real.run(line, tmp_path)
    assert statuses(done) == {("ok", "")} and len(done.rows) == 90
    assert {row["placement"] for row in done.rows} == {placement[2:] or "in-place"}


def test_helpers_copies_and_narrow_types_work_out_of_place(tmp_path):
    line = f"{QUICK} --out-of-place --no-emulate --sizes 4100 --mode stream --dtype bfloat16,int8"
    done = real.run(f"{line} --topo switch --ranks 3 --algo switch,tree,oneshot", tmp_path)
    assert statuses(done) == {("ok", "")}
    (tmp_path / "k5.toml").write_text(
        f"format = 1\nranks = 5\nlinks = {[[a, b, 1] for b in range(5) for a in range(b)]}"
    )
    done = real.run(
        f"{line} --topo k5.toml --algo hring:copies=2 {THREE}",
        tmp_path,
    )
    assert statuses(done) == {("ok", "")}


@pytest.mark.parametrize("placement", ["", "--out-of-place"])
def test_large_vectors_are_right_at_any_alignment(placement, tmp_path):
    """They are written past the caches."""
    line = f"{QUICK} --ranks 3 --transport shm {placement} --collective allreduce,allgather"
    done = real.run(f"{line} --algo oneshot,circulant --dtype int8 --sizes 16800003", tmp_path)
    assert [row["status"] for row in done.rows].count("ok") == 5, done.err


@pytest.mark.parametrize(
    ("spoiled", "words"), [("input", "changed its input"), ("output", "wrong on 1 of 3")]
)
def test_validation_sees_a_changed_input_and_a_wrong_block(spoiled, words, tmp_path):
    def spoil():
        time = Worker.time

        def timed(self, command):
            times = time(self, command)
            if self._backend.members.node == 1:
                getattr(self.workspaces[0].operands, spoiled).data[-1] ^= 0x40
            return times

        Worker.time = timed

    line = f"{QUICK} --ranks 3 {THREE} --out-of-place --sizes 1200"
    done = real.run(line, tmp_path, before=spoil)
    assert done.code == 1 and len(done.rows) == 6
    assert all(row["status"] == "wrong" and words in row["note"] for row in done.rows)


def test_survivors_share_the_vector_anew(tmp_path):
    line = "-n 4 --ranks 4 --algo hring --collective reduce_scatter,allgather --sizes 4000"
    done = real.run(f"{line} --fault kill:rank=1 --timeout 2s", tmp_path)
    found = [(row["status"], row["survivors"], row["culprit"]) for row in done.rows]
    assert found == [("recovered", "3", "rank 1")] * 4, done.err


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_groups_each_get_their_own_result(backend, tmp_path):
    if backend == "mpi":
        real.need_mpi()
    line = f"{QUICK} {PLUGIN} --backend {backend} --ranks 4 --transport p2p,shm {THREE}"
    done = real.run(
        f"{line} --groups blocks:size=2,strided:size=2 --algo both_ways --sizes 1100K", tmp_path
    )
    assert statuses(done) == {("ok", "")}
    assert {(row["groups"], row["ranks"]) for row in done.rows} == {
        ("2 blocks", "2"),
        ("2 strided", "2"),
    }


def test_a_group_goes_on_without_its_dead_rank(tmp_path):
    line = "-n 4 --ranks 6 --groups strided:size=3 --collective allgather --sizes 1200"
    done = real.run(f"{line} --fault kill:rank=3 --timeout 2s", tmp_path)
    found = [(row["status"], row["survivors"], row["culprit"]) for row in done.rows]
    assert found == [("recovered", "2", "rank 3")] * 2, done.err
    assert all("group 1 has 2" in row["note"] and "as long" not in row["note"] for row in done.rows)


@pytest.mark.parametrize(("slower", "is_named"), [(1.25, False), (1.35, True)])
def test_a_group_stands_out_from_1_3_times_the_others_time(slower, is_named):
    rails = Groups("rail", ((0, 3), (1, 4), (2, 5)))
    seconds = {rank: [1.0, 1.0, 1.0] for rank in range(6)}
    seconds[0] = [1.0, 9.0, 1.0]  # one disturbed sample says nothing
    seconds[4] = [slower] * 3
    named = ["rail 1 (ranks 1, 4)" in remark for remark in rails.remarks(seconds)]
    assert named == ([True] if is_named else [])


def test_groups_on_rails_find_the_slow_rail(tmp_path):
    real.need_fabric()
    line = "-n 4 --topo rail:servers=2,gpus=2,intra=50,nic=50 --groups rail --sizes 128K"
    done = real.run(f"{line} --fault slow:link=3-7,factor=16,at=0", tmp_path)
    assert all("rail 1 (ranks 1, 3) took" in row["note"] for row in done.rows), done.rows


def simulated(arb, line):
    done = arb("sim", "--sizes", "64M", "--csv", "-", *line.split())
    return {row["algo"]: row for row in done.rows} or done.err


def test_simulated_groups_compete_for_links(arb):
    def seconds(groups):
        return float(
            simulated(arb, f"--algo twoshot --topo ring --ranks 8 {groups}")["twoshot"]["time_us"]
        )

    assert seconds("--groups strided:size=4") > 1.9 * seconds("--groups blocks:size=2")


def test_a_group_plans_for_its_own_place(arb):
    rows = simulated(
        arb, "--algo hring,ring,tree,auto --topo hypercube:dim=5 --groups strided:size=8"
    )
    alone = simulated(arb, "--algo hring,ring,tree,auto --topo hypercube:dim=3")
    for algo in ("hring", "ring", "auto"):
        assert float(rows[algo]["time_us"]) == pytest.approx(
            float(alone[algo]["time_us"]), rel=0.02
        )
    assert (rows["tree"]["status"], rows["tree"]["groups"]) == ("ok", "4 strided")
    rows = simulated(
        arb,
        "--algo ring --topo rail:servers=2,gpus=4 --groups rail --fault slow:link=6-12,factor=3",
    )
    assert "rail 2 (ranks 2, 6) took 2.9×" in rows["ring"]["note"]


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ("blocks:size=3", "does not divide the 8 ranks"),
        ("strided", "needs a size"),
        ("rail", "one host"),
        ("host", "has no hosts"),
        ("rails", "did you mean rail"),
    ],
)
def test_groups_that_do_not_fit_are_refused(groups, words, arb):
    assert words in simulated(arb, f"--ranks 8 --groups {groups}")


@pytest.mark.parametrize("acknowledges", [True, False])
def test_a_root_far_ahead_of_a_rank_overwrites_no_slot(acknowledges, tmp_path):
    """The root has twelve tiles to send, and two slots, while rank 1 has not begun the call."""

    def forget():
        if not acknowledges:
            layout.unheard_readers = lambda *_: frozenset()

    line = "-n 2 -w 0 --ranks 2 --transport shm --collective broadcast --algo oneshot --no-replan"
    line += " --sizes 1536K --fault delay:rank=1,time=100ms,at=0 --timeout 1s"
    row = real.by_algo(real.run(line, tmp_path, before=forget))["oneshot"]
    assert (row["status"] in ("ok", "masked")) == acknowledges, row["note"]


def test_a_sender_of_short_messages_waits_once_all_its_slots_are_full(tmp_path):
    """Calls back to back outnumber the slots, and three ranks on few cores do not keep in step."""
    line = "-n 2 -w 0 --ranks 3 --transport shm --collective broadcast,reduce --root 1"
    line += " --algo ring,oneshot --sizes 8,1K --mode stream --timeout 2s"
    rows = real.run(line, tmp_path).rows
    assert [row["status"] for row in rows] == ["ok"] * 12, rows
