"""The one expansion of options into cases, for `run`, `sim`, `check` and `topo`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from allreduce_bench.commands.options import Options, Point
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.cases import Case
from allreduce_bench.plan.planner import Request, Target
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.results.row import Row
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import parse_series

ONE_SIZE = (4 << 20,)  # the default of commands that time nothing


@dataclass(frozen=True)
class Sweep:
    """One point of the options: each of its algorithms at each of its sizes."""

    options: Options
    registry: Registry
    point: Point
    topology: Topology
    algo: Sequence[Spec]  # as asked for
    default_sizes: Sequence[int]
    blank: Row  # the columns that the command adds
    target: Target = field(default_factory=Target)
    audit: bool = False

    @property
    def specs(self) -> list[Spec]:
        return self.registry.expand(self.algo, self.topology)

    @property
    def counts(self) -> list[int]:
        """Elements per rank. Sizes round down to whole ones, as in nccl-tests."""
        sizes = self.options.sizes or self.default_sizes
        return list(dict.fromkeys(size // ITEMSIZE[self.point.dtype] for size in sizes))

    def case(self, spec: Spec, count: int) -> Case:
        point, topology, options = self.point, self.topology, self.options
        how = self.target, self.audit, options.seed
        blank = replace(self.blank, label=options.label, topo=topology.name, ranks=topology.ranks)
        return Case(
            self.registry, Request(spec, topology, count, point.dtype, point.op, *how), blank
        )

    def by_size(self) -> list[list[Case]]:
        specs = self.specs
        return [[self.case(spec, count) for spec in specs] for count in self.counts]

    def by_algorithm(self) -> list[Case]:
        return [case for cases in zip(*self.by_size()) for case in cases]


def timed_sizes(emulated: bool) -> list[int]:
    return parse_series("1K..4M:4" if emulated else "8..64M:4")


def require_something(rows: Iterable[Row], options: Options) -> None:
    """Refuse a job in which no algorithm that was asked for fits."""
    rows = list(rows)
    asked = [row for row in rows if row.algo != VENDOR or Spec(VENDOR) in options.algo]
    if asked and all(row.status == "unsupported" for row in asked):
        reasons = {row.algo: row.note for row in reversed(asked)}
        raise Unsupported(
            "; ".join(f"{a} cannot run: {why}" for a, why in reversed(reasons.items()))
        )
