"""`--replay`, on traces of real steps, on made-up ones of NCCL, and on lists."""

import gzip
import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest
import real
from conftest import ROOT, start
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.bench.workloads import listing, load, trace
from allreduce_bench.bench.workloads.calls import RecordedCall
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.errors import InputError
from allreduce_bench.runtime import machine

LAYER, LAST = 4 * (512 * 512 + 512), 4 * (512 * 8 + 8)  # bytes of parameters


def record(kind, folder):
    before = [*real.TORCHRUN, "--master-port", real.free_port(), "--nproc-per-node", 2]
    env = os.environ | {"GLOO_SOCKET_IFNAME": machine.loopback()}
    done = start(
        ROOT / "examples/record_step.py", kind, "step.json.gz", cwd=folder, before=before, env=env
    )
    assert done.code == 0, done.err
    return load.load_workload(folder / "step.json.gz")


@pytest.mark.slow
def test_an_fsdp2_step_replays_and_says_what_is_saved(tmp_path, arb):
    calls = Counter((call.collective.name, call.size) for call in record("fsdp", tmp_path).calls)
    assert calls == {
        ("allgather", LAYER): 8,
        ("allgather", LAST): 2,
        ("reduce_scatter", LAYER): 4,
        ("reduce_scatter", LAST): 1,
        ("allreduce", 4): 1,
    }
    line = "--ranks 2 --replay step.json.gz --algo auto,doubling --transport shm -n 3 --out out"
    done = real.begin(line, tmp_path).finish()
    assert done.code == 0 and re.search(
        r"auto (saves|adds) \d+% .. the communication time", done.out
    ), done.err
    rows = arb("report", "out", "--csv", "-").rows
    assert [row["status"] for row in rows] == ["ok", "ok", "unsupported"]
    assert {int(row["bytes"]) for row in rows} == {12 * LAYER + 3 * LAST + 4}
    assert "no overlap" in rows[0]["note"] and rows[0]["workload"].startswith("step.json.gz ")
    assert "Where the time goes" in arb("report", "out").out


@pytest.mark.slow
def test_a_ddp_step_counts_each_bucket_once(tmp_path):
    calls = record("ddp", tmp_path).calls
    assert {call.collective.name for call in calls} == {"allreduce"}
    assert sum(call.size for call in calls) == 4 * LAYER + LAST + 4


def test_calls_that_differ_only_in_their_operator_keep_their_own_lines(arb):
    Path("calls.txt").write_text("4K sum\n" * 3 + "4K max\n")
    done = arb("sim", "--algo", "ring", "--replay", "calls.txt")
    assert re.findall(r"float32 +(sum|max) +4K +(\d) +(\d+)%", done.out) == [
        ("sum", "3", "75"),
        ("max", "1", "25"),
    ]


def nccl(name, count, group, ranks=None, dtype="BFloat16", event="record_param_comms"):
    described = {
        "Collective name": name,
        "In msg nelems": count,
        "dtype": dtype,
        "Group size": group,
    }
    return {
        "ph": "X",
        "name": event,
        "ts": 1,
        "args": described | {"Process Group Ranks": str(ranks)},
    }


def text_of(*events, ranks=8):
    return json.dumps({"distributedInfo": {"world_size": ranks}, "traceEvents": events})


JOB = text_of(
    nccl("_allgather_base", 1000, 8),
    nccl("_allgather_base", 1000, 8, event="ncclDevKernel_AllGather"),
    nccl("wait", 0, 8),
    nccl("allreduce", 600, 2, [0, 4], "Float"),
    nccl("allreduce", 600, 2, [0, 1], "Float"),
    nccl("allreduce", 600, 1, [0], "Float"),
    nccl("allreduce", 5, 8, dtype="ComplexFloat"),
    nccl("gather", 5, 8),
    nccl("reduce_scatter_tensor_coalesced", 8000, 8),
)


def test_calls_keep_their_groups_and_the_row_says_what_changed(tmp_path, arb):
    (tmp_path / "job.json").write_text(JOB)
    done = real.run("--ranks 4 --replay job.json -n 2 --out-of-place --out out", tmp_path)
    assert [(row["status"], row["bytes"]) for row in done.rows] == [("ok", "36800")] * 2, done.err
    for words in (
        "recorded on 8 ranks",
        "1 gather",
        "1 allreduce of ComplexFloat",
        "group has one rank",
    ):
        assert words in done.rows[0]["note"]
    shares = (tmp_path / "out/replay.csv").read_text()
    assert "2,2 strided,1," in shares and "2,2 blocks,1," in shares
    on_three = arb("sim", "--ranks", 3, "--algo", "ring", "--replay", "job.json", "--csv", "-")
    assert "cannot form groups" in on_three.rows[0]["note"]


def test_a_lists_reduce_scatter_takes_only_its_own_allreduces():
    def event(time, name, dims):
        return {
            "ph": "X",
            "name": name,
            "ts": time,
            "args": {"Input Dims": [dims], "Input type": ["float"]},
        }

    events = [event(0, "c10d::reduce_scatter_", [[10]]), event(5, "c10d::allreduce_", [[10]])]
    events += [event(time, "gloo:all_reduce", [10]) for time in (1, 2, 6)]
    found = [(c.collective.name, c.size, c.group) for c in trace.read(text_of(*events)).calls]
    assert found == [("reduce_scatter", 80, 2), ("allreduce", 40, None)]


def test_a_simulated_replay_is_the_sum_of_its_calls(arb):
    def time_us(*flags):
        return float(arb("sim", "--algo", "ring", "--csv", "-", *flags).rows[0]["time_us"])

    parts = 8 * time_us("--sizes", "2M", "--collective", "allgather", "-d", "bfloat16")
    parts += 4 * time_us("--sizes", "4M", "--collective", "reduce_scatter") + time_us("--sizes", 4)
    assert time_us("--replay", ROOT / "examples/calls.txt") == pytest.approx(parts)


def test_each_call_is_validated(tmp_path):
    def spoil():
        from allreduce_bench.bench.measure.worker import Worker

        timed = Worker.time

        def spoiled(self, command):
            times = timed(self, command)
            if command.slot == 2 and command.number:
                self.workspaces[2].result.zero()
            return times

        Worker.time = spoiled

    done = real.run(f"--ranks 2 --replay {ROOT}/examples/calls.txt -n 1", tmp_path, before=spoil)
    assert [row["status"] for row in done.rows] == ["ok", "wrong"]


CALLS = st.tuples(
    st.integers(1, 99),
    st.sampled_from(["int8", "bfloat16"]),
    st.sampled_from([*COLLECTIVES]),
    st.integers(1, 3),
)


@given(
    st.lists(CALLS, min_size=1, max_size=4),
    st.sampled_from([" ", "\t", ",", "; "]),
    st.permutations(range(4)),
    st.booleans(),
)
def test_a_list_reads_the_same_however_it_was_saved(calls, separator, order, upper):
    lines = [("size", "type", "collective", "count"), *((f"{k} KiB", *rest) for k, *rest in calls)]
    text = "Step 12\r\n\r\n" + "\r\n".join(
        separator.join(str(line[n]) for n in order) for line in lines
    )
    found = listing.read(text.upper() if upper else text).calls
    assert found == tuple(
        RecordedCall(k << 10, t, COLLECTIVES[c]) for k, t, c, n in calls for _ in range(n)
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "lists no call"),
        ("16,384", "one number or two"),
        ("4K,16K", "'16k' is not a count"),
        ("8 16 32", "line 1: it is not one call"),
        ("4K\n4K scatter", "line 2: 'scatter'"),
        ("4K broadcast root=-1", "'-1' is not a root"),
        ("4K sendrecv distance=0", "'0' is not a distance"),
        ("4K allreduce root=1", "allreduce has no root"),
        ("barrier 3", "a barrier has no size"),
        ("4K 100000\n8", "limit of 100,000"),
        ("\n".join(map(str, range(4, 4000, 4))), "limit of 512"),
        (
            text_of({"ph": "X", "name": "gloo:all_reduce", "ts": 1, "args": {}}),
            "record_shapes=True",
        ),
        (text_of({"ph": "X", "name": "aten::add", "ts": 1}), "holds no allreduce"),
        (JOB[:-40], "cut short"),
        ('{"traceEvents": [7]}', "not in the format of torch's profiler"),
        (gzip.compress(b"4K"), "end its name in .gz"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(content, words, arb, tmp_path):
    (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    done = arb("sim", "--replay", tmp_path / "file")
    assert done.code == 2 and words in done.err


def test_a_file_that_has_changed_is_read_again(tmp_path):
    for text, calls in (("1K\n", 1), ("1K\n2K\n", 2)):
        (tmp_path / "calls.txt").write_text(text)
        assert len(load.load_workload(tmp_path / "calls.txt").calls) == calls


def test_the_limit_is_on_the_size_after_decompression(monkeypatch, tmp_path):
    monkeypatch.setattr(load, "MAX_BYTES", 1 << 20)
    (tmp_path / "big.json.gz").write_bytes(gzip.compress(b" " * (2 << 20)))
    with pytest.raises(InputError, match="limit of 1M, uncompressed"):
        load.load_workload(tmp_path / "big.json.gz")


@given(st.integers(0, len(JOB) - 1), st.sampled_from(["", "null", "[]", '"x"', "-1", "1e999"]))
def test_a_damaged_trace_gives_calls_or_a_message(place, instead):
    damaged = JOB[:place] + re.sub(r"\d+|\"\w+\"", instead, JOB[place:], count=1)
    try:
        assert all(call.size >= 0 for call in trace.read(damaged).calls)
    except InputError as error:
        assert "JSON" in str(error) or "record" in str(error)
