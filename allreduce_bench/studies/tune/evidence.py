"""This module groups the result rows of `arb tune` by rank count, size and algorithm.

It also computes each algorithm's speedup over the library's default.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean, median

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.bench.results.tuning import variables_of
from allreduce_bench.bench.vendors.library import Forced, Library, Shape
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import VENDOR, is_forced
from allreduce_bench.specs import Spec, parse_spec
from allreduce_bench.studies.tune.gain import Gain, LaunchGain

# When times from different launches must be compared, each launch also runs this algorithm of
# arb's. No tuning rule affects it, so its time shows how fast the machine was during that launch.
REFERENCE = "ring"
CHECK = "check-"  # starts the label of a check's rows
VARIED = ("mode", "dtype", "op", "placement", "transport")  # a rule cannot tell these apart
_FIXED = ("source", "rate_mbit", "topo", "hosts", "machine", "device", "tuning")

Entrant = Forced | str  # one of the library's algorithms, or any other `algo`
Context = tuple[object, ...]  # a row's VARIED cells


class Contest:
    """This holds the result rows of all algorithms at one size and one rank count.

    The rows are grouped by entrant and by context. An entrant is an algorithm, and a context is one
    combination of mode, dtype, operator, placement and transport.
    """

    def __init__(self) -> None:
        self.rows: dict[Entrant, dict[Context, list[Row]]] = defaultdict(lambda: defaultdict(list))

    def timed(self, entrant: Entrant, context: Context) -> list[Row]:
        return [row for row in self.rows[entrant][context] if ranked_time(row)]

    def time_us(self, entrant: Entrant, among: Iterable[Context] = ()) -> float | None:
        """Return the time of the algorithm `entrant` in µs, or None if it was not timed.

        The time is a geometric mean over the contexts (combinations of mode, dtype and so on) in
        `among`, or over all contexts if `among` is empty. Each context counts with the median of
        its launches.
        """
        groups = (self.timed(entrant, context) for context in [*among] or [*self.rows[entrant]])
        times = [median(row.time_us or 0 for row in rows) for rows in groups if rows]
        return geometric_mean(times) if times else None

    def gain(self, entrant: Entrant, transport: str | None = None) -> Gain | None:
        """Return the speedup of the algorithm `entrant` over the library's default, or None.

        None means that the two were not both timed. If `transport` is given, only the rows of that
        transport count.
        """
        return Gain.of(
            [
                launch
                for row in self.timed(entrant, context)
                if transport in (None, row.transport) and (launch := self._launch(row, context))
            ]
            for context in [*self.rows[entrant]]
        )

    def _launch(self, row: Row, context: Context) -> LaunchGain | None:
        """Return the speedup of one row over the library's default, or None if that was not timed.

        If both ran in the same launch, the row already holds the speedup. Otherwise each is
        compared with a baseline algorithm that ran in both launches. If there is no such baseline,
        their times are compared directly.
        """
        if not (defaults := self.timed(VENDOR, context)):
            return None
        doubt = spread(row) * median(map(spread, defaults))
        if row.speedup and row.baseline == VENDOR:
            return LaunchGain(row.speedup, doubt)
        beside = self.timed(row.baseline, context) if row.speedup else []
        if links := [
            other.speedup for other in beside if other.speedup and other.baseline == VENDOR
        ]:
            return LaunchGain((row.speedup or 0) * median(links), doubt)
        return LaunchGain((self.time_us(VENDOR, [context]) or 0) / (row.time_us or 0), doubt)


def spread(row: Row) -> float:
    """Return the uncertainty of a row's time as a factor, such as 1.1 for about ±10%.

    The factor is the wider side of the row's confidence interval. It is 2 if the row has no
    interval.
    """
    if not (row.time_us and row.ci_low_us and row.ci_high_us):
        return 2.0
    return max(row.ci_high_us / row.time_us, row.time_us / row.ci_low_us)


class Evidence:
    """This holds all result rows that `arb tune` has for one collective of one library."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.contests: dict[int, dict[int, Contest]] = defaultdict(lambda: defaultdict(Contest))
        self.checks: dict[str, list[Row]] = defaultdict(list)  # by label
        self.specs: dict[Forced, Spec] = {}
        self.unsound: dict[Forced, Row] = {}  # the row in which each was wrong, or failed
        self.raced: dict[int, list[Row]] = defaultdict(list)  # by rank count
        self._entrants: dict[str, Entrant] = {}

    def add(self, rows: Iterable[Row]) -> None:
        """Store the rows: in `checks` if they test proposed tuning rules, or else in `contests`.

        Rows of other collectives, of subgroups and of replays are ignored. `contests` also leaves
        out the rows that had a fault, or that ran with tuning rules already in force.
        """
        for row in rows:
            if row.collective != self.library.collective.name or row.groups or row.workload:
                continue
            if row.label.startswith(CHECK):
                self.checks[row.label].append(row)
            elif (
                row.ranks
                and row.bytes
                and not (row.struck or row.lost or self.ran_under_rules(row))
            ):
                entrant = self.entrant(row.algo)
                if isinstance(entrant, Forced) and row.status in ("wrong", "failed"):
                    self.unsound.setdefault(entrant, row)
                self.contests[row.ranks][row.bytes].rows[entrant][row.cells(VARIED)].append(row)
                self.raced[row.ranks].append(row)

    def size_unit(self, ranks: int) -> int:
        """Return the number of bytes that every size must be a multiple of."""
        itemsize = max(ITEMSIZE[row.dtype] for row in self.raced[ranks])
        return itemsize * self.library.collective.blocks(ranks)

    def ran_under_rules(self, row: Row) -> bool:
        """Return whether the row ran with variables that override the library's default algorithm.

        Such a variable either names an algorithm, or names a file of tuning rules.
        """
        return bool(self.library.forcing_variables_in(variables_of(row.tuning)))

    def entrant(self, algo: str) -> Entrant:
        """Return the key under which the rows with this value of the `algo` column are stored.

        For a spec such as `vendor:algo=ring`, the key is the `Forced` algorithm. For any other
        spec, it is the text itself.
        """
        if algo not in self._entrants:
            forced = self.library.resolve(parse_spec(algo)) if is_forced(algo) else None
            self._entrants[algo] = forced or algo
            if forced:
                self.specs.setdefault(forced, parse_spec(algo))
        return self._entrants[algo]

    def sizes(self, ranks: int) -> list[int]:
        """Return the sizes at which the default and a usable forced algorithm were both timed."""
        contests = self.contests[ranks]
        return [size for size in sorted(contests) if any(self._gains(contests[size]))]

    def standings(self, ranks: int, size: int) -> list[tuple[Forced, Gain]]:
        """Return the library's algorithms with their speedups over the default, fastest first.

        An algorithm is left out if it failed or gave a wrong result at any size, or if the library
        would run another algorithm in its place at this size.
        """
        found = self._gains(self.contests[ranks][size])
        return sorted(found, key=lambda each: -each[1].ratio)

    def _gains(self, contest: Contest) -> Iterator[tuple[Forced, Gain]]:
        for entrant, by_context in [*contest.rows.items()]:
            if isinstance(entrant, Forced) and entrant not in self.unsound:
                shapes = {shape_of(rows[0]) for rows in by_context.values() if rows}
                itself = not any(self.library.substitute(entrant, shape) for shape in shapes)
                if itself and (gain := contest.gain(entrant)):
                    yield entrant, gain


def shape_of(row: Row) -> Shape:
    itemsize = ITEMSIZE.get(row.dtype, 1)
    return Shape(row.ranks or 1, row.hosts or 1, (row.bytes or 0) // itemsize, itemsize)


def require_alike(rows: Sequence[Row]) -> None:
    """Raise InputError if rows with the same rank count differ in topology, machine or the like.

    `_FIXED` lists the columns that must agree. A tuning rule depends only on the rank count and the
    size, so one set of rules cannot serve two such settings.
    """
    for same in grouped(rows, lambda row: row.ranks):
        for column in _FIXED:
            if len(values := {str(getattr(row, column) or "none") for row in same}) > 1:
                raise InputError(
                    f"one set of rules cannot serve {same[0].ranks} ranks with different {column}: "
                    f"{' and '.join(sorted(values)[:4])}; tune each by itself"
                )
