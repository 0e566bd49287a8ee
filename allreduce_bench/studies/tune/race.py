"""This module decides what `arb tune` measures, and runs the launches.

The race, a comparison of the library's algorithms, has three stages. The first round times every
algorithm once. The finals time the fastest algorithms again. Then more sizes are timed near each
crossover, where the fastest algorithm changes. After the race, the check times the library with and
without the proposed tuning rules.

Each next launch is chosen from the rows measured so far, so an interrupted run can resume from its
results folder.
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
_NARROW = 1.2  # the size where the best algorithm changes is located to within this factor
_MATTERS = 1.1  # the search for that size also stops if the times differ by less than this factor
_STEADY_US = 20_000  # on the fabric a longer call is bound by the links, and launches agree
_HOPELESS = 0.6  # an algorithm with a lower speedup at large sizes is not tried at larger ones

Wanted = dict[tuple[int, int, Forced], int]  # launches, by rank count, size and algorithm


class AlgorithmRace:
    """This times a library's built-in algorithms for one collective, to find the fastest.

    The constructor plans the first launches, and raises InputError if the options cannot work.
    """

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
        """Return `options` with the default backend, modes and sizes of `arb tune` filled in.

        By default both `isolated` and `stream` mode are measured. Programs make both kinds of call,
        so a tuning rule must be good for both.
        """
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
        """Return the launch plans that time the algorithms `specs` at `sizes` in each setting.

        `points` gives the settings. `label` is put on the result rows, and `variables` are added to
        the ranks' environment.
        """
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
        """Describe the `arb run` commands that would measure the same cases, for an error message.

        The commands give the mode, dtype, collective and sizes explicitly, because `arb tune` may
        have filled these in by itself.
        """
        flags = {key: texts for key, texts in options.flags.items() if key != "replay"}
        for key in ("mode", "dtype", "collective"):
            flags[key] = list(dict.fromkeys(getattr(point, key) for point in options.points))
        flags["sizes"] = [format_size(size) for size in options.sizes or ()]
        return ShellLoop(flags, self._launches, options.out)

    def _catch_up(self) -> None:
        """Add the newly measured result rows to `self.evidence`."""
        rows = self._measurer.record.folder.rows
        self.evidence.add(rows[self._seen :])
        self._seen = len(rows)

    def _run(
        self, plans: Sequence[LaunchPlan], wants: Callable[[Case], bool], progress: Progress
    ) -> None:
        """Run the planned launches, but measure only the cases for which `wants` returns True.

        The baseline of a wanted case is measured with it. If the library needs a separate launch
        for each algorithm, so is arb's own `ring`, which makes the launches comparable.
        """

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
        """Return whether this case can be skipped, because it would repeat the `isolated` result.

        That holds for a `stream` case whose data needs over 20 ms on an emulated link, since the
        link then limits both modes alike. Nothing is skipped if the user gave `--mode`.
        """
        wire_us = (row.bytes or 0) * 8 / (row.rate_mbit or math.inf)
        return row.mode == "stream" and not self.options.is_given("mode") and wire_us > _STEADY_US

    def _tries(self, row: Row, entrant: Forced | None = None) -> int:
        """Return how many launches have measured the case that `row` describes.

        If `entrant` is given, count the launches of that algorithm instead, at the same size and in
        the same setting.
        """
        contest = self.evidence.contests[row.ranks or 0][row.bytes or 0]
        return len(contest.rows[entrant or self.evidence.entrant(row.algo)][row.cells(VARIED)])

    # The race

    def run(self, measurer: Measurer, chooser: Chooser, progress: Progress) -> None:
        """Time every algorithm once, and then run the launches that settle which is fastest.

        The later launches repeat the fastest algorithms, and add sizes near those at which the
        fastest algorithm changes.
        """
        self._measurer = measurer
        measurer.sampling = lambda coordinator, _: Racing(coordinator)
        self._run(self._first_round, self._enters, _titled(progress, "first round"))
        while wanted := self._due(self._finalists(chooser)) or self._due(self._narrower(chooser)):
            self._round(wanted, _titled(progress, "finals"))

    def _enters(self, case: Case) -> bool:
        """Return whether to measure `case` in the first round, which times each algorithm once.

        A case is skipped if it is empty or has been measured already. A forced algorithm is also
        skipped if it has failed before, if the library would run another in its place, or if it was
        far too slow at smaller sizes.
        """
        if self._tries(case.row) or not case.size:
            return False
        forced, library = case.forced, self.evidence.library
        return not forced or not (
            forced in self.evidence.unsound
            or library.substitute(forced, case.shape)
            or self._is_hopeless(forced, case)
        )

    def _is_hopeless(self, forced: Forced, case: Case) -> bool:
        """Return whether `forced` was so slow at smaller sizes that this case can be skipped.

        It must have reached less than 60% of the default's speed at both of the two previous sizes.
        Also, the default must have been limited by bandwidth there: its time grew nearly in
        proportion to the size, and exceeded 20 ms.
        """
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
        """Yield (rank count, size, algorithm, launches needed) for the algorithms to time again.

        At each size, these are the fastest algorithm, and the three fastest for which a tuning rule
        may be written. They must beat the default by 5%, unless the library cannot keep its default
        for some sizes (Intel MPI).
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
        """Return how many launches are needed to confirm a clear speedup at this size.

        One is enough for a call of over 20 ms on the emulated network, where launches agree
        closely, unless the user gave `--runs`. All other cases get the full number of launches.
        """
        time_us = self.evidence.contests[ranks][size].time_us(VENDOR) or 0
        steady = self.evidence.raced[ranks][0].rate_mbit and time_us > _STEADY_US
        return 1 if steady and not self.options.is_given("runs") else self._launches

    def _narrower(self, chooser: Chooser) -> Iterator[tuple[int, int, Forced, int]]:
        """Yield the launches that locate more exactly the size where the best algorithm changes.

        Where two neighbouring sizes have different winners, both winners are timed at a size
        between them. This stops once the sizes are close, or the choice makes little difference.
        Each item is (rank count, size, algorithm, launches needed).
        """
        for ranks in self._points:
            for (low, one), (high, other) in pairwise(chooser.picks(ranks).items()):
                size, meanwhile = between(low, high, self.evidence.size_unit(ranks)), other and one
                lost = max(
                    self._loss(ranks, *end, meanwhile) for end in ((low, one), (high, other))
                )
                if size and high > _NARROW * low and lost >= _MATTERS:
                    yield from ((ranks, size, forced, 1) for forced in (one, other) if forced)

    def _loss(self, ranks: int, size: int, pick: Forced | None, instead: Forced | None) -> float:
        """Return the time of the algorithm `instead` divided by the time of `pick`, at one size.

        None stands for the library's default. If `instead` has no usable time at this size, return
        `_MATTERS`, so that the difference counts as important.
        """
        gains = {None: 1.0} | {f: g.ratio for f, g in self.evidence.standings(ranks, size)}
        return gains[pick] / gains[instead] if instead in gains else _MATTERS

    def _due(self, wanted: Iterator[tuple[int, int, Forced, int]]) -> Wanted:
        """Return the items of `wanted` that have not yet had all the launches that they need.

        An item is also dropped once it has been requested that many times. Without this limit, `arb
        tune` could loop forever: a size that is not a multiple of some dtype's size never gets a
        row for that dtype.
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
        """Test the proposed tuning rules, by alternating launches without and with them.

        `variables` are the environment variables that turn the rules on. The rows are added to
        `self.evidence`, where `check` reads them.
        """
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
        """Return how many pairs of launches must test the tuning rules at this size.

        One pair is enough for a size that no rule covers, if the library keeps its default there.
        """
        if self.evidence.library.exact and not check.ruled(size):
            return 1
        return self._enough(check.ranks, max(each for each in check.picks if each <= size))


def _with_baseline(plan: LaunchPlan) -> LaunchPlan:
    """Return the launch plan, with arb's own `ring` added as its baseline if it has no `vendor`.

    `vendor` is the library's default algorithm. A launch that forces another algorithm from its
    start cannot run `vendor`, and is compared with other launches through `ring`.
    """
    if plan.cases[0].row.algo == VENDOR:
        return plan
    by_size = [
        [replace(cases[0], request=replace(cases[0].request, spec=Spec(REFERENCE))), *cases]
        for cases in plan.by_size
    ]
    return replace(plan, by_size=by_size, baseline=REFERENCE)


def _titled(progress: Progress, title: str) -> Progress:
    return lambda text=None, finished=0: progress(text and f"{title}: {text}", finished)
