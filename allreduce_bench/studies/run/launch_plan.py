"""The launches of a real run, planned and checked before any worker starts."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.cluster.fabric import relay
from allreduce_bench.bench.faults.fault import DEFAULT_AT, Fault, LinkFault
from allreduce_bench.bench.faults.spec import resolve_faults
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.sampling import BUDGET
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.results.acceptance import require_data
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import MIN_FOR_INTERVAL
from allreduce_bench.bench.results.tuning import by_content, tuning_cell
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.bench.workloads.load import load_workload
from allreduce_bench.collectives import ALLREDUCE_AND_HALVES, Kind
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.emulation import Delays
from allreduce_bench.plan.planner import Planned, Request
from allreduce_bench.plan.registry import VENDOR, Registry, is_forced
from allreduce_bench.runtime.binder import is_staged
from allreduce_bench.schedule.traffic import link_seconds, traffic
from allreduce_bench.specs import Spec
from allreduce_bench.studies.fault_ranges import MAX_VALUES, by_count
from allreduce_bench.studies.options import Options, Point
from allreduce_bench.studies.run.forcing import (
    LaunchGroup,
    ShellLoop,
    each_of,
    expanded,
    launch_groups,
)
from allreduce_bench.studies.settings import Resolved, resolve
from allreduce_bench.studies.sweeps import Sweep, require_something, timed_sizes
from allreduce_bench.topology.graph import Topology
from allreduce_bench.transport_names import P2P
from allreduce_bench.units import format_size

_RING, _AUTO = Spec("ring"), Spec("auto")

_TRIAL_COUNT = 1 << 24  # elements; enough that any algorithm with a use for helpers uses them
_PROBE_TRIPS = 25  # one-way trips for each rank, in the search for slow links
_RECOVERY_SECONDS = 2
_PROCESS_BYTES = 60 << 20
_CONTEXT_BYTES = 512 << 20  # GPU memory that a process needs for its context, library and graphs


@dataclass(frozen=True)
class LaunchPlan:
    """The cases to measure in one setting, grouped by size, and the faults to inject in them."""

    setting: Setting
    faults: tuple[Fault, ...]
    by_size: list[list[Case]]
    notes: tuple[str, ...]
    caveat: str  # for every row's note
    baseline: str = VENDOR  # it comes first at its size, or in an earlier launch

    @property
    def cases(self) -> list[Case]:
        return [case for cases in self.by_size for case in cases]

    def refusal(self, case: Case) -> Row | None:
        """Return the row that says why a case cannot run here, or None if it can."""
        setting, plans = self.setting, [planned for planned, _ in case.plans]
        topology, helpers = setting.topology, {node for each in plans for node in each.helpers}
        if case.row.status:
            return case.row
        if not case.request.collective.has_data and any(fault.on_data for fault in self.faults):
            return case.refused(f"a {case.request.collective.title} has no data to corrupt")
        on_links = [fault for fault in self.faults if isinstance(fault, LinkFault)]
        if case.is_vendor and not all(
            setting.rate_mbit and f.is_real_on(topology) for f in on_links
        ):
            reason = "a link fault reaches the library's own call only on the emulated fabric"
            if setting.rate_mbit:
                reason += f", and {topology.name} has no wire between two ranks"
            return case.refused(reason)
        if setting.device == "cpu" and max(helpers, default=0) >= len(setting.processes):
            needed = topology.ranks + len(topology.helpers)
            return case.refused(f"the algorithm's helper nodes need processes too; launch {needed}")
        if setting.device == "cuda" and any(planned.copies > 1 for planned in plans):
            return case.refused("copies run side by side on CPUs only; use --device cpu")
        pinned = {topology.host} if setting.hosts == 1 and setting.transport == P2P else set()
        if setting.device == "cuda" and helpers - pinned:
            return case.refused("here the schedule's helpers must be processes; use --device cpu")
        return None

    @property
    def seconds(self) -> float:
        """Estimate how long this launch takes on the emulated fabric."""
        setting, topology, total = self.setting, self.setting.topology, 0.0
        calls = (setting.iters or MIN_FOR_INTERVAL) + (setting.warmup or 0) + 3
        calls += max((fault.at + 3 for fault in self.faults), default=0)
        stalls = any(fault.stalls for fault in self.faults)
        delay = Delays.of(topology).longest(topology)
        for case in (case for case in self.cases if not self.refusal(case)):
            one = 2 * case.size / topology.bandwidth.min(initial=1e12)
            if loads := [planned.traffic.link_bytes * times for planned, times in case.plans]:
                one = 1.1 * sum(link_seconds(load, topology).max(initial=0) for load in loads)
            if delay:  # the library's own call is assumed to be a ring
                one += delay * ((case.steps or 2 * topology.ranks) + setting.backend.notices)
                if setting.recover:
                    total += _PROBE_TRIPS * topology.ranks * delay
            total += max(calls * one, 0 if setting.iters else BUDGET)
            if stalls:
                total += setting.timeout
            if self.faults:
                total += _RECOVERY_SECONDS
        return total


def plan_launches(
    options: Options, registry: Registry, allocation: Allocation, loop: ShellLoop | None = None
) -> list[LaunchPlan]:
    """Plan every case of `options`, and return the plans of the launches that measure them.

    Raise if the options cannot run here. If the user must start several launches, the error
    suggests the shell loop `loop`, which by default repeats these options.
    """
    if options.runs > 1 and allocation.launcher:
        raise InputError(
            f"--runs needs arb's own launcher; instead use `for i in $(seq {options.runs}); do "
            f"{allocation.launcher.name} … arb run … --out runs/$i; done; arb report runs`"
        )
    if options.within and not options.replay:
        require_data({point.collective for point in options.points})
    given = options, registry, allocation, loop or ShellLoop.repeating(options)
    by_point = each_of(partial(_plan_point, point, *given) for point in _counted(options.points))
    launch_plans = [launch_plan for own in by_point for launch_plan in own]
    require_something(
        (each.refusal(case) or case.row for each in launch_plans for case in each.cases), options
    )
    return launch_plans


def _counted(points: Sequence[Point]) -> list[Point]:
    """Return `points`, with each fault range such as `count=1..4` expanded to a point per count."""
    counts = [[by_count(spec) for spec in point.fault] for point in points]
    if (total := sum(math.prod(map(len, own)) for own in counts)) > max(len(points), MAX_VALUES):
        raise InputError(f"the counts need {total:,} launches; name at most {MAX_VALUES}")
    return [
        replace(point, fault=together)
        for point, own in zip(points, counts)
        for together in itertools.product(*own)
    ]


def _plan_point(
    point: Point, options: Options, registry: Registry, allocation: Allocation, loop: ShellLoop
) -> list[LaunchPlan]:
    """Plan the launches for one combination of values of the swept flags."""
    calls = load_workload(options.replay).calls if options.replay else ()
    kinds = list(dict.fromkeys(call.collective or point.kind for call in calls)) or [point.kind]
    # If a replay has allreduces, reduce-scatters or all-gathers, the algorithms are chosen for
    # those calls. A default algorithm can run the other calls; see `Replay.calls`.
    kinds = [kind for kind in kinds if kind in ALLREDUCE_AND_HALVES] or kinds
    asked = options.algo or (_RING if kinds[0] in ALLREDUCE_AND_HALVES else _AUTO,)

    def needs_helpers(topology: Topology) -> bool:
        if point.groups:
            return False
        # Under a launcher, `--algo all` does not demand extra processes for helpers.
        named = [spec for spec in asked if spec.name != "all" or not allocation.launcher]
        specs = registry.expand(named, topology, point.kind)
        return any(_uses_helpers(registry, spec, topology, point.kind) for spec in specs)

    found = resolve(point, options, allocation, needs_helpers)
    library = found.setting.backend.own(allocation.variables(found.setting))
    library, *others = map(library.of, kinds)
    if others and library.apart and any(is_forced(str(spec)) for spec in asked):
        raise InputError(
            f"{library.name} takes a preset for each collective, and this replay has several; "
            "use `arb tune --replay`, and then replay under its tuning.env"
        )
    choosing = [each for each in (library, *others) if others and each.algorithms] or [library]
    asked = tuple(dict.fromkeys(spec for each in choosing for spec in expanded(asked, each)))
    groups = launch_groups(asked, library, allocation.launcher, loop)
    return [_plan_launch(found, group, library, point, options, registry) for group in groups]


def _plan_launch(
    found: Resolved,
    group: LaunchGroup,
    library: Library,
    point: Point,
    options: Options,
    registry: Registry,
) -> LaunchPlan:
    """Plan the cases of one launch, and refuse sizes that do not fit in memory."""
    setting, notes = found.setting, found.notes
    setting = replace(setting, variables=(*setting.variables, *group.variables.items()))
    faults = resolve_faults(
        _with_strike_times(point.fault, options.iters), setting.topology, options.seed
    )
    _require_packets(faults, setting)
    if options.within and not (setting.rate_mbit or setting.topology.rated):
        raise InputError(
            f"--within needs a bound, and the rates of {setting.topology.name} are only assumed; "
            "give them in GB/s, as --topo full:link=12.5, or use --emulate"
        )
    in_force = {**library.settings(), **group.variables}
    variables = tuning_variables(setting.backend.name, in_force, on_gpu=setting.device != "cpu")
    if group.forces:  # the `algo` column already says what these variables choose
        for name in group.variables:
            del variables[name]
    blank = Row(
        machine=_machine(setting),
        tuning=tuning_cell(by_content(variables)),
        source="emulated" if setting.rate_mbit else "measured",
        rate_mbit=setting.rate_mbit,
        backend=setting.backend.name,
        transport=setting.transport,
        device=setting.device,
        hosts=setting.hosts,
        mode=setting.mode,
        fault=",".join(map(str, faults)),
        oversubscribed=setting.oversubscribed,
    )
    sizes, target = timed_sizes(bool(setting.rate_mbit)), replace(setting.target, library=library)
    sweep = Sweep(options, registry, point, setting.topology, group.specs, sizes, blank, target)
    launch_plan = LaunchPlan(setting, faults, sweep.by_size(), notes, found.caveat)
    largest = max(launch_plan.by_size, key=_bytes_held)
    spare = 0  # buffers beyond those that every call needs
    if not largest[0].request.in_place:
        spare += 1
    if largest[0].request.collective.in_blocks:
        spare += 1
    if setting.mode == "stream" or options.replay:
        spare += 1  # a validated batch keeps two inputs, where a single call keeps one
    shares = _shares(largest[0].request)
    _require_memory(setting, _bytes_held(largest), 4 + spare, shares=shares)
    plans = []
    for cases in launch_plan.by_size:
        together = [p for case in cases if not launch_plan.refusal(case) for p, _ in case.plans]
        for planned in together:
            if size := planned.request.count * planned.request.itemsize:
                copies = 4 * planned.copies if planned.copies > 1 else 0
                received = (planned.traffic.received_bytes / size).tolist()
                _require_memory(setting, size, 2 + spare + copies, shares=shares, received=received)
        if setting.device == "cuda" and (size := _bytes_held(cases)):
            buffers = _host_buffers(setting, size, together)
            _require_memory(setting, size, buffers, on_gpu=False, shares=shares)
        plans += together
    if not (found.enforced or group.forces):
        notes += _busiest_links([*largest, sweep.case(_RING, max(sweep.counts))])
    threads = setting.threads or any(planned.copies > 1 for planned in plans)
    setting = replace(setting, threads=threads, plugins=registry.plugins)
    return replace(launch_plan, setting=setting, notes=notes)


def _machine(setting: Setting) -> str:
    """Return the `machine` column: the CPU or GPU model, any sharing of GPUs, and any delays.

    Rows that differ in this column are never merged, so the emulated network's delays belong in it.
    """
    first = setting.processes[0]
    parts = [first.gpu.model if first.gpu else first.host.cpu]
    on_each_gpu = Counter((each.host, each.gpu) for each in setting.processes if each.gpu)
    if (most := max(on_each_gpu.values(), default=0)) > 1:
        parts.append(f"shared by {most} ranks")
    # The name of a topology's file does not tell its delays.
    if setting.rate_mbit and (delays := str(Delays.of(setting.topology))):
        parts.append(delays)
    return ", ".join(parts)


def _require_packets(faults: tuple[Fault, ...], setting: Setting) -> None:
    """Refuse faults that act on packets, unless the emulated fabric can inject them."""
    for fault in (fault for fault in faults if fault.on_packets):
        if not setting.rate_mbit:
            raise Unsupported(
                f"{fault} acts on packets, which arb reaches only on the emulated fabric; "
                "run it there, with --emulate 100mbit"
            )
        relay.library()


def _bytes_held(cases: list[Case]) -> int:
    """Return the bytes in the vector of `cases`, which all have one size.

    For a replay, return the sum over its distinct calls, because a rank holds all their buffers.
    """
    return sum(call.size for call, _ in cases[0].calls)


def _with_strike_times(faults: tuple[Spec, ...], iters: int | None) -> list[Spec]:
    """Return `faults`, made to strike halfway through the run if `--iters` is small.

    At its default time, a fault would leave no later call to measure. An explicit `at=` is kept.
    """
    early = (("at", str(iters // 2)),) if iters and iters <= DEFAULT_AT + 1 else ()
    return [f if "at" in dict(f.values) else Spec(f.name, f.values + early) for f in faults]


def _uses_helpers(registry: Registry, spec: Spec, topology: Topology, kind: Kind) -> bool:
    """Return whether the algorithm may need helpers, the nodes that reduce but have no input.

    The answer is always yes for an algorithm such as `auto`, whose choice depends on the size.
    """
    try:
        count = kind.length(_TRIAL_COUNT, topology.ranks)
        plan = registry.plan(spec, topology, count, 4, collective=kind)
    except Unsupported:
        return False
    return bool(plan.chosen) or max(traffic(plan, topology, 4).nodes, default=0) >= topology.ranks


def _host_buffers(setting: Setting, size: int, plans: list[Planned]) -> float:
    """Return the host memory that a GPU rank needs for `plans`, in multiples of `size`."""
    buffers = 2.0 * sum(bool(planned.helpers) for planned in plans)  # the host path, there and back
    if is_staged(setting.device, setting.backend.transport_type, by_c_core=False):
        buffers += 2  # `vendor`'s own copy, which torch rounds up to a power of two
    if plans and is_staged(
        setting.device, setting.backend.transport_type, setting.transport != P2P
    ):
        buffers += 1 + max(planned.traffic.sent_bytes for planned in plans) / size
    return buffers


def _shares(request: Request) -> dict[int, float]:
    """Return the length of a rank's output divided by the call's size, where that is above 1.

    The result is keyed by rank. It is empty except in an all-to-all with `--matrix`, where a rank
    may receive more than any rank sends.
    """
    kind, shares = request.collective, dict[int, float]()
    if kind.is_even or not request.count:
        return shares
    for view in request.views().values():
        ranks = view.live_ranks.tolist()
        for index, rank in enumerate(ranks):
            received = int(kind.output_edges(index, len(ranks), request.count)[-1])
            if received > request.count:
                shares[rank] = received / request.count
    return shares


def _require_memory(
    setting: Setting,
    size: int,
    buffers: float,
    on_gpu: bool = True,
    shares: Mapping[int, float] = {},
    received: Sequence[float] = (),
) -> None:
    """Raise InputError unless each process has room for `buffers` times `size` bytes.

    The buffers lie on the process's GPU if it has one, unless `on_gpu` is false. For a rank in
    `shares`, `buffers` is multiplied by `shares[rank]`. Node i needs a further `received[i]` times
    `size` bytes, because it may hold at once all that it receives.
    """
    if not buffers:
        return
    holders = defaultdict(list)
    for node, process in enumerate(setting.processes):
        own = buffers * shares.get(node, 1.0) + (received[node] if node < len(received) else 0)
        holders[process.host, process.gpu if on_gpu else None].append(own)
    for (host, gpu), held in holders.items():
        fixed = len(held) * (_CONTEXT_BYTES if gpu else _PROCESS_BYTES)
        needed, have = sum(held) * size + fixed, (gpu or host).memory
        if needed > have:
            fits = max(0, have - fixed) / sum(held)
            where = f"a GPU of {host.name}" if gpu else host.name
            raise InputError(
                f"{format_size(size)} per rank needs {needed / 2**30:.1f} GiB on {where}, "
                f"which has {have / 2**30:.1f} GiB; use sizes up to {int(fits) >> 20}M"
            )


def _busiest_links(cases: list[Case]) -> tuple[str, ...]:
    """Return a note on the traffic that each case would put on the topology's busiest link.

    The note is for a run that names a topology but cannot emulate it. The tuple is empty if no case
    has a schedule.
    """
    loads = {
        case.row.algo: case.planned.traffic.link_bytes.max(initial=0) / case.size
        for case in cases
        if case.planned and case.size
    }
    if not loads:
        return ()
    listed = ", ".join(f"{name} {load:.2f}" for name, load in loads.items())
    size = format_size(cases[0].size)
    return (f"Traffic on the busiest link at {size}, in multiples of the buffer: {listed}.",)
