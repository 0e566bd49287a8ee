"""Broadcast, reduce, all-to-all and barrier, through the torch backend and through `Allreduce`.

Each scenario runs on three ranks, through every door: an interface, a library and a transport.
"""

import csv
import os
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from ranks import launch, meet, require_passed, world
from real import until

from allreduce_bench import Allreduce, ArbError
from allreduce_bench.plan import size_classes
from allreduce_bench.runtime import joining
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.transports.base import Transport

RANKS, LONG = 3, 120
DATA = Path(__file__).with_name("data")
ERRORS = (ArbError, RuntimeError)


class OverTorch:
    """A process group of the arb backend, with the methods of `Allreduce`."""

    def __init__(self, transport):
        import torch
        import torch.distributed as dist

        import allreduce_bench.torch_backend  # noqa: F401
        from allreduce_bench.runtime.api.torch_group import group_of

        self._dist, self._tensor = dist, torch.as_tensor
        with mock.patch.dict(os.environ, ARB_TRANSPORT=transport):
            self.group = dist.new_group(timeout=timedelta(seconds=LONG), backend="arb")
        self._communicator = group_of(self.group).communicator

    def broadcast(self, data, root=0):
        self._dist.broadcast(self._tensor(data), root, self.group)
        return data

    def reduce(self, data, op="sum", root=0):
        op = getattr(self._dist.ReduceOp, op.upper())
        self._dist.reduce(self._tensor(data), root, op, self.group)
        return data

    def alltoall(self, data, out, splits=None, out_splits=None):
        tensors = self._tensor(out), self._tensor(data)
        self._dist.all_to_all_single(*tensors, out_splits, splits, self.group)
        return out

    def barrier(self):
        self._dist.barrier(self.group)

    def close(self):
        self._dist.destroy_process_group(self.group)
        self._communicator.close()  # torch 2.6 would wait for the last reference


def over_allreduce(transport, **how):
    return Allreduce(world(), transport=transport, timeout=LONG, **how)


def doors(rank, with_fallbacks=False):
    """Return new groups. The fallbacks are `Allreduce` without the C core, and on a fake NCCL."""
    made = []
    for transport, host in [("shm", 0), ("shm+tcp", rank // 2), ("tcp", 0), ("p2p", 0)]:
        with mock.patch.object(joining, "host_name", lambda host=host: str(host)):
            made.append(over_allreduce(transport))
            if not world():
                made.append(OverTorch(transport))
    if with_fallbacks and not world():
        import fake_cuda

        with mock.patch.object(binding, "is_built", lambda: False):
            made.append(over_allreduce(None))
        with fake_cuda.as_nccl():
            made.append(over_allreduce(None))
    return made


_shared = []


def shared_doors(rank):
    """Return the groups of the scenarios that break none. Starting a group is what takes time."""
    if not _shared:
        if not world():
            import fake_cuda

            from allreduce_bench.runtime.buffers import Buffer

            Buffer.allocate = staticmethod(fake_cuda.allocate)
        _shared.extend(doors(rank, with_fallbacks=True))
    return _shared


def on_each(action, several):
    """At once, so that the waits overlap."""
    with ThreadPoolExecutor(len(several)) as pool:
        list(pool.map(action, several))


def close_all(several):
    meet()
    for door in several:
        door.close()


def values(rank, count, call=0):
    return (np.arange(count, dtype="int32") * 7 + rank * 1000 + call) % 100_003


def guarded(count):
    """Return an array, and a check that nothing next to it has been written."""
    whole = np.full(count + 64, -1, "int32")
    return whole[32:-32], lambda: (whole[:32] == -1).all() and (whole[-32:] == -1).all()


def require_rooted(door, rank, root, count, call=0):
    data, is_intact = guarded(count)
    data[:] = values(rank, count, call)
    door.reduce(data, root=root)
    total = sum(values(each, count, call) for each in range(RANKS))
    assert np.array_equal(data, total if rank == root else values(rank, count, call))
    door.broadcast(data, root=root)
    assert np.array_equal(data, total) and is_intact()


def require_alltoall(door, rank, table, gives_splits=True, call=0):
    """Row i of `table` says how many elements rank i sends to each rank."""
    table = np.array(table)
    inputs = [values(each, row.sum(), call) for each, row in enumerate(table)]
    expected = [np.split(data, row.cumsum())[rank] for data, row in zip(inputs, table)]
    out, is_intact = guarded(table[:, rank].sum())
    splits = {"splits": table[rank].tolist(), "out_splits": table[:, rank].tolist()}
    door.alltoall(data := inputs[rank].copy(), out=out, **(splits if gives_splits else {}))
    assert np.array_equal(out, np.concatenate(expected)) and is_intact()
    assert np.array_equal(data, inputs[rank])


def every_root_and_length_gives_the_right_values(rank):
    for door in shared_doors(rank):
        for root, count in [(0, 0), (0, 1), (1, 1001), (2, 70_001)]:
            require_rooted(door, rank, root, count)
            require_alltoall(door, rank, np.full((RANKS, RANKS), count), gives_splits=False)
        door.barrier()


def seeded_splits_give_the_right_values(rank):
    for door in shared_doors(rank):
        draw = np.random.default_rng(0)
        for call, longest in enumerate([0, 1, 5, 5, 700, 700, 90_000, 90_000]):
            table = draw.integers(longest + 1, size=(RANKS, RANKS))
            table *= draw.random((RANKS, RANKS)) < 0.7
            require_alltoall(door, rank, table, call=call)
        require_alltoall(door, rank, [[0, 0, 0], [0, 0, 9], [0, 0, 0]])
        require_alltoall(door, rank, np.diag([3, 0, 8]))


def long_data_goes_in_turns(rank):
    with mock.patch.multiple(size_classes, _LARGEST_TILED=2 << 20, _LARGEST_SENT=1 << 20):
        for door in shared_doors(rank):
            require_rooted(door, rank, 1, 1_100_003)
            require_alltoall(door, rank, [[5, 1_100_003, 0], [524_288, 0, 1], [0, 524_289, 70]])


def new_splits_need_no_plan_memory_or_file(rank):
    for door in shared_doors(rank)[:8]:
        require_alltoall(door, rank, np.diag([1000, 1, 1]))
        draw, before = np.random.default_rng(1), len(door._communicator.plans)
        with mock.patch.object(Transport, "gather", side_effect=AssertionError):
            for call in range(20):
                table = draw.integers(1000, size=(RANKS, RANKS))
                table[call % RANKS, 1] = 513 + call
                require_alltoall(door, rank, table, call=call)
        assert len(door._communicator.plans) == before


def splits_that_do_not_fit_name_the_pair_and_break_nothing(rank):
    expected = [2, 2 + (rank == 2), 2]
    words = "splits do not fit together.* rank 1 sends 2 int32 to rank 2, which expects 3"
    for door in shared_doors(rank):
        out = np.zeros(sum(expected), "int32")
        with pytest.raises(ERRORS, match=words):
            door.alltoall(values(rank, 6), out=out, splits=[2, 2, 2], out_splits=expected)
        assert not out.any()
        for bad in ([2, 2], [7, 0, -1], [2, 2, 3]):  # each rank refuses these by itself
            with pytest.raises(ERRORS, match="splits"):
                door.alltoall(values(rank, 6), out=values(0, 6), splits=bad, out_splits=[2] * 3)
        with pytest.raises(ERRORS, match="not 3 equal blocks"):
            door.alltoall(values(rank, 7), out=values(rank, 7))
        require_alltoall(door, rank, np.diag([1, 2, 3]))


def any_type_and_any_layout_is_moved(rank):
    for door in shared_doors(rank):
        for dtype in ("bool", "int16", "complex64", *["U3"] * isinstance(door, Allreduce)):

            def of(rank, dtype=dtype):
                return (np.arange(12).reshape(2, 6) % (rank + 2)).astype(dtype).T

            assert np.array_equal(door.broadcast(of(rank), root=2), of(2))
            expected = np.concatenate([of(each)[2 * rank :][:2] for each in range(RANKS)])
            assert np.array_equal(door.alltoall(of(rank), out=of(rank)), expected)
            data = of(rank).copy()
            assert np.array_equal(door.alltoall(data, out=data), expected)
        whole = values(rank, 10)
        splits = {"splits": [0, 1, 3], "out_splits": [[0, 1, 3][rank]] * RANKS}
        out = door.alltoall(whole[:4], out=whole[1:][: sum(splits["out_splits"])], **splits)
        parts = [np.split(values(each, 4), [0, 1])[rank] for each in range(RANKS)]
        assert np.array_equal(out, np.concatenate(parts))
        data = np.full((4, 2), 3.0 * rank)
        door.reduce(data[:, 0], "avg", root=1)
        assert data.tolist() == [[3.0 if rank == 1 else 3.0 * rank, 3.0 * rank]] * 4


def allreduce_makes_results_and_refuses_bad_arguments(rank):
    door = shared_doors(rank)[0]
    rows = np.full((6, 2), rank)
    assert door.alltoall(rows).tolist() == [[each] * 2 for each in (0, 0, 1, 1, 2, 2)]
    out = door.alltoall(rows, splits=np.array([1, 2, 3]), out_splits=[rank + 1] * RANKS)
    assert out.tolist() == [[each] * 2 for each in range(RANKS) for _ in range(rank + 1)]
    for _ in range(2):  # the second call takes the fast path, where the array allows that
        data = np.full(5, rank)
        data.flags.writeable = rank != 1
        assert door.broadcast(data, root=1).tolist() == [1] * 5
        data.flags.writeable = rank == 0
        assert door.reduce(data).tolist() == [1 if rank else 3] * 5
    assert (5, "int64", "cpu", "sum", "broadcast", 1) in door.plans
    for words, call in [
        ("root=3: give a rank", lambda: door.broadcast(rows, root=3)),
        ("root=-1: give a rank", lambda: door.reduce(rows, root=-1)),
        ("both splits and out_splits", lambda: door.alltoall(rows, splits=[2] * 3)),
        ("out holds float64", lambda: door.alltoall(rows, out=np.ones(12))),
        ("out holds 3 elements", lambda: door.alltoall(rows, out=np.ones(3, int))),
        ("cannot send object", lambda: door.broadcast(np.array([None]))),
    ]:
        with pytest.raises(ArbError, match=words):
            call()
    door.barrier()


def a_barrier_waits_for_the_last_rank(rank):
    for number, door in enumerate(shared_doors(rank)):
        door.barrier()
        mark = Path(f"{number} has come")
        if rank == number % RANKS:
            mark.touch()
        door.barrier()
        assert mark.exists()


def hundreds_of_calls_outlast_a_stopped_rank(rank):
    """The others begin their calls while rank 2 is stopped, and all stall before it goes on."""
    several = shared_doors(rank)[:8]
    for door in several:
        require_rooted(door, rank, 0, 3)
    Path(f"pid {rank}").write_text(str(os.getpid()))
    meet()
    victim = psutil.Process(int(Path("pid 2").read_text()))

    def call_often(door):
        for call in range(200):
            assert door.broadcast(values(rank, 3, call)).tolist() == values(0, 3, call).tolist()
        for call in range(20):
            require_rooted(door, rank, 0, 3, call)

    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif rank == 0:
        until(lambda: victim.status() == psutil.STATUS_STOPPED)
    watches = [door._communicator._watch for door in several]
    stalls = [watch._number for watch in watches]
    with ThreadPoolExecutor(len(several)) as pool:
        calling = [pool.submit(call_often, door) for door in several]
        if rank == 0:
            try:
                until(lambda: all(watch._number > then for watch, then in zip(watches, stalls)))
                assert not any(each.done() for each in calling)
            finally:
                victim.resume()
    for each in calling:
        each.result()


def ranks_that_each_take_themselves_for_the_root_all_raise(rank):
    """Every root has been planned. In the broadcast nobody needs data, and in the reduce all do."""
    for name in ("broadcast", "reduce"):

        def differ(door, name=name):
            with pytest.raises(ERRORS, match=rf"call 4 differs: .*{name}.*root .*{name}.*root"):
                getattr(door, name)(values(rank, 4), root=rank)

        for door in (several := doors(rank)):
            for root in range(RANKS):
                getattr(door, name)(values(rank, 4), root=root)
        on_each(differ, several)
        close_all(several)


def a_rank_that_finished_raises_later_and_hides_no_mismatch(rank):
    """Rank 1 matches the root, and stalls in its next call before rank 2 makes the wrong one."""
    words = "call 2 differs: rank [01] called broadcast.root 0. on 4 int32, and rank 2 .* 5 int32"

    def differ(door):
        with pytest.raises(ERRORS, match=words):
            if rank == 2:
                until(Path(f"{several.index(door)} has stalled").exists)
                door.broadcast(values(rank, 5))
            else:
                assert door.broadcast(values(rank, 4)).tolist() == values(0, 4).tolist()
                assert rank == 1
                door.barrier()

    def mark_stall(door):
        until(lambda: door._communicator._watch._number == 3)
        Path(f"{several.index(door)} has stalled").touch()

    for door in (several := doors(rank)):
        door.broadcast(values(rank, 4))
    with ThreadPoolExecutor(1) as pool:
        marking = pool.submit(on_each, mark_stall, several) if rank == 1 else None
        on_each(differ, several)
    assert not marking or not marking.result()
    close_all(several)


def a_root_may_close_its_group_at_once(rank):
    for door in doors(rank):
        data = door.broadcast(values(rank, 400_000))
        door.reduce(total := values(rank, 400_000), root=2)
        door.broadcast(last := values(rank, 400_000, 1))
        door.close()
        assert np.array_equal(data, values(0, 400_000))
        assert np.array_equal(last, values(0, 400_000, 1))
        assert total[0] == (3000 if rank == 2 else 1000 * rank)


def only_some_ranks_give_splits_to_torch(rank):
    for door in shared_doors(rank)[1:8:2]:
        require_alltoall(door, rank, [[2, 2, 2], [2, 5, 0], [2, 1, 7]], gives_splits=rank > 0)
        require_alltoall(door, rank, np.full((RANKS, RANKS), 4), gives_splits=rank == 1)


def torchs_lists_may_be_uneven_strided_and_shared(rank):
    import torch
    import torch.distributed as dist

    def block(sender, receiver):
        return torch.arange((sender + 2 * receiver) % 4 * 2.0).view(-1, 2).T + sender

    for door in shared_doors(rank)[1:8:2]:
        given = [block(rank, peer) for peer in range(RANKS)]
        owed = [torch.zeros_like(block(peer, rank)) for peer in range(RANKS)]
        same = [torch.full((3,), 10.0 * rank + peer) for peer in range(RANKS)]
        works = [
            dist.all_to_all(owed, given, door.group, async_op=True),
            dist.all_to_all(same, same, door.group, async_op=True),
        ]
        works[1].get_future().wait()
        assert works[0].is_completed()
        assert all(torch.equal(owed[peer], block(peer, rank)) for peer in range(RANKS))
        assert [each.tolist() for each in same] == [[10 * n + rank] * 3 for n in range(RANKS)]


def a_reduce_that_gloo_runs_spares_the_other_ranks(rank):
    data = shared_doors(rank)[1].reduce(np.full(3000, 1 << rank), "bor", root=1)
    assert data.tolist() == [7 if rank == 1 else 1 << rank] * 3000


def both_interfaces_count_the_calls_as_ours(rank):
    from allreduce_bench.bench.workloads.load import load_workload

    def without_c_core(_):
        with mock.patch.object(binding, "is_built", lambda: False):
            return over_allreduce(None)

    for make, transport in ((over_allreduce, "shm"), (OverTorch, "shm"), (without_c_core, "p2p")):
        with mock.patch.dict(os.environ, ARB_STATS=f"{make.__name__}.csv"):
            door = make("shm")
        require_rooted(door, rank, 1, 5)
        require_alltoall(door, rank, np.full((RANKS, RANKS), 2), gives_splits=False)
        for from_rank_0 in (0, 4, 6, 100):
            require_alltoall(door, rank, np.diag([from_rank_0, 2, 3]))
        door.barrier()
        door.close()
        meet()
        with open(f"{make.__name__}.csv", newline="") as file:
            rows = list(csv.DictReader(file))
        columns = ("collective", "dtype", "op", "bytes", "calls", "root", "splits")
        assert [",".join(row[name] for name in columns) for row in rows] == [
            "alltoall,int32,,0,1,,uneven",
            "alltoall,int32,,20,2,,uneven",
            "alltoall,int32,,24,1,,",
            "alltoall,int32,,400,1,,uneven",
            "barrier,,,0,1,,",
            "broadcast,int32,,20,1,1,",
            "reduce,int32,sum,20,1,1,",
        ]
        assert {row["transport"] for row in rows} == {transport}
        workload = load_workload(Path(f"{make.__name__}.csv"))
        assert [call.root for call in workload.calls if call.root is not None] == [1, 1]
        assert sorted(call.size for call in workload.calls) == [0, 0, 20, 20, 20, 20, 24, 400]
        assert "4 had uneven splits" in workload.notes[1]


def torchs_equal_blocks_need_not_be_whole_rows(rank):
    """Gloo cuts such a call by elements, so programs may rely on that."""
    data, out = values(rank, 6).reshape(2, 3), np.zeros((1, 6), "int32")
    shared_doors(rank)[1].alltoall(data, out)
    blocks = [values(each, 6)[2 * rank : 2 * rank + 2] for each in range(RANKS)]
    assert np.array_equal(out[0], np.concatenate(blocks))


def a_plan_that_names_buffers_may_write_into_its_input(rank):
    """The plugin overwrites its output before it reads the block that lies in the same memory."""
    with over_allreduce("shm", algo="own_last", plugins=[DATA / "own_last.py"]) as door:
        for _ in range(2):  # the second call finds the plan in the cache
            data = values(rank, 6)
            own = slice(2 * rank, 2 * rank + 2)
            door.reduce_scatter(data, out=data[own])
            assert np.array_equal(data[own], sum(values(each, 6) for each in range(RANKS))[own])


def dates_and_rows_without_elements_are_moved(rank):
    door = shared_doors(rank)[0]
    dates = np.arange(RANKS * RANKS).reshape(RANKS, RANKS).astype("datetime64[s]")
    assert np.array_equal(door.alltoall(dates[rank]), dates[:, rank])
    assert np.array_equal(door.broadcast(dates[rank].copy(), root=1), dates[1])
    assert door.alltoall(np.zeros((RANKS, 0))).shape == (RANKS, 0)


def experts_train_to_gloos_bits(rank):
    train = runpy.run_path(DATA / "unedited/experts.py")["train"]
    assert train(shared_doors(rank)[1].group) == train(None)


def a_compiled_graph_keeps_the_calls(rank):
    import torch

    door = shared_doors(rank)[0]

    def step(data):
        data = door.broadcast(data + 1, root=1)
        data = door.alltoall(data * rank, splits=[1, 2, 3], out_splits=[rank + 1] * RANKS)
        return door.reduce(door.alltoall(data[:: rank + 1] + 0), "max", root=2)

    data = torch.arange(6.0) + rank
    assert torch.equal(torch.compile(step, backend="aot_eager", fullgraph=True)(data), step(data))


def survivors_go_on_after_the_root_has_died(rank):
    """This comes last. Its dying rank leaves right after a broadcast, and reports for itself."""
    several = [door for door in doors(rank) if isinstance(door, Allreduce)]
    several.append(OverTorch("shm"))
    for door in several:
        assert np.array_equal(door.broadcast(values(rank, 400_000), root=2), values(2, 400_000))
    if rank == 2:
        Path("2.json").write_text(f'{{"{DEATH[0].__name__}": null}}')
        os._exit(0)
    for door in several:
        with pytest.raises(ERRORS, match=r"rank 2 has left|[Cc]onnection|Read error"):
            door.broadcast(values(rank, 400_000), root=2)
    from allreduce_bench.torch_backend import lost_ranks

    assert lost_ranks(several.pop().group) == [2]
    for door in several:
        with door.shrink() as survivors:
            assert survivors.broadcast(values(rank, 3), root=1).tolist() == values(1, 3).tolist()
            received = survivors.alltoall(values(rank, 3), splits=[1, 2], out_splits=[rank + 1] * 2)
            assert received.tolist() == [[0, 1000], [7, 14, 1007, 1014]][rank]


DEATH = [survivors_go_on_after_the_root_has_died]
COMMON = [
    every_root_and_length_gives_the_right_values,
    seeded_splits_give_the_right_values,
    long_data_goes_in_turns,
    new_splits_need_no_plan_memory_or_file,
    splits_that_do_not_fit_name_the_pair_and_break_nothing,
    any_type_and_any_layout_is_moved,
    allreduce_makes_results_and_refuses_bad_arguments,
    a_barrier_waits_for_the_last_rank,
    hundreds_of_calls_outlast_a_stopped_rank,
    ranks_that_each_take_themselves_for_the_root_all_raise,
    a_rank_that_finished_raises_later_and_hides_no_mismatch,
    a_root_may_close_its_group_at_once,
    dates_and_rows_without_elements_are_moved,
    a_plan_that_names_buffers_may_write_into_its_input,
]
GLOO = [
    *COMMON,
    only_some_ranks_give_splits_to_torch,
    torchs_equal_blocks_need_not_be_whole_rows,
    torchs_lists_may_be_uneven_strided_and_shared,
    a_reduce_that_gloo_runs_spares_the_other_ranks,
    both_interfaces_count_the_calls_as_ours,
    experts_train_to_gloos_bits,
    a_compiled_graph_keeps_the_calls,
]


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    from allreduce_bench.runtime.api import torch_build

    torch_build.load()  # or the launch would have to wait for the build
    return launch(__name__, "GLOO", RANKS, tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def on_mpi(tmp_path_factory):
    with mock.patch.dict(os.environ, ARB_SOCKET_IFNAME="127.0.0.1/32"):  # for the made-up hosts
        return launch(__name__, "COMMON", RANKS, tmp_path_factory.mktemp("mpi"), mpi=True)


@pytest.mark.parametrize("scenario", GLOO)
@pytest.mark.slow
def test_on_gloo(on_gloo, scenario):
    require_passed(on_gloo[scenario.__name__])


@pytest.mark.slow
def test_a_death(tmp_path):
    require_passed(*launch(__name__, "DEATH", RANKS, tmp_path).values())


@pytest.mark.parametrize("scenario", COMMON)
@pytest.mark.slow
def test_on_mpi(on_mpi, scenario):
    require_passed(on_mpi[scenario.__name__])
