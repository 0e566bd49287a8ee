"""The launches of `arb tune`: a first round, finals, sizes near crossovers, and the check.

What runs next follows from the rows so far, so an interrupted race goes on from its folder.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.policy import Halted
from allreduce_bench.bench.measure.turns import Racing
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.specs import Spec
from allreduce_bench.studies.options import Options, Point
from allreduce_bench.studies.progress import Progress
from allreduce_bench.studies.run.forcing import ShellLoop, expanded
from allreduce_bench.studies.run.launch_plan import LaunchPlan, plan_launches
from allreduce_bench.studies.run.measurer import Measurer
from allreduce_bench.studies.settings import resolve
from allreduce_bench.studies.tune.check import Check
from allreduce_bench.studies.tune.evidence import REFERENCE, VARIED, Evidence, require_alike
from allreduce_bench.studies.tune.gain import WORTHWHILE
from allreduce_bench.studies.tune.rules import Chooser, between
from allreduce_bench.units import format_size, parse_series

LAUNCHES = 3
_EVERY, _OURS = Spec(VENDOR, (("algo", "all"),)), Spec("auto")
_SIZES = "4..64M:4"
_FINALISTS = 3
_NARROW = 1.2  # a crossover is known to within this factor
_MATTERS = 1.1  # unless the choice makes less of a difference than this
_STEADY_US = 20_000  # on the fabric a longer call is bound by the links, and launches agree
_HOPELESS = 0.6  # the gain of an algorithm that has lost, once bandwidth is what limits

Wanted = dict[tuple[int, int, Forced], int]  # launches, by rank count, size and algorithm


class Race:
    """The race of one collective's algorithms. The constructor refuses options that cannot work."""

    def __init__(self, options: Options, allocation: Allocation) -> None:
        self._allocation, self._registry = allocation, Registry.load(options.plugin)
        self._launches = options.runs if options.is_given("runs") else LAUNCHES
        self.options = options = self._completed(replace(options, runs=1))
        settings = [resolve(point, options, allocation).setting for point in options.points]
        self.backend, *others = dict.fromkeys(setting.backend for setting in settings)
        if others:
            raise InputError("arb tune writes the files of one library; name one --backend")
        library = self.backend.own(allocation.variables(settings[0]))
        library = library.of(COLLECTIVES[options.points[0].collective])
        if variables := library.forcing_variables():
            raise InputError(
                f"{', '.join(variables)} already chooses {library.name}'s algorithms, but arb "
                "tune must compare them with the default; unset it, "
                "for example by starting a new shell"
            )
        self.evidence = Evidence(library)
        most = max(setting.topology.ranks for setting in settings)
        named = [spec for spec in options.algo if spec.name == VENDOR and spec.values] or [_EVERY]
        offered = [spec for spec in expanded(named, library) if library.offered(spec)]
        own = [variant for spec in offered for variant in library.variants(spec, most)]
        ours = [spec for spec in options.algo if spec.name != VENDOR] or [_OURS]
        first_round = self._plan_launches(options.points, [*own, *ours], options.sizes)
        self._points: dict[int, list[Point]] = {}
        for point, setting in zip(options.points, settings):
            self._points.setdefault(setting.topology.ranks, []).append(point)
        self._blanks = [a.cases[0].row for a in first_round if a.cases[0].row.algo == VENDOR]
        require_alike(self._blanks)
        self._first_round = first_round
        if not options.is_given("transport") and all(s.device == "cpu" for s in settings):
            with suppress(InputError):  # on the fabric, or where ranks cannot share memory
                shared = [replace(point, transport="shm") for point in options.points]
                over_shared_memory = self._plan_launches(shared, ours, options.sizes)
                if not any(setting.rate_mbit for setting in settings):
                    self._first_round = first_round + over_shared_memory
        self.notes = list(dict.fromkeys(note for plan in first_round for note in plan.notes))
        self.settings, self._seen = [plan.setting for plan in first_round], 0
        self._asked: Counter[tuple[int, int, Forced]] = Counter()

    def _completed(self, options: Options) -> Options:
        """Fill in a race's defaults. Programs call in both modes, so a rule must hold in both."""
        usual = next(name for name, backend in BACKENDS.items() if backend.mpi_job)
        points = [
            point if point.backend or self._allocation.gpus > 1 else replace(point, backend=usual)
            for point in options.points
        ]
        emulated = any(resolve(p, options, self._allocation).setting.rate_mbit for p in points)
        if not options.is_given("mode"):
            points = [replace(p, mode=mode) for p in points for mode in ("isolated", "stream")]
        sizes = options.sizes or (None if emulated else tuple(parse_series(_SIZES)))
        return replace(options, points=tuple(points), sizes=sizes)

    def _plan_launches(
        self,
        points: Sequence[Point],
        specs: Sequence[Spec],
        sizes: Sequence[int] | None,
        label: str | None = None,
        variables: tuple[tuple[str, str], ...] = (),
    ) -> list[LaunchPlan]:
        """Plan one launch of some algorithms at some sizes. `variables` are set for the ranks."""
        algo = list(specs)
        if self.evidence.library.apart and any(spec.name == VENDOR for spec in specs):
            algo.append(Spec(REFERENCE))
        options = replace(
            self.options,
            points=tuple(points),
            algo=tuple(algo),
            sizes=tuple(sorted(sizes)) if sizes else None,
            label=label or self.options.label,
            variables=variables,
        )
        plans = plan_launches(options, self._registry, self._allocation, self._shell_loop(options))
        return [_with_baseline(plan) for plan in plans]

    def _shell_loop(self, options: Options) -> ShellLoop:
        """Describe the `arb run` commands that would measure the same, for an error message.

        They must spell out what a race fills in by itself.
        """
        flags = {key: texts for key, texts in options.flags.items() if key != "replay"}
        for key in ("mode", "dtype", "collective"):
            flags[key] = list(dict.fromkeys(getattr(point, key) for point in options.points))
        flags["sizes"] = [format_size(size) for size in options.sizes or ()]
        return ShellLoop(flags, self._launches, options.out)

    def _catch_up(self) -> None:
        """Add the rows that were recorded since the last call to the evidence."""
        rows = self._measurer.record.folder.rows
        self.evidence.add(rows[self._seen :])
        self._seen = len(rows)

    def _run(
        self, plans: Sequence[LaunchPlan], wants: Callable[[Case], bool], progress: Progress
    ) -> None:
        """Measure the cases that `wants` accepts, beside their baseline and the reference."""

        def select(cases: list[Case]) -> list[Case]:
            self._catch_up()
            if self._is_spared(cases[0].row):
                return []
            own = [
                c for c in cases[1:] if c.row.algo != REFERENCE or not self.evidence.library.apart
            ]
            chosen = [case for case in cases if case not in own or wants(case)]
            return chosen if wants(cases[0]) or set(own) & set(chosen) else []

        try:
            self._measurer.measure(plans, progress, select)
        finally:
            self._catch_up()

    def _is_spared(self, row: Row) -> bool:
        """Return whether a `stream` case can be skipped. On busy emulated links, modes agree."""
        wire_us = (row.bytes or 0) * 8 / (row.rate_mbit or math.inf)
        return row.mode == "stream" and not self.options.is_given("mode") and wire_us > _STEADY_US

    def _tries(self, row: Row, entrant: Forced | None = None) -> int:
        """Count the launches that measured this case, or `entrant` in this case's place."""
        contest = self.evidence.contests[row.ranks or 0][row.bytes or 0]
        return len(contest.rows[entrant or self.evidence.entrant(row.algo)][row.cells(VARIED)])

    # The race

    def run(self, measurer: Measurer, chooser: Chooser, progress: Progress) -> None:
        """Measure the first round, and then further rounds until no launch is missing."""
        self._measurer = measurer
        measurer.sampling = lambda coordinator, _: Racing(coordinator)
        self._run(self._first_round, self._enters, _titled(progress, "first round"))
        while wanted := self._due(self._finalists(chooser)) or self._due(self._narrower(chooser)):
            self._round(wanted, _titled(progress, "finals"))

    def _enters(self, case: Case) -> bool:
        """Return whether a case should be measured in the first round."""
        if self._tries(case.row) or not case.size:
            return False
        forced, library = case.forced, self.evidence.library
        return not forced or not (
            forced in self.evidence.unsound
            or library.substitute(forced, case.shape)
            or self._is_hopeless(forced, case)
        )

    def _is_hopeless(self, forced: Forced, case: Case) -> bool:
        """Return whether `forced` lost clearly at the last two sizes, which bandwidth limited."""
        contests, context = self.evidence.contests[case.shape.ranks], [case.row.cells(VARIED)]
        times = {
            size: (default, own)
            for size in sorted(contests)
            if size < case.size
            and (default := contests[size].time_us(VENDOR, context))
            and (own := contests[size].time_us(forced, context))
        }
        for (small, before), (large, after) in [*pairwise(times.items())][-1:]:
            grew = after[0] / before[0] > 0.75 * large / small
            lost = max(before[0] / before[1], after[0] / after[1]) < _HOPELESS
            return lost and grew and after[0] > _STEADY_US
        return False

    def _finalists(self, chooser: Chooser) -> Iterator[tuple[int, int, Forced, int]]:
        """Yield the fastest algorithm at each size, and the fastest that may get a rule.

        Each item is a rank count, a size, an algorithm and how many launches it needs.
        """
        for ranks in self._points:
            for size in self.evidence.sizes(ranks):
                gains = dict(self.evidence.standings(ranks, size))
                least = WORTHWHILE if self.evidence.library.exact else 0
                ahead = [forced for forced, gain in gains.items() if gain.ratio >= least]
                allowed = (forced for forced in ahead if chooser.may_write(forced, ranks))
                for forced in dict.fromkeys([*ahead[:1], *islice(allowed, _FINALISTS)]):
                    sure = gains[forced].wins
                    yield ranks, size, forced, self._enough(ranks, size) if sure else self._launches

    def _enough(self, ranks: int, size: int) -> int:
        """Return how many launches confirm a gain that the first launch left in no doubt."""
        time_us = self.evidence.contests[ranks][size].time_us(VENDOR) or 0
        steady = self.evidence.raced[ranks][0].rate_mbit and time_us > _STEADY_US
        return 1 if steady and not self.options.is_given("runs") else self._launches

    def _narrower(self, chooser: Chooser) -> Iterator[tuple[int, int, Forced, int]]:
        """Yield launches at a size between two sizes that have different winners."""
        for ranks in self._points:
            for (low, one), (high, other) in pairwise(chooser.picks(ranks).items()):
                size, meanwhile = between(low, high, self.evidence.size_unit(ranks)), other and one
                lost = max(
                    self._loss(ranks, *end, meanwhile) for end in ((low, one), (high, other))
                )
                if size and high > _NARROW * low and lost >= _MATTERS:
                    yield from ((ranks, size, forced, 1) for forced in (one, other) if forced)

    def _loss(self, ranks: int, size: int, pick: Forced | None, instead: Forced | None) -> float:
        """Return how many times as long a call takes with `instead` as with `pick`."""
        gains = {None: 1.0} | {f: g.ratio for f, g in self.evidence.standings(ranks, size)}
        return gains[pick] / gains[instead] if instead in gains else _MATTERS

    def _due(self, wanted: Iterator[tuple[int, int, Forced, int]]) -> Wanted:
        """Keep the wanted launches that are still missing.

        A size that is not whole elements of some type never gets that type's rows, so this also
        counts how often each launch was asked for.
        """
        return {
            (ranks, size, forced): launches
            for ranks, size, forced, launches in wanted
            if self._asked[ranks, size, forced] < launches
            for blank in self._blanks
            if blank.ranks == ranks and self._tries(replace(blank, bytes=size), forced) < launches
        }

    def _round(self, wanted: Wanted, progress: Progress) -> None:
        """Measure one more launch of each wanted case."""

        def wants(case: Case) -> bool:
            if case.row.algo == VENDOR:
                return self.evidence.library.apart
            key = case.shape.ranks, case.size, case.forced
            return self._tries(case.row) < wanted.get(key, 0)  # type: ignore[arg-type]

        self._asked.update(wanted.keys())
        for keys in grouped(wanted, lambda key: key[0]):
            specs = dict.fromkeys(self.evidence.specs[forced] for _, _, forced in keys)
            sizes = {size for _, size, _ in keys}
            self._run(
                self._plan_launches(self._points[keys[0][0]], [*specs], [*sizes]), wants, progress
            )

    # The check

    def check(self, check: Check, variables: Mapping[str, str], progress: Progress) -> None:
        """Measure launches without and with the proposed rules, in turns."""
        points, reference = self._points[check.ranks], [Spec(REFERENCE)]
        for turn in range(self._launches):
            done = grouped(filter(self.evidence.ran_under_rules, check.rows), lambda row: row.bytes)
            had = {rows[0].bytes: len(rows) // (2 * len(points)) for rows in done}
            sizes = [s for s in check.sizes if had.get(s, 0) <= turn < self._needs(check, s)]
            if not sizes:
                continue
            for given in ((), tuple(variables.items())):
                plans = self._plan_launches(
                    points, reference, sizes, label=check.label, variables=given
                )
                try:
                    self._run(plans, lambda _: True, _titled(progress, "check"))
                except Halted:
                    if not check.broken:
                        raise
                    return

    def _needs(self, check: Check, size: int) -> int:
        """Return how many launches check this size. One is enough for a size with no rule."""
        if self.evidence.library.exact and not check.ruled(size):
            return 1
        return self._enough(check.ranks, max(each for each in check.picks if each <= size))


def _with_baseline(plan: LaunchPlan) -> LaunchPlan:
    """Give a launch that lacks `vendor` the reference algorithm as its baseline."""
    if plan.cases[0].row.algo == VENDOR:
        return plan
    by_size = [
        [replace(cases[0], request=replace(cases[0].request, spec=Spec(REFERENCE))), *cases]
        for cases in plan.by_size
    ]
    return replace(plan, by_size=by_size, baseline=REFERENCE)


def _titled(progress: Progress, title: str) -> Progress:
    return lambda text=None, finished=0: progress(text and f"{title}: {text}", finished)
