"""A case is one algorithm at one size in one setting. It gives one row of results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.results.details import Share
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.variant import Variant, text_hash
from allreduce_bench.bench.vendors.library import Forced, Library, Shape
from allreduce_bench.collectives.kind import LostRoot
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Planned, Request, Target, WrongPlan, make_plan
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import format_size

OTHER_BITS = "; ranks may round differently"  # ends the name of a plan without `same_bits`
_OF_A_SHARE = ("collective", "dtype", "op", "bytes", "ranks", "groups", "parameters")


@dataclass(frozen=True, kw_only=True)
class RunTarget(Target):
    """The planner's `Target` for a real run, with the backend class and the library added.

    A case needs both to describe and force the library's own algorithms.
    """

    runs_on: type[Backend]
    library: Library | None = None


@dataclass(frozen=True, eq=False)
class Case:
    """One algorithm at one size. The case is planned when its plan or row is first needed."""

    registry: Registry
    request: Request
    blank: Row  # a row with only the columns of the case's setting filled in

    @property
    def is_vendor(self) -> bool:
        return self.request.spec.name == VENDOR

    @cached_property
    def forced(self) -> Forced | None:
        """Return the library's algorithm that a spec such as `vendor:algo=ring` names, or None."""
        library = self.library
        return library.offered(self.request.spec) if library and self.is_vendor else None

    @property
    def library(self) -> Library | None:
        target = self.request.target
        library = target.library if isinstance(target, RunTarget) else None
        return library and library.of(self.request.collective)

    @property
    def calls(self) -> Sequence[tuple["Case", int]]:
        """Return (call, count) for each distinct call. Only a replay has more than one call."""
        return ((self, 1),)

    @property
    def order(self) -> tuple[int, ...]:
        """Return a replay's sequence of calls as indices into `calls`, or () for other cases."""
        return ()

    def shares(self, seconds: Sequence[float]) -> list[Share]:
        """Return a record for each distinct call of a replay, with its count and total time.

        `seconds[i]` is the time that all repeats of `calls[i]` took together.
        """
        return [
            Share(**{c: getattr(call.row, c) for c in _OF_A_SHARE}, calls=times, time_us=own * 1e6)
            for (call, times), own in zip(self.calls, seconds)
        ]

    @property
    def plans(self) -> list[tuple[Planned, int]]:
        """Return (plan, count) for each distinct call. Calls without a plan are left out."""
        return [(call.planned, times) for call, times in self.calls if call.planned]

    @property
    def steps(self) -> int:
        """Return the number of steps in all calls together, or 0 if there is no schedule."""
        return sum(planned.traffic.steps * times for planned, times in self.plans)

    @property
    def bound_us(self) -> float:
        """Return the lower bound on the time of all calls together, in microseconds."""
        return sum(call.request.bound * times for call, times in self.calls) * 1e6

    @cached_property
    def all_wait_for_all(self) -> bool:
        """Return whether no rank can finish a call until every other rank has begun it."""
        for request in (call.request for call, _ in self.calls):
            for view in request.views().values():
                kind, ranks = request.collective.on(view), len(view.live_ranks)
                if not all(kind.hears_from_all(rank, ranks) for rank in range(ranks)):
                    return False
        return True

    @property
    def shape(self) -> Shape:
        request = self.request
        hosts = max(map(request.target.hosts_of, request.views().values()), default=1)
        return Shape(request.survivors, hosts or 1, request.count, request.itemsize)

    @property
    def size(self) -> int:
        return self.request.count * self.request.itemsize

    @property
    def planned(self) -> Planned | None:
        """Return the plan, or None for `vendor` and for a case that is unsupported or wrong."""
        return found if isinstance(found := self._outcome[0], Planned) else None

    @property
    def wrong(self) -> WrongPlan | None:
        """Return the plan and its flaw if the checker has proved the plan wrong, or else None."""
        return found if isinstance(found := self._outcome[0], WrongPlan) else None

    @property
    def row(self) -> Row:
        """Return the case's row of results before it runs, so without any measurements.

        The row has a status only if there is nothing to run. The status is then `unsupported` or
        `wrong`, or it is `failed` because the call's root has died.
        """
        return self._outcome[1]

    def on(self, topology: Topology) -> "Case":
        """Return the same case on `topology`, which is what faults have left of the network."""
        same = topology is self.request.topology
        return self if same else replace(self, request=replace(self.request, topology=topology))

    def refused(self, reason: str) -> Row:
        """Return the row with the status `unsupported`, and `reason` as its note."""
        return replace(self.row, status="unsupported", note=reason, plan="", variant="")

    @property
    def variant(self) -> Variant:
        """Return the facts about what runs, for the `variant` column.

        The case must not be `unsupported`.
        """
        return self._variant(self.planned or self.wrong)

    def _variant(self, outcome: Planned | WrongPlan | None) -> Variant:
        recipe = self.request.topology.recipe
        file = text_hash(recipe.content) if recipe and recipe.content else ""
        if outcome is None:
            library = None if self.forced else self.library
            components = tuple(library.components(self.shape)) if library else ()
            return Variant((VENDOR,), components=components, topology_file=file)
        plans, tile, classes = [outcome.plan], None, list[int]()
        if isinstance(outcome, Planned):
            plans, tile = [part.plan for part in outcome.parts], _tile_bytes(outcome)
            classes = _capacities(outcome)
        return Variant(
            choices=tuple(dict.fromkeys(plan.choices for plan in plans)),
            plugins=tuple(dict.fromkeys(plan.plugin for plan in plans if plan.plugin)),
            tile_bytes=(tile,) if tile else (),
            topology_file=file,
            size_classes=tuple(classes),
            replanned=isinstance(outcome, Planned) and outcome.replanned,
        )

    @cached_property
    def _outcome(self) -> tuple[Planned | WrongPlan | None, Row]:
        """Plan the case, and return the outcome and the case's row.

        The outcome is the plan, or a `WrongPlan` if the checker rejects the plan. It is None for
        the library's own collective and for an unsupported case.
        """
        request = self.request
        backend = request.target.runs_on if isinstance(request.target, RunTarget) else None
        kind, groups = request.collective, request.groups
        row = replace(
            self.blank,
            ranks=groups.size if groups else self.blank.ranks,
            algo=str(request.spec),
            dtype=request.dtype if kind.has_data else "",
            op=request.op if kind.has_operator else "",
            bytes=self.size,
            collective=kind.name,
            placement=request.placement,
            groups=str(groups or ""),
        )
        library, forced = self.library, self.forced
        try:
            for view in request.views().values():
                kind.on(view)  # refuses a call that has lost its root
            if self.is_vendor and library and not forced:
                library.resolve(request.spec)
            if forced and (self.shape.ranks == 1 or (kind.has_data and not self.size)):
                raise Unsupported("with one rank or no data, the library runs no algorithm")
            if self.is_vendor and backend:
                own = backend.calls_type
                if not (name := own.name_of(kind)):
                    raise Unsupported(f"{backend.name} has no {kind.title} of its own")
                how = library.plan(forced, self.shape) if library else ""
                extra = own.extra_work(kind, request.op, request.in_place)
                plan = ", ".join(filter(None, ["" if forced else name, how, *extra]))
                return None, replace(row, plan=plan, variant=self._variant(None).cell)
            planned = make_plan(self.registry, request)
            if planned.unproved and backend:  # no proof has reached the plugin's last step
                planned.traffic  # noqa: B018
        except LostRoot as loss:
            return None, replace(row, status="failed", note=str(loss))
        except Unsupported as refusal:
            return None, replace(row, status="unsupported", note=str(refusal))
        except WrongPlan as flaw:
            row = replace(row, plan=flaw.plan.name, variant=self._variant(flaw).cell)
            return flaw, replace(row, status="wrong", note=str(flaw))
        name = planned.name
        if tile := _tile_bytes(planned):
            name += f", in tiles of {format_size(tile)}"
        if planned.cuts:
            name += f", in size class {' + '.join(map(format_size, _capacities(planned)))}"
        if not planned.same_bits:
            name += OTHER_BITS
        row = replace(row, plan=name, variant=self._variant(planned).cell)
        if planned.unproved:
            row = row.noted(f"the plan is unproved: {planned.unproved}")
        return planned, row.noted(request.replanning_note)


def _capacities(planned: Planned) -> list[int]:
    """Return the capacity, in bytes, of each size class that the plan uses.

    There can be several, because groups that have lost ranks may fall in different size classes.
    """
    return sorted({cut.served.capacity for cut in planned.cuts})


def _tile_bytes(planned: Planned) -> int | None:
    """Return the bytes in one tile, or None if the vector is not cut into tiles."""
    request = planned.request
    is_tiled = sum(part.passes for part in planned.parts) > len(request.views())
    return planned.parts[0].length * planned.itemsize if is_tiled else None
