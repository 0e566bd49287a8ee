"""Everything that `arb run` will do, planned and checked before any worker starts."""

from collections import Counter
from dataclasses import dataclass, replace

from allreduce_bench.commands.options import Options, Point
from allreduce_bench.commands.settings import NOT_ENFORCED, resolve
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.faults.spec import DEFAULT_AT, Fault, resolve_faults
from allreduce_bench.launch.allocation import Allocation
from allreduce_bench.measure.cases import Case, link_seconds, plan_case
from allreduce_bench.measure.sampling import BUDGET
from allreduce_bench.measure.setting import Setting
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.results.row import Row
from allreduce_bench.results.statistics import MIN_FOR_INTERVAL
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import format_size

_RING = Spec("ring")
_TRIAL_COUNT = 1 << 24  # elements; enough that any algorithm with a use for helpers uses them
_PROCESS_BYTES = 60 << 20


@dataclass(frozen=True)
class Scene:
    """One point of the sweep: a setting, and for each size the cases that run side by side."""

    setting: Setting
    faults: tuple[Fault, ...]
    contests: list[list[Case]]  # `vendor` first
    notes: list[str]
    caveat: str  # for every row's note

    @property
    def seconds(self) -> float:
        """On the fabric, about how long one launch of it takes."""
        setting, total = self.setting, 0.0
        calls = (setting.iters or MIN_FOR_INTERVAL) + (setting.warmup or 0) + 2
        calls += max((fault.at + 4 for fault in self.faults), default=0)
        stalls = any(fault.kind in ("cut", "hang") for fault in self.faults)
        for case in (case for contest in self.contests for case in contest if not case.row.status):
            one = 2 * case.size / setting.topology.bandwidth.min(initial=1e12)
            if case.link_bytes is not None:
                one = 1.1 * link_seconds(case.link_bytes, setting.topology)
            total += max(calls * one, 0 if setting.iters else BUDGET)
            total += setting.timeout * stalls + 2 * bool(self.faults)
        return total


def plan_scenes(options: Options, registry: Registry, allocation: Allocation) -> list[Scene]:
    if options.runs > 1 and allocation.launcher:
        raise InputError(
            f"--runs needs arb's own launcher; instead use `for i in $(seq {options.runs}); do "
            f"{allocation.launcher.name} … arb run … --out runs/$i; done; arb report runs`"
        )
    scenes = [_scene(point, options, registry, allocation) for point in options.points]
    cases = [case for scene in scenes for contest in scene.contests for case in contest]
    require_something([case.row for case in cases], options)
    return scenes


def require_something(rows: list[Row], options: Options) -> None:
    """Refuse a job in which no algorithm that was asked for can run."""
    asked = [row for row in rows if row.algo != VENDOR or Spec(VENDOR) in options.algo]
    if asked and all(row.status == "unsupported" for row in asked):
        reasons = {row.algo: row.note for row in reversed(asked)}
        raise Unsupported(
            "; ".join(f"{a} cannot run: {why}" for a, why in reversed(reasons.items()))
        )


def _scene(point: Point, options: Options, registry: Registry, allocation: Allocation) -> Scene:
    asked = options.algo or (_RING,)

    def needs_helpers(topology: Topology) -> bool:
        """Under a launcher, `all` makes do with the processes that there are."""
        named = [spec for spec in asked if spec.name != "all" or not allocation.launcher]
        return any(_uses_helpers(registry, s, topology) for s in registry.expand(named, topology))

    setting, notes = resolve(point, options, allocation, needs_helpers)
    topology = setting.topology
    specs = registry.expand([Spec(VENDOR), *asked], topology)
    faults = resolve_faults(_timed(point.fault, options.iters), topology, options.seed)
    process = setting.processes[0]
    blank = Row(
        label=options.label,
        machine=process.gpu.model if process.gpu else process.host.cpu,
        source="emulated" if setting.rate_mbit else "measured",
        rate_mbit=setting.rate_mbit,
        backend=setting.backend,
        transport=setting.transport,
        device=setting.device,
        topo=topology.name,
        hosts=setting.hosts,
        ranks=topology.ranks,
        dtype=setting.dtype,
        op=setting.op,
        mode=setting.mode,
        fault=",".join(map(str, faults)),
        oversubscribed=setting.oversubscribed,
    )
    sizes = options.sizes_for(point, emulated=bool(setting.rate_mbit))
    _require_memory(setting, max(sizes), 4)

    def case(spec: Spec, size: int) -> Case:
        planned = plan_case(registry, spec, setting, topology, replace(blank, bytes=size))
        if planned.is_vendor and not setting.rate_mbit and any(fault.link for fault in faults):
            return planned.refused(
                "a link fault reaches the library's own allreduce only on the emulated fabric"
            )
        if setting.device == "cpu" and max(planned.nodes, default=0) >= len(setting.processes):
            needed = topology.ranks + len(topology.helpers)
            return planned.refused(f"its helpers are processes too; launch {needed}")
        if size and planned.row.sent_bytes:  # all that a rank receives may be held at once
            _require_memory(
                setting,
                size,
                2 + 4 * (planned.copies > 1) * planned.copies + planned.row.sent_bytes / size,
            )
        return planned

    contests = [[case(spec, size) for spec in specs] for size in sizes]
    loose = any(note.lower().startswith(NOT_ENFORCED) for note in notes)
    if loose:
        notes += _busiest_links([*contests[sizes.index(max(sizes))], case(_RING, max(sizes))])
    return Scene(setting, faults, contests, notes, NOT_ENFORCED * loose)


def _timed(faults: tuple[Spec, ...], iters: int | None) -> list[Spec]:
    """Where `--iters` leaves no call after the default strike, that comes halfway instead."""
    early = (("at", str(iters // 2)),) if iters and iters <= DEFAULT_AT + 1 else ()
    return [f if "at" in dict(f.values) else Spec(f.name, f.values + early) for f in faults]


def _uses_helpers(registry: Registry, spec: Spec, topology: Topology) -> bool:
    try:
        plan = registry.plan(spec, topology, _TRIAL_COUNT, 4)
    except Unsupported:
        return False
    return spec.name == "auto" or max(traffic(plan, topology, 4).nodes, default=0) >= topology.ranks


def _require_memory(setting: Setting, size: int, buffers: float) -> None:
    holders = Counter((process.host, process.gpu) for process in setting.processes)
    for (host, gpu), count in holders.items():
        needed, have = count * (buffers * size + _PROCESS_BYTES), (gpu or host).memory
        if needed > have:
            fits = max(0, have // count - _PROCESS_BYTES) / buffers
            raise InputError(
                f"{format_size(size)} per rank needs {needed / 2**30:.1f} GiB on {host.name}, "
                f"which has {have / 2**30:.1f} GiB; use sizes up to {int(fits) >> 20}M"
            )


def _busiest_links(cases: list[Case]) -> list[str]:
    loads = {
        str(case.spec): case.link_bytes.max(initial=0) / case.size
        for case in cases
        if case.link_bytes is not None and case.size
    }
    listed = ", ".join(f"{name} {load:.2f}" for name, load in loads.items())
    size = format_size(cases[0].size)
    return [f"Buffers that would cross the busiest link, at {size}: {listed}."] if loads else []
