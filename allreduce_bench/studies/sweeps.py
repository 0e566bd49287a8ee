"""Expands options into cases, in the same way for `run`, `sim`, `check` and `topo`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.replays import Replay
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.workloads.load import load_workload
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.plan.planner import Request, Target
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.specs import Spec
from allreduce_bench.studies.options import Options, Point
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.groups import Groups, make_groups
from allreduce_bench.units import format_count, parse_series

ONE_SIZE = (4 << 20,)  # the default of commands that time nothing


@dataclass(frozen=True)
class Sweep:
    """The cases for one combination of flag values: each algorithm at each size."""

    options: Options
    registry: Registry
    point: Point
    topology: Topology
    algo: Sequence[Spec]  # as asked for
    default_sizes: Sequence[int]
    blank: Row  # the columns that the command adds
    target: Target = field(default_factory=Target)
    audit: bool = False

    def __post_init__(self) -> None:
        self._require_parameters_fit()

    @property
    def specs(self) -> list[Spec]:
        return self.registry.expand(self.algo, self.topology, self.point.kind)

    @cached_property
    def groups(self) -> Groups | None:
        """Return the groups of ranks that `--groups` asks for, or None without that flag.

        If all ranks run on one machine, the topology's innermost groups, such as its servers, stand
        in for the hosts.
        """
        if not (spec := self.point.groups):
            return None
        ranks = self.topology.ranks
        hosts = list(self.target.hosts[:ranks])
        if len(set(hosts)) < 2 and (homes := self.topology.homes):
            return make_groups(spec, homes, self.topology.slots)
        if not hosts and spec.name == "host":
            raise InputError(
                f"--groups host: {self.topology.name} has no hosts; use blocks:size=K, or a "
                "topology with servers, as rail:servers=4,gpus=8"
            )
        return make_groups(spec, hosts or [0] * ranks)

    @property
    def ranks(self) -> int:
        """Return how many ranks take part in one call."""
        return self.groups.size if self.groups else self.topology.ranks

    def whole(self, count: int) -> int:
        """Return `count`, rounded down to equal blocks if the collective has a block per rank."""
        return self.point.kind.length(count, self.ranks)

    def _require_parameters_fit(self) -> None:
        """Raise InputError if the root, the distance or the matrix does not suit the rank count."""
        point, ranks = self.point, self.ranks
        there = f"{'a group' if self.groups else 'the run'} has {format_count(ranks, 'rank')}"
        if point.root >= ranks:
            raise InputError(f"--root {point.root}: {there}; use 0 to {ranks - 1}")
        if point.distance >= max(2, ranks):
            raise InputError(f"--distance {point.distance}: {there}; use less, or half")
        if point.matrix and (rows := len(point.matrix.values)) != ranks:
            fix = f"use groups of {rows}" if self.groups else f"give --ranks {rows}"
            raise InputError(
                f"--matrix: {point.matrix.path} is for {format_count(rows, 'rank')}, but {there}; "
                f"{fix}, or another matrix"
            )

    @property
    def counts(self) -> list[int]:
        """Return the element count of each size. Sizes are rounded down, as in nccl-tests."""
        if self.options.replay:
            return [0]  # one case holds all its sizes
        if not self.point.kind.has_data:
            return [0]
        sizes = self.options.sizes or self.default_sizes
        counts = dict.fromkeys(self.whole(size // ITEMSIZE[self.point.dtype]) for size in sizes)
        return [count for count in counts if count or self.options.sizes]

    def case(self, spec: Spec, count: int) -> Case:
        point, topology, options = self.point, self.topology, self.options
        how = self.target, self.audit, options.seed
        kind = point.kind
        what = kind, not (options.out_of_place and kind.has_data), self.groups
        blank = replace(self.blank, label=options.label, topo=topology.name, ranks=topology.ranks)
        blank = replace(blank, parameters=point.parameters)
        if point.matrix and not self.audit:
            blank = blank.noted(point.matrix.note)
        request = Request(
            spec, topology, count, point.dtype, point.op, *how, *what, replans=not options.no_replan
        )
        request = replace(request, parameters=point.parameters)
        if options.size_classes and self.target.backend:
            request = replace(request, size_classes=True)
        if options.replay:
            workload = load_workload(options.replay)
            return Replay(self.registry, request, blank, workload, not options.out_of_place)
        return Case(self.registry, request, blank)

    def by_size(self) -> list[list[Case]]:
        specs = self.specs
        return [[self.case(spec, count) for spec in specs] for count in self.counts]

    def by_algorithm(self) -> list[Case]:
        return [case for cases in zip(*self.by_size()) for case in cases]


def timed_sizes(emulated: bool) -> list[int]:
    """Return the default sizes in bytes for `arb run` and `arb sim`."""
    return parse_series("1K..4M:4" if emulated else "8..64M:4")


def require_something(rows: Iterable[Row], options: Options) -> None:
    """Raise Unsupported if the rows of all algorithms that the user asked for are unsupported."""
    rows = list(rows)
    asked = [row for row in rows if row.algo != VENDOR or Spec(VENDOR) in options.algo]
    if asked and all(row.status == "unsupported" for row in asked):
        reasons = {row.algo: row.note for row in reversed(asked)}
        raise Unsupported(
            "; ".join(f"{a} cannot run: {why}" for a, why in reversed(reasons.items()))
        )
