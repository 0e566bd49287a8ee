"""The Python API, on three ranks of Gloo and of MPI. Each scenario runs on every rank."""

import copy
import io
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ranks import launch, require_passed
from real import until

from allreduce_bench import Allreduce, ArbError, Unsupported
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import InputError
from allreduce_bench.runtime import joining
from allreduce_bench.runtime.api import operands
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.runtime.native import binding

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
RANKS = 3
TRANSPORTS = ("shm", "p2p")
ALGORITHMS = [
    "stable",
    "auto",
    "ring",
    "doubling",
    "halving",
    "tree",
    "circulant",
    "oneshot",
    "twoshot",
    "rmult",
    "two_rings",
]
HALF_DONE = """
from allreduce_bench import add, algorithm

@algorithm
def half_done(group, context):
    yield [add(group, to=group.shift(1))]
"""


def world():
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi else None


def meet():
    world().Barrier() if world() else sys.modules["torch.distributed"].barrier()


def values(rank, count, dtype="float32", top=1000):
    return np.random.default_rng([rank, count]).integers(1, top, count).astype(dtype)


def require_sum(allreduce, rank, count, members=range(RANKS)):
    data = values(rank, count)
    assert allreduce(data) is data
    np.testing.assert_array_equal(data, sum(values(member, count) for member in members))


def expected(op, count, dtype):
    stack = np.stack([values(rank, count, "float64", 5) for rank in range(RANKS)])
    total = getattr(stack, "mean" if op == "avg" else op)(axis=0)
    return total if "float" in dtype else np.trunc(total)


def every_algorithm_sums_awkward_lengths(rank):
    for transport, algo in itertools.product(TRANSPORTS, ALGORITHMS):
        how = {"transport": transport, "plugins": [EXAMPLES / "two_rings.py"]}
        with Allreduce(world(), algo, **how) as allreduce:
            for count in (0, 2, 300_007, 2) if transport == "shm" else (1, 1001, 1001):
                require_sum(allreduce, rank, count)


def every_numpy_type_and_operator(rank):
    with Allreduce(world(), "ring") as allreduce:
        assert allreduce.transport == "shm"
        for dtype, op in itertools.product([t for t in ITEMSIZE if t != "bfloat16"], OPS):
            data = allreduce(values(rank, 77, dtype, 5), op)
            np.testing.assert_allclose(data, expected(op, 77, dtype), rtol=1e-3)


def strided_arrays_reduce_by_index(rank):
    total = sum(values(r, 24) for r in range(RANKS)).reshape(4, 6)
    with Allreduce(world()) as allreduce:
        mine = values(rank, 24).reshape(4, 6)
        np.testing.assert_array_equal(allreduce(mine.copy("F" if rank else "C")), total)
        changed = mine.copy()
        allreduce(changed[::-1, ::2])
        np.testing.assert_array_equal(changed[:, ::2], total[:, ::2])
        np.testing.assert_array_equal(changed[:, 1::2], mine[:, 1::2])
        assert allreduce(np.array(rank + 1.0)) == 6


def reduce_scatter_and_allgather_give_rank_i_block_i(rank):
    for transport, algo in itertools.product(TRANSPORTS, ("auto", "halving", "both_ways")):
        how = {"transport": transport, "plugins": [EXAMPLES / "halves.py"]}
        with Allreduce(world(), algo, **how) as allreduce:
            for block in (0, 4, 140_002):
                every = [values(r, RANKS * block).reshape(-1, 2) for r in range(RANKS)]
                data, total = every[rank].copy(), sum(every)
                mine = allreduce.reduce_scatter(data)
                np.testing.assert_array_equal(mine, np.split(total, RANKS)[rank])
                np.testing.assert_array_equal(data, every[rank])
                np.testing.assert_array_equal(allreduce.allgather(mine), total)


def the_halves_take_any_memory_for_their_result(rank):
    total = sum(values(r, 12) for r in range(RANKS))
    with Allreduce(world(), "ring") as allreduce:
        for where in (slice(4 * rank, 4 * rank + 4), slice(1, 5), slice(None, None, -3)):
            data = values(rank, 12)
            allreduce.reduce_scatter(data, out=data[where])
            np.testing.assert_array_equal(data[where], total[4 * rank :][:4])
            np.testing.assert_array_equal(allreduce.allgather(data[where], out=data), total)
        assert allreduce.allgather(np.broadcast_to(np.int8(rank), ())).tolist() == [0, 1, 2]
        with pytest.raises(InputError, match="not 3 equal blocks"):
            allreduce.reduce_scatter(np.ones(4))
        with pytest.raises(InputError, match="the result is 3 float64"):
            allreduce.allgather(np.ones(1), out=np.ones(4))
    with (
        Allreduce(world(), "doubling") as allreduce,
        pytest.raises(Unsupported, match="doubling has no all-gather"),
    ):
        allreduce.allgather(np.ones(1))


def the_cache_keeps_the_plans_used_last(rank):
    with Allreduce(world(), "ring", cache=2) as allreduce:
        for count in (10, 20, 10, 30):
            require_sum(allreduce, rank, count)
        assert [*allreduce.plans] == [(n, "float32", "cpu", "sum", "allreduce") for n in (10, 30)]
        files = len(os.listdir("/dev/fd"))
        for count in range(40, 60):
            require_sum(allreduce, rank, count)
        assert len(os.listdir("/dev/fd")) <= files
    with pytest.raises(ArbError, match="closed"):
        allreduce(values(rank, 59))


def ranks_that_disagree_all_get_an_error(rank):
    with pytest.raises(InputError, match=r"algo=ring.*rank 2 for algo=tree"):
        Allreduce(world(), "tree" if rank == 2 else "ring")
    with Allreduce(world()) as allreduce:
        for data, op, words in [
            (np.ones(5 + (rank == 1), "float32"), "sum", "5 float32, and rank 1 .* 6 float32"),
            (
                np.ones(5, "int32" if rank else "float32"),
                "sum",
                "rank 1 called allreduce.sum. on 5 int32",
            ),
            (np.ones(5), "max" if rank else "min", "allreduce.min. .* allreduce.max."),
        ]:
            with pytest.raises(InputError, match=words):
                allreduce(data, op)
        require_sum(allreduce, rank, 5)


def plans_that_cannot_run_are_refused(rank):
    (plugin := Path(f"plugin{rank}.py")).write_text(HALF_DONE)
    for how, words in [
        ({"algo": "switch", "topo": "switch"}, "needs a switch or host node"),
        ({"algo": "half_done", "plugins": plugin}, "missing"),
    ]:
        with Allreduce(world(), **how) as allreduce, pytest.raises(ArbError, match=words):
            allreduce(np.ones(9))
    with pytest.raises(InputError, match="rnig"):
        Allreduce(world(), "rnig")
    with Allreduce(world()) as allreduce, pytest.raises(InputError, match="op='mean'"):
        allreduce(np.ones(9), "mean")


def two_hosts_mix_the_transports(rank):
    for host in (rank // 2, rank % 2):
        with mock.patch.object(joining, "host_name", lambda host=host: str(host)):
            allreduce = Allreduce(world(), "twoshot")
        with allreduce:
            assert allreduce.transport == ("shm" if world() else "shm+tcp")
            require_sum(allreduce, rank, 200_003)


def an_absent_rank_ends_in_an_error(rank):
    def call_without_rank_1(allreduce, count):
        for length in (count, 5):  # the later call is told why the group failed
            with pytest.raises(
                Broken, match=f"call 2, .* on {count} float32, .* timeout|Timed out"
            ):
                allreduce(values(rank, length))

    several = [Allreduce(world(), "ring", transport=t, timeout=2) for t in ("shm", "p2p", "shm")]
    for allreduce in several:
        require_sum(allreduce, rank, 5)
    if rank != 1:
        with ThreadPoolExecutor(3) as pool:  # at once, to wait only once; 6 has no plan yet
            list(pool.map(call_without_rank_1, several, (5, 5, 6)))
    meet()  # the user's own group has survived


def ctrl_c_ends_a_wait(rank):
    """The timeout is far longer than the test's, so only the signal can end these."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for transport, count in [("p2p", 5), ("shm", 5), ("p2p", 6), (None, 0)]:  # 6 has no plan yet
        if transport:
            allreduce = Allreduce(world(), "ring", transport=transport)
            require_sum(allreduce, rank, 5)
        if rank == 0 and (transport or not world()):  # a pending Idup would meet the next one
            with pytest.raises(KeyboardInterrupt):  # also if the signal comes before the call
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                allreduce(values(rank, count)) if transport else Allreduce()
        meet()


def a_handler_of_the_users_own_lets_the_call_go_on(rank):
    """Rank 1 joins the call only when the handler has run on rank 0, which waits for rank 1."""
    before = signal.getsignal(signal.SIGINT)
    for transport in TRANSPORTS:
        caught = Path(f"caught on {transport}")
        signal.signal(signal.SIGINT, lambda *_, caught=caught: caught.touch())
        with Allreduce(world(), "ring", transport=transport) as allreduce:
            require_sum(allreduce, rank, 5)
            if rank == 0:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            elif rank == 1:
                until(caught.exists)
            require_sum(allreduce, rank, 5)
    signal.signal(signal.SIGINT, before)


def the_c_core_runs_p2p_too(rank):
    with Allreduce(world(), "ring", transport="p2p") as allreduce:
        require_sum(allreduce, rank, 5)
        (plan,) = allreduce._communicator.plans.values()
        assert type(plan.collective).__name__ == "Native"


def tensors_of_every_type_and_shape(rank):
    import torch

    with Allreduce(algo="halving") as allreduce:
        for dtype in ITEMSIZE:
            data = torch.tensor(values(rank, 30, top=5)).to(getattr(torch, dtype))
            allreduce(data.view(5, 6).T)
            assert data.tolist() == expected("sum", 30, dtype).tolist()
        parameter = torch.nn.Parameter(torch.full((3,), float(rank)))
        assert allreduce(parameter, "avg").tolist() == [1, 1, 1]
        assert allreduce(torch.ones(4) if rank else np.ones(4, "float32")).tolist() == [3] * 4
        assert allreduce(torch.ones(0, 3)).shape == (0, 3)


def a_cached_plan_minds_where_each_tensor_lies(rank):
    import torch

    views = [
        lambda whole: whole[:6],
        lambda whole: whole[5:11].view(2, 1, 3).transpose(0, 1),
        lambda whole: whole[::2],
        lambda whole: torch._neg_view(whole[:6]),
        lambda whole: whole.view(3, 4)[:, :2],
        lambda whole: whole[6:].view(2, 3).T,
    ]
    with Allreduce() as allreduce:
        for view in views * 2:
            whole, right = torch.arange(12.0), torch.arange(12.0)
            allreduce(view(whole))
            view(right).mul_(RANKS)
            assert torch.equal(whole, right)
        allreduce(torch.ones(6), "max")
        assert allreduce(torch._neg_view(torch.full((6,), rank + 1.0)), "max").tolist() == [-1] * 6
        for odd in (torch.ones(6, device="meta"), torch.ones(6).to_sparse(), whole[0].expand(6)):
            with pytest.raises(ArbError):
                allreduce(odd)


def torch_subgroups_and_own_messages(rank):
    import torch
    import torch.distributed as dist

    pair, alone, note = dist.new_group([0, 2]), dist.new_group([1]), torch.tensor([rank + 0.5])
    with pytest.raises(InputError, match="members only"):
        Allreduce(pair if rank == 1 else alone)
    if rank == 1:
        return require_sum(Allreduce(alone), rank, 9, [1])
    pending = dist.irecv(note, 2, pair) if rank == 0 else None
    for transport in TRANSPORTS:
        require_sum(Allreduce(pair, transport=transport), rank, 1, [0, 2])
    pending.wait() if pending else dist.send(note, 0, pair)
    assert note.item() == 2.5


def gloo_needs_no_c_core(rank):
    with mock.patch.object(binding, "core", side_effect=Unsupported("not built")):
        with pytest.raises(Unsupported, match="C core"):
            Allreduce(transport="shm")
        with Allreduce() as allreduce:
            assert allreduce.transport == "p2p"
            for count in (0, 1001, 1001):
                require_sum(allreduce, rank, count)


def the_hook_averages_float16_without_overflow(rank):
    import torch

    from allreduce_bench import ddp_hook

    bucket = mock.Mock(buffer=lambda: torch.full((4,), 49152.0, dtype=torch.float16))
    with Allreduce() as allreduce:
        assert ddp_hook(allreduce, bucket).wait().tolist() == [49152] * 4


def an_average_of_large_halves_does_not_overflow(rank):
    for transport, algo in itertools.product(TRANSPORTS, ("ring", "oneshot", "halving")):
        with Allreduce(world(), algo, transport=transport) as allreduce:
            assert set(allreduce(np.full(999, 40_000, "float16"), "avg")) == {40_000}


def ranks_round_differently_only_when_asked(rank):
    for algo, form in (("swing", "bandwidth"), ("swing:form=latency", "latency")):
        with Allreduce(world(), algo) as allreduce:
            require_sum(allreduce, rank, 3)
            assert [*allreduce.plans.values()] == [f"swing:form={form}"]


def the_libraries_own_operators_are_taken(rank):
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    ops = (
        (mpi.SUM, mpi.PROD, mpi.BXOR)
        if mpi
        else (dist.ReduceOp.SUM, dist.ReduceOp(dist.ReduceOp.PRODUCT), dist.ReduceOp.BXOR)
    )
    with Allreduce(world()) as allreduce:
        assert [allreduce(np.array([rank + 2]), op)[0] for op in ops[:2]] == [9, 24]
        with pytest.raises(InputError, match="is unknown"):
            allreduce(np.ones(1), ops[2])


def a_model_with_the_hook_can_be_copied_and_saved(rank):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    from allreduce_bench import ddp_hook

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model.register_comm_hook(Allreduce(init_device_mesh("cpu", (RANKS,)), "ring"), ddp_hook)
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    file.seek(0)
    ((_, loaded),) = torch.load(file, weights_only=False)._comm_hooks
    require_sum(loaded, rank, 5)
    assert set(loaded.plans.values()) == {"ring"}


def it_stays_in_a_compiled_graph(rank):
    import torch

    with Allreduce() as allreduce:

        @torch.compile(fullgraph=True, backend="aot_eager")
        def step(x):
            return allreduce.allgather(allreduce.reduce_scatter(allreduce(x * 2) + 1, "max"))

        assert step(torch.full((6,), float(rank))).tolist() == [7] * 6


def a_long_wait_leaves_the_core_free(rank):
    with Allreduce(world(), transport="shm") as allreduce:
        allreduce(np.ones(1))
        if rank == 0:
            time.sleep(0.6)  # how long the others wait, at least
        before = time.process_time()
        allreduce(np.ones(1))
        assert time.process_time() - before < 0.15


def mpi_subgroups_and_own_messages(rank):
    from mpi4py import MPI

    part, note = world().Split(rank == 1, -rank), np.array([rank + 0.5])
    pending = part.Irecv(note, MPI.ANY_SOURCE, MPI.ANY_TAG) if rank == 0 else None
    for transport in TRANSPORTS:
        with Allreduce(part, transport=transport) as allreduce:
            require_sum(allreduce, rank, 2, [1] if rank == 1 else [0, 2])
    if rank != 1:
        pending.Wait() if pending else part.Send(note, 1)
        assert note[0] == 2.5
    with pytest.raises(InputError, match="members only"):
        Allreduce(MPI.COMM_NULL)
    assert "torch" not in sys.modules


COMMON = [
    every_algorithm_sums_awkward_lengths,
    every_numpy_type_and_operator,
    strided_arrays_reduce_by_index,
    an_average_of_large_halves_does_not_overflow,
    the_libraries_own_operators_are_taken,
    ranks_round_differently_only_when_asked,
    a_long_wait_leaves_the_core_free,
    reduce_scatter_and_allgather_give_rank_i_block_i,
    the_halves_take_any_memory_for_their_result,
    the_cache_keeps_the_plans_used_last,
    ranks_that_disagree_all_get_an_error,
    plans_that_cannot_run_are_refused,
    two_hosts_mix_the_transports,
    the_c_core_runs_p2p_too,
    a_handler_of_the_users_own_lets_the_call_go_on,
    an_absent_rank_ends_in_an_error,
    ctrl_c_ends_a_wait,
]
GLOO = [
    tensors_of_every_type_and_shape,
    a_cached_plan_minds_where_each_tensor_lies,
    torch_subgroups_and_own_messages,
    gloo_needs_no_c_core,
    a_model_with_the_hook_can_be_copied_and_saved,
    it_stays_in_a_compiled_graph,
    the_hook_averages_float16_without_overflow,
    *COMMON,
]
MPI = [mpi_subgroups_and_own_messages, *COMMON]


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    return launch(__name__, "GLOO", RANKS, tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def on_mpi(tmp_path_factory):
    return launch(__name__, "MPI", RANKS, tmp_path_factory.mktemp("mpi"), mpi=True)


@pytest.mark.parametrize("scenario", GLOO)
def test_on_gloo(on_gloo, scenario):
    require_passed(on_gloo[scenario.__name__])


@pytest.mark.parametrize("scenario", MPI)
@pytest.mark.slow
def test_on_mpi(on_mpi, scenario):
    require_passed(on_mpi[scenario.__name__])


@pytest.mark.parametrize("level", ["single", "funneled", "serialized", "multiple"])
@pytest.mark.slow
def test_the_api_keeps_to_the_thread_level_that_mpi_granted(level, tmp_path):
    from conftest import start
    from real import mpirun

    program = (
        f"import mpi4py; mpi4py.rc.thread_level = '{level}'\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "import numpy as np; from mpi4py import MPI; from allreduce_bench import Allreduce\n"
        "allreduce = Allreduce(MPI.COMM_WORLD)\n"
        "print(repr(ThreadPoolExecutor().submit(allreduce, np.ones(1)).exception()))\n"
        "print(allreduce(np.ones(1)))"
    )
    done = start("-c", program, cwd=tmp_path, before=[*mpirun(1), sys.executable])
    other, main = done.out.splitlines()
    refused = level in ("single", "funneled")
    assert main == "[1.]" and (
        "start it with THREAD_MULTIPLE" in other if refused else other == "None"
    )


@pytest.mark.slow
def test_the_example_matches_stock_ddp_under_torchrun(tmp_path):
    from conftest import start
    from real import TORCHRUN, free_port

    options = ["--master-port", free_port(), "--nproc-per-node", 3]
    done = start(*options, EXAMPLES / "ddp.py", cwd=tmp_path, before=TORCHRUN)
    assert done.code == 0, done.err
    losses, difference = done.out.splitlines()[-2:]
    *_, first, _, last = losses.split()
    assert "over shm" in losses and float(last) < float(first) / 4
    assert float(difference.split()[-1]) < 1e-6


def test_data_that_cannot_hold_a_result_is_refused():
    import torch

    for data, words in [
        ([1.0], "a list"),
        (np.float32(1), "a float32 in place"),
        (np.frombuffer(b"12345678"), "read-only"),
        (np.ones(3, "complex64"), "complex64; convert"),
        (np.ones(3, ">f4"), ">f4"),
        (np.lib.stride_tricks.as_strided(np.ones(5), (3, 3), (8, 8)), "overlap"),
        (torch.ones(1).expand(4), "overlap"),
        (torch.ones(3, dtype=torch.bool), "bool"),
        (torch.eye(3).to_sparse(), "dense"),
        (torch.ones(3, device="meta"), "on meta"),
    ]:
        with pytest.raises(InputError, match=words):
            operands.DESCRIBERS[type(data)](data)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "init_process_group"),
        ({"group": "ring"}, "not a group"),
        ({"algo": "vendor"}, "not a schedule"),
        ({"transport": "udp"}, "p2p"),
        ({"timeout": 0}, "seconds"),
        ({"timeout": float("nan")}, "seconds"),
        ({"cache": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused_before_connecting(arguments, words):
    with pytest.raises(InputError, match=words):
        Allreduce(**arguments)
