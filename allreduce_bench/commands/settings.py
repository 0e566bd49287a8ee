"""From one point of a sweep to a setting: fill in the defaults, and refuse what cannot run."""

import importlib.util
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from allreduce_bench.backends import mpi
from allreduce_bench.commands.options import DEFAULT_RATE, Options, Point
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.fabric import network
from allreduce_bench.launch import mpiexec
from allreduce_bench.launch.allocation import Allocation
from allreduce_bench.launch.local import MAX_PROCESSES
from allreduce_bench.measure.setting import Setting
from allreduce_bench.model.emulation import emulated
from allreduce_bench.runtime.backend import GLOO_COSTS
from allreduce_bench.runtime.native import binding
from allreduce_bench.topology.graph import Costs, Topology
from allreduce_bench.topology.load import load_topology

NOT_ENFORCED = "topology not enforced"

NeedsHelpers = Callable[[Topology], bool]


def resolve(
    point: Point,
    options: Options,
    allocation: Allocation,
    needs_helpers: NeedsHelpers = lambda _: False,
) -> tuple[Setting, list[str]]:
    """The setting, and what to tell the user about it."""
    on_cpu = point.device == "cpu" or point.backend in ("gloo", "mpi") or bool(point.emulate)
    wants_gpu = point.device == "cuda" or point.backend == "nccl"
    may_use_gpu = wants_gpu or (not on_cpu and point.transport == "p2p")
    topology, started = _size(point, allocation, may_use_gpu, wants_gpu, needs_helpers)
    one_each = may_use_gpu and allocation.gpus >= topology.ranks and topology.kind != "switch"
    under_mpi = allocation.launcher is not None and allocation.launcher.is_mpi
    backend = point.backend or (
        "nccl" if one_each and point.transport == "p2p" else "mpi" if under_mpi else "gloo"
    )
    device = point.device or ("cuda" if backend == "nccl" else "cpu")
    recover = options.recover or bool(point.fault)
    setting = Setting(
        topology,
        allocation.processes(topology.ranks if device == "cuda" else started, device),
        backend,
        device,
        point.transport,
        mode=point.mode,
        dtype=point.dtype,
        op=point.op,
        timeout=options.timeout,
        iters=options.iters,
        warmup=options.warmup,
        seed=options.seed,
        recover=recover,
        graphs=backend == "nccl" and not recover and not options.no_graphs,
        threads=options.threads,
    )
    _require_device(setting, allocation)
    _require_library(setting, allocation)
    _require_recovery(setting, allocation)
    setting, notes = _emulate(setting, point, options, allocation)
    if device == "cpu" and allocation.gpus:
        flags = (
            "--backend nccl"
            if allocation.gpus >= topology.ranks
            else "--backend gloo --device cuda"
        )
        notes.append(f"This run leaves the GPUs unused; {flags} uses them.")
    if backend == "gloo" and point.transport == "p2p" and setting.topology.costs == Costs():
        setting = replace(setting, topology=setting.topology.with_costs(GLOO_COSTS))
    return setting, [*topology.notes, *notes]


def _size(
    point: Point,
    allocation: Allocation,
    may_use_gpu: bool,
    wants_gpu: bool,
    needs_helpers: NeedsHelpers,
) -> tuple[Topology, int]:
    """The topology, and how many processes play its nodes."""
    if allocation.launcher is None:
        cores = min(8, max(2, allocation.processes(1, "cpu")[0].host.cores))
        by_gpu = may_use_gpu and allocation.gpus >= (1 if wants_gpu else 2)
        topology = load_topology(
            point.topo, point.ranks, None, allocation.gpus if by_gpu else cores
        )
        if (most := topology.ranks + len(topology.helpers)) > MAX_PROCESSES:
            raise InputError(
                f"{most:,} processes are above the limit of {MAX_PROCESSES} on one machine; "
                "use `arb sim`, or a launcher across hosts"
            )
        return topology, most if topology.helpers and needs_helpers(topology) else topology.ranks

    launched, name = allocation.launcher.size, allocation.launcher.name
    on_gpu = wants_gpu or (may_use_gpu and allocation.gpus >= launched)
    problem: InputError | None = None
    # The last processes play the helpers, so look for the rank count that leaves enough of them.
    for ranks in [point.ranks] if point.ranks else range(launched, launched // 2, -1):
        hosts = list(
            Counter(process.group for process in allocation.processes(ranks, "cpu")).values()
        )
        try:
            topology = load_topology(point.topo, ranks, hosts if sum(hosts) == ranks else None)
        except InputError as error:
            problem = problem or error
            continue
        helpers = len(topology.helpers) * (not on_gpu)
        if launched == ranks + helpers or (launched == ranks and not needs_helpers(topology)):
            return topology, launched
        needed = ranks + helpers * needs_helpers(topology)
        extra = f" ({ranks} ranks and {helpers} to play its helpers)" * (needed > ranks)
        problem = problem or InputError(
            f"{name} started {launched} processes, but {topology.name} on {ranks} ranks needs "
            f"{needed}{extra}; launch {needed}"
        )
    assert problem is not None
    raise problem


def _require_device(setting: Setting, allocation: Allocation) -> None:
    ranks = setting.topology.ranks
    if setting.backend == "nccl" and (setting.device, setting.transport) != ("cuda", "p2p"):
        raise InputError("NCCL moves GPU buffers by its own transport; use --backend gloo or mpi")
    if setting.device == "cuda" and not all(process.gpu for process in setting.processes):
        raise Unsupported(
            "no GPU is usable here (`arb doctor` says why); use --backend gloo or mpi on the CPU"
        )
    shares = "1" in (os.environ.get("ARB_SHARE_GPU"), os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE"))
    if setting.backend == "nccl" and allocation.gpus < ranks and not shares:
        raise Unsupported(
            f"NCCL needs a GPU per rank, and {ranks} ranks would share {allocation.gpus}; "
            f"use {allocation.gpus} ranks, or --backend gloo --device cuda"
        )


def _require_library(setting: Setting, allocation: Allocation) -> None:
    if setting.backend == "mpi" or setting.transport == "shm":
        binding.core()
    if setting.backend != "mpi" and importlib.util.find_spec("torch") is None:
        raise Unsupported("torch is not installed; `pip install torch`, or use --backend mpi")
    if setting.backend != "mpi":
        return
    if allocation.launcher and allocation.launcher.name == "torchrun":
        raise InputError("torchrun starts no MPI job; use mpirun, or --backend gloo or nccl")
    mpiexec.library()
    if allocation.launcher is None:
        mpiexec.find()
        if setting.device == "cuda":  # a launcher's ranks have started MPI, and ask it themselves
            mpiexec.require_cuda()


def _emulate(
    setting: Setting, point: Point, options: Options, allocation: Allocation
) -> tuple[Setting, list[str]]:
    topology = setting.topology
    if not point.emulate and (
        topology.kind == "full" or allocation.launcher or setting.device == "cuda"
    ):
        return setting, []
    if options.no_emulate:
        obstacle = "--no-emulate was given"
    elif allocation.launcher:
        obstacle = f"arb emulates only its own ranks; run it without {allocation.launcher.name}"
    elif (setting.device, setting.transport) != ("cpu", "p2p"):
        obstacle = "the fabric carries only --device cpu with --transport p2p"
    elif setting.backend == "mpi" and not mpiexec.is_open_mpi():
        obstacle = f"the fabric carries Gloo and Open MPI, not {mpiexec.library()}"
    elif topology.nodes > network.MAX_NODES:
        raise InputError(
            f"{topology.name} has {topology.nodes} nodes, above the emulated fabric's limit of "
            f"{network.MAX_NODES}; use fewer ranks, --no-emulate or `arb sim`"
        )
    else:
        obstacle = network.obstacle()
    if obstacle and point.emulate:
        raise Unsupported(f"cannot emulate: {obstacle}")
    if obstacle:
        return setting, [f"{NOT_ENFORCED.capitalize()}, so all ranks talk directly: {obstacle}."]
    rate = point.emulate or DEFAULT_RATE
    note = f"Emulating {topology.name} in network namespaces; fastest link {rate:g} Mbit/s."
    topology = emulated(topology, rate, setting.processes[0].host.cores)
    return replace(setting, topology=topology, rate_mbit=rate), [note]


def _require_recovery(setting: Setting, allocation: Allocation) -> None:
    if not setting.recover:
        return
    if setting.mode == "stream":
        raise InputError("--fault and --recover check every call, so they need --mode isolated")
    if setting.backend == "mpi":
        library = mpiexec.library()
        if not mpiexec.is_open_mpi() or int(library.split()[2].split(".")[0]) < 5:
            raise Unsupported(
                f"{library} cannot survive a fault: that takes Open MPI 5; or use --backend gloo"
            )
        if allocation.launcher and not mpi.tolerant():
            raise Unsupported(
                "MPI survives a fault only under `mpirun --with-ft ulfm`; start it so"
            )
