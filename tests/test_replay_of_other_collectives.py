"""`--replay` of all-to-all, broadcast, reduce, sendrecv and barrier."""

import json
import os
from pathlib import Path

import pytest
import real
from conftest import ROOT, start

from allreduce_bench.bench.workloads import listing, load, trace
from allreduce_bench.bench.workloads.calls import MAX_DISTINCT
from allreduce_bench.runtime import machine


def summary(workload):
    return [(c.collective.name, c.size, c.root, c.distance) for c in workload.calls]


def traced(*events, rank=1, groups=([0, 1, 2, 3],)):
    """Return the workload of events that begin 10 µs apart, and by default last for 1 µs."""
    info = {"world_size": 4, "rank": rank, "pg_config": [{"ranks": each} for each in groups]}
    timed = [{"ph": "X", "ts": 10 * n, "dur": 1} | event for n, event in enumerate(events)]
    return trace.read(json.dumps({"distributedInfo": info, "traceEvents": timed}))


def described(name, elements=8, peer=1, members=(0, 1, 2, 3), **more):
    given = {"Collective name": name, "In msg nelems": elements, "dtype": "Float", "Rank": peer}
    given |= {"Group size": len(members), "Process Group Ranks": str(list(members))}
    return {"name": "record_param_comms", "args": given | more}


def shaped(name, *arguments, dur=1):
    """Return an event whose arguments are each a type, a shape and a value."""
    given = dict(zip(("Input type", "Input Dims", "Concrete Inputs"), zip(*arguments)))
    return {"name": name, "dur": dur, "args": given}


def message(verb, peer, dur=1):
    operator = shaped(f"c10d::{verb}", ("TensorList", [[8]], ""), ("Scalar", [], str(peer)))
    return operator, shaped(f"gloo:{verb.strip('_')}", ("float", [8], ""), dur=dur)


WAIT, ALLREDUCE = described("wait"), described("allreduce")


def test_nccls_descriptions_give_roots_and_splits():
    uneven = {"In split size": "[1, 1, 2, 4]", "Out split size": "[2, 2, 2, 2]"}
    workload = traced(
        described("broadcast", peer=3),
        described("reduce", peer=2),
        described("all_to_all", **{"In split size": "[]", "Out split size": "[]"}),
        described("all_to_allv", **uneven),
        described("all_gather"),
        described("_broadcast_oop"),
    )
    assert summary(workload) == [
        ("broadcast", 32, 3, None),
        ("reduce", 32, 2, None),
        *[("alltoall", 32, None, None)] * 2,
        ("allgather", 128, None, None),
    ]
    assert workload.notes[1].startswith("of the all-to-alls, 1 had uneven splits")


@pytest.mark.parametrize(
    "inside",
    [
        [described("barrier", 0), described("allreduce", 1)],
        [described("barrier", 0)],
        [shaped("nccl:all_reduce", ("unsigned char", [1], ""))],
    ],
)
def test_nccls_barrier_is_one_call_and_not_an_allreduce(inside):
    barrier = shaped("c10d::barrier", ("float", [1], ""), dur=10 * len(inside) + 5)
    assert summary(traced(barrier, *inside)) == [("barrier", 0, None, None)]


@pytest.mark.parametrize(
    ("events", "distances"),
    [
        ([described("send", peer=2), described("recv", peer=0)], [1]),
        ([described("recv", peer=2), described("send", peer=0)], [-1]),
        ([described("send", peer=3), described("recv", peer=3)], [2]),
        ([described(verb, peer=peer) for verb in ("send", "recv") for peer in (2, 0)], [1, -1]),
        ([described(verb, peer=1, members=(1, 3)) for verb in ("send", "recv")], [1]),
        ([described("recv", peer=0), WAIT, described("send", peer=2)], []),  # a pipeline's stage
        ([described("send", peer=2), described("recv", peer=2)], []),  # a swap with one neighbour
        ([described("send", peer=2), described("recv", 9, peer=0)], []),
    ],
)
def test_only_a_shift_round_the_ring_is_a_sendrecv(events, distances):
    workload = traced(ALLREDUCE, *events, WAIT)
    assert summary(workload)[1:] == [("sendrecv", 32, None, each) for each in distances]
    assert workload.notes[0].startswith("skipped") == (not distances)


@pytest.mark.parametrize(
    ("dur", "groups", "calls"), [(50, [], 2), (1, [], 1), (50, [[0, 1, 2, 3], [0, 1]], 1)]
)
def test_gloos_messages_pair_if_they_overlap_and_their_group_is_known(dur, groups, calls):
    events = [shaped("gloo:barrier"), *message("send", 2, dur), *message("recv_", 0)]
    assert len(traced(*events, groups=groups).calls) == calls


def test_the_many_sizes_of_uneven_alltoalls_are_merged():
    counts = range(400_000, 404_000, 4)
    workload = traced(*(described("all_to_allv", n, **{"Out msg nelems": 5}) for n in counts))
    assert len(workload.calls) == 1000 and len(set(workload.calls)) <= MAX_DISTINCT
    assert sum(call.size for call in workload.calls) == pytest.approx(4 * sum(counts), rel=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "4K bcast root=2\nbarrier x2\n8K sendrecv distance=-1\n1K all-to-all",
        "size,collective,count,root,distance\n4K,broadcast,1,2.0,\n,barrier,2,-1,\n"
        "8K,sendrecv,1,-,−1\n1K,alltoall,1,0,0",
    ],
)
def test_lists_and_tables_give_roots_and_distances(text):
    assert summary(listing.read(text)) == [
        ("broadcast", 4096, 2, None),
        *[("barrier", 0, None, None)] * 2,
        ("sendrecv", 8192, None, -1),
        ("alltoall", 1024, None, None),
    ]


def test_statistics_give_every_collective_that_has_a_size():
    workload = listing.read(
        "collective,dtype,op,bytes,ranks,calls,time_us,plan,transport\n"
        "alltoall,float32,,,4,5,9,p,shm\n"
        "alltoall,float32,,64,4,1,9,p,shm\n"
        "barrier,,,0,4,1,9,meeting,shm\n"
        "reduce,int32,max,48,4,1,9,p,shm\n"
    )
    sizes = [each[:2] for each in summary(workload)]
    assert sizes == [("alltoall", 64), ("barrier", 0), ("reduce", 48)]
    notes = "; ".join(workload.notes)
    assert "skipped 5 all-to-all of no recorded size" in notes and "gives no roots" in notes


CALLS = """64K alltoall
64K broadcast root=2
64K broadcast root=1 2
barrier x3
4K int32 reduce max root=1
8K sendrecv distance=-1
64K allreduce
"""


def test_a_simulated_replay_is_the_sum_of_its_calls(arb):
    def row(flags):
        return arb("sim", "--ranks", 3, "--algo", "auto", "--csv", "-", *flags.split()).rows[0]

    Path("calls.txt").write_text(CALLS)
    parts = [
        (1, "alltoall --sizes 64K"),
        (1, "broadcast --sizes 64K --root 2"),
        (2, "broadcast --sizes 64K --root 1"),
        (3, "barrier"),
        (1, "reduce --sizes 4K -d int32 -o max --root 1"),
        (1, "sendrecv --sizes 8K --distance 2"),
        (1, "allreduce --sizes 64K"),
    ]
    whole, rows = row("--replay calls.txt"), [(n, row(f"--collective {f}")) for n, f in parts]
    for column in ("time_us", "bytes", "sent_bytes"):
        assert float(whole[column]) == pytest.approx(sum(n * float(r[column]) for n, r in rows))
    assert (whole["placement"], whole["parameters"]) == ("in-place", "")


def test_auto_runs_what_an_algorithm_lacks_and_the_row_says_so(arb):
    def rows(text, *flags):
        Path("calls.txt").write_text(text)
        return arb("sim", "--ranks", 4, "--replay", "calls.txt", "--csv", "-", *flags).rows

    swing, ring = rows("barrier\n4K allreduce\n4K alltoall 2", "--algo", "swing,ring")
    assert (swing["algo"], swing["status"], ring["status"]) == ("swing", "ok", "ok")
    assert "auto runs what swing lacks: 2 all-to-all" in swing["note"]
    assert "all-to-all" not in ring["note"]
    assert rows("4K alltoall", "--algo", "ring,swing")[1]["status"] == "unsupported"
    assert rows("4K\n4K allgather", "--algo", "ring,doubling")[1]["status"] == "unsupported"
    assert "root modulo 4" in rows("4K broadcast root=6", "--algo", "auto")[0]["note"]


def test_a_replay_runs_beside_the_librarys_own_calls(arb, tmp_path):
    (tmp_path / "calls.txt").write_text(CALLS)
    done = real.run("--ranks 3 --replay calls.txt -n 2 --transport shm --out out", tmp_path)
    outcomes = [(row["algo"], row["status"]) for row in done.rows]
    assert outcomes == [("vendor", "ok"), ("ring", "ok")], done.err
    lines = [line.split() for line in arb("report", "out").out.splitlines()]
    counts = {words[1]: words[4] for words in lines if words[:1] == ["broadcast"]}
    assert counts == {"root=2": "1", "root=1": "2"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "arb"])
def test_a_real_job_replays_from_its_trace_and_its_statistics(backend, tmp_path):
    before = [*real.TORCHRUN, "--master-port", real.free_port(), "--nproc-per-node", 3]
    env = os.environ | {"GLOO_SOCKET_IFNAME": machine.loopback(), "ARB_STATS": "stats.csv"}
    done = start(ROOT / "tests/data/every_call.py", backend, cwd=tmp_path, before=before, env=env)
    assert done.code == 0, done.err
    workload = load.load_workload(tmp_path / "trace.json")
    assert summary(workload) == [
        ("broadcast", 44, 2, None),
        ("reduce", 48, 1, None),
        ("barrier", 0, None, None),
        ("alltoall", 84, None, None),
        ("alltoall", 24, None, None),
        ("sendrecv", 52, None, -1),
    ]
    assert workload.notes[0] == "skipped 1 recv, 1 send"
    assert workload.notes[1].startswith("of the all-to-alls, 1 had uneven splits")
    if backend == "arb":
        counted = {each[:2] for each in summary(load.load_workload(tmp_path / "stats.csv"))}
        assert counted >= {("broadcast", 44), ("reduce", 48), ("barrier", 0), ("alltoall", 84)}
