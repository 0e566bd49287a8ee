"""The GPU code on CPU stand-ins: Gloo for NCCL, and fake_streams.py for CUDA's streams."""

import contextlib
import gc
import itertools
import math
import os
import random
import runpy
import socket
import subprocess
import sys
import weakref
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fake_cuda
import fake_streams
import numpy as np
import pytest
import torch
import torch.distributed as dist
from conformance import REGISTRY, call_is_right, calls_of
from ranks import launch, require_passed
from test_addressed import random_schedule

from allreduce_bench import Allreduce, Group, Unsupported, add, copy, ddp_hook
from allreduce_bench.bench.backends.base import Needs
from allreduce_bench.bench.backends.gloo import Gloo
from allreduce_bench.bench.backends.mpi import Mpi
from allreduce_bench.bench.backends.nccl import Nccl
from allreduce_bench.bench.cluster.gpus import has_gpu_driver
from allreduce_bench.bench.measure import validation
from allreduce_bench.bench.measure.inputs import Inputs, patterns
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.vendors.open_mpi import OpenMpi
from allreduce_bench.collectives import ALLREDUCE, BARRIER, REDUCE
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import codec, cuda
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Buffer, CudaBuffer, Operands
from allreduce_bench.runtime.collective import Broken, Reduction
from allreduce_bench.runtime.hostpath import HostPath
from allreduce_bench.runtime.tape.layout import separate
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.mpi import MpiTransport
from allreduce_bench.runtime.transports.nccl import NcclTransport
from allreduce_bench.schedule.lowering import Piece, lower, split
from allreduce_bench.topology.load import load_topology

ROOT = Path(__file__).resolve().parent.parent
RANKS = 4
SCHEDULES = {
    "full": "ring doubling halving tree tree:chunks=5 circulant oneshot twoshot rmult:radix=3",
    "hypercube": "hring",
    "rail:servers=2,gpus=2": "rail",
}
_connections = itertools.count()


class FileStore:
    def __init__(self):
        self._store = dist.FileStore(f"store{next(_connections)}", -1)

    def put(self, key, value):
        self._store.set(key, codec.encode(value))

    def get(self, keys):
        return [codec.decode(self._store.get(key)) for key in keys]


def allocate(size, device="cpu"):
    """A GPU's buffer, in host memory."""
    return CudaBuffer(torch.empty(size, dtype=torch.uint8, device="cpu"))


def stand_in(rank, nodes=range(RANKS)):
    members, store = Members(rank, tuple(nodes), len(nodes), 30, True), FileStore()
    return (
        Nccl.join(members, Needs(), store, "127.0.0.1", library="gloo") if rank in nodes else None
    )


def bind(backend, algo, topology, count, dtype="float32", op="sum", **how):
    binder = Binder(backend.transport, Reduction(dtype, op, backend.members.ranks), **how)
    plan = Registry.load().plan(algo, topology, count, binder.reduction.itemsize)
    table = split(plan.schedules[0](), topology.nodes)[backend.members.node]
    layout = binder.lay_out([Piece(table, count, 1, None, plan.schedules[0], plan.helpers)])
    buffer = Buffer.allocate(count * binder.reduction.itemsize)
    return binder.bind(layout, Operands.of(buffer), binder.scratch([layout], "cpu"))


def require_right(backend, collective, count, dtype="float32", op="sum"):
    """Three calls on different data, judged as `arb run` judges them."""
    members, findings = backend.members, []
    for seed, pattern in zip(range(3), itertools.cycle(patterns(dtype))):
        inputs = Inputs(pattern, dtype, op, count, RANKS, seed)
        inputs.fill(collective.buffer, members.node)
        collective()
        findings.append(validation.inspect(inputs, members.nodes, collective.buffer, inputs.blocks))
    digests = backend.transport.gather([finding.digest for finding in findings])
    assert not any(finding.wrong for finding in findings), findings
    assert all(each == digests[0] for each in digests)


def in_batches(rank):
    """A backend on which, as on NCCL, messages match by order alone and none may be empty."""
    stand_in(rank)
    with fake_cuda.as_nccl():
        transport = NcclTransport.adopt(dist.group.WORLD, 30)
    return SimpleNamespace(transport=transport, members=transport.members)


def batches_match_without_tags(rank):
    backend = in_batches(rank)
    for topo, algos in SCHEDULES.items():
        for algo, count in itertools.product(algos.split(), (0, 1, 3, 1031)):
            collective = bind(backend, algo, load_topology(topo, RANKS), count)
            require_right(backend, collective, count)


def the_other_collectives_run_in_batches(rank):
    backend = in_batches(rank)
    for call in [*calls_of(RANKS), (BARRIER, True)]:
        ran = set()
        for algo, count in itertools.product(REGISTRY.candidates(call[0]), (0, 5, 1031)):
            with contextlib.suppress(Unsupported):  # such as `collab`, which needs a host node
                call_is_right(backend, algo, call, count, "float16" if count > 5 else "int8", "avg")
                ran.add(algo)
        assert "oneshot" in ran and (len(ran) > 2 or call[0].name == "sendrecv"), (call, ran)


def moves_through_scratch_run_in_batches(rank):
    backend = in_batches(rank)
    for seed, call in enumerate(calls_of(RANKS)):
        steps = random_schedule(random.Random(seed), call[0], RANKS, 24)
        call_is_right(backend, steps, call, 24)


def a_reduction_spares_the_sources_that_are_read_again(rank):
    """In each step, one rank adds up all ranks' copies of their inputs, its own included."""
    backend, nodes = in_batches(rank), [Group.of([node], 8) for node in range(RANKS)]
    steps = [[copy(each.input(0, 8), to=each.scratch(0, 8)) for each in nodes]]
    for adder in nodes:
        moves = zip((copy, add, add, add), nodes)
        steps.append([move(each.scratch(0, 8), to=adder.output(0, 8)) for move, each in moves])
    for in_place in (True, False):
        call_is_right(backend, steps, (ALLREDUCE, in_place), 8)
    # Rank 0 gathers the inputs, and then adds them up twice, from its own memory alone.
    root, parts = nodes[0], [nodes[0].scratch(at, at + 8) for at in range(0, 8 * RANKS, 8)]
    steps = [[copy(each.input(0, 8), to=part) for each, part in zip(nodes, parts)]]
    steps += [[move(p, to=root.output(0, 8)) for move, p in zip((copy, add, add, add), parts)]] * 2
    call_is_right(backend, steps, (REDUCE, False), 8)


def types_operators_and_vendor(rank):
    backend, topology = stand_in(rank), load_topology("full", RANKS)
    for dtype, op in [("bfloat16", "avg"), ("int8", "avg"), ("uint8", "min"), ("float16", "prod")]:
        require_right(backend, bind(backend, "ring", topology, 131, dtype, op), 131, dtype, op)
    vendor = backend.calls.vendor(
        Operands.of(Buffer.allocate(400)), Reduction("int32", "max", RANKS)
    )
    require_right(backend, vendor, 100, "int32", "max")


def survivors_regroup_and_a_late_abort_spares_them(rank):
    old = stand_in(rank)
    old.calls.barrier()()
    if new := stand_in(rank, (1, 2, 3)):
        old.abort()
        topology = load_topology("full", RANKS).without(nodes=[0])
        for algo in ("ring", "doubling", "halving", "tree"):
            require_right(new, bind(new, algo, topology, 101), 101)
        new.abort()
        assert not dist.is_initialized()


def the_host_path_runs_collab(rank):
    for gpus in (2, 3, 4):
        if not (backend := stand_in(rank, range(gpus))):
            continue
        topology = load_topology(f"nvlink:gpus={gpus}")
        for algo, count, dtype, op in [
            ("collab:share=0.3,chunks=7", 40_003, "float32", "sum"),
            ("collab:share=0.5,chunks=2", 1001, "bfloat16", "avg"),
            ("collab:share=1,chunks=9", 5, "int8", "max"),
        ]:
            collective = bind(backend, algo, topology, count, dtype, op, host=gpus)
            assert isinstance(collective, HostPath)
            require_right(backend, collective, count, dtype, op)


def an_average_on_the_host_path_does_not_overflow(rank):
    """Half of the vector goes through the host, and the other half between the GPUs."""
    wrong = []  # asserted at the end, so that a failure leaves no rank waiting
    for gpus in (2, 3):
        if not (backend := stand_in(rank, range(gpus))):
            continue
        topology = load_topology(f"nvlink:gpus={gpus}")
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            path = bind(
                backend, "collab:share=0.5,chunks=2", topology, 101, dtype, "avg", host=gpus
            )
            data = path.buffer.tensor(dtype)
            large = 1.5 * 2.0 ** (math.frexp(torch.finfo(data.dtype).max)[1] - 1)
            data.fill_(large)
            path()
            if data.tolist() != [large] * 101:
                wrong.append((gpus, dtype, data.unique().tolist()))
    assert not wrong, wrong


def the_host_paths_streams_wait_for_each_other(rank):
    if not (backend := stand_in(rank, range(2))):
        return

    def run(forget=lambda device, path: None):
        with fake_streams.device() as device:
            topology = load_topology("nvlink:gpus=2")
            path = bind(backend, "collab:share=0.5,chunks=3", topology, 101, op="avg", host=2)
            forget(device, path)
            for seed in range(2):
                path.buffer.tensor("float32").fill_(2 * rank + seed)
                path()
                result = path.buffer.tensor("float32").clone()
        assert result.tolist() == [2] * 101

    run()
    # The stand-in must notice each wait that is missing.
    for forget in (
        lambda device, path: setattr(path._down, "wait_stream", lambda other: None),
        lambda device, path: setattr(device.main, "wait_stream", lambda other: None),
    ):
        with pytest.raises(AssertionError, match="a race"):
            run(forget)
    no_wait = mock.patch.object(fake_streams.Event, "synchronize", lambda self: None)
    with no_wait, pytest.raises(AssertionError, match="a race"):
        run()


def staging_wraps_any_transport(rank):
    backend = Gloo.join(
        Members(rank, tuple(range(RANKS)), RANKS, 30, True), Needs(), FileStore(), ""
    )
    topology = load_topology(f"nvlink:gpus={RANKS}")
    with mock.patch.object(cuda, "pinned", Buffer.allocate):
        for shared, count in itertools.product((None, range(RANKS)), (0, 1001)):
            collective = bind(backend, "ring", topology, count, staged=True, shared=shared)
            assert isinstance(collective, cuda.Staged)
            require_right(backend, collective, count)
        both = bind(backend, "collab:share=0.4", topology, 1001, op="avg", staged=True, host=RANKS)
        require_right(backend, both, 1001, op="avg")
        for call, shared in itertools.product(calls_of(RANKS), (None, range(RANKS))):
            call_is_right(backend, "oneshot", call, 1001, staged=True, shared=shared)


def the_api_takes_its_nccl_path(rank):
    stand_in(rank)

    with contextlib.ExitStack() as stack:
        stack.enter_context(fake_cuda.as_nccl())
        stack.enter_context(mock.patch.object(Buffer, "allocate", allocate))
        allreduce = stack.enter_context(Allreduce(algo="halving"))
        data = torch.arange(12.0).view(3, 4)
        assert allreduce((data + rank).T, "avg").equal(data.T + 1.5)
        assert allreduce(np.arange(5) * rank).tolist() == [0, 6, 12, 18, 24]
        assert isinstance(allreduce._communicator.transport, NcclTransport)


def the_api_leaves_the_users_pending_messages_alone(rank):
    stand_in(rank)
    letter = torch.full((2,), 100.0 + rank)
    with fake_cuda.as_nccl() as made, mock.patch.object(Buffer, "allocate", allocate):
        with Allreduce(algo="ring", timeout=17) as allreduce:
            sent = dist.isend(letter, (rank + 1) % RANKS)
            assert allreduce(torch.full((2 * RANKS,), float(rank))).tolist() == [6] * 2 * RANKS
        assert {(each.timeout, each.ended) for each in made} == {
            (timedelta(seconds=17), "shut down")
        }
    dist.recv(received := torch.empty(2), (rank - 1) % RANKS)
    sent.wait()
    assert received.tolist() == [100 + (rank - 1) % RANKS] * 2


def members_connect_alone_and_an_abort_spares_their_group(rank):
    stand_in(rank)
    group = dist.new_group([1, 3])
    if rank in (1, 3):
        with fake_cuda.as_nccl() as made:
            transport = NcclTransport.adopt(group, 30)
            with mock.patch.object(dist.distributed_c10d, "_unpickler", None):
                assert transport.gather("x" * rank) == ["x", "xxx"]
        transport.abort()
        transport.close()
        assert [each.ended for each in made] == ["aborted"]
        with pytest.raises(Broken, match="aborted or closed"):
            transport.gather(0)
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total.item() == 2
    if rank == 1:  # rank 3 never comes, and NCCL itself would wait for ever
        with fake_cuda.as_nccl() as made, pytest.raises(Broken, match=r"did not join .* timeout"):
            NcclTransport.adopt(group, 0.05)
        assert not made
    dist.barrier()


@contextlib.contextmanager
def api_on_gpus(rank, **how):
    """An Allreduce on its NCCL path, and a size and a weak reference for what it allocates."""
    stand_in(rank)
    made = []

    def allocate(size, device="cpu"):
        buffer = fake_cuda.allocate(size, device)
        made.append((size, weakref.ref(buffer.data)))
        return buffer

    with (
        fake_cuda.as_nccl(),
        mock.patch.object(Buffer, "allocate", allocate),
        Allreduce(**how) as allreduce,
    ):
        yield allreduce, made


def the_hook_keeps_no_copy_of_the_gradients(rank):
    with api_on_gpus(rank, algo="ring") as (allreduce, made):
        gc.disable()
        for count in (4096, 1000, 4096, 1, 0):
            gradients = torch.full((count + 1,), float(rank))
            ddp_hook(allreduce, mock.Mock(buffer=lambda data=gradients: data[1:]))
            assert gradients.tolist() == [rank] + [1.5] * count
        assert max(size for size, _ in made) <= 4 * 4096 // RANKS
        assert not any(reference() is not None for _, reference in made)
    gc.enable()


def the_api_ignores_the_default_device(rank):
    with torch.device("meta"), api_on_gpus(rank) as (on_gpus, _):
        require_sums(on_gpus, rank)
    for transport in ("p2p", "shm"):
        with torch.device("meta"), Allreduce(transport=transport) as on_cpus:
            require_sums(on_cpus, rank)


def require_sums(allreduce, rank):
    data = torch.arange(6.0, device="cpu").view(2, 3)
    assert allreduce(data * rank).equal(6 * data)
    assert allreduce((data * rank).T).equal(6 * data.T)
    assert allreduce(np.arange(3) * rank).tolist() == [0, 6, 12]


def mpi_sends_device_buffers(rank):
    from mpi4py import MPI

    backend = Mpi(MpiTransport(Members(rank, (0, 1), 2, 30, True), MPI.COMM_WORLD.Dup()))

    with mock.patch.object(Buffer, "allocate", allocate), mock.patch("torch.cuda.synchronize"):
        for algo, op in [("ring", "sum"), ("tree:chunks=3", "avg")]:
            collective = bind(backend, algo, load_topology("full", 2), 40_003, op=op)
            require_right(backend, collective, 40_003, op=op)
        vendor = backend.calls.vendor(Operands.of(allocate(404)), Reduction("float32", "avg", 2))
        require_right(backend, vendor, 101, op="avg")
        for call, algo in itertools.product(calls_of(2), ("vendor", "oneshot")):
            call_is_right(backend, algo, call, 101, "float32", "avg")


def a_forced_algorithm_keeps_open_mpis_order_of_components_on_a_gpu(rank):
    """Preferring `tuned` would put it ahead of the component that copies the data to the host."""
    from mpi4py import MPI

    if MPI.get_vendor()[0] != OpenMpi.vendor:
        return
    preferences = []

    def duplicate(hints):
        preferences.append(hints["ompi_comm_coll_preference"])
        return MPI.COMM_WORLD.Dup(hints)

    calls = Mpi(MpiTransport(Members(rank, (0, 1), 2, 30, True), MPI.COMM_WORLD.Dup())).calls
    calls._ranks = SimpleNamespace(Dup=duplicate)
    with mock.patch("torch.cuda.synchronize"):
        for name, buffer in [("on a host", Buffer.allocate(8)), ("on a GPU", allocate(8))]:
            buffer.tensor("float32").fill_(1)
            calls.forced(
                Forced(name, 0, (), ()), Operands.of(buffer), Reduction("float32", "sum", 2)
            )()
            assert buffer.tensor("float32").tolist() == [2, 2]
    assert [each.partition("^han")[0] for each in preferences] == ["tuned,", ""]


TORCH = [
    batches_match_without_tags,
    moves_through_scratch_run_in_batches,
    a_reduction_spares_the_sources_that_are_read_again,
    types_operators_and_vendor,
    survivors_regroup_and_a_late_abort_spares_them,
    the_host_path_runs_collab,
    an_average_on_the_host_path_does_not_overflow,
    the_host_paths_streams_wait_for_each_other,
    staging_wraps_any_transport,
    the_api_takes_its_nccl_path,
    the_api_leaves_the_users_pending_messages_alone,
    members_connect_alone_and_an_abort_spares_their_group,
    the_hook_keeps_no_copy_of_the_gradients,
    the_api_ignores_the_default_device,
]
SLOW = [the_other_collectives_run_in_batches]
MPI = [mpi_sends_device_buffers, a_forced_algorithm_keeps_open_mpis_order_of_components_on_a_gpu]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch(__name__, "TORCH", RANKS, tmp_path_factory.mktemp("torch"))


@pytest.mark.parametrize("scenario", TORCH)
def test_stand_in(outcomes, scenario):
    require_passed(outcomes[scenario.__name__])


@pytest.mark.slow
def test_every_algorithm_of_the_other_collectives_runs_in_batches(tmp_path):
    (outcomes,) = launch(__name__, "SLOW", RANKS, tmp_path).values()
    require_passed(outcomes)


def test_mpi_stand_in(tmp_path):
    outcomes = launch(__name__, "MPI", 2, tmp_path, mpi=True)
    for scenario in MPI:
        require_passed(outcomes[scenario.__name__])


def test_an_mpi_without_cuda_is_refused_with_the_cause():
    from real import need_open_mpi

    from allreduce_bench.bench.cluster import mpi

    need_open_mpi()
    if has_gpu_driver():
        pytest.skip("this machine's MPI may be CUDA-aware")
    with pytest.raises(Unsupported, match="not CUDA-aware"):
        mpi.installed("cuda")


def test_the_host_path_refuses_a_host_that_only_forwards():
    gpus = Group.of([0, 1], 8)
    steps = [[add(gpus[0], to=gpus[0].on(2))], [copy(gpus[0].on(2), to=gpus[1])]]
    with pytest.raises(Unsupported, match="--device cpu"):
        separate(lower(split(steps, 3)[0], 0), host=2)


def test_gpu_checks_report_hides_secrets(tmp_path, monkeypatch, capsys):
    report = runpy.run_path(str(ROOT / "scripts/gpus/report.py"))
    for name, value in [("HF_TOKEN", "hunter22"), ("NCCL_AUTH", "abc"), ("NCCL_ALGO", "Ring")]:
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("UNRELATED", "private")
    output = f"{Path.home()}/x.py on {socket.gethostname()} said hunter22"
    report["write"](tmp_path / "r.txt", {"machine": report["machine"](ROOT), "nccl": output})
    text = (tmp_path / "r.txt").read_text()
    assert f"torch: {torch.__version__}" in text and "NCCL_ALGO: Ring" in text
    assert "~/x.py on <host> said <hidden>" in text and "NCCL_AUTH: <hidden>" in text
    assert "private" not in text and str(tmp_path / "r.txt") in capsys.readouterr().out


@pytest.mark.skipif(has_gpu_driver(), reason="this machine may have a GPU")
def test_gpu_check_says_that_there_is_no_gpu(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
    done = subprocess.run([ROOT / "scripts/gpu-check"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no GPU" in done.stderr and not list(tmp_path.iterdir())
