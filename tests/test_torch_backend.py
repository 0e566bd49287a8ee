"""The torch backend, on four ranks. Each scenario runs on every rank."""

import contextlib
import csv
import itertools
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import call_sequences
import pytest
import torch
import torch.distributed as dist
from ranks import launch, rank_0_first, require_passed
from torch import nn

import allreduce_bench.torch_backend  # noqa: F401
from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan import size_classes
from allreduce_bench.runtime import joining
from allreduce_bench.runtime.api import torch_build, torch_group
from allreduce_bench.runtime.planning import ClassKey
from allreduce_bench.runtime.transports.base import Transport

BACKEND, RANKS = "arb", 4
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def new_group(ranks=None, seconds=60, host=None, backend=None, **variables):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(joining, "host_name", lambda: str(host)),
    ):
        return dist.new_group(ranks, timedelta(seconds=seconds), backend)


def plans(among):
    """The name of each plan that the group has made, by collective, type, operator and capacity."""
    return {key: plan.name for key, plan in torch_group.group_of(among).communicator.plans.items()}


def require_all_three(among, count, dtype=torch.int32):
    rank, ranks = among.rank(), among.size()
    whole = torch.arange(count * ranks).remainder(251).to(dtype)
    total, guarded = whole * (ranks * (ranks + 1) // 2), torch.full((count + 64,), -1, dtype=dtype)
    block, mine = guarded[32:-32], whole * (rank + 1)
    among._reduce_scatter_base(block, mine).wait()
    assert torch.equal(block, total.view(ranks, count)[rank])
    among._allgather_base(whole, block).wait()
    assert torch.equal(whole, total)
    dist.all_reduce(block.copy_(mine[:count]), group=among)
    assert torch.equal(block, total[:count])
    assert guarded[:32].tolist() == guarded[-32:].tolist() == [-1] * 32


def random_calls_give_what_gloo_gives(rank):
    made, gloo = set(), dist.new_group(backend="gloo")
    for number in range(14):
        made |= call_sequences.require_gloos_answers(number, dist.group.WORLD, gloo)
    assert len(made) >= len(call_sequences.CALLS) - (torch.__version__ < "2.7")  # one is newer
    assert {key[0] for key in plans(dist.group.WORLD)} >= {*COLLECTIVES} - {"sendrecv", "barrier"}


def every_algorithm_serves_any_length_on_any_hosts(rank):
    layouts = {"auto": rank // 2, "ring": rank % 2, "halving": 0, "circulant": rank, "twoshot": 0}
    layouts |= {"stable": min(rank, 1)}
    for (algo, host), ranks in zip(layouts.items(), itertools.cycle([None, [0, 1, 3]])):
        among = new_group(ranks, host=host, ARB_ALGO=algo)
        if among != dist.GroupMember.NON_GROUP_MEMBER:
            for count in (0, 1, 7, 2049, 2500, 3071, 70_001):
                require_all_three(among, count)
            dist.destroy_process_group(among)


def other_algorithms_broadcast_reduce_and_exchange_any_length(rank):
    layouts = {"auto": 0, "circulant": rank, "ring": 0, "tree": rank % 2, "stable": rank // 2}
    for (algo, host), members in zip(layouts.items(), itertools.cycle([[0, 1, 2, 3], [0, 1, 3]])):
        among = new_group(members, host=host, ARB_ALGO=algo)
        if rank not in members:
            continue
        for count, root in [(1, 3), (2500, 1), (70_001, 0)]:
            steps = torch.arange(count).remainder(7).bfloat16()
            whole = torch.cat([steps + 8 * rank + 32 * peer for peer in members])
            with warnings.catch_warnings(action="ignore"):  # that stable stands in
                dist.reduce(data := steps + rank, root, group=among)
                assert rank == root or torch.equal(data, steps + rank)
                dist.broadcast(data, root, among)
                dist.all_to_all_single(out := torch.zeros_like(whole), whole, group=among)
            assert torch.equal(data, steps * len(members) + sum(members))
            assert torch.equal(out, torch.cat([steps + 8 * peer + 32 * rank for peer in members]))
        assert algo == "auto" or any(name.startswith(algo) for name in plans(among).values())
        dist.destroy_process_group(among)


def long_tensors_go_in_turns(rank):
    groups = [new_group(host=host) for host in (0, rank // 2, rank)]
    with mock.patch.multiple(size_classes, _LARGEST_TILED=2 << 20, _LARGEST_SENT=1 << 20):
        for among in groups:
            for count in (1_000_003, 524_289):
                require_all_three(among, count, torch.float32)
            assert len(plans(among)) == 3


def tiles_that_overlap_are_cut_anywhere(rank):
    """The next tile's slot is filled during the last fold of each."""
    tiles = mock.patch.multiple(
        "allreduce_bench.plan.tiles", TILE=2400, OVERSUBSCRIBED_TILE=2400, _LEAST=1200
    )
    for algo, ranks in [("doubling", [0, 1]), ("ring", [2, 3]), ("halving", None)]:
        among = new_group(ranks, ARB_ALGO=algo)
        if among == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        members = ranks or range(RANKS)
        for count in (1800, 1801, 2047, 2400, 2999):
            data = torch.arange(float(count)) + rank
            with tiles, warnings.catch_warnings(action="ignore"):  # that stable runs the halves
                require_all_three(among, count, torch.float32)
                dist.all_reduce(data, dist.ReduceOp.AVG, among)
            assert torch.equal(data, torch.arange(count) + sum(members) / len(members))
        dist.destroy_process_group(among)


def an_average_is_cut_to_length_too(rank):
    for dtype, count in itertools.product((torch.float16, torch.int32), (3, 33_333)):
        data = torch.full((count + 1,), 40_000 + 128 * rank, dtype=dtype)
        dist.all_reduce(data[:-1], dist.ReduceOp.AVG)
        assert data.tolist() == [40_192] * count + [40_000 + 128 * rank]


def new_shapes_need_no_plan_memory_or_file(rank):
    def held():
        return len(os.listdir("/dev/fd")), len(plans(dist.group.WORLD))

    dist.all_reduce(torch.ones(1024))
    before = held()
    with mock.patch.object(Transport, "gather", side_effect=AssertionError):
        for count in range(513, 1024):
            dist.all_reduce(data := torch.ones(count))
            assert data.tolist() == [RANKS] * count
    assert held() <= before


def strided_and_overlapping_tensors(rank):
    with torch.inference_mode():
        data = torch.arange(12.0).view(3, 4).T
    dist.all_reduce(data, async_op=True).get_future().wait()
    assert torch.equal(data, torch.arange(12.0).view(3, 4).T * RANKS)
    whole = torch.full((8,), float(rank))
    dist.group.WORLD._allgather_base(whole, whole[1:3]).wait()
    assert whole.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    dist.all_reduce(parameter := nn.Parameter(torch.ones(2, 2).T))
    assert parameter.sum() == 4 * RANKS


def asynchronous_calls_return_at_once_and_keep_their_order(rank):
    data, note = torch.full((3,), rank + 1.0), torch.zeros(1)
    if rank:
        dist.recv(note, 0)  # sent only after rank 0 has made all three calls
    works = [
        dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True),
        dist.broadcast(data[:1], 1, async_op=True),
        dist.all_reduce(data, async_op=True),
    ]
    if not rank:
        assert not any(work.is_completed() for work in works)
        for peer in range(1, RANKS):
            dist.send(note, peer)
    while not works[-1].is_completed():  # nobody waits, and yet they end
        time.sleep(0.001)
    assert data.tolist() == works[-1].get_future().wait()[0].tolist() == [16] * 3


def a_callback_may_wait_for_a_call(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    with rank_0_first(rank, "a callback's call"):
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    assert future.wait() == 16


def a_callback_may_wait_for_a_later_future(rank):
    with rank_0_first(rank, "a later future"):
        one, other = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
        future = one.then(lambda _: other.wait()[0])
    assert future.wait() == RANKS


def callbacks_run_in_the_order_of_their_calls(rank):
    """Each makes a call like the other's, and the first is slow on rank 0."""

    def again(future):
        data = future.value()[0]
        if rank == 0 and data.item() == RANKS:
            time.sleep(0.1)  # gives the later callbacks a chance to overtake this one
        return dist.all_reduce(data, async_op=True).get_future().wait()[0].item()

    works = [dist.all_reduce(torch.tensor([value]), async_op=True) for value in (1, 100, 7)]
    futures = [work.get_future().then(again) for work in works]
    assert [future.wait() for future in futures] == [16, 1600, 112]


def after_a_wait_the_future_has_its_value(rank):
    """DDP's `join` relies on this, even while the callback of an earlier call still runs."""
    is_running, may_end = threading.Event(), threading.Event()

    def hold(_):
        is_running.set()
        assert may_end.wait(30)

    with rank_0_first(rank, "a held callback"):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        held = work.get_future().then(hold) if rank == 0 else work.get_future()
    assert rank != 0 or is_running.wait(30)
    late, early = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
    late.wait()
    is_done_at_once = late.get_future().done()
    future = early.get_future()
    early.wait()
    is_done_too = future.done()
    may_end.set()
    held.wait()
    assert is_done_at_once and is_done_too


def ddp_trains_with_the_powersgd_hook(rank):
    """Its callbacks make calls of their own, and wait for their futures."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hook

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
    model.register_comm_hook(hook.PowerSGDState(None, start_powerSGD_iter=2), hook.powerSGD_hook)
    for _ in range(4):
        model.zero_grad()
        model(torch.full((1, 64), rank + 1.0)).sum().backward()
    torch.testing.assert_close(model.module.weight.grad, torch.full((64, 64), 2.5))


def the_splits_of_an_all_to_all_must_fit_together(rank):
    given, sent = torch.arange(10.0), [1, 2, 3, 4]
    dist.all_to_all_single(out := torch.zeros(RANKS * (rank + 1)), given, [rank + 1] * RANKS, sent)
    assert out.tolist() == given.split(sent)[rank].tolist() * RANKS
    expected = [rank + 1 + (rank == 2)] * RANKS
    with pytest.raises(dist.DistBackendError, match="splits do not fit together"):
        dist.all_to_all_single(torch.zeros(sum(expected)), given, expected, sent)


def flushing_subnormals_on_one_rank_changes_no_sum(rank):
    bits = torch.full((9,), 3, dtype=torch.int32)
    for _ in range(2):  # the first call is planned, on another thread
        torch.set_flush_denormal(rank == 0)
        dist.all_reduce((data := bits.clone()).view(torch.float32))
        torch.set_flush_denormal(False)
        assert data.tolist() == [3 * RANKS] * 9


def later_changes_to_lists_and_options_do_not_count(rank):
    out, given, data = torch.zeros(1), [torch.ones(1)] * RANKS, torch.tensor([rank])
    options = dist.BroadcastOptions()
    options.rootRank = 2
    with rank_0_first(rank, "later changes"):
        works = [
            dist.reduce_scatter(out, given, async_op=True),
            dist.group.WORLD.broadcast([data], options),
        ]
        given.clear()
        options.rootRank = 3
    assert works[0].wait(30.0) and works[1].wait() and (out, data) == (RANKS, 2)


def other_forms_of_a_call(rank):
    world, data = dist.group.WORLD, torch.ones(1)
    world.allreduce(tensor=data).wait()
    world.broadcast(tensor=data, root=1).wait()
    world.allgather(output_tensors=[out := [*torch.zeros(RANKS, 1)]], input_tensors=[data]).wait()
    world.barrier(dist.BarrierOptions()).wait()
    if torch.__version__ >= "2.9":
        world.barrier(timedelta(seconds=30)).wait()
    assert out == [RANKS] * RANKS


def torchs_modes_and_views_are_honoured(rank):
    from torch.fx.experimental.proxy_tensor import make_fx

    def doubled(data):
        dist.all_reduce(data := data + 1)
        return data * 2

    assert "allreduce" in make_fx(doubled)(doubled(torch.ones(1))).code
    dist.group.WORLD._allgather_base(
        out := torch.zeros(RANKS), torch._neg_view(torch.ones(1))
    ).wait()
    assert out.tolist() == [-1] * RANKS
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.float16).T)
    loss = (weight * weight).sum()
    with torch.autocast("cpu", torch.bfloat16):
        dist.all_reduce(weight)
    loss.backward()
    with torch.no_grad():
        dist.gather(weight, [*map(torch.zeros_like, [weight] * RANKS)] if rank == 0 else None)
        dist.scatter(weight, [weight.data] * RANKS if rank == 0 else None)


def ddp_joins_uneven_inputs(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.ones(1)).sum().backward()
            assert model.module.weight.grad.item() == pytest.approx(1)


def a_signal_handler_may_make_a_call_within_another(rank):
    """Its call comes after the one that it interrupts, as it would on Gloo."""
    first, second = torch.ones(1), torch.ones(2)
    before = signal.signal(signal.SIGALRM, lambda *_: handle())

    def handle():
        for peer in range(1, RANKS):
            dist.send(torch.ones(1), peer)
        dist.all_reduce(second)

    if rank:
        dist.recv(torch.ones(1), 0)  # which rank 0 sends only from within its first call
        dist.all_reduce(first)
        dist.all_reduce(second)
    else:
        work = dist.all_reduce(first, async_op=True)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        work.wait()
    signal.signal(signal.SIGALRM, before)
    assert [*first, *second] == [RANKS] * 3


def a_planned_call_runs_none_of_our_python(rank):
    data, entered = torch.ones(1), []
    dist.all_reduce(data)
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code.co_filename))
    dist.all_reduce(data)
    sys.setprofile(None)
    assert entered and not [name for name in entered if "allreduce_bench/" in name]


def idle_and_waiting_ranks_leave_the_core_free(rank):
    dist.barrier()
    before = time.process_time()
    if rank == 0:
        time.sleep(0.8)  # how long the others wait, at least
    dist.barrier(async_op=True).get_future().wait()
    assert time.process_time() - before < 0.2
    dist.monitored_barrier()


def the_variables_choose_the_algorithm(rank):
    among = new_group(ARB_ALGO="two_rings", ARB_PLUGINS=str(EXAMPLES / "two_rings.py"))
    with pytest.warns(UserWarning, match="stable stands in for two_rings.*only an allreduce"):
        require_all_three(among, 1001)
    assert plans(among)[ClassKey("allreduce", "int32", "sum", 4096)].startswith("two_rings")
    with pytest.raises(dist.DistBackendError, match=r"ARB_ALGO.*rnig"):
        new_group(ARB_ALGO="rnig" if rank == 2 else "ring")


def if_one_rank_has_no_build_gloo_takes_over(rank):
    missing = mock.patch.object(torch_build, "load", side_effect=Unsupported("there is no c++"))
    with (
        missing if rank == 1 else contextlib.nullcontext(),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        groups = new_group(), new_group()
    for among in groups:
        assert among._get_backend(torch.device("cpu")).name() == "gloo"
        require_all_three(among, 5)
    (warning,) = (str(each.message) for each in said if "arb" in str(each.message))
    assert "Gloo runs every call" in warning and "rank 1: there is no c++" in warning


def a_build_does_not_count_against_the_timeout(rank):
    module, pauses = torch_build.load(), [6]

    def build():
        time.sleep(pauses.pop() if pauses else 0)
        return module

    building = mock.patch.multiple(torch_build, load=build, cached_file=lambda: Path("not yet"))
    dist.barrier()
    with building if rank == 1 else contextlib.nullcontext():
        among = new_group(seconds=5)
    assert torch_group.group_of(among).communicator.transport.timeout == 5
    assert not pauses or rank != 1


def torch_makes_the_backend_for_other_devices(rank):
    """It does the same for NCCL, so batched sends and `device_id` work as they do beside Gloo."""
    among = new_group(backend="cpu:arb,cuda:gloo")
    assert type(among) is dist.ProcessGroup
    assert [among._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")] == ["arb", "gloo"]
    require_all_three(among, 5)


def views_are_read_and_written_as_their_values(rank):
    """Gloo by itself would misread some of these, and torch would lose results in others."""
    world, everyone = dist.group.WORLD, torch.arange(4.0) * sum(range(1, RANKS + 1))
    views = [
        lambda: torch.zeros(4, 2)[:, 0],
        lambda: torch._neg_view(torch.zeros(4)),
        lambda: torch.zeros(4, dtype=torch.complex64).conj(),
        lambda: torch.zeros(4, dtype=torch.complex64).conj().imag,
    ]
    for view in views:
        unit = 1j if view().is_complex() else 1

        def mine(view=view, unit=unit):
            return view().copy_(torch.arange(4.0) * (rank + 1) * unit)

        if unit == 1:
            world.allreduce([data := mine()]).wait()
            assert data.tolist() == everyone.tolist()
        world._allgather_base(data := view(), mine()[1:2]).wait()
        assert data.tolist() == [unit * (peer + 1) for peer in range(RANKS)]
        if unit == 1:
            world.reduce(data := mine(), 2).wait()
            assert data.tolist() == (everyone if rank == 2 else mine()).tolist()
        world.broadcast(data := mine(), 1).wait()
        assert data.tolist() == [unit * 2 * n for n in range(4)]
        world.alltoall_base(data := view(), mine(), [], []).wait()
        assert data.tolist() == [unit * rank * (peer + 1) for peer in range(RANKS)]
        sending = world.send([mine()], (rank + 1) % RANKS, 0)
        world.recv([data := torch.zeros(4, dtype=view().dtype)], (rank - 1) % RANKS, 0).wait()
        assert sending.wait() and data[1] == unit * ((rank - 1) % RANKS + 1)
    with pytest.raises(dist.DistBackendError, match="negated or conjugated"):
        world.recv([views[1]()], (rank + 1) % RANKS, 0)
    gloo = dist.new_group(backend="gloo")  # which must go on getting plain copies
    gloo._allgather_base(data := torch.zeros(RANKS), torch._neg_view(torch.ones(1))).wait()
    assert data.tolist() == [-1] * RANKS


def torchs_bookkeeping_sees_our_calls(rank):
    from torch.distributed._functional_collectives import (
        allow_inflight_collective_as_graph_input_ctx,
    )

    data = torch.ones(1)
    if rank:
        dist.recv(torch.ones(1), 0)  # so that rank 0's call cannot have ended by itself
    with allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(data, async_op=True)
        sends = [dist.isend(torch.ones(1), peer) for peer in range(1, RANKS) if not rank]
        assert torch.ops._c10d_functional.wait_tensor(data).item() == RANKS
    assert all(send.wait() for send in sends)

    weight, saved = torch.ones(RANKS, requires_grad=True), torch.ones(RANKS)
    loss = (weight * saved).sum()
    dist.group.WORLD._allgather_base(saved, torch.tensor([5.0])).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def a_trace_recorded_on_arb_replays(rank):
    from allreduce_bench.bench.workloads import trace

    whole, block = torch.ones(2 * RANKS, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(7))
        dist.reduce_scatter_tensor(block, whole)
        dist.all_gather([*whole.split(2)], block, async_op=True).wait()
        dist.broadcast(block, 0)
    events = [(each.name, each.input_shapes) for each in profile.events() if "arb:" in each.name]
    assert events == [
        ("arb:all_reduce", [[7]]),
        ("arb:reduce_scatter", [[2 * RANKS]]),
        ("arb:all_gather", [[2]]),
        ("arb:broadcast", [[2]]),
    ]
    profile.export_chrome_trace(name := f"trace{rank}.json")
    workload = trace.read(Path(name).read_text())
    assert [(call.collective.name, call.size, call.dtype) for call in workload.calls] == [
        ("allreduce", 28, "float32"),
        ("reduce_scatter", 4 * RANKS, "bfloat16"),
        ("allgather", 4 * RANKS, "bfloat16"),
        ("broadcast", 4, "bfloat16"),
    ]


def the_debug_wrapper_works(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        among = new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    require_all_three(among, 5)
    with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
        dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(3, 2), group=among)


def the_flight_recorder_shows_only_the_users_calls(rank):
    c10d = torch._C._distributed_c10d
    if not hasattr(c10d, "_dump_fr_trace"):  # torch 2.6 records only NCCL's calls
        return

    def recorded():
        return pickle.loads(c10d._dump_fr_trace()).get("entries", [])

    last = max((entry["record_id"] for entry in recorded()), default=-1)
    among = new_group(TORCH_FR_BUFFER_SIZE="2000")
    dist.all_reduce(torch.ones(3), group=among)
    dist.all_reduce(torch.ones(5).int(), dist.ReduceOp.BOR, among)  # which Gloo runs
    new = [entry for entry in recorded() if entry["record_id"] > last]
    sizes = [e["input_sizes"] for e in new if e["process_group"][0] == among.group_name]
    assert sizes == ([[[3]], [[5]]] if hasattr(c10d, "FlightRecorderHook") else [[[5]]])
    assert {entry["input_sizes"][0][0] for entry in new} <= {3, 5}


def arb_stats_says_what_ran(rank):
    from allreduce_bench.bench.workloads.load import load_workload

    among = new_group(ARB_STATS="stats.csv")
    for count in (3, 3, 2000):
        dist.all_reduce(torch.ones(count), group=among)
    dist.all_gather([*torch.ones(RANKS, 2).int()], torch.ones(2).int(), among)
    dist.gather(torch.ones(5), [*torch.ones(RANKS, 5)] if rank == 0 else None, 0, among)
    dist.barrier(among)
    dist.destroy_process_group(among)
    del among  # torch 2.6 tells a backend nothing until then
    dist.barrier()
    with open("stats.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    columns = ("collective", "dtype", "op", "bytes", "ranks", "calls", "transport")
    assert [" ".join(row[name] for name in columns) for row in rows] == [
        "allgather int32  32 4 1 shm",
        "allreduce float32 sum 12 4 2 shm",
        "allreduce float32 sum 8000 4 1 shm",
        "barrier   0 4 1 shm",
        "gather float32  80 4 1 p2p",
    ]
    assert [row["plan"][:4] for row in rows] == ["stab"] * 3 + ["meet", "Gloo"]
    assert all(float(row["time_us"]) > 0 for row in rows)
    replayed = load_workload(Path("stats.csv")).calls  # which leaves out the gather
    assert sorted(call.size for call in replayed) == [0, 12, 12, 32, 8000]
    with pytest.raises(dist.DistBackendError, match="ARB_STATS: cannot write"):
        new_group(ARB_STATS="no/such/folder.csv")


def a_group_can_be_split(rank):
    if not hasattr(dist.group.WORLD, "split_group"):  # torch 2.6
        return
    members = [0, 2] if rank % 2 == 0 else [1, 3]
    part = dist.group.WORLD.split_group(members, group_name=f"part{rank % 2}")
    part.allreduce([data := torch.tensor([rank])]).wait()
    assert data == sum(members) and plans(part)


def the_default_sum_is_stable(rank):
    """Its bits depend on neither the length, the position nor the collective."""
    for host in (0, rank // 3):
        among = new_group(host=host)
        row = torch.randn(576, generator=torch.Generator().manual_seed(rank)).bfloat16()
        dist.all_reduce(alone := row.clone(), group=among)
        for rows in (4, 1024):
            dist.all_reduce(many := row.repeat(rows), group=among)
            assert torch.equal(many[-576:], alone)
        among._reduce_scatter_base(block := torch.empty_like(row), row.repeat(RANKS)).wait()
        assert torch.equal(block, alone)
        dist.reduce(many := row.repeat(4), 3, group=among)
        assert torch.equal(many[-576:], alone if rank == 3 else row)
    three = new_group([0, 1, 2])
    cases = (7, torch.float32), (7, torch.bfloat16), (6e-8, torch.half), (65504, torch.half)
    for value, dtype in cases if rank < 3 else ():
        dist.all_reduce(data := torch.full((5,), value, dtype=dtype), dist.ReduceOp.AVG, three)
        assert torch.equal(data, torch.full((5,), value, dtype=dtype))


def losses(wrap, backend, rank):
    from torch.distributed.device_mesh import DeviceMesh

    lines = [dist.new_group(ranks, backend=backend) for ranks in ([0, 2], [1, 3], [0, 1], [2, 3])]
    own = [lines[rank % 2], lines[2 + rank // 2]]
    names = tuple(
        among.group_name for among in own
    )  # torch's caches would take one mesh for another
    mesh = DeviceMesh.from_group(own, "cpu", torch.arange(4).view(2, 2), mesh_dim_names=names)
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(9, 14), nn.Tanh(), nn.Linear(14, 5)), mesh)
    data = torch.randn(2, 3, 9)[rank // 2]
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(data).square().mean()).backward()
        optimizer.step()
        found.append(loss.item())
    assert backend == "gloo" or any(map(plans, own))
    return found


def ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group(0))


def fsdp2(model, mesh):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh[mesh.mesh_dim_names[1]], plan)


def compiled(model, mesh):
    torch._dynamo.reset()
    return torch.compile(tensor_parallel(model, mesh), backend="aot_eager", fullgraph=True)


def models_train_to_gloos_losses(rank):
    shards = hasattr(torch.cpu.Stream, "record_event")  # or FSDP2 fails on any CPU backend
    for wrap in (ddp, *[fsdp2] * shards, tensor_parallel, compiled):
        ours, gloos = (losses(wrap, backend, rank) for backend in (BACKEND, "gloo"))
        assert ours == pytest.approx(gloos, rel=1e-5) and ours[-1] < ours[0], wrap.__name__


def a_device_mesh_makes_groups_of_ours(rank):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2))
    for among in mesh.get_all_groups():
        require_all_three(among, 3)
        assert plans(among)


SCENARIOS = [
    random_calls_give_what_gloo_gives,
    every_algorithm_serves_any_length_on_any_hosts,
    other_algorithms_broadcast_reduce_and_exchange_any_length,
    long_tensors_go_in_turns,
    tiles_that_overlap_are_cut_anywhere,
    an_average_is_cut_to_length_too,
    new_shapes_need_no_plan_memory_or_file,
    strided_and_overlapping_tensors,
    asynchronous_calls_return_at_once_and_keep_their_order,
    a_callback_may_wait_for_a_call,
    a_callback_may_wait_for_a_later_future,
    callbacks_run_in_the_order_of_their_calls,
    after_a_wait_the_future_has_its_value,
    ddp_trains_with_the_powersgd_hook,
    the_splits_of_an_all_to_all_must_fit_together,
    flushing_subnormals_on_one_rank_changes_no_sum,
    later_changes_to_lists_and_options_do_not_count,
    other_forms_of_a_call,
    torchs_modes_and_views_are_honoured,
    ddp_joins_uneven_inputs,
    a_signal_handler_may_make_a_call_within_another,
    a_planned_call_runs_none_of_our_python,
    idle_and_waiting_ranks_leave_the_core_free,
    if_one_rank_has_no_build_gloo_takes_over,
    a_build_does_not_count_against_the_timeout,
    torch_makes_the_backend_for_other_devices,
    views_are_read_and_written_as_their_values,
    torchs_bookkeeping_sees_our_calls,
    a_trace_recorded_on_arb_replays,
    the_debug_wrapper_works,
    the_flight_recorder_shows_only_the_users_calls,
    arb_stats_says_what_ran,
    a_group_can_be_split,
    the_default_sum_is_stable,
    models_train_to_gloos_losses,
    a_device_mesh_makes_groups_of_ours,
    the_variables_choose_the_algorithm,
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    torch_build.load()  # or the launch would have to wait for the build
    return launch(__name__, "SCENARIOS", RANKS, tmp_path_factory.mktemp("arb"))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_scenario(outcomes, scenario):
    require_passed(outcomes[scenario.__name__])


@pytest.mark.parametrize("is_tiled", [True, False])
def test_size_classes_cover_every_length_once(is_tiled):
    classes, block = [], 1
    while block < 1 << 40:
        classes.append(served := size_classes.class_of(block, ALLREDUCE, 3, is_tiled))
        assert served.least == block
        assert size_classes.class_of(served.most, ALLREDUCE, 3, is_tiled) == served
        block = served.most + 1
    assert len(classes) == (30 if is_tiled else 28)
    assert [served.is_largest for served in classes].index(True) == len(classes) - 1


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"CXX": "no-such-compiler"}, "there is no no-such-compiler; install a C++ compiler"),
        ({"CXX": "false"}, "false failed (exit code 1); set CXX"),
        ({"ARB_CACHE": "/dev/null/cache"}, "set ARB_CACHE"),
    ],
)
def test_a_build_that_fails_names_the_fix(variables, advice, tmp_path, monkeypatch):
    for name, value in ({"ARB_CACHE": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Unsupported) as refusal:
        torch_build.load.__wrapped__()
    assert advice in str(refusal.value)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}
