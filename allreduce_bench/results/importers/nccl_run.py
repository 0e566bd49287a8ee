"""One run of an nccl-tests program, read from text or JSON, and the rows that it gives."""

import math
from dataclasses import dataclass, field

from allreduce_bench.collectives import busbw
from allreduce_bench.elements import DTYPE_ALIASES, ITEMSIZE, OPS
from allreduce_bench.results.importers.log import Log, imported
from allreduce_bench.results.row import Row

DTYPES = DTYPE_ALIASES | {"char": "int8"}
_ITEMSIZE = ITEMSIZE | {"uint32": 4, "uint64": 8, "f8e4m3": 1, "f8e5m2": 1}


@dataclass(frozen=True)
class Timing:
    time_us: float
    algbw: float
    busbw: float
    wrong: float | None = None  # elements
    error: float | None = None  # older versions print the largest deviation instead


@dataclass(frozen=True)
class Result:
    size: int
    count: int
    dtype: str
    op: str
    root: int
    timings: dict[str, Timing]  # by placement


@dataclass
class Run:
    line: int | None = None
    program: str = ""
    library: str = ""
    iterations: int | None = None
    blocking: bool = False
    cpu_time: bool = False
    out_of_bounds: bool = False
    devices: dict[int, tuple[int, str, str]] = field(default_factory=dict)  # group, host, model
    results: list[Result] = field(default_factory=list)


def library(code: int) -> str:
    """NCCL's version code has two digits for the minor version from 2.9 on."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"NCCL {major}.{rest // 100}.{rest % 100}"


def rows(run: Run, log: Log) -> list[Row]:
    """The run's rows. There are none, and the user is told, if it is another collective."""
    if run.program and run.program != "all_reduce":
        log.say(f"skipped {run.program}_perf, which is not an allreduce", run.line)
        return []
    if not run.results:
        return []
    if not all(map(_reduces_everything, run.results)):
        log.say("skipped a table whose counts, operator or root are not an allreduce's", run.line)
        return []
    ranks = _ranks(run) or log.hints.ranks
    if not ranks:
        log.say("no Rank lines give the rank count; give it with --ranks", run.line)
    if not _busbw_fits(run, ranks):
        mismatch = f"busbw is not an allreduce's{f' on {ranks} ranks' if ranks else ''}"
        if not run.program:
            log.say(f"skipped a table whose {mismatch}", run.line)
            return []
        log.say(f"{mismatch}; is the rank count right?", run.line)
    elif not run.program:
        log.say("no program is named; taken as all_reduce_perf, which its figures fit", run.line)
    located = any(t.wrong for result in run.results for t in result.timings.values())
    return [
        _row(run, result, ranks, log, run.out_of_bounds and not located) for result in run.results
    ]


def _ranks(run: Run) -> int | None:
    groups = [group for group, _, _ in run.devices.values()]
    if len(set(groups)) > 1:  # NCCL_TESTS_SPLIT: the figures are those of the first group
        return groups.count(groups[0])
    return max(run.devices, default=-1) + 1 or None


def _reduces_everything(result: Result) -> bool:
    """A reduce-scatter prints the same columns, but counts one rank's share of the elements."""
    itemsize = _ITEMSIZE.get(DTYPES.get(result.dtype, result.dtype))
    whole = not itemsize or result.count * itemsize == result.size
    return whole and result.op in (*OPS, "mulsum") and result.root < 0


def _busbw_fits(run: Run, ranks: int | None) -> bool:
    best = max((t for r in run.results for t in r.timings.values()), key=lambda t: t.algbw)
    if not ranks:
        return best.busbw <= 2 * best.algbw + 0.02
    return math.isclose(best.busbw, busbw(best.algbw, ranks), rel_tol=0.01, abs_tol=0.02)


def _row(run: Run, result: Result, ranks: int | None, log: Log, suspect: bool) -> Row:
    wanted = "in-place" if log.hints.in_place else "out-of-place"
    placement = wanted if wanted in result.timings else next(iter(result.timings))
    timing = result.timings[placement]
    wrong = max(t.wrong or 0 for t in result.timings.values())
    notes = [
        f"{wrong:g} elements were wrong" if wrong else "",
        "the run failed its validation, without saying at which size" if suspect else "",
        "not validated" if timing.wrong is None and timing.error is None else "",
        *(
            f"{other}: {t.time_us:.10g} µs, busbw {t.busbw:g}"
            for other, t in result.timings.items()
            if other != placement
        ),
    ]
    # Printed with two decimals, a small bandwidth says less than the time that it came from.
    printed = {"algbw_gbs": timing.algbw, "busbw_gbs": timing.busbw} if timing.algbw >= 0.1 else {}
    return imported(
        result.size,
        timing.time_us,
        ranks,
        machine=", ".join(sorted({model for _, _, model in run.devices.values() if model})),
        library=run.library or "NCCL",
        plan=f"nccl-tests, {placement}{', CPU time' * run.cpu_time}",
        backend="nccl",
        device="cuda",
        hosts=len({host for _, host, _ in run.devices.values()}) or None,
        dtype=DTYPES.get(result.dtype, result.dtype),
        op=result.op,
        mode="isolated" if run.blocking else "stream",
        status="wrong" if wrong or suspect else "ok",
        note="; ".join(filter(None, notes)),
        max_error=0.0 if timing.wrong == 0 and not (wrong or suspect) else timing.error,
        samples=run.iterations,
        **printed,
    )
