"""Calls that differ, are interrupted or are left alone never give a wrong result, nor hang.

Each scenario runs on three ranks, through every door: the torch backend, and `Allreduce` over Gloo
or MPI. The groups' timeouts are far longer than a test may take, so none of this rests on them.
"""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ranks import launch, meet, require_passed, world
from real import until

from allreduce_bench import Allreduce, ArbError
from allreduce_bench.runtime import joining
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.transports import shm

RANKS, LONG = 3, 3600
ERRORS = (ArbError, RuntimeError)


class OverAllreduce:
    def __init__(self, seconds, **how):
        self.allreduce = allreduce = Allreduce(world(), timeout=seconds, **how)
        self.reduce, self.abort, self.close = allreduce, allreduce.abort, allreduce.close

    def set_timeout(self, seconds):
        self.allreduce.timeout = seconds


class OverTorch:
    def __init__(self, seconds):
        import torch.distributed as dist

        import allreduce_bench.torch_backend  # noqa: F401
        from allreduce_bench.runtime.api.torch_group import group_of

        self.group = dist.new_group(timeout=timedelta(seconds=seconds), backend="arb")
        # torch 2.6 has neither `abort` nor `set_timeout`.
        self.control = self.group if hasattr(self.group, "set_timeout") else group_of(self.group)

    def reduce(self, array, op="sum"):
        import torch
        import torch.distributed as dist

        dist.all_reduce(torch.from_numpy(array), getattr(dist.ReduceOp, op.upper()), self.group)
        return array

    def set_timeout(self, seconds):
        self.control.set_timeout(timedelta(seconds=seconds))

    def abort(self):
        self.control.abort()

    def close(self):
        sys.modules["torch.distributed"].destroy_process_group(self.group)
        self.control = self.group = None


def doors(rank, seconds=LONG):
    """New groups, each of which has made two calls, so that both are planned."""
    makers = [(0, lambda: OverAllreduce(seconds)), (rank, lambda: OverAllreduce(seconds))]
    if not world():
        makers += [(host, lambda: OverTorch(seconds)) for host in (0, rank // 2)]
        makers.append((0, lambda: without_the_core(seconds)))
        makers.append((rank, lambda: OverAllreduce(seconds, transport="p2p")))
    else:
        makers.insert(0, (rank, lambda: OverAllreduce(seconds, transport="tcp")))
    made = []
    for host, make in makers:
        with mock.patch.object(joining, "host_name", lambda host=host: str(host)):
            made.append(door := make())
        for dtype in ("float32", "int32"):
            assert door.reduce(np.ones(4, dtype))[0] == RANKS
    meet()
    return made


def without_the_core(seconds):
    with mock.patch.object(binding, "is_built", lambda: False):
        return OverAllreduce(seconds)


def on_each(action, several):
    """At once, so that the waits overlap."""
    with ThreadPoolExecutor(len(several)) as pool:
        list(pool.map(action, several))


def close_all(several):
    meet()
    for door in several:
        door.close()


def a_mismatch_names_both_calls_on_every_rank(rank):
    usual = "allreduce.sum. on 4 float32"
    for data, op, odd in [
        (np.ones(4, "int32"), "sum", "allreduce.sum. on 4 int32"),  # which is planned too
        (np.ones(5, "float32"), "sum", "allreduce.sum. on 5 float32"),  # in the same size class
        (np.ones(0, "float32"), "sum", "allreduce.sum. on 0 float32"),
        (np.ones(4, "float32"), "max", "allreduce.max. on 4 float32"),
    ]:

        def differ(door, data=data, op=op, odd=odd):
            words = f"call 3 differs: rank [01] called {usual}, and rank 2 called {odd}"
            with pytest.raises(ERRORS, match=words):
                door.reduce(data.copy(), op) if rank == 2 else door.reduce(np.ones(4, "float32"))
            with pytest.raises(ERRORS, match=words):  # and no later call pairs with that one
                door.reduce(np.ones(4, "float32"))

        on_each(differ, several := doors(rank))
        close_all(several)


def a_late_rank_hears_of_the_mismatch_at_its_call(rank):
    def differ(door):
        with pytest.raises(ERRORS, match=r"rank 0 called .* float32, and rank 1 called .* int32"):
            door.reduce(np.ones(4, "int32" if rank else "float32"))

    several = doors(rank)
    for turn in ([0, 1], [2]):
        if rank in turn:
            on_each(differ, several)
        meet()
    close_all(several)


def a_forked_child_is_refused_and_the_parent_is_untouched(rank):
    for door in (several := doors(rank)):
        if not (child := os.fork()):
            code = 1
            try:
                with pytest.raises(ERRORS, match="forked child"):
                    door.reduce(np.full(4, 1000, "float32"))
                door.abort()
                door.close()
                code = 0
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        assert door.reduce(np.full(4, 10, "float32")).tolist() == [30] * 4
    close_all(several)


def abort_ends_the_waits_of_all_ranks(rank):
    def wait(door):
        if rank == 0:
            threading.Timer(0.1, door.abort).start()
        with pytest.raises(ERRORS, match="rank 0 aborted the group"):
            door.reduce(np.ones(4, "float32"))

    several = doors(rank)
    if rank != 2:
        on_each(wait, several)
    close_all(several)


def a_timeout_can_grow_and_shrink(rank):
    several = doors(rank)
    for seconds in (0.2, LONG):
        for door in several:
            door.set_timeout(seconds)
    time.sleep(0.6 * (rank == 1))
    on_each(lambda door: door.reduce(np.ones(4, "float32")), several)

    def time_out(door):
        door.set_timeout(0.2)
        with pytest.raises(ERRORS, match=r"call 4, .* failed on rank . ?.*(timeout|Timed out)"):
            door.reduce(np.ones(4, "float32"))

    if rank == 0:
        on_each(time_out, several)
    close_all(several)


def ctrl_c_and_then_closing_fails_the_group_on_all_ranks(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for door in (several := doors(rank)):
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):  # also if the signal comes before the call
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                door.reduce(np.ones(4, "float32"))
            door.close()
        elif rank == 1:
            with pytest.raises(ERRORS, match=r"rank 0.*(KeyboardInterrupt|closed the group)"):
                door.reduce(np.ones(4, "float32"))
    close_all(several if rank else [])


def a_failed_call_leaves_the_data_alone_afterwards(rank):
    """The late ranks' messages are long, so that they would land in rank 0's own memory."""
    several = doors(rank)
    arrays = [door.reduce(np.ones(300_000, "float32")) for door in several]

    def fail(number):
        with pytest.raises(ERRORS):
            several[number].reduce(arrays[number])

    for door in several if rank == 0 else ():
        door.set_timeout(0.2)
    for turn in ([0], [1, 2]):
        if rank in turn:
            on_each(fail, range(len(several)))
            for array in arrays:
                array[:] = -1
        meet()
    assert all((array == -1).all() for array in arrays)
    close_all(several)


def failed_groups_give_back_files_threads_memory_and_data(rank):
    def held():
        gc.collect()
        maps = Path("/proc/self/maps").read_text()
        counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
        return *counts, maps.count("memfd:arb")

    def time_out(door):
        data = np.ones(4, "float32")
        door.set_timeout(0.05)
        with contextlib.suppress(*ERRORS):
            door.reduce(data)
            raise AssertionError("no error")
        if door.__class__ is OverTorch or not world():  # MPI cannot withdraw a send
            references.append(weakref.ref(data))

    references, before = [], held()
    several = doors(rank)
    assert held() > before or world()
    if rank == 0:
        on_each(time_out, several)
    close_all(several)
    several.clear()
    until(lambda: all(now <= then for now, then in zip(held(), before)), 20)
    assert not any(reference() is not None for reference in references)


def a_segment_of_another_process_is_never_mapped(rank):
    """In another PID namespace, a peer's path can lead to this rank's own segment."""
    with (
        mock.patch.object(shm, "os", mock.Mock(wraps=os, getpid=lambda: "self")),
        pytest.raises(ArbError, match=r"no shared memory: .* sees another one under its id"),
    ):
        Allreduce(world(), transport="shm")


def a_signal_ends_a_wait_and_not_the_call(rank):
    import torch
    import torch.distributed as dist

    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    for door in (several := doors(rank))[2:4]:
        data = torch.ones(4)
        if rank:
            meet()  # only once rank 0 has been interrupted
        work = dist.all_reduce(data, group=door.group, async_op=True)
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(TimeoutError):
                work.wait()
            with pytest.raises(RuntimeError, match="the call goes on"):
                work.wait(timedelta(milliseconds=10))
            meet()
        work.wait()
        assert data.tolist() == [RANKS] * 4
    close_all(several)


def unplanned_calls_and_those_of_gloo_are_compared_first(rank):
    import torch
    import torch.distributed as dist

    def ones(count):
        return torch.ones(count, dtype=torch.int32)

    cases = [
        (lambda g: dist.broadcast(ones(4), rank // 2, g), r"broadcast.root 0. .* broadcast.root 1"),
        (lambda g: dist.broadcast(ones(4 + rank // 2), 0, g), "on 4 int32, .* on 5 int32"),
        (lambda g: g.allreduce([ones(4 + rank // 2).short()]).wait(), "4 int16, .* 5 int16"),
        (lambda g: g.barrier().wait() if rank else g.reduce(ones(1), 0).wait(), "reduce.*barrier"),
        (lambda g: g.allreduce_coalesced([*ones(3).split(rank // 2 + 1)]).wait(), "other lengths"),
    ]
    several = [(OverTorch(LONG), *case) for case in cases]

    def differ(case):
        door, call, words = case
        dist.barrier(door.group)
        with pytest.raises(dist.DistBackendError, match=f"call 2 differs: .*{words}"):
            call(door.group)

    on_each(differ, several)
    close_all([door for door, *_ in several])


def a_rank_that_closes_its_group_is_noticed(rank):
    def wait(door):
        with pytest.raises(ERRORS, match=r"rank 2 has left|[Cc]onnection|Read error"):
            door.reduce(np.ones(4, "float32"))

    several = doors(rank)
    if world():  # MPI's own messages tell nothing of a peer that has left
        several.pop().close()
    if rank != 2:
        on_each(wait, several)
    for door in several:
        door.close()


def a_signal_early_in_a_wait_lets_no_late_message_land(rank):
    """It comes before the C core first returns, so that no Python has seen the pending receives."""

    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    allreduce, data = Allreduce(world(), transport="p2p"), np.ones(3000, "float32")
    whole = allreduce.allgather(data)
    if rank == 0:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            allreduce.allgather(data, out=whole)
        whole[:] = -1
    meet()
    if rank:
        with pytest.raises(ArbError, match="rank 0 left a call with TimeoutError"):
            allreduce.allgather(data)
    meet()
    assert rank or (whole == -1).all()


def an_allreduce_that_is_dropped_gives_back_its_memory(rank):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:arb")

    before, allreduce = mappings(), Allreduce(world())
    allreduce(np.ones(4))
    assert mappings() > before
    del allreduce
    assert mappings() <= before


def a_failure_spares_a_process_to_which_a_send_is_pending(rank):
    import torch
    import torch.distributed as dist

    door = OverTorch(LONG)
    sends = [dist.isend(torch.ones(1000), 0, door.group) for _ in range(rank)]
    with pytest.raises(dist.DistBackendError, match="call 1 differs"):
        door.reduce(np.ones(1 + rank, "float32"))
    close_all([door])
    del sends


def ranks_can_join_after_an_attempt_that_one_missed(rank):
    for absent in (0, 2):
        if rank != absent:
            with pytest.raises((ArbError, RuntimeError)):
                Allreduce(timeout=0.3)
        meet()
        with Allreduce() as allreduce:
            assert allreduce(np.ones(1)) == RANKS


def a_dead_rank_is_noticed_by_all(rank):
    """This comes last, and its dying rank reports for itself."""
    several = doors(rank)
    if rank == 2:
        Path("2.json").write_text(Path("survivor.json").read_text())
        os._exit(0)

    def wait(door):
        with pytest.raises(ERRORS, match=r"rank 2 has left|[Cc]onnection|Read error"):
            door.reduce(np.ones(4, "float32"))

    on_each(wait, several)


COMMON = [
    a_mismatch_names_both_calls_on_every_rank,
    a_late_rank_hears_of_the_mismatch_at_its_call,
    abort_ends_the_waits_of_all_ranks,
    a_timeout_can_grow_and_shrink,
    ctrl_c_and_then_closing_fails_the_group_on_all_ranks,
    a_failed_call_leaves_the_data_alone_afterwards,
    failed_groups_give_back_files_threads_memory_and_data,
    a_segment_of_another_process_is_never_mapped,
    a_rank_that_closes_its_group_is_noticed,
    a_signal_early_in_a_wait_lets_no_late_message_land,
    an_allreduce_that_is_dropped_gives_back_its_memory,
    a_forked_child_is_refused_and_the_parent_is_untouched,
]
GLOO = [
    *COMMON,
    a_failure_spares_a_process_to_which_a_send_is_pending,
    ranks_can_join_after_an_attempt_that_one_missed,
    a_signal_ends_a_wait_and_not_the_call,
    unplanned_calls_and_those_of_gloo_are_compared_first,
]
DEATH = [a_dead_rank_is_noticed_by_all]


def build():
    from allreduce_bench.runtime.api import torch_build

    torch_build.load()


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    build()
    return launch(__name__, "GLOO", RANKS, tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def on_mpi(tmp_path_factory):
    with mock.patch.dict(os.environ, ARB_SOCKET_IFNAME="127.0.0.1/32"):  # for the made-up hosts
        return launch(__name__, "COMMON", RANKS, tmp_path_factory.mktemp("mpi"), mpi=True)


@pytest.mark.parametrize("scenario", GLOO)
def test_on_gloo(on_gloo, scenario):
    require_passed(on_gloo[scenario.__name__])


@pytest.mark.parametrize("scenario", COMMON)
@pytest.mark.slow
def test_on_mpi(on_mpi, scenario):
    require_passed(on_mpi[scenario.__name__])


def test_a_death(tmp_path):
    build()
    (tmp_path / "survivor.json").write_text(f'{{"{DEATH[0].__name__}": null}}')
    require_passed(*launch(__name__, "DEATH", RANKS, tmp_path).values())


@pytest.mark.slow
def test_seeded_calls_amid_mismatches_signals_forks_stops_and_kills():
    from benchmarks import chaos  # which only pytest has on its path

    counts = chaos.run(900)
    assert [name for name in chaos.FAILURES if counts[name]] == []
    assert all(counts[event] for event in ("mismatch", "signal", "fork", "stop", "kill"))
