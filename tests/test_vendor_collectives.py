"""The libraries' own all-to-all, broadcast, reduce, sendrecv and barrier, in whole runs.

conformance.py checks their results for every type, root and placement.
"""

import itertools
from pathlib import Path

import pytest
import real
from conftest import ROOT

from allreduce_bench.bench.measure import barriers
from allreduce_bench.bench.vendors.calls import without_result
from allreduce_bench.bench.vendors.gloo_calls import GlooCalls
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Direct

QUICK = "-n 1 -w 0"
FIVE = "--collective alltoall,broadcast,reduce,sendrecv,barrier"
COPY = "because the library's call works only in place"
PLANS = {
    "gloo": {
        "alltoall": "Gloo alltoall",
        "broadcast": f"Gloo broadcast, with a copy on the root, {COPY}",
        "reduce": f"Gloo reduce, on a copy, {COPY}, then a division",
        "sendrecv": "Gloo send and recv",
        "barrier": "Gloo barrier",
    },
    "mpi": {
        "alltoall": "MPI_Alltoall",
        "broadcast": f"MPI_Bcast, with a copy on the root, {COPY}",
        "reduce": "MPI_Reduce, then a division",
        "sendrecv": "MPI_Sendrecv",
        "barrier": "MPI_Barrier",
    },
}


@pytest.mark.parametrize("backend", ["gloo", pytest.param("mpi", marks=pytest.mark.slow)])
def test_groups_call_the_library_and_the_plan_names_all_that_is_timed(backend, tmp_path):
    if backend == "mpi":
        real.need_mpi()
    line = f"{QUICK} --backend {backend} --ranks 4 --groups strided:size=2 {FIVE} --root 1"
    done = real.run(f"{line} --algo vendor --sizes 4104 --op avg --out-of-place", tmp_path)
    assert {row["status"] for row in done.rows} == {"ok"}, done.err
    assert {row["collective"]: row["plan"] for row in done.rows} == PLANS[backend]


def test_a_large_buffer_never_reuses_pages():
    """Used pages may be small ones, from which MPI copies more slowly than in a plain loop."""
    for _ in range(4):  # malloc starts to reuse memory of this size once it has freed some
        buffer = Buffer.allocate(4 << 20)
        assert not buffer.data.any()
        buffer.poison()
        del buffer
    with pytest.raises(MemoryError):
        Buffer.allocate(1 << 60)


@pytest.mark.parametrize(("waits_for", "late"), [((), 0), ((0, 1), 2)])
def test_a_barrier_that_does_not_wait_for_every_rank_is_wrong(waits_for, late, tmp_path):
    """The second barrier waits for all ranks but the last."""

    calls = itertools.count()

    def spoil():
        def vendor(self, operands, reduction):
            rank = self.transport.members.node

            def call():
                number = next(calls)
                Path(f"{rank} entered {number}").touch()
                real.until(lambda: all(Path(f"{r} entered {number}").exists() for r in waits_for))

            return Direct(without_result(operands), call)

        GlooCalls.vendor = vendor
        barriers._LEAST_SLEEP = 0.3  # so that a busy machine does not hide the fault

    line = f"{QUICK} --ranks 3 --collective barrier --algo vendor"
    done = real.run(line, tmp_path, before=spoil)
    (vendor,) = done.rows
    assert (done.code, vendor["status"]) == (1, "wrong"), done.err
    assert f"left the barrier before rank {late} had entered" in vendor["note"]


@pytest.mark.slow
def test_a_barrier_is_checked_again_among_the_survivors(tmp_path):
    def spoil():
        right = GlooCalls.vendor

        def vendor(self, operands, reduction):
            if reduction.ranks == 3:
                return right(self, operands, reduction)
            return Direct(without_result(operands), lambda: None)

        GlooCalls.vendor = vendor
        barriers._LEAST_SLEEP = 0.3

    line = "-n 3 --ranks 3 --collective barrier --algo vendor --timeout 2s --fault kill:rank=1"
    done = real.run(line, tmp_path, before=spoil)
    (vendor,) = done.rows
    assert (vendor["status"], vendor["survivors"]) == ("wrong", "2"), done.err
    assert "left the barrier before rank 0 had entered" in vendor["note"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_the_survivors_call_the_library_with_renumbered_ranks(backend, tmp_path):
    if backend == "mpi":
        real.need_open_mpi()
    line = f"-n 3 --backend {backend} --ranks 4 --algo vendor --sizes 4104 --root 2 --timeout 2s"
    line += f" --collective alltoall,reduce,barrier --matrix {ROOT}/examples/experts.csv"
    done = real.run(f"{line} --fault kill:rank=1", tmp_path)
    found = [(row["status"], row["survivors"], row["culprit"]) for row in done.rows]
    assert found == [("recovered", "3", "rank 1")] * 3, done.err
    assert done.rows[0]["plan"].endswith("lltoallv")


@pytest.mark.slow
def test_open_mpis_algorithms_are_forced_or_refused(tmp_path):
    real.need_open_mpi()
    line = f"{QUICK} --backend mpi --ranks 3 {FIVE} --root 1 --sizes 4,12K --algo vendor:algo=all"
    done = real.run(line, tmp_path)
    rows = {
        (row["collective"], row["algo"].removeprefix("vendor:algo="), int(row["bytes"])): row
        for row in done.rows
    }
    refused = {key[:2]: row["note"] for key, row in rows.items() if row["status"] != "ok"}
    assert "it offers no choice for sendrecv" in refused.pop(("sendrecv", "all")), done.err
    assert "for two ranks" in refused.pop(("barrier", "two_proc"))
    assert {collective for collective, _ in refused} == {"alltoall"}  # 4 bytes make no 3 blocks
    for collective, name in [("alltoall", "modified_bruck"), ("broadcast", "scatter_allgather")]:
        assert rows[collective, name, 12 << 10]["plan"] == f"vendor:algo={name}"
    assert rows["barrier", "bruck", 0]["plan"] == "vendor:algo=bruck"
    assert rows["reduce", "rabenseifner", 4]["plan"] == "linear (fallen back from rabenseifner)"


def test_the_list_says_which_collectives_have_a_choice(arb):
    real.need_open_mpi()
    out = arb("list", "--backend", "mpi", "--collective", "broadcast,sendrecv").out
    assert "split_binary_tree" in out and "it offers no choice for sendrecv" in out
