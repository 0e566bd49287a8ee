"""Turn one combination of flag values into a `Setting`, with its defaults chosen and checked."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from allreduce_bench.bench.backends.base import Needs
from allreduce_bench.bench.backends.registry import BACKENDS, default_backend
from allreduce_bench.bench.cluster.fabric import network, relay
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.launch.local import MAX_PROCESSES
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.emulation import Delays, emulated, not_emulated
from allreduce_bench.runtime.machine import default_ranks
from allreduce_bench.runtime.native import binding
from allreduce_bench.studies.options import DEFAULT_RATE, Options, Point
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.load import load_topology
from allreduce_bench.transport_names import P2P, TCP, shares_memory

NOT_ENFORCED = "topology not enforced"

NeedsHelpers = Callable[[Topology], bool]


@dataclass(frozen=True)
class Resolved:
    """A setting with its defaults filled in, and what the user should be told about it."""

    setting: Setting
    notes: tuple[str, ...] = ()  # printed once for the whole run
    caveat: str = ""  # added to the note of every row
    enforced: bool = True  # False where a topology was named and all ranks talk directly


def resolve(
    point: Point,
    options: Options,
    allocation: Allocation,
    needs_helpers: NeedsHelpers = lambda _: False,
) -> Resolved:
    """Return the setting for `point`, with its topology, backend and device chosen.

    Raise InputError or Unsupported if the setting cannot run here.
    """
    named = BACKENDS[point.backend] if point.backend else None
    device = point.device
    if not device and named:
        device = named.transport_type.devices[0]
    elif not device and point.emulate:
        device = "cpu"
    wants_gpu = device == "cuda"
    may_use_gpu = wants_gpu or (device is None and point.transport == P2P)
    topology, processes = _topology_and_processes(
        point, allocation, may_use_gpu, wants_gpu, needs_helpers
    )
    gpu_each = may_use_gpu and allocation.gpus >= topology.ranks and not topology.reducing_switches
    backend = named or default_backend(allocation.launcher, gpu_each, point.transport)
    device = point.device or backend.transport_type.devices[0]
    recover = options.recover or bool(point.fault)
    setting = Setting(
        topology,
        allocation.processes(topology.ranks if device == "cuda" else processes, device),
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
        graphs=backend.graphs and not recover and not options.no_graphs,
        threads=options.recovers,
        variables=options.variables,
    )
    if options.size_classes:
        _require_size_classes(setting, options)
    _require(setting, allocation)
    found = _emulate(setting, point, options, allocation)
    notes = [*topology.notes, *found.notes]
    if device == "cpu" and allocation.gpus:
        notes.append("This run leaves the GPUs unused; --device cuda uses them.")
    return replace(found, notes=tuple(notes))


def _topology_and_processes(
    point: Point,
    allocation: Allocation,
    may_use_gpu: bool,
    wants_gpu: bool,
    needs_helpers: NeedsHelpers,
) -> tuple[Topology, int]:
    """Return the topology, and how many processes are needed to run its ranks and helpers."""
    if allocation.launcher is None:
        by_gpu = may_use_gpu and allocation.gpus >= (1 if wants_gpu else 2)
        default = allocation.gpus if by_gpu else default_ranks()
        topology = load_topology(point.topo, point.ranks, None, default)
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
        hosts = list(Counter(each.group for each in allocation.processes(ranks, "cpu")).values())
        try:
            topology = load_topology(point.topo, ranks, hosts if sum(hosts) == ranks else None)
        except InputError as error:
            problem = problem or error
            continue
        helpers = 0 if on_gpu else len(topology.helpers)
        if launched == ranks + helpers or (launched == ranks and not needs_helpers(topology)):
            return topology, launched
        needed = ranks + helpers if needs_helpers(topology) else ranks
        extra = f" ({ranks} ranks and {helpers} to play its helpers)" if needed > ranks else ""
        problem = problem or InputError(
            f"{name} started {launched} processes, but {topology.name} on {ranks} ranks needs "
            f"{needed}{extra}; launch {needed}"
        )
    assert problem is not None
    raise problem


def _require(setting: Setting, allocation: Allocation) -> None:
    """Refuse a setting that its backend or this machine cannot run."""
    backend, device, transport = setting.backend, setting.device, setting.transport
    able = [
        name
        for name, other in BACKENDS.items()
        if device in other.transport_type.devices and transport in other.transport_type.transports
    ]
    if backend.name not in able:
        raise InputError(
            f"{backend.name} does not take --device {device} with --transport {transport}; "
            f"use --backend {' or '.join(able)}"
        )
    if device == "cuda" and not all(process.gpu for process in setting.processes):
        able = [n for n, other in BACKENDS.items() if "cpu" in other.transport_type.devices]
        raise Unsupported(
            "no GPU is usable here (`arb doctor` says why); "
            f"use --backend {' or '.join(able)} on the CPU"
        )
    if setting.recover and setting.mode == "stream":
        raise InputError("--fault and --recover check every call, so they need --mode isolated")
    if transport != P2P:
        binding.core()
    gpus = allocation.gpus if device == "cuda" else 0
    backend.require(
        Needs(device, len(setting.processes), gpus, allocation.launcher, setting.recover)
    )


def _require_size_classes(setting: Setting, options: Options) -> None:
    if setting.device != "cpu":
        raise InputError(
            "--size-classes runs the torch backend's plans, which are for CPUs; use --device cpu"
        )
    if options.trace or options.explain:
        raise InputError(
            "a timeline would show a class's plan uncut; leave out --size-classes, or --trace "
            "and --explain"
        )
    if not binding.is_built():
        raise Unsupported(
            "--size-classes needs arb's C core; install a C compiler, and install arb again"
        )


def _emulate(setting: Setting, point: Point, options: Options, allocation: Allocation) -> Resolved:
    """Return `setting`, changed to run on the emulated network if its topology needs that.

    If emulation is impossible and the user gave `--emulate`, raise Unsupported. Without that flag,
    the ranks talk directly, and a note says that the topology is not enforced.
    """
    topology, launcher = setting.topology, allocation.launcher
    delays = Delays.of(topology)
    plain = topology.crossbar and not any(delays)  # this machine is like that without emulation
    if not point.emulate and (plain or launcher or setting.device == "cuda"):
        return Resolved(setting)
    if options.no_emulate:
        obstacle = "--no-emulate was given"
    elif launcher:
        obstacle = f"arb emulates only ranks that it starts itself; run it without {launcher.name}"
    elif setting.device != "cpu" or shares_memory(setting.transport):
        obstacle = "the fabric carries only --device cpu with --transport p2p or tcp"
    elif not (obstacle := setting.backend.fabric_obstacle()):
        if topology.nodes > network.MAX_NODES:
            raise InputError(
                f"{topology.name} has {topology.nodes} nodes, above the emulated fabric's limit of "
                f"{network.MAX_NODES}; use fewer ranks, --no-emulate or `arb sim`"
            )
        obstacle = network.obstacle()
    if obstacle and point.emulate:
        raise Unsupported(f"cannot emulate: {obstacle}")
    if obstacle:
        note = f"{NOT_ENFORCED.capitalize()}, so all ranks talk directly: {obstacle}."
        return Resolved(setting, (note,), NOT_ENFORCED, enforced=False)
    rate = point.emulate or DEFAULT_RATE
    note = f"Emulating {topology.name} in network namespaces; fastest link {rate:g} Mbit/s"
    note += f"; {delays}." if any(delays) else "."
    cores, on_sockets = setting.processes[0].host.cores, setting.transport == TCP
    shaped = emulated(topology, rate, cores, setting.backend.notices, on_sockets)
    if any(delays):
        relay.library()
    return Resolved(
        replace(setting, topology=shaped, rate_mbit=rate), (note,), not_emulated(topology)
    )
