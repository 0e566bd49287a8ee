"""A replay is a case that runs one algorithm on all the calls of a workload."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from allreduce_bench.bench.measure.cases import OTHER_BITS, Case
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.variant import Variant
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.workloads.calls import RecordedCall, Workload
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError
from allreduce_bench.plan.planner import Planned, Request
from allreduce_bench.results_format import MIXED
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.groups import make_groups
from allreduce_bench.units import format_size

_MOST_PLANS = 4  # how many different plans a row names
_USUAL_DEFAULTS = {"collective": "allreduce", "dtype": "float32", "op": "sum"}


@dataclass(frozen=True, eq=False)
class Replay(Case):
    """A case that runs an application's recorded calls (the workload), one after another.

    Its `request` holds what all calls share, such as the algorithm, and the defaults for a call
    whose collective, type or operator was not recorded.
    """

    workload: Workload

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
            request, change = self._fit(call)
            changes[change] += times
            if request:
                places[call] = numbers.setdefault(request, len(numbers))
        if not numbers:
            raise InputError(
                f"--replay: none of the file's calls has data to move on {ranks} ranks"
            )
        notes = [f"{change}: {count:,} of the calls" for change, count in changes.items() if change]
        if (theirs := self.workload.ranks) not in (None, ranks):
            notes.insert(
                0,
                f"the calls were recorded on {theirs} ranks, "
                f"and run on {ranks} with the same sizes",
            )
        return [*numbers], tuple(places[c] for c in self.workload.calls if c in places), notes

    def _fit(self, call: RecordedCall) -> tuple[Request | None, str]:
        """Adapt one recorded call to this run's ranks, and return (request, note on the change).

        The request is None if the call is skipped. The note is empty if nothing was changed.
        """
        base, change = self.request, ""
        groups, everyone = base.groups, base.topology.ranks
        if call.group == 1:
            return None, "skipped because their group has one rank"
        if call.group and call.group != self.workload.ranks:
            if everyone % call.group:
                change = f"run on all ranks because the ranks cannot form groups of {call.group}"
            else:
                kind = Spec("strided" if call.strided else "blocks", (("size", str(call.group)),))
                groups = make_groups(kind, [0] * everyone) if call.group < everyone else None
        collective, dtype = call.collective or base.collective, call.dtype or base.dtype
        count = collective.length(call.size // ITEMSIZE[dtype], groups.size if groups else everyone)
        if not count:
            return None, "skipped because they are too small to give each rank an element"
        op = (call.op or base.op) if collective.reduces else "sum"
        return replace(
            base, count=count, dtype=dtype, op=op, collective=collective, groups=groups
        ), change

    @cached_property
    def calls(self) -> Sequence[tuple[Case, int]]:
        requests, times = self._fitted[0], Counter(self.order)
        return [(Case(self.registry, r, self.blank), times[n]) for n, r in enumerate(requests)]

    @property
    def order(self) -> tuple[int, ...]:
        return self._fitted[1]

    @property
    def size(self) -> int:
        return sum(call.size * times for call, times in self.calls)

    @cached_property
    def forced(self) -> Forced | None:
        return self.calls[0][0].forced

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
        base, calls = self.request, set(self.workload.calls)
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
        row = replace(
            rows[0],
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
        notes = [what, *self.workload.notes, *self._fitted[2], *(each.note for each in rows)]
        return None, replace(row, note="", variant=self.variant.cell).noted(*notes)
