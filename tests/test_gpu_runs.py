"""What a run asks of a GPU, in what order, and what it keeps there: on tests/fake_cuda.py."""

import ctypes
import gc
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import fake_cuda
import numpy as np
import pytest
import real
import torch
import torch.distributed as dist
from conftest import THREE
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion

from allreduce_bench.bench.backends import nccl
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.faults.kinds.kill import Kill
from allreduce_bench.bench.faults.wrapper import Wrapper
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.bench.measure.commands import Time
from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.bench.vendors import nccl_calls
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.vendors.nccl_calls import NcclCalls
from allreduce_bench.cli import invoke
from allreduce_bench.collectives import Broadcast, Reduce
from allreduce_bench.errors import InputError, Unsupported, one_line
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import cuda, hostpath, machine
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Direct, Reduction
from allreduce_bench.runtime.executor import divide
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.runtime.transports.nccl import NcclTransport, nccl_version
from allreduce_bench.schedule.lowering import Piece, split
from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.run.launch_plan import plan_launches

NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.29.7
ncclSystemError: System call (e.g. socket, malloc) or external library call failed.
Last error:
Error while creating shared memory segment /dev/shm/nccl-AbCdEf (size 9637888)
Exception raised from create at NCCLUtils.cpp:94 (most recent call first):
frame #0: c10::Error::Error() + 0x98 (0x7f3c in libc10.so)
"""


@pytest.fixture
def log(monkeypatch):
    return fake_cuda.install(monkeypatch.setattr)


def run(line, folder, before=lambda: None):
    def patch():
        fake_cuda.install(setattr)
        before()

    env = {"ARB_START_METHOD": "fork", "GLOO_SOCKET_IFNAME": machine.loopback()}
    return real.run(f"--backend nccl -n 2 -w 1 {line}", folder, env=env, before=patch)


def plan(**flags):
    (launch_plan,) = plan_launches(load_options({"ranks": "4"} | flags), Registry.load(), Local())
    return launch_plan


def test_large_sizes_replay_from_a_graph(tmp_path):
    done = run("--ranks 2 --sizes 1028K --mode stream", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"] * 2, done.err
    assert all(row["plan"].endswith(", in a CUDA graph") for row in done.rows)


@pytest.mark.slow
def test_halves_groups_and_replays_run_from_graphs(tmp_path):
    line = "--ranks 4 --algo halving,twoshot --groups strided:size=2 --out-of-place"
    (tmp_path / "calls.txt").write_text("4100 allgather 2\n4100 reduce_scatter\n")
    done = run(f"{line} --replay calls.txt", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"] * 3, done.err
    done = run(
        f"--ranks 3 --algo oneshot,circulant {THREE} --sizes 4100 --op avg",
        tmp_path,
    )
    assert [row["status"] for row in done.rows].count("ok") == 7, done.err


def test_out_of_place_calls_nccl_itself(log, monkeypatch):
    called, group = [], mock.Mock()
    group._get_backend()._comm_ptr.return_value = 77
    library = SimpleNamespace(ncclAllReduce=lambda *given: called.append(given))
    monkeypatch.setattr(ctypes, "CDLL", lambda path: library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=88))
    reduction = Reduction("bfloat16", "max", 2, in_place=False)
    operands = reduction.operands(5, 0, "cuda")
    nccl_calls._out_of_place(group, operands, reduction)()
    assert called == [(operands.input.address, operands.output.address, 5, 9, 2, 77, 88)]


@pytest.mark.parametrize(
    ("kind", "name", "numbers"),
    [(Broadcast(1), "ncclBroadcast", (9, 1)), (Reduce(1), "ncclReduce", (9, 2, 1))],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rooted_call_out_of_place_calls_nccl_itself(kind, name, numbers, rank, log, monkeypatch):
    """The numbers are those of bfloat16, of max where there is an operator, and of the root."""
    called, transport = [], mock.Mock()
    transport.group._get_backend()._comm_ptr.return_value = 77
    library = SimpleNamespace(**{name: lambda *given: called.append(given)})
    monkeypatch.setattr(ctypes, "CDLL", lambda path: library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=88))
    reduction = Reduction("bfloat16", "max", 2, kind, in_place=False)
    operands = reduction.operands(5, rank, "cuda")
    NcclCalls(transport).vendor(operands, reduction)()
    assert called == [(operands.input.address, operands.output.address, 5, *numbers, 77, 88)]


@pytest.mark.slow
def test_the_other_collectives_run_from_graphs_in_groups(tmp_path):
    (tmp_path / "uneven.csv").write_text("0,0\n3,1\n")
    line = "--ranks 4 --groups strided:size=2 --root 1 --matrix uneven.csv --sizes 4104"
    done = run(f"{line} --collective alltoall,broadcast,reduce,sendrecv,barrier", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"] * 10, done.err
    assert all(
        row["plan"].endswith(", in a CUDA graph") for row in done.rows if row["bytes"] != "0"
    )


def test_the_version_is_that_of_the_nccl_that_is_loaded(monkeypatch):
    def get_version(code):
        code._obj.value = 23007

    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 21, 5))
    monkeypatch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace(ncclGetVersion=get_version))
    assert nccl_version() == (2, 30, 7)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace())  # linked into torch
    assert nccl_version() == (2, 21, 5)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (dist.DistBackendError("ncclInvalidUsage: This usually reflects..."), Unsupported),
        (RuntimeError("NCCL AllReduce failed: invalid usage (run with NCCL_DEBUG)"), Unsupported),
        (dist.DistBackendError(NCCL_ERROR), dist.DistBackendError),
    ],
)
def test_only_a_refusal_makes_a_forced_algorithm_unsupported(error, raised, monkeypatch):
    monkeypatch.setattr(nccl_calls, "new_group", mock.Mock(side_effect=error))
    forced = Forced("NVLS", 4, (), (("NCCL_ALGO", "allreduce:NVLS"),))
    with pytest.raises(raised):
        NcclCalls(mock.Mock()).forced(forced, None, None)
    assert "NCCL_ALGO" not in os.environ


@pytest.mark.parametrize(
    ("version", "switch", "bound"),
    [
        ("2.6.0", None, False),
        ("2.14.1", "1", True),
        ("2.15.0+cu130", None, True),
        ("2.15.0", "0", False),
    ],
)
def test_torchs_new_nccl_is_told_its_gpu(version, switch, bound, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    if switch:
        monkeypatch.setenv("TORCH_DIST_USE_NCCL2", switch)
    assert nccl._device_to_bind() == (torch.device("cuda", 3) if bound else None)


def test_a_race_makes_each_group_under_its_own_variables(tmp_path):
    def tune():
        fake_cuda.install(setattr)
        new_group = dist.new_group

        def noting(**how):
            with open("groups.txt", "a") as made:
                print(*map(os.environ.get, ("NCCL_ALGO", "NCCL_PROTO")), file=made)
            return new_group(**how)

        dist.new_group = noting
        line = "tune --backend nccl --ranks 2 --sizes 4K --runs 1 -n 2 -w 0 --out tuned"
        return invoke([*line.split(), "--algo", "vendor:algo=Tree,ring"])

    env = {"ARB_START_METHOD": "fork", "GLOO_SOCKET_IFNAME": machine.loopback()}
    done = real.Forked(tune, tmp_path, env).finish()
    assert done.code == 0 and "NCCL stand-in" in (tmp_path / "tuned/tuning.env").read_text(), (
        done.err
    )
    protocols = (None, "allreduce:LL", "allreduce:Simple")
    made = set((tmp_path / "groups.txt").read_text().splitlines())
    assert made == {f"allreduce:Tree {protocol}" for protocol in protocols}


def test_peers_connect_before_the_clock_and_the_faults_start(tmp_path):
    """Faults turn graphs off, and their survivors connect anew."""

    def watch():
        start, time, overdue = NcclTransport.start, Worker.time, Wrapper.overdue
        timing, connected = [], set()

        def connect(self, outgoing, memory, peer, tag):
            if timing and (self, outgoing, peer) not in connected:
                (tmp_path / "connected late").touch()
            connected.add((self, outgoing, peer))
            start(self, outgoing, memory, peer, tag)

        def timed(self, command):
            timing.append(command)
            try:
                return time(self, command)
            finally:
                timing.clear()

        def strike(self):
            if self._own and not timing and not self.silent:
                (tmp_path / "struck early").touch()
            overdue(self)

        NcclTransport.start, Worker.time, Wrapper.overdue = connect, timed, strike
        Kill.is_real = lambda self, means: False

    done = run("--ranks 3 --sizes 4K --fault kill:rank=1,at=1", tmp_path, watch)
    assert not [path.name for path in tmp_path.glob("* *")]
    found = [(row["status"], row["injection"], row["culprit"]) for row in done.rows]
    assert found == [("recovered", "wrapped", "rank 1")] * 2, done.err


def test_a_clock_on_the_host_waits_for_the_gpus_barrier(log):
    worker = Worker(mock.Mock(), [], None)
    call = Direct(Operands.of(Buffer.allocate(0)), lambda: log.append("call"))
    operands = Operands.of(Buffer.allocate(0, "cuda"))
    worker.workspaces = [
        mock.Mock(operands=operands, source=None, tapes={0: []}, collectives={0: call})
    ]
    worker._wrapper, worker._barrier = mock.Mock(in_calls=False), lambda: log.append("barrier")
    worker._communicator = mock.Mock()
    worker.time(Time(0, 1, 1))
    assert log == ["barrier", "wait", "call"]


def test_a_sample_is_one_graph_behind_a_barrier_that_the_cpu_does_not_wait_for(log, monkeypatch):
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: log.append("barrier"))
    monkeypatch.setattr(torch.Tensor, "item", lambda _: log.append("wait"))
    barrier = NcclCalls(mock.Mock()).barrier()
    graphed = cuda.Graphed(Direct(Operands.of(Buffer.allocate(8, "cuda")), lambda: None))
    graphed.time(1, 20, barrier, None)
    assert "create" not in log[log.index("replay 20") :]
    for calls in (20, 1):
        log.clear()
        graphed.time(2, calls, barrier, None)
        assert (
            log == ["wait", "sleep", "barrier", "record", f"replay {calls}", "record", "wait"] * 2
        )


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("ranks", [3, 127, 128, 129, 255, 256])
def test_an_average_leaves_nothing_in_a_graphs_pool(dtype, ranks):
    values = torch.arange(256).to(dtype)
    right = values.long().div(ranks, rounding_mode="trunc").tolist()

    class InPlace(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert result is values or not torch.is_tensor(result)
            return result

    with InPlace():
        divide(values, ranks)
    assert values.tolist() == right


def test_nccl_plans_pay_for_a_kernel_in_each_step(log):
    def steps(topo):
        (_, case), *_ = plan(backend="nccl", algo="tree", sizes="4M", topo=topo).by_size
        return case.planned.traffic.steps

    assert steps("full") == steps("full:latency=8.4us,overhead=3.4us") < steps("full:latency=1.1us")


def test_host_tensors_ignore_the_default_device(log):
    values = np.arange(8, dtype=np.uint8)
    with torch.device("meta"):
        buffer, host = Buffer.allocate(8, "cuda"), cuda.pinned(8)
        host.write(0, values)
        assert host.tensor("uint8").tolist() == values.tolist()
        buffer.write(0, values)
        assert buffer.read(0, 8).tolist() == values.tolist()
        assert Buffer.allocate(0).tensor("int32").is_cpu


def test_staged_cases_share_one_pinned_copy_that_goes_with_the_buffer(log):
    backend = mock.Mock(
        GlooTransport, members=Members.of_group(0, 1, 1), longest=1 << 30, tags=True
    )
    backend.sends_from = ()
    binder = Binder(backend, Reduction("uint8", "sum", 1), staged=True)
    tapes, buffer = (
        binder.lay_out([Piece(split([], 1)[0], 5000)]),
        Operands.of(Buffer.allocate(5000, "cuda")),
    )
    cases = [binder.bind(tapes, buffer, Buffer.allocate(0)) for _ in range(3)]
    assert list(torch.cuda.cudart().pinned.values()) == [5000]
    del cases, buffer
    gc.collect()
    assert not torch.cuda.cudart().pinned


@pytest.mark.parametrize(
    "flags",
    [
        {"backend": "gloo", "device": "cuda"},
        {"backend": "nccl", "topo": "nvlink:gpus=4", "algo": "collab:share=0.9,chunks=2"},
    ],
)
def test_pinned_memory_must_fit_the_host(monkeypatch, flags):
    fake_cuda.install(monkeypatch.setattr, host_memory=16 << 30)
    plan(backend="nccl", sizes="4G")
    plan(**flags, sizes="256M")
    with pytest.raises(InputError, match=r"GiB on box, which has 16\.0 GiB"):
        plan(**flags, sizes="4G")


def test_a_gpu_needs_room_beside_the_buffers(monkeypatch):
    fake_cuda.install(monkeypatch.setattr, gpu_memory=4400 << 20)
    with pytest.raises(InputError, match="on a GPU of box"):
        plan(backend="nccl", sizes="1G")


def test_a_librarys_error_keeps_its_cause(tmp_path):
    def fail():
        NcclCalls.vendor = mock.Mock(side_effect=RuntimeError(NCCL_ERROR))

    done = run("--ranks 2 --sizes 8", tmp_path, fail)
    said = " ".join(done.err.split())
    assert done.code == 1 and "creating shared memory segment" in said and "frame #" not in said
    assert one_line(RuntimeError("what\n" + "noise\n" * 999 + "why")).endswith("noise why")
    assert len(one_line("noise\n" * 999)) < 1000 and one_line(MemoryError()) == "MemoryError"


def test_the_host_path_has_streams_of_its_own(log, monkeypatch):
    created, destroyed = [], []

    def create(handle, flags):
        created.append(flags)
        handle._obj.value = len(created)

    runtime = SimpleNamespace(
        cudaStreamCreateWithFlags=create, cudaStreamDestroy=lambda h: destroyed.append(h.value)
    )
    backend = SimpleNamespace(members=Members.of_group(0, 1, 1), gather=lambda value: [value])
    inner = Direct(Operands.of(Buffer.allocate(8, "cuda")), lambda: None)
    monkeypatch.setattr(cuda, "ctypes", mock.Mock(wraps=ctypes, CDLL=lambda path: runtime))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle: {handle})
    monkeypatch.setattr(hostpath, "Native", mock.Mock())
    path = hostpath.HostPath(backend, inner, [], Reduction("int8", "sum", 1))
    assert (path._down, path._up, created) == ({1}, {2}, [1, 1])  # 1: non-blocking
    del path
    assert sorted(destroyed) == [1, 2]


def test_the_mpi_probe_belongs_to_no_job(monkeypatch):
    job = ["SLURM_JOBID", "SLURM_STEP_ID", "PMI_FD", "PMIX_NAMESPACE", "I_MPI_PMI_LIBRARY"]
    for name in [*job, "PMIX_MCA_gds"]:
        monkeypatch.setenv(name, "1")
    seen, real_run = {}, subprocess.run

    def crash(command, env, **how):
        seen.update(env)
        return real_run([sys.executable, "-c", "exit('the cause\\n-----')"], **how)

    monkeypatch.setattr(subprocess, "run", crash)
    with pytest.raises(Unsupported, match="crashed: the cause"):
        mpi.installed.__wrapped__("cuda")
    assert "PMIX_MCA_gds" in seen and not seen.keys() & job


@pytest.mark.parametrize(("error", "answer"), [(0, 1), (0, 0), (12, 1)])
def test_mpich_is_asked_by_the_query_that_cannot_abort(monkeypatch, error, answer):
    def query(kind, flag):
        flag._obj.value = answer
        return error

    symbols = SimpleNamespace(MPIX_GPU_query_support=query, MPIX_Query_cuda_support=pytest.fail)
    monkeypatch.delenv("I_MPI_OFFLOAD", raising=False)
    monkeypatch.setattr(mpi, "load", lambda: SimpleNamespace(__file__=""))
    monkeypatch.setattr(mpi, "library", lambda: "MPICH 3.4")
    monkeypatch.setattr(ctypes, "CDLL", lambda path: symbols)
    if answer and not error:
        return mpi.require_cuda()
    with pytest.raises(Unsupported, match="not CUDA-aware"):
        mpi.require_cuda()
