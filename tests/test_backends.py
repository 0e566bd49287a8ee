import itertools
import sys
from functools import partial

import conformance
import numpy as np
import pytest
import torch
from conftest import start
from real import Forked, mpirun

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import InputError
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.folds import COMBINE
from allreduce_bench.runtime.native import binding, instructions


def digests_on(name, folder):
    store, env = conformance.FolderStore(folder), {"GLOO_SOCKET_IFNAME": machine.loopback()}

    def rank(node):
        store.put(f"digests {node}", conformance.conform(name, node, folder))
        store.get([f"digests {node}" for node in range(conformance.RANKS)])

    if name == "mpi":
        command = [*mpirun(conformance.RANKS), sys.executable, conformance.__file__]
        outcomes = [start(folder, cwd=folder, before=command)]
    else:
        ranks = [Forked(partial(rank, n), folder, env) for n in range(conformance.RANKS)]
        outcomes = [each.finish() for each in ranks]
    assert [outcome.code for outcome in outcomes] == [0] * len(outcomes), outcomes
    return store.get(["digests 0"])[0]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return digests_on("gloo", tmp_path_factory.mktemp("gloo"))


@pytest.mark.parametrize("name", ["nccl", "mpi"])
def test_backends_conform_and_give_the_same_bits_as_gloo(name, reference, tmp_path):
    assert digests_on(name, tmp_path) == reference


def arbitrary(dtype):
    """Random bits reach subnormals, infinities, NaNs and overflow."""
    raw = np.random.default_rng(0).integers(256, size=(2, 1 << 19), dtype=np.uint8)
    a, b = (row.view(getattr(torch, dtype))[1:-2] for row in torch.from_numpy(raw))
    if not a.is_floating_point():
        a[:2] = torch.tensor([torch.iinfo(a.dtype).min, torch.iinfo(a.dtype).max])
    return a, b


@pytest.mark.parametrize("widest", [16, 32, 64])
@pytest.mark.parametrize("dtype", ITEMSIZE)
def test_each_instruction_sets_kernels_match_torch(dtype, widest):
    """A processor that lacks one gets the next narrower."""
    a, b = arbitrary(dtype)

    def require(kernel, ranks, right):
        out = a.clone()
        given = out.data_ptr(), out.data_ptr(), b.data_ptr(), a.nbytes, ranks, None
        binding.kernels(dtype, widest)[kernel](*given)
        torch.testing.assert_close(out, right, rtol=0, atol=0, equal_nan=True)

    for number, op in enumerate(OPS[:4]):
        require(number, 1, COMBINE[op](a, b))
    for ranks in (2, 3, 7, 64, 127, 128, 255, 256, 257, 65_535, 65_536):
        if a.is_floating_point():
            exact = a.double() if dtype == "float64" else a.float()
            require(instructions.SHARE, ranks, (exact / ranks).to(a.dtype))
        else:
            require(
                instructions.SHARE, ranks, a.long().div(ranks, rounding_mode="trunc").to(a.dtype)
            )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_min_and_max_order_every_16_bit_float_against_the_extremes(dtype):
    every = torch.arange(-1 << 15, 1 << 15).to(torch.int16).view(getattr(torch, dtype))
    for extreme, op in itertools.product(("inf", "-inf", "nan", "0"), ("min", "max")):
        other, out = torch.full_like(every, float(extreme)), torch.empty_like(every)
        for a, b in ((every, other), (other, every)):
            given = out.data_ptr(), a.data_ptr(), b.data_ptr(), a.nbytes, 1, None
            binding.kernels(dtype)[OPS.index(op)](*given)
            torch.testing.assert_close(out, COMBINE[op](a, b), rtol=0, atol=0, equal_nan=True)


SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # a batch script
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, None),  # salloc's shell
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, ("srun", 5, 8, 1, False)),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}, ("srun", 5, 8, 1, False)),
        (
            SRUN | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"},
            ("torchrun", 2, 4, 0, True),
        ),
        (SRUN | {"RANK": "5", "WORLD_SIZE": "8"}, ("srun", 5, 8, 1, False)),  # Enroot's hook
        (
            {"PMI_RANK": "3", "PMI_SIZE": "4", "PMI_LOCAL_RANK": "1", "PMI_LOCAL_SIZE": "2"},
            ("mpiexec", 3, 4, 1, False),
        ),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}, ("mpiexec", 1, 2, 1, False)),
    ],
)
def test_launchers_are_recognised(env, expected):
    assert launchers.detect(env) == (expected and launchers.Launcher(*expected))


def test_a_rank_outside_its_world_is_refused():
    with pytest.raises(InputError, match="RANK=4 and WORLD_SIZE=2"):
        launchers.detect({"RANK": "4", "WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("gpu[03-08,11],cpu1", "gpu03"), ("x,r[1-2]n[7,9]", "x")]
)
def test_first_host_of_a_slurm_list(nodes, first):
    assert launchers.first_host(nodes) == first


def test_cgroup_limits_are_the_tightest_on_the_way_up(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/cpu.max": "150000 100000",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/job/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.max": "1048576",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cpu_quota(tmp_path), machine.memory(tmp_path)) == (1.5, 1 << 20)
