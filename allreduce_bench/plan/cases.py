"""A case: one algorithm at one size in one setting, and what its row holds before it runs."""

from dataclasses import dataclass, replace
from functools import cached_property

from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Planned, Request, WrongPlan, make_plan
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.results.row import Row
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import format_size
from allreduce_bench.vendors.library import Forced, Shape


@dataclass(frozen=True, eq=False)
class Case:
    """It is planned on first use."""

    registry: Registry
    request: Request
    blank: Row  # the columns of its setting

    @property
    def is_vendor(self) -> bool:
        return self.request.spec.name == VENDOR

    @cached_property
    def forced(self) -> Forced | None:
        """Which of the library's own algorithms it names."""
        library = self.request.target.library
        return library.resolve(self.request.spec) if library and self.is_vendor else None

    @property
    def shape(self) -> Shape:
        request = self.request
        ranks = len(request.topology.live_ranks)
        return Shape(ranks, self.blank.hosts or 1, request.count, request.itemsize)

    @property
    def size(self) -> int:
        return self.request.count * self.request.itemsize

    @property
    def planned(self) -> Planned | None:
        """None for `vendor`, and where the row has a status."""
        return self._outcome[0]

    @property
    def row(self) -> Row:
        """It has a status only if there is nothing to run: `unsupported`, or `wrong`."""
        return self._outcome[1]

    def on(self, topology: Topology) -> "Case":
        """The same on what faults have left."""
        same = topology is self.request.topology
        return self if same else replace(self, request=replace(self.request, topology=topology))

    def refused(self, reason: str) -> Row:
        return replace(self.row, status="unsupported", note=reason, plan="")

    @cached_property
    def _outcome(self) -> tuple[Planned | None, Row]:
        request, backend = self.request, self.request.target.backend
        columns = {"algo": str(request.spec), "dtype": request.dtype, "op": request.op}
        row = replace(self.blank, **columns, bytes=self.size)  # type: ignore[arg-type]
        library, forced = request.target.library, self.forced
        try:
            if forced and not (self.size and self.shape.ranks > 1):
                raise Unsupported("with one rank or no data, the library runs no algorithm")
            if self.is_vendor and backend:
                how = library.plan(forced, self.shape) if library else ""
                divides = "then a division" * (request.op == "avg" and not backend.averages)
                words = (how,) if forced else (backend.vendor_name, how)
                return None, replace(row, plan=", ".join(filter(None, (*words, divides))))
            planned = make_plan(self.registry, request)
            if planned.unproved and backend:  # no proof has reached the plugin's last step
                planned.traffic  # noqa: B018
        except Unsupported as refusal:
            return None, replace(row, status="unsupported", note=str(refusal))
        except WrongPlan as flaw:
            return None, replace(row, status="wrong", note=str(flaw), plan=flaw.plan.name)
        name, tile = planned.name, planned.parts[0].length
        if tile < request.count:
            name += f", in tiles of {format_size(tile * request.itemsize)}"
        unproved = planned.unproved and f"the plan is unproved: {planned.unproved}"
        return planned, replace(row, plan=name).noted(unproved)
