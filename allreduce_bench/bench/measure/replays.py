"""A replay is a case that runs one algorithm on all the calls of a workload."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from allreduce_bench.bench.measure.cases import OTHER_BITS, Case
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.variant import Variant
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.workloads.calls import RecordedCall, Workload, counted
from allreduce_bench.collectives import (
    ALLREDUCE_AND_HALVES,
    COLLECTIVES,
    IN_PLACE,
    OUT_OF_PLACE,
    Kind,
)
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError
from allreduce_bench.plan.planner import Planned, Request
from allreduce_bench.plan.registry import VENDOR
from allreduce_bench.results_format import MIXED
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.groups import make_groups
from allreduce_bench.units import format_size

_MOST_PLANS = 4  # how many different plans a row names
_USUAL_DEFAULTS = {"collective": "allreduce", "dtype": "float32", "op": "sum"}
_AUTO = Spec("auto")


@dataclass(frozen=True, eq=False)
class Replay(Case):
    """A case that runs an application's recorded calls (the workload), one after another.

    Its `request` holds what all calls share, such as the algorithm, and the defaults for a call
    whose collective, type, operator or parameters were not recorded.
    """

    workload: Workload
    in_place: bool = True  # whether to run in place those calls that have an in-place form

    @cached_property
    def _fitted(self) -> tuple[list[Request], tuple[int, ...], list[str]]:
        """Adapt the recorded calls to this run's ranks.

        Return the distinct calls, their order as indices into that list, and notes on what was
        changed.
        """
        base, changes = self.request, Counter[str]()
        numbers: dict[Request, int] = {}
        places: dict[RecordedCall, int] = {}
        ranks = base.groups.size if base.groups else base.topology.ranks
        for call, times in Counter(self.workload.calls).items():
            request, changed = self._fit(call)
            changes.update(dict.fromkeys(changed, times))
            if request:
                places[call] = numbers.setdefault(request, len(numbers))
        if not numbers:
            raise InputError(
                f"--replay: none of the file's calls has data to move on {ranks} ranks"
            )
        notes = [f"{change}: {count:,} of the calls" for change, count in changes.items()]
        if (theirs := self.workload.ranks) not in (None, ranks):
            notes.insert(
                0,
                f"the calls were recorded on {theirs} ranks, "
                f"and run on {ranks} with the same sizes",
            )
        return [*numbers], tuple(places[c] for c in self.workload.calls if c in places), notes

    def _fit(self, call: RecordedCall) -> tuple[Request | None, list[str]]:
        """Adapt one recorded call to this run's ranks, and return (request, notes on the changes).

        The request is None if the call is skipped.
        """
        base, changes = self.request, []
        groups, everyone = base.groups, base.topology.ranks
        if call.group == 1:
            return None, ["skipped because their group has one rank"]
        if call.group and call.group != self.workload.ranks:
            if everyone % call.group:
                changes.append(
                    f"run on all ranks because the ranks cannot form groups of {call.group}"
                )
            else:
                kind = Spec("strided" if call.strided else "blocks", (("size", str(call.group)),))
                groups = make_groups(kind, [0] * everyone) if call.group < everyone else None
        ranks = groups.size if groups else everyone
        collective = self._collective(call, ranks, changes)
        if not collective.has_data:
            request = replace(base, count=0, dtype=_USUAL_DEFAULTS["dtype"], groups=groups)
            return replace(request, collective=collective, in_place=True), changes
        dtype = call.dtype or base.dtype
        count = collective.length(call.size // ITEMSIZE[dtype], ranks)
        if not count:
            return None, ["skipped because they are too small to give each rank an element"]
        op = call.op or (base.op if base.collective.has_operator else _USUAL_DEFAULTS["op"])
        request = replace(base, count=count, dtype=dtype, groups=groups)
        return replace(request, collective=collective, op=op, in_place=self.in_place), changes

    def _collective(self, call: RecordedCall, ranks: int, changes: list[str]) -> Kind:
        """Return the call's collective, with a root or a distance that suits `ranks` ranks.

        If the recorded root or distance is too large for that many ranks, it is reduced, and a note
        is appended to `changes`.
        """
        kind = self.request.collective  # with the parameters that the flags give
        if call.collective and call.collective.name != kind.name:
            kind = call.collective
        values: dict[str, Any] = {}
        if isinstance(kind, Rooted):
            root = kind.root if call.root is None else call.root
            values["root"] = root % ranks
            if root >= ranks:
                changes.append(f"run with their root modulo {ranks}, the number of ranks")
        if "distance" in kind.parameters and call.distance:
            values["distance"] = call.distance % ranks or 1
            if abs(call.distance) >= ranks:
                changes.append("run at a shorter distance, because there are too few ranks")
        return replace(kind, **values)

    @cached_property
    def calls(self) -> Sequence[tuple[Case, int]]:
        """Return (call, count) for each distinct call.

        Few algorithms have every collective. If the replay's algorithm can run at least one of the
        calls, a default algorithm may run the calls that it cannot. See `_or_stand_in`.
        """
        cases, times = [self._case(request) for request in self._fitted[0]], Counter(self.order)
        if any(case.row.status != "unsupported" for case in cases):
            cases = [self._or_stand_in(case) for case in cases]
        return [(case, times[n]) for n, case in enumerate(cases)]

    def _case(self, request: Request) -> Case:
        blank = replace(self.blank, parameters=self._parameters_cell(request.collective))
        return Case(self.registry, request, blank)

    def _or_stand_in(self, case: Case) -> Case:
        """Return `case`, or if it is unsupported, the same call with a default algorithm.

        The default is `auto`, or the library's own choice if the replay is of `vendor`. An
        algorithm that has an allreduce is never replaced in an allreduce, a reduce-scatter or an
        all-gather, since those are the calls on which such algorithms are compared.
        """
        if case.row.status != "unsupported":
            return case
        has_allreduce = self.is_vendor or self.request.spec.name in self.registry.candidates()
        if has_allreduce and case.request.collective in ALLREDUCE_AND_HALVES:
            return case
        return self._case(replace(case.request, spec=Spec(VENDOR) if self.is_vendor else _AUTO))

    def _parameters_cell(self, kind: Kind) -> str:
        """Return the `parameters` column for one of the calls, such as "root=3"."""
        if kind == self.request.collective:
            return self.blank.parameters
        usual = COLLECTIVES[kind.name]
        own = (name for name in kind.parameters if getattr(kind, name) != getattr(usual, name))
        return " ".join(f"{name}={getattr(kind, name)}" for name in own)

    def _notes_on_stand_ins(self) -> list[str]:
        """Return a note that counts the calls that a default algorithm runs, if there are any."""
        others = Counter[str]()
        for call, times in self.calls:
            if call.request.spec != self.request.spec:
                others[call.request.collective.title] += times
        stand_in = "the library's default" if self.is_vendor else _AUTO.name
        note = f"{stand_in} runs what {self.request.spec} lacks: {counted(others)}"
        return [note] if others else []

    @property
    def order(self) -> tuple[int, ...]:
        return self._fitted[1]

    @property
    def size(self) -> int:
        return sum(call.size * times for call, times in self.calls)

    @cached_property
    def forced(self) -> Forced | None:
        return next((call.forced for call, _ in self.calls if call.forced), None)

    def on(self, topology: Topology) -> Case:
        return replace(self, request=replace(self.request, topology=topology))

    @property
    def variant(self) -> Variant:
        return Variant.of_calls([call.variant for call, _ in self.calls])

    def _workload_cell(self, shared: dict[str, str]) -> str:
        """Return the `workload` column: the file's name, and any flags that the row would hide.

        If the calls have several types, the `dtype` column says `mixed`, and no longer shows the
        `--dtype` that calls without a recorded type got. So `dtype=int8` is added here, which keeps
        runs with different flags from being merged. The collective and the operator work likewise.
        """
        base = self.request
        calls = {c for c in self.workload.calls if (c.collective or base.collective).has_data}
        defaults = {"collective": base.collective.name, "dtype": base.dtype, "op": base.op}
        words = [self.workload.name]
        for column, default in defaults.items():
            is_used = any(getattr(call, column) is None for call in calls)
            if shared[column] == MIXED and is_used and default != _USUAL_DEFAULTS[column]:
                words.append(f"{column}={default}")
        return " ".join(words)

    @cached_property
    def _outcome(self) -> tuple[Planned | None, Row]:
        """Return None, since a replay has no single plan, and one row that covers all its calls."""
        rows, groups = [call.row for call, _ in self.calls], self.request.groups

        def common(column: str) -> str:
            values = {getattr(row, column) for row in rows} - {""}
            return MIXED if len(values) > 1 else next(iter(values), "")

        plans = list(
            dict.fromkeys(
                call.planned.name if call.planned else call.row.plan for call, _ in self.calls
            )
        )
        plan = " + ".join(plans[:_MOST_PLANS])
        if len(plans) > _MOST_PLANS:
            plan += f" and {len(plans) - _MOST_PLANS} more"
        if any(planned.cuts for planned, _ in self.plans):
            plan += ", in size classes"
        if any(not planned.same_bits for planned, _ in self.plans):
            plan += OTHER_BITS
        shared = {column: common(column) for column in _USUAL_DEFAULTS}
        is_in_place = self.in_place and any(call.request.in_place for call, _ in self.calls)
        row = replace(
            rows[0],
            algo=str(self.request.spec),
            placement=IN_PLACE if is_in_place else OUT_OF_PLACE,
            parameters=self.blank.parameters,
            ranks=groups.size if groups else self.blank.ranks,
            groups=str(groups or ""),
            workload=self._workload_cell(shared),
            bytes=self.size,
            plan=plan,
            **shared,  # type: ignore[arg-type]
        )
        if flawed := next((each for each in rows if each.status), None):
            where = f"for the {flawed.collective} of {format_size(flawed.bytes or 0)}"
            row = replace(row, plan="", variant="")
            return None, replace(row, status=flawed.status, note=f"{where}: {flawed.note}")
        what = f"the time is for all calls ({len(self.order):,}) one after another, with no overlap"
        notes = [what, *self.workload.notes, *self._fitted[2], *self._notes_on_stand_ins()]
        notes += [each.note for each in rows]
        return None, replace(row, note="", variant=self.variant.cell).noted(*notes)
