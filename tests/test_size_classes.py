"""`arb run --size-classes`: the torch backend's plans, timed, validated and broken."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest
import real
from conftest import HALVES_AND_WHOLE, THREE

from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Request, Target, make_plan
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.communicator import Communicator
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.queues import NativeQueue
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

QUICK = "--size-classes -n 1 -w 0"


def ours(done):
    rows = [row for row in done.rows if row["algo"] != "vendor"]
    assert rows, done.err
    return rows


def assert_all_right(rows, count):
    assert [(row["plan"], row["note"]) for row in rows if row["status"] != "ok"] == []
    assert len(rows) == count and all(" class=" in row["variant"] for row in rows)


def noting(kind, method, file, words):
    """Return a patch by which each process appends a line to `file` after it calls the method."""
    original = getattr(kind, method)

    def noted(*arguments):
        result = original(*arguments)
        with file.open("a") as lines:
            lines.write(f"{words(*arguments)}\n")
        return result

    return lambda: setattr(kind, method, noted)


@pytest.mark.parametrize(
    ("backend", "ranks", "more"),
    [("gloo", 3, "--dtype bfloat16 --op avg"), ("mpi", 4, "--out-of-place --mode stream")],
)
def test_every_collective_is_right_at_odd_lengths(backend, ranks, more, tmp_path):
    if backend == "mpi":
        real.need_mpi()
    line = f"{QUICK} --backend {backend} --ranks {ranks} {more} --transport p2p,shm"
    line += f" {THREE} --algo ring,halving,circulant,stable --sizes 148,140012"
    assert_all_right(ours(real.run(line, tmp_path)), 48)


def test_the_largest_class_repeats_until_the_data_ends(tmp_path):
    size = (16 << 20) + 4104
    line = f"{QUICK} --ranks 2 --transport p2p,shm {THREE} --sizes {size} --dtype int64"
    rows = ours(real.run(line, tmp_path))
    assert_all_right(rows, 6)
    classes = [row["plan"].rpartition("in size class ")[2] for row in rows]
    assert classes == ["4M", "2M", "2M", "8M", "8M", "8M"]
    assert [int(row["sent_bytes"]) for row in rows[1:3]] == [size // 16 * 8] * 2


def test_a_row_counts_the_bytes_that_are_sent(tmp_path):
    """In a ring's reduce-scatter, partial sums leave from scratch. They too must be cut."""
    log = tmp_path / "sent"

    def sent(transport, outgoing, memory, *_):
        return f"{transport.members.node} {memory.size if outgoing else 0}"

    line = f"{QUICK} --ranks 3 --algo ring --collective reduce_scatter --sizes 780"
    (row,) = ours(real.run(line, tmp_path, before=noting(GlooTransport, "start", log, sent)))
    assert row["plan"] == "ring, in size class 512" and row["sent_bytes"] == "520"
    sizes = {line.split()[1] for line in log.read_text().splitlines()}
    assert sizes == {"0", "260"}


def test_a_broadcast_sends_the_backends_receipts(tmp_path):
    log = tmp_path / "sent"

    def sent(transport, outgoing, memory, *_):
        return f"{transport.members.node}:{memory.size}" if outgoing else ""

    line = f"{QUICK} --ranks 2 --algo oneshot --collective broadcast --sizes 780"
    (row,) = ours(real.run(line, tmp_path, before=noting(GlooTransport, "start", log, sent)))
    assert row["status"] == "ok" and set(log.read_text().split()) == {"0:780", "1:0"}


def test_the_sizes_of_a_replay_share_their_class_in_each_group(tmp_path):
    (tmp_path / "calls.txt").write_text("600\n1000\n5000\n520\n600\n")
    log = tmp_path / "table"
    patch = noting(NativeQueue, "add_plan", log, lambda _, kind, least, most, *rest: most)
    line = f"{QUICK} --ranks 4 --groups strided:size=2 --transport shm --replay calls.txt"
    (row,) = ours(real.run(line, tmp_path, before=patch))
    assert row["status"] == "ok" and row["plan"] == "ring, in size classes"
    assert row["variant"].endswith(" class=1024+6144 warmup=0")
    assert Counter(log.read_text().split()) == {"1024": 4, "6144": 4}


def test_survivors_go_on_in_the_class_of_their_new_blocks(tmp_path):
    line = "--size-classes -n 4 --ranks 3 --algo ring --collective allgather --sizes 3000"
    (row,) = ours(real.run(f"{line} --timeout 2s --fault kill:rank=1,at=1", tmp_path))
    assert (row["status"], row["culprit"], row["survivors"]) == ("recovered", "rank 1", "2")
    assert row["plan"] == "ring, in size class 2K"


def test_a_corruption_is_found(tmp_path):
    line = "--size-classes -n 4 --ranks 3 --algo stable --sizes 3000 --transport shm"
    (row,) = ours(real.run(f"{line} --fault corrupt:rank=1,at=1", tmp_path))
    assert (row["status"], row["culprit"]) == ("wrong", "rank 1")


def test_rows_of_classes_and_of_exact_plans_do_not_pool(arb, tmp_path):
    (tmp_path / "classes.toml").write_text("size_classes = true\n")
    for more in ("--out exact", "--out classes --config classes.toml"):
        assert real.run(f"-n 1 --ranks 2 --sizes 1K {more}", tmp_path).code == 0
    rows = arb("report", "exact", "classes", "--csv", "-").rows
    launches = {row["variant"]: row["launches"] for row in rows}
    assert launches == {"vendor": "2", "ring": "1", "ring class=1024": "1"}


def test_the_cut_plan_moves_what_an_exact_one_does():
    """These algorithms send every element equally often, wherever the cut falls."""
    draw, registry = random.Random(0), Registry.load([])
    for _ in range(40):
        ranks, kind = draw.randint(2, 6), draw.choice(HALVES_AND_WHOLE)
        target = Target(transport=draw.choice(["p2p", "shm"]), hosts=(0,) * ranks)
        spec = parse_spec(draw.choice(["ring", "twoshot", "circulant"]))
        count = ranks * int(2 ** draw.uniform(0, 22))
        topology = load_topology("switch", ranks)
        request = Request(spec, topology, count, "int32", target=target, collective=kind)
        exact, cut = (
            make_plan(registry, replace(request, size_classes=classes)).traffic
            for classes in (False, True)
        )
        assert cut.link_bytes.sum() == exact.link_bytes.sum() > 0, request


@pytest.mark.parametrize(
    ("algo", "topo", "count", "reason"),
    [
        ("hring:copies=2", "hypercube", 100, "leave out copies="),
        ("switch", "switch", 100, "needs a switch or host node"),
        ("ring", "full", 0, "no data has no size class"),
    ],
)
def test_what_the_backend_cannot_run_is_unsupported(algo, topo, count, reason):
    request = Request(parse_spec(algo), load_topology(topo, 16), count, "int32", size_classes=True)
    with pytest.raises(Unsupported, match=reason):
        make_plan(Registry.load([]), request)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("run --explain", "leave out --size-classes, or --trace"),
        ("run --device cuda --ranks 2", "use --device cpu"),
        ("run", "needs arb's C core"),
        ("sim", "only `arb run` has size classes"),
    ],
)
def test_bad_requests_are_refused(arb, monkeypatch, line, reason):
    monkeypatch.setattr(binding, "is_built", lambda: False)
    refused = arb(*line.split(), "--size-classes")
    assert refused.code == 2 and reason in " ".join(refused.err.split())


def test_hring_on_the_hypercube_goes_through_the_queue(tmp_path):
    """Only the queue numbers calls, so a number on every rank shows that it took them."""
    log = tmp_path / "calls"

    def numbered(_, call, *addresses):
        return f"{os.getpid()} {call.description.count} {call.number > 0 and call.stamp > 0}"

    line = "--algo hring --topo hypercube --sizes 1K -n 1 -w 0"
    (row,) = ours(real.run(line, tmp_path, before=noting(Communicator, "run", log, numbered)))
    assert row["status"] == "ok"
    calls = {tuple(line.split()) for line in log.read_text().splitlines()}
    assert {call[1:] for call in calls} == {("256", "True")} and len(calls) == int(row["ranks"])
