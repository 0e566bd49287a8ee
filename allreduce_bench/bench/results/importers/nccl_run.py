"""This module turns one run of an nccl-tests program, read from text or JSON, into rows."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from allreduce_bench.bench.results.importers.log import NOT_VALIDATED, Log, imported
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    IN_PLACE,
    OUT_OF_PLACE,
    REDUCE,
    REDUCE_SCATTER,
    SENDRECV,
    Kind,
)
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE, OPS

DTYPES = DTYPE_ALIASES | {"char": "int8"}
_ITEMSIZE = ITEMSIZE | {"uint32": 4, "uint64": 8, "f8e4m3": 1, "f8e5m2": 1}
# The collectives that nccl-tests shares with arb, by their program's name without `_perf`.
_PROGRAMS = {
    "all_reduce": ALLREDUCE,
    "reduce_scatter": REDUCE_SCATTER,
    "all_gather": ALLGATHER,
    "alltoall": ALLTOALL,
    "broadcast": BROADCAST,
    "reduce": REDUCE,
    "sendrecv": SENDRECV,
}
_PROGRAM_OF = {kind: f"{name}_perf" for name, kind in _PROGRAMS.items()}


@dataclass(frozen=True)
class NcclTiming:
    """These are the figures that nccl-tests prints for one size, in place or out of place."""

    time_us: float
    algbw: float
    busbw: float
    wrong: float | None = None  # how many elements were wrong
    error: float | None = None  # older versions print the largest deviation instead
    time_rounding: float = 0.0  # the largest rounding error of the printed time
    rate_rounding: float = 0.005

    @property
    def factors(self) -> tuple[float, float]:
        """Return the lowest and highest ratio of busbw to algbw that the rounded figures allow."""
        off = self.rate_rounding * 1.001
        most = (self.busbw + off) / (self.algbw - off) if self.algbw > off else math.inf
        return (self.busbw - off) / (self.algbw + off) if off < math.inf else 0, most


@dataclass(frozen=True)
class NcclResult:
    """This is one line of an nccl-tests table: one size, timed out of place, in place, or both."""

    size: int
    count: int
    dtype: str
    op: str
    root: int | None  # -1 if the collective has none, and None if the table has no such column
    timings: dict[str, NcclTiming]  # by placement


@dataclass
class NcclRun:
    """This is one run of an nccl-tests program. `line` is where its table starts in the log."""

    line: int | None = None
    program: str = ""
    library: str = ""
    iterations: int | None = None
    blocking: bool = False
    cpu_time: bool = False
    has_operator_column: bool | None = None  # None if the table has no header
    out_of_bounds: bool = False
    failure: str = ""  # the first error that the run printed
    devices: dict[int, tuple[int, str, str]] = field(default_factory=dict)  # group, host, model
    results: list[NcclResult] = field(default_factory=list)


def library(code: int) -> str:
    """Return the name for an NCCL version code, such as "NCCL 2.18.3" for 21803.

    Before NCCL 2.9 the code had only four digits, such as 2708 for 2.7.8.
    """
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"NCCL {major}.{rest // 100}.{rest % 100}"


def kind_of(program: str) -> Kind | None:
    """Return the collective that a program such as `all_reduce` times, or None if arb lacks it."""
    plain = program.replace("_", "")
    return next((kind for name, kind in _PROGRAMS.items() if name.replace("_", "") == plain), None)


def rows(run: NcclRun, log: Log) -> list[Row]:
    """Return the run's rows. If the run is of an unwanted collective, say so and return no rows.

    A log may lack the program's name or the rank count. These are then inferred from the figures
    where possible, and the user is told.
    """
    named = kind_of(run.program)
    if run.program and named not in log.wanted:
        why = "arb lacks its collective"
        if named:
            why = f"to read it, give --collective {named.name}, or --collective all"
        log.say(f"skipped {run.program}_perf; {why}", run.line)
        return []
    if not run.results:
        return [_failed(run, named or log.wanted[0], log)] if run.failure else []
    if named and not all(_fits(result, named) for result in run.results):
        cause = f"its counts, operator or root are not {_a(named)}'s"
        log.say(f"skipped the table of {run.program}_perf, because {cause}", run.line)
        return []
    possible = [named] if named else _possible_kinds(run, log)
    if not (kind := _chosen(possible, run, log)):
        return []
    fitting = _only_ranks(run) if kind == ALLREDUCE else None
    # Only an allreduce can have a busbw above its algbw.
    certain = run.program or (kind == ALLREDUCE and _factors(run)[0] > 1)
    if kind in (REDUCE_SCATTER, ALLGATHER):
        _recompute_algbw(run)
    last = run.results[-1]
    ranks = _ranks(run) or log.hints.ranks or (_blocks(last) if kind.in_blocks else None)
    if fitting and fitting != ranks and (not ranks or (certain and run.devices)):
        cause = f"the Rank lines give {ranks}" if ranks else "no Rank lines give the rank count"
        ranks = fitting
        log.say(f"{cause}; assuming {ranks}, the only count that fits the busbw column", run.line)
    if not ranks:
        log.say("no Rank lines give the rank count; give it with --ranks", run.line)
    if not _busbw_fits(run, ranks, kind):
        mismatch = f"busbw is not {_a(kind)}'s{f' on {ranks} ranks' if ranks else ''}"
        if not certain:
            log.say(f"skipped a table whose {mismatch}", run.line)
            return []
        log.say(f"{mismatch}; is the rank count right? Give it with --ranks", run.line)
        ranks = log.hints.ranks
    elif len(possible) > 1:
        _say_how_it_was_settled(kind, possible, run, log)
    elif not run.program:
        program = _PROGRAM_OF[kind]
        log.say(f"the log names no program; assuming {program}, which fits its figures", run.line)
    if log.hints.in_place and IN_PLACE not in last.timings:
        log.say(f"it has no in-place times, so these are {next(iter(last.timings))}", run.line)
    elif log.hints.in_place and not kind.has_in_place and OUT_OF_PLACE in last.timings:
        log.say(f"{_a(kind)} cannot work in place, so these times are out-of-place", run.line)
    located = any(t.wrong for result in run.results for t in _valid(result, kind).values())
    return [
        _row(run, result, kind, ranks, log, run.out_of_bounds and not located)
        for result in run.results
    ]


def _a(kind: Kind) -> str:
    """Return the collective's title with "a" or "an" in front, as in "an all-to-all"."""
    return f"{'an' if kind.title[0] == 'a' else 'a'} {kind.title}"


def _possible_kinds(run: NcclRun, log: Log) -> list[Kind]:
    """Return the collectives that fit the figures of `run`, for a log that names no program."""
    kinds = [kind for kind in _PROGRAMS.values() if all(_fits(r, kind) for r in run.results)]
    low, high = _factors(run)
    if ALLREDUCE in kinds and low > 1:
        return [ALLREDUCE]
    last = run.results[-1]
    if last.root == -1 and not last.op and low <= 1 <= high:
        return []  # this is hypercube_perf, which has a blank operator and prints one rate twice
    kinds = [kind for kind in kinds if all(_has_layout_of(kind, r, run) for r in run.results)]
    if SENDRECV in kinds and not _near(1, (low, high)):
        kinds.remove(SENDRECV)
    ranks = _ranks(run) or log.hints.ranks
    if SENDRECV in kinds and not _busbw_fits(run, ranks, ALLREDUCE):
        return [SENDRECV]
    return kinds


def _has_layout_of(kind: Kind, result: NcclResult, run: NcclRun) -> bool:
    """Return whether `result` has the columns and empty cells that the program for `kind` prints.

    This tells an all-to-all from an all-gather, and a sendrecv from an allreduce.
    """
    if result.root is None:  # until 2022, each program had its own columns
        if kind == SENDRECV and result.op:
            return False
        if kind == ALLGATHER and run.has_operator_column:
            return False
        # The all-to-all's program printed an operator column, but left the cells blank.
        if kind == ALLTOALL and run.has_operator_column is False:
            return False
    # An all-to-all or a sendrecv is not validated in place. Newer versions print N/A in that
    # column, and older versions print the largest error.
    timings = result.timings.values()
    if [t.wrong is not None or t.error is not None for t in timings] == [True, False]:
        return not kind.has_in_place
    return kind.has_in_place or [t.wrong is not None for t in timings] != [True, True]


def _chosen(possible: list[Kind], run: NcclRun, log: Log) -> Kind | None:
    """Return the only collective in `possible` that the user wants to import.

    If there is none, or more than one, tell the user why the table is skipped and return None.
    """
    wanted = [kind for kind in possible if kind in log.wanted]
    if len(wanted) == 1:
        return wanted[0]
    flags = " or ".join(f"--collective {kind.name}" for kind in possible)
    if len(possible) > 1:
        log.say(f"skipped a table that {_doubt(possible)}; give either {flags}", run.line)
    elif possible:
        log.say(f"skipped what looks like {_a(possible[0])}; to read it, give {flags}", run.line)
    else:
        log.say("skipped a table whose figures fit none of arb's collectives", run.line)
    return None


def _doubt(possible: list[Kind]) -> str:
    """Return the rest of a sentence that says why a table could be of several collectives."""
    programs = " or ".join(_PROGRAM_OF[kind] for kind in possible)
    return f"could be from {programs}, as the log names no program and the figures fit either"


def _say_how_it_was_settled(kind: Kind, possible: list[Kind], run: NcclRun, log: Log) -> None:
    """Tell the user that a table which fits all `possible` collectives is read as `kind`."""
    if log.hints.collectives:
        how = "as --collective says"
    else:
        others = " or ".join(f"--collective {other.name}" for other in possible if other != kind)
        how = f"which is the default; if that is wrong, give {others}"
    log.say(f"this table {_doubt(possible)}. It is read as {_a(kind)}, {how}", run.line)


def _valid(result: NcclResult, kind: Kind) -> dict[str, NcclTiming]:
    """Return the timings of `result` by placement, without any that timed an incorrect call.

    nccl-tests also times an all-to-all and a sendrecv in place, where they overwrite their own
    input. Those timings are left out.
    """
    if kind.has_in_place or OUT_OF_PLACE not in result.timings:
        return result.timings
    return {OUT_OF_PLACE: result.timings[OUT_OF_PLACE]}


def _recompute_algbw(run: NcclRun) -> None:
    """Replace each printed algbw with the size divided by the time.

    Old versions of nccl-tests print busbw in the algbw column for reduce-scatter and all-gather.
    """
    for result in run.results:
        for placement, timing in result.timings.items():
            algbw = result.size / timing.time_us / 1e3 if timing.time_us else 0.0
            result.timings[placement] = replace(timing, algbw=algbw)


def agreeing(results: list[NcclResult], cpu_time: bool) -> list[bool]:
    """Return for each result whether its figures are consistent, and so were not garbled.

    A result's algbw must follow from its size and time, unless the times are CPU times. Its ratio
    of busbw to algbw must match the ratio of the other results.
    """
    spans = [timing.factors for result in results for timing in result.timings.values()]
    guesses = [(low + high) / 2 for low, high in sorted(spans, key=lambda s: s[1] - s[0])[:9]]
    usual = max(guesses, key=lambda g: sum(_near(g, span) for span in spans), default=math.inf)

    def agrees(result: NcclResult, timing: NcclTiming) -> bool:
        slowest = timing.time_us + timing.time_rounding
        fastest = timing.time_us - timing.time_rounding
        least = result.size / slowest / 1e3 if slowest else 0
        most = result.size / fastest / 1e3 if fastest > 0 else math.inf
        if _blocks(result) != 1:
            least /= 2  # old reduce-scatters and all-gathers print busbw as algbw
        follows = _near(timing.algbw, (least - timing.rate_rounding, most + timing.rate_rounding))
        possible = timing.factors[0] <= 2
        return (
            (cpu_time or follows)
            and possible
            and (usual == math.inf or _near(usual, timing.factors))
        )

    return [all(agrees(result, t) for t in result.timings.values()) for result in results]


def _near(value: float, span: tuple[float, float]) -> bool:
    return span[0] * 0.99 <= value <= span[1] * 1.01


def _factors(run: NcclRun) -> tuple[float, float]:
    """Return the lowest and the highest ratio of busbw to algbw that fits all the run's rows."""
    lows, highs = zip(*(t.factors for result in run.results for t in result.timings.values()))
    return max(lows), min(highs)


def _only_ranks(run: NcclRun) -> int | None:
    """Infer an allreduce's rank count p from the ratio of busbw to algbw, which is 2(p − 1)/p.

    Return None unless exactly one rank count fits the printed figures.
    """
    low, high = _factors(run)
    if high >= 2 or low > high:
        return None
    least, most = max(math.ceil(2 / (2 - low)), 1), math.floor(2 / (2 - high))
    return least if least == most else None


def _failed(run: NcclRun, kind: Kind, log: Log) -> Row:
    """Return the row for a run that died before it printed its first size."""
    ranks = _ranks(run) or log.hints.ranks
    outcome = {"plan": "nccl-tests", "status": "failed", "note": run.failure}
    return imported(None, None, ranks, **_setting(run, kind, ranks) | outcome)


def _setting(run: NcclRun, kind: Kind, ranks: int | None) -> dict[str, Any]:
    """Return the result columns that are the same in all rows of the run."""
    all_listed = ranks and len(run.devices) >= ranks
    return {
        "machine": ", ".join(sorted({model for _, _, model in run.devices.values() if model})),
        "library": run.library or "NCCL",
        "backend": "nccl",
        "device": "cuda",
        "hosts": len({host for _, host, _ in run.devices.values()}) if all_listed else None,
        "collective": kind.name,
        "mode": "isolated" if run.blocking else "stream",
    }


def _ranks(run: NcclRun) -> int | None:
    """Return the rank count that the run's list of devices gives, or None if it lists none."""
    groups = [group for group, _, _ in run.devices.values()]
    if len(set(groups)) > 1:  # NCCL_TESTS_SPLIT: the figures are those of the first group
        return groups.count(groups[0])
    return max(run.devices, default=-1) + 1 or None


def _blocks(result: NcclResult) -> int | None:
    """Return a result's size divided by the bytes in `count` elements, or None if unknown.

    That is the number of ranks in a reduce-scatter, all-gather or all-to-all, and otherwise 1.
    nccl-tests prints the size of the whole vector, but the element count of one rank's block.
    """
    itemsize = _ITEMSIZE.get(DTYPES.get(result.dtype, result.dtype))
    return result.size // (result.count * itemsize) if itemsize and result.count else None


def _fits(result: NcclResult, kind: Kind) -> bool:
    """Return whether a result's count, operator and root are possible for this collective.

    The header cannot decide this, because all nccl-tests programs print much the same columns.
    """
    counted = _blocks(result) is None or (_blocks(result) != 1) == kind.in_blocks
    # A sendrecv reduces nothing, but newer versions print an operator for it.
    operated = (result.op in (*OPS, "mulsum")) == kind.reduces or kind == SENDRECV
    rooted = (result.root is not None and result.root >= 0) == isinstance(kind, Rooted)
    return counted and operated and rooted


def _busbw_fits(run: NcclRun, ranks: int | None, kind: Kind) -> bool:
    """Return whether the printed busbw is what this collective gives on `ranks` ranks."""
    best = max((t for r in run.results for t in r.timings.values()), key=lambda t: t.algbw)
    if not ranks:
        return best.busbw <= 2 * best.algbw + 0.02
    low, high = _factors(run)
    if kind == ALLREDUCE and low <= high:  # many ranks differ by less than a percent
        return low <= kind.busbw_factor(ranks) <= high
    return math.isclose(
        best.busbw, best.algbw * kind.busbw_factor(ranks), rel_tol=0.01, abs_tol=0.02
    )


def _row(
    run: NcclRun, result: NcclResult, kind: Kind, ranks: int | None, log: Log, suspect: bool
) -> Row:
    """Return the result row for one size.

    `suspect` says that the run failed its validation without naming a size, so the row is `wrong`.
    """
    wanted = IN_PLACE if log.hints.in_place else OUT_OF_PLACE
    valid = _valid(result, kind)
    placement = wanted if wanted in valid else next(iter(valid))
    timing = valid[placement]
    wrong = max(t.wrong or 0 for t in valid.values())
    notes = [
        f"{wrong:g} elements were wrong" if wrong else "",
        "the run failed its validation, without saying at which size" if suspect else "",
        NOT_VALIDATED if timing.wrong is None and timing.error is None else "",
        *(
            f"{other}: {t.time_us:.10g} µs, busbw {t.busbw:g}"
            for other, t in result.timings.items()
            if other != placement
        ),
    ]
    # Bandwidths are printed with two decimals, so a small one is recomputed from the time.
    printed = {"algbw_gbs": timing.algbw, "busbw_gbs": timing.busbw} if timing.algbw >= 0.1 else {}
    plan = f"nccl-tests, {placement}"
    if run.cpu_time:
        plan += ", CPU time"
    return imported(
        result.size,
        timing.time_us,
        ranks,
        plan=plan,
        dtype=DTYPES.get(result.dtype, result.dtype),
        op=result.op if kind.reduces else "",
        placement=placement if placement in (IN_PLACE, OUT_OF_PLACE) else "",
        status="wrong" if wrong or suspect else "ok",
        note="; ".join(filter(None, notes)),
        max_error=0.0 if timing.wrong == 0 and not (wrong or suspect) else timing.error,
        samples=run.iterations,
        parameters=f"root={result.root}" if (result.root or 0) > 0 else "",
        **_setting(run, kind, ranks) | printed,
    )
