"""The files that `--replay` reads: each backend's traces, ARB_STATS, and tables with a header."""

import json
from collections import Counter

import pytest

from allreduce_bench.bench.workloads import listing, trace
from allreduce_bench.bench.workloads.calls import MAX_DISTINCT
from allreduce_bench.errors import InputError

M = 1 << 20


def event(name, dims, types):
    return {"ph": "X", "name": name, "args": {"Input Dims": dims, "Input type": types}}


def traced(*events, ranks=4):
    timed = [each | {"ts": time} for time, each in enumerate(events)]
    return trace.read(json.dumps({"distributedInfo": {"world_size": ranks}, "traceEvents": timed}))


def summary(workload):
    return [(call.collective.name, call.size, call.dtype, call.group) for call in workload.calls]


LISTS = ["TensorList", "TensorList"]


@pytest.mark.parametrize("backend", ["arb", "nccl", "mpi"])
def test_a_backends_events_give_each_call_once(backend):
    workload = traced(
        event("c10d::allreduce_", [[[3, 4]], []], ["TensorList", ""]),
        event("record_param_comms", [[], []], ["TensorList", "Scalar"]),
        event(f"{backend}:all_reduce", [[3, 4]], ["float"]),
        event("c10d::_reduce_scatter_base_", [[5], [10]], ["float", "float"]),
        event(f"{backend}:reduce_scatter", [[10]], ["float"]),
        event("c10d::reduce_scatter_", [[[6]], []], ["TensorList", ""]),
        event(f"{backend}:reduce_scatter", [[6]] * 4, ["double"] * 4),
        event("c10d::_allgather_base_", [[2], []], ["long int", "long int"]),
        event(f"{backend}:all_gather", [[]], ["long int"]),
        event("c10d::allgather_", [[], [[7]]], ["", "TensorList"]),
        event(f"{backend}:all_gather", [[7]], ["c10::BFloat16"]),
        event("c10d::allgather_into_tensor_coalesced_", [[[2], [6]], [[1], [3]]], LISTS),
        event(f"{backend}:all_gather", [[1], [3]], ["float", "float"]),
        event(f"{backend}:gather", [[9]], ["float"]),
        event(f"{backend}:broadcast", [[9]], ["float"]),
        event(f"{backend}:all_reduce_barrier", [[1]], ["float"]),
    )
    assert summary(workload) == [
        ("allreduce", 48, "float32", None),
        ("reduce_scatter", 40, "float32", 2),
        ("reduce_scatter", 192, "float64", 4),
        ("allgather", 16, "int64", 2),
        ("allgather", 56, "bfloat16", None),
        ("allgather", 32, "float32", 2),
        ("broadcast", 36, "float32", None),
        ("barrier", 0, None, None),
    ]
    assert workload.notes[0] == "skipped 1 gather"


def test_what_arb_asks_of_gloo_is_not_the_jobs_but_a_gloo_groups_call_is():
    workload = traced(
        event("c10d::allreduce_", [[[8]]], ["TensorList"]),
        event("arb:all_reduce", [[8]], ["float"]),
        event("gloo:all_gather", [[64]], ["unsigned char"]),
        event("gloo:send", [[8]], ["float"]),
        event("gloo:all_reduce", [[8]], ["float"]),
        event("c10d::allreduce_", [[[2]]], ["TensorList"]),
        event("gloo:all_reduce", [[2]], ["int"]),
    )
    assert summary(workload) == [
        ("allreduce", 32, "float32", None),
        ("allreduce", 8, "int32", None),
    ]
    assert workload.notes == ()


def test_an_older_nccl_trace_has_no_descriptions_and_no_shapes_of_lists():
    workload = traced(
        event("c10d::allreduce_", [[], [], [], []], ["TensorList", "", "", "Scalar"]),
        event("record_param_comms", [[], []], ["TensorList", "Scalar"]),
        event("nccl:all_reduce", [[1024]], ["float"]),
        event("nccl:all_reduce", [[1024]], ["float"]) | {"cat": "gpu_user_annotation"},
    )
    assert summary(workload) == [("allreduce", 4096, "float32", None)]


STATS = "collective,dtype,op,bytes,ranks,calls,time_us,plan,transport\n"


def test_stats_keep_their_counts_operators_and_groups(arb, tmp_path):
    text = STATS + (
        'allreduce,float32,avg,4096,4,4,120.5,"ring, in tiles of 1K # 2",shm\n'
        "allgather,bfloat16,,1024,2,2,30,twoshot,shm\n"
        "allreduce,bool,max,1,4,1,9,Gloo,gloo\n"
        "allreduce,complex64,sum,64,4,3,9,Gloo,gloo\n"
        "allreduce,int32,band,64,4,1,9,Gloo,gloo\n"
        "barrier,,,0,4,7,50,,shm\n"
    )
    workload = listing.read(text)
    assert Counter((c.size, c.dtype, c.op, c.group) for c in workload.calls) == {
        (4096, "float32", "avg", 4): 4,
        (1024, "bfloat16", None, 2): 2,
        (1, "uint8", "max", 4): 1,
        (0, None, None, 4): 7,
    }
    assert workload.ranks == 4 and workload.calls[0] != workload.calls[1]
    (tmp_path / "stats.csv").write_text(text)
    (row,) = arb("sim", "--ranks", 4, "--algo", "ring", "--replay", "stats.csv", "--csv", "-").rows
    assert (row["status"], row["bytes"], row["op"]) == ("ok", "18433", "mixed")
    assert "3 allreduce of complex64, 1 allreduce of int32 with band" in row["note"]


def test_a_long_jobs_stats_are_scaled_down_in_proportion():
    sizes = range(4096, 4096 * 3001, 4096)
    text = STATS + "".join(f"allreduce,float32,sum,{size},8,1000,9,p,shm\n" for size in sizes)
    text += "allgather,float32,,64,8,1999995,9,p,shm\nallgather,int8,,64,8,5,3001,p,shm\n"
    workload = listing.read(text)
    assert len(set(workload.calls)) <= MAX_DISTINCT
    kinds = Counter(call.collective.name for call in workload.calls)
    assert kinds == {"allreduce": 6000, "allgather": 4000}
    replayed = sum(call.size for call in workload.calls)
    assert 500 * replayed == pytest.approx(1000 * sum(sizes), rel=1e-3)
    notes = "; ".join(workload.notes)
    assert "5,000,000 calls are divided by 500" in notes and "3,002 different calls" in notes
    assert "the 5 rarest calls, which took 10.0% of the time" in notes


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("Size (MB),count\n25,4", {25 * M: 4}),
        ("size_kib;calls\n1,5;2\n8M;1", {1536: 2, 8 * M: 1}),
        ("Message size in MB  Count\n25  4", {25 * M: 4}),
        ("# size [MiB], count\n25, 4", {25 * M: 4}),
        ("Size (MB)\n5E-01", {M // 2: 1}),
        ("size,unit,count\n25,MB,4", {25 * M: 4}),
        ("Sizes of one step\n\ncount,bytes\n3,8\n,\ncount,bytes\n1,16", {8: 3, 16: 1}),
        ('size,comment,count\n4M,"layer #3, 2 heads",8.0\n# "off\n8,,', {4 * M: 8, 8: 1}),
        ("size count comment\n4M 2 the 3 first layers\n8 1", {4 * M: 2, 8: 1}),
        ("layer,size\n1,4M\n2,4M", {4 * M: 2}),
        ("#,bytes,# calls\n1,64,2", {64: 2}),
        ('bytes,count\n"4,194,304","1,200"\n4.194304E+06,1', {4 * M: 1201}),
        ("size,dtype,collective,count\n4K,allgather\n8 int8 3  # rare", {4096: 1, 8: 3}),
        ("| size | count |\n|---|---|\n| 4K | 2 |", {4096: 2}),
    ],
)
def test_a_header_says_what_each_cell_means(text, calls):
    assert Counter(call.size for call in listing.read(text).calls) == calls


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("size,dtype,count\n#DIV/0!,bfloat16,8\n4,int8,1", "line 2: '#DIV/0!'"),
        ("size,count\n4K,#N/A", "line 2: '#N/A'"),
        ("4K #REF!", "line 1: '#REF!'"),
        ("size,count\n,8", "line 2: its size is empty"),
        ("size,count\n4K,2.5", "'2.5' is not a count"),
        ("size;count\n4K;1.000", "decimal mark"),
        ("size,count\n4,096,2", "3 cells"),
        ("size,dtype\n4K,complex64", "'complex64', in the column 'dtype'"),
        ("size,invocations\n4K,12", "does the column 'invocations' count the calls"),
        ("size,bytes\n4,4096", "both give the size"),
        ("Size (elements),count\n4,2", "line 1"),
        ("size,count\n4,2\nSize (MB),count\n4,2", "line 3: a second header"),
        ('size,note\n4,"open\n8,x', "never closed"),
        (STATS + "allreduce,float32,sum,40", "cut short"),
        (STATS + "gather,int8,,64,4,7,50,,shm", "only 7 gather"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(text, words):
    with pytest.raises(InputError, match=words):
        listing.read(text)


def test_replays_with_other_defaults_do_not_pool(arb, tmp_path):
    (tmp_path / "calls.txt").write_text("64M\n1K allgather\n4K int8 allreduce")
    flags = [(), (), ("--collective", "reduce_scatter"), ("--dtype", "float16")]
    for each in flags:
        assert arb("sim", "--algo", "ring", "--replay", "calls.txt", "--out", "o", *each).code == 0
    rows = arb("report", "o", "--csv", "-").rows
    defaults = sorted(row["workload"].split()[2:] for row in rows)
    assert defaults == [[], ["collective=reduce_scatter"], ["dtype=float16"]]
    assert all(float(row["time_us"]) >= float(row["bound_us"]) for row in rows)
