"""Timelines and critical paths, simulated and real."""

import json
import re
import time
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import real
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.bench.measure import loop
from allreduce_bench.bench.measure.commands import ReadClock
from allreduce_bench.bench.trace import clocks
from allreduce_bench.bench.trace import simulated_path as critical
from allreduce_bench.bench.trace.measured_path import critical_path
from allreduce_bench.bench.trace.simulated import trace
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.emulation import emulated
from allreduce_bench.model.simulate import predict
from allreduce_bench.model.timeline import CALL, REDUCE, SEND, WAIT, Span
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.native import binding
from allreduce_bench.specs import parse_specs
from allreduce_bench.studies import tracing
from allreduce_bench.topology.graph import Costs
from allreduce_bench.topology.load import load_topology

COSTS = Costs(latency=3e-6, overhead=1e-6, reduce_rate=50e9)
SIZE = 1 << 20


def planned(algo, topo, ranks=8, costs=COSTS, size=SIZE):
    topology = load_topology(topo, ranks).with_costs(costs)
    return Registry.load(()).plan(parse_specs(algo)[0], topology, size // 4, 4), topology, 4


def shares(*given):
    return {cause: s for cause, s in trace(*given)[1].path.causes.items() if s > 1e-15}


def test_the_shares_of_a_ring_are_the_terms_of_its_formula():
    _, topology, _ = given = planned("ring", "full")
    half = 7 / 8 * SIZE
    terms = {"latency": 14 * 4e-6, "transfer": 2 * half / topology.bandwidth[0]}
    assert shares(*given) == pytest.approx(terms | {"reduction": half / 50e9})


def test_round_trips_above_the_eager_limit_are_latency():
    found = shares(*planned("doubling", "full", costs=replace(COSTS, eager=1024)))
    assert found["latency"] == pytest.approx(3 * (1e-6 + 3 * 3e-6))


def test_cores_that_move_the_bytes_pay_for_overhead_transfer_and_reduction():
    _, topology, _ = given = planned("doubling", "full", costs=replace(COSTS, by_cores=True))
    terms = {"latency": 5e-6, "transfer": SIZE / topology.bandwidth[0], "reduction": SIZE / 50e9}
    assert shares(*given) == pytest.approx({cause: 3 * s for cause, s in terms.items()})


def test_a_slow_link_on_a_ring_is_where_it_queues():
    plan, topology, _ = planned("doubling", "ring")
    bandwidth = topology.bandwidth.copy()
    bandwidth[topology.link_index(1, 2)] /= 100
    path = trace(plan, replace(topology, bandwidth=bandwidth), 4)[1].path
    assert max(path.places, key=path.places.get) in ("rank 1 → rank 2", "rank 2 → rank 1")
    assert path.causes["queueing"] >= 0.99 * SIZE / bandwidth.min()


def test_a_reduction_that_waits_for_an_earlier_message_is_not_blamed():
    assert shares(*planned("oneshot", "ring"))["reduction"] <= 7.001 * SIZE / 50e9


@given(
    st.sampled_from(["ring", "oneshot", "halving", "tree", "hring", "switch", "hring:copies=2"]),
    st.sampled_from(["full", "ring", "hypercube", "switch"]),
    st.sampled_from([2, 5, 8, 16]),
    st.sampled_from([COSTS, replace(COSTS, by_cores=True), replace(COSTS, eager=99), None]),
    st.sampled_from([0, 8, 4004, SIZE]),
    st.sampled_from([{}, {1: 1e-4}]),
)
def test_shares_add_up_to_the_prediction(algo, topo, ranks, costs, size, late):
    try:
        plan, topology, _ = planned(algo, topo, ranks, costs or COSTS, size)
    except (Unsupported, ValueError):
        return
    topology = topology if costs else emulated(topology, 100, cores=1)
    topology = topology.delayed(late)
    prediction, timeline = trace(plan, topology, 4, room=10**6)
    assert prediction == predict(plan, topology, 4)
    assert timeline.path.seconds == pytest.approx(prediction.seconds, rel=1e-9, abs=0)
    assert min(timeline.path.causes.values()) > -1e-15
    assert sum(timeline.path.places.values()) == pytest.approx(timeline.path.causes["queueing"])


def test_a_path_past_its_limit_leaves_the_prediction(monkeypatch):
    monkeypatch.setattr(critical, "MAX_WAITS", 3)
    prediction, timeline = trace(*(given := planned("oneshot", "ring")))
    assert prediction == predict(*given) and not timeline.path and "queue" in timeline.note


def read(path):
    """Each call's facts and tracks, once Perfetto is known to keep every span."""
    file, tracks = json.loads(path.read_text()), defaultdict(lambda: defaultdict(list))
    for event in file["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"]][event["tid"]].append(event)
    for track in (track for own in tracks.values() for track in own.values()):
        ends = []
        for event in sorted(track, key=lambda event: (event["ts"], -event["dur"])):
            start, length = round(event["ts"] * 1e3), round(event["dur"] * 1e3)
            ends = [end for end in ends if end > start]
            assert start >= 0 and length >= 0 and all(start + length <= end for end in ends)
            ends.append(start + length)
    return [(facts, [*tracks[facts["pid"]].values()]) for facts in file["otherData"]["calls"]]


def messages(tracks, kind):
    """When each was started or had arrived, by sender, receiver, step, lane, bytes and tile."""
    found = {}
    for track in tracks:
        for event in (e for e in track if e["cat"] == kind and "continued" not in e["args"]):
            ends = next(e["args"]["node"] for e in track if e["cat"] == CALL), event["args"]["peer"]
            marks = map(event["args"].get, ("step", "lane", "bytes", "tile"))
            key = (*(ends if kind == SEND else ends[::-1]), *marks)
            found[key] = event["ts"] + event["dur"] * (kind == WAIT)
    return found


def test_a_simulated_trace_has_every_message_and_changes_no_row(arb, tmp_path):
    line = "sim --algo hring,ring,oneshot --topo hypercube:reduce=1 --sizes 8,3M --csv -"
    plain, traced = arb(*line.split()), arb(*line.split(), "--trace", "new/t.json")
    assert [row | {"run": ""} for row in plain.rows] == [row | {"run": ""} for row in traced.rows]
    assert "Critical path" in traced.err and "Critical path" not in plain.err
    for row, (facts, tracks) in zip(traced.rows, read(tmp_path / "new/t.json"), strict=True):
        assert (facts["source"], facts["algo"], len(tracks)) == ("simulated", row["algo"], 8)
        end = max(event["ts"] + event["dur"] for track in tracks for event in track)
        assert end == pytest.approx(float(row["time_us"]), rel=1e-3)
        sent, by_rank = messages(tracks, SEND), Counter()
        assert sent.keys() == messages(tracks, WAIT).keys()
        for src, _, _, _, size, _ in sent:
            by_rank[src] += size
        assert max(by_rank.values()) == int(row["sent_bytes"])


def test_long_names_and_faults_leave_the_shares_readable(arb, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    line = "--algo swing:form=latency --topo dragonfly:p=2,a=2,h=1 --sizes 1M --fault kill:rank=3"
    _, healthy, after = arb("sim", *line.split(), "--explain").out.split("Critical path")
    assert "after fault kill:rank=3" in after and "fault" not in healthy
    for text in (healthy, after):
        assert re.search(r"1M  swing:form=latency .*%\n", text)
        assert re.search(r"1M  swing:form=latency  router \S+ → router \S+ \(\d+%\)\n", text)


def test_the_caps_are_kept_and_stated(arb, tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_SPANS", 90)
    monkeypatch.setattr(tracing, "MAX_CALLS", 3)
    done = arb("sim", "--algo", "doubling", "--sizes", "1K..8K", "--trace", "t.json")
    assert [sum(map(len, tracks)) for _, tracks in read(tmp_path / "t.json")] == [80, 8]
    assert all(words in done.err for words in ("one span for each", "left out", "first 3 calls"))


@pytest.mark.parametrize("path", [".", "-", "rows.csv", "file/t.json"])
def test_a_bad_path_is_refused_before_anything_runs(arb, tmp_path, path):
    (tmp_path / "file").touch()
    for done in (
        arb("sim", "--csv", "rows.csv", "--trace", path),
        real.begin(f"--ranks 2 --csv rows.csv --trace {path}", tmp_path).finish(),
    ):
        assert done.code == 2 and "--trace" in done.err
    assert [each.name for each in tmp_path.iterdir()] == ["file"]


def test_a_real_path_follows_the_message_that_was_late():
    marks = {"step": 0, "lane": 0}
    spans = {
        0: [Span(CALL, 0, 10), Span(WAIT, 0, 7, peer=1, **marks), Span(REDUCE, 7, 9)],
        1: [Span(CALL, 3, 6), Span(REDUCE, 3, 4), Span(SEND, 4, 5, peer=0, **marks)],
    }
    path = critical_path(spans, {0: "a", 1: "b"}, [0, 1])
    assert path.causes == {"late start": 3, "reduction": 3, "messages": 3, "other": 1}
    assert path.places == {"b → a": 3}


def test_the_offset_of_a_clock_lies_within_the_stated_error():
    found = clocks.offset(lambda: (time.sleep(0.001), time.monotonic() + 500)[1])
    assert found.low <= 500 <= found.high
    assert abs(found.middle - 500) <= clocks.error([found]) < 1


def without_core():
    binding.is_built = lambda: False


@pytest.mark.parametrize(
    ("flags", "before"),
    [
        ("--ranks 3 --algo ring,oneshot --sizes 12K --op avg --dtype int32", lambda: None),
        ("--ranks 3 --algo ring --sizes 12K --collective reduce_scatter", without_core),
        ("--ranks 3 --algo oneshot --sizes 1100K --transport shm --mode stream", lambda: None),
        ("--ranks 2 --algo ring --sizes 12K --backend mpi", lambda: None),
    ],
)
def test_a_real_trace_has_both_ends_of_every_message(flags, before, tmp_path):
    if "mpi" in flags:
        real.need_mpi()
    done = real.run(f"{flags} -n 3 --trace t.json", tmp_path, before=before)
    assert done.code == 0 and "Clock error: none" in done.err, done.err
    assert done.rows[0]["library"] in (done.out + done.err).partition("Critical path")[2]
    for row, (facts, tracks) in zip(done.rows, read(tmp_path / "t.json"), strict=True):
        assert (facts["source"], facts["algo"]) == ("measured", row["algo"])
        assert (row["status"], row["samples"], len(tracks)) == ("ok", "3", int(row["ranks"]))
        if row["algo"] == "vendor":
            assert {len(track) for track in tracks} == {1}
            continue
        sent, arrived = messages(tracks, SEND), messages(tracks, WAIT)
        assert sent.keys() == arrived.keys()
        assert sum(key[4] for key in sent if key[0] == 0) == int(row["sent_bytes"])
        assert "shm" in flags or all(sent[key] <= arrived[key] for key in sent)
        assert any(event["cat"] == REDUCE and "peer" in event["args"] for event in tracks[0])
        end = max(event["ts"] + event["dur"] for track in tracks for event in track)
        assert sum(facts["critical_path_us"].values()) == pytest.approx(end, abs=0.01)


@pytest.mark.parametrize(("flags", "words"), [("", "CUDA graph"), ("--no-graphs", "CPU queued")])
def test_on_gpus_it_says_what_the_times_are(flags, words, tmp_path):
    import fake_cuda

    line = f"--backend nccl --ranks 2 --sizes 1K -n 2 -w 1 --trace t.json {flags}"
    env = {"ARB_START_METHOD": "fork", "GLOO_SOCKET_IFNAME": machine.loopback()}
    done = real.run(line, tmp_path, env=env, before=lambda: fake_cuda.install(setattr))
    _, (facts, tracks) = read(tmp_path / "t.json")
    assert words in done.err and words in facts["note"] and "critical_path_us" not in facts
    assert bool(messages(tracks, SEND)) == bool(flags)


def test_clocks_that_differ_are_aligned(tmp_path):
    def skew():
        """Each rank is a host, and rank 1's clock is an hour ahead."""
        from allreduce_bench.bench.measure.worker import Worker

        def ahead(worker):
            return 3600 * worker._backend.members.node

        def skewed(worker, command, true=Worker.trace):
            reply, by = true(worker, command), ahead(worker)
            spans = (s._replace(start=s.start + by, end=s.end + by) for s in reply.spans)
            return replace(reply, spans=tuple(spans))

        def on_two_hosts(coordinator, *rest, true=loop.trace):
            one = coordinator.setting
            hosts = tuple(replace(each, group=n) for n, each in enumerate(one.processes))
            coordinator.setting = replace(one, processes=hosts)
            return true(coordinator, *rest)

        ReadClock.apply = lambda _, worker: time.monotonic() + ahead(worker)
        Worker.trace, loop.trace = skewed, on_two_hosts

    done = real.run("--ranks 2 --sizes 1K -n 3 --trace t.json", tmp_path, before=skew)
    _, (facts, tracks) = read(tmp_path / "t.json")
    sent, arrived = messages(tracks, SEND), messages(tracks, WAIT)
    assert "between hosts" in done.err and 0 < facts["clock_error_us"] < 1e6
    assert all(-facts["clock_error_us"] <= arrived[key] - sent[key] < 10e6 for key in sent)


def test_a_traced_call_that_breaks_changes_no_row(tmp_path):
    def sabotage():
        from allreduce_bench.bench.measure.worker import Worker

        Worker.trace = lambda *_: 1 / 0

    done = real.run("--ranks 2 --sizes 8,1K -n 3 --trace t.json", tmp_path, before=sabotage)
    assert done.code == 0 and "the traced call broke: ZeroDivisionError" in done.err
    assert [(row["status"], row["samples"]) for row in done.rows] == [("ok", "3")] * 4
    assert "Zero" not in done.out


def test_after_a_fault_the_survivors_are_traced(tmp_path):
    line = "--ranks 3 --sizes 1K -n 6 --fault kill:rank=1 --timeout 2s --trace t.json"
    assert {row["status"] for row in real.run(line, tmp_path).rows} == {"recovered"}
    _, (facts, tracks) = read(tmp_path / "t.json")
    assert facts["status"] == "recovered"
    assert {key[:2] for key in messages(tracks, SEND)} == {(0, 2), (2, 0)}
