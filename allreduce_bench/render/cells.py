"""Figures and settings in words, the same in every table and plot."""

import math
from collections.abc import Callable, Iterable, Sequence

from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.wording import kinds, listed, span
from allreduce_bench.render.sheet import Cell
from allreduce_bench.units import format_size, format_time


def number(value: float | None, unit: str = "") -> str:
    """Three significant digits, never with an exponent."""
    if value is None or not math.isfinite(value):
        return ""
    rounded = float(f"{value:.3g}")
    decimals = 2 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return Cell(f"{value:.{min(max(decimals, 0), 6)}f}{unit}", value)


def ratio(value: float | None, unit: str = "×") -> str:
    if value is None or not math.isfinite(value):
        return ""
    return Cell(f"{value:.2f}{unit}", value) if 0.1 <= value < 10 else number(value, unit)


def error(value: float | None) -> str:
    """Two significant digits, with an exponent where the error is tiny."""
    return "" if value is None else Cell(f"{value:.2g}", value)


def duration(microseconds: float | None) -> str:
    if microseconds is None or math.isnan(microseconds):
        return ""
    return Cell(format_time(microseconds / 1e6), microseconds)


def size(count: int | None) -> str:
    return "" if count is None else Cell(format_size(count), count)


def sizes(rows: Iterable[Row]) -> Callable[[int | None], str]:
    """`size` in one style for these rows: all in plain bytes, if any has no K, M or G."""
    if all(count < 1024 or not count % 1024 for row in rows if (count := row.bytes)):
        return size
    return lambda count: "" if count is None else Cell(str(count), count)


def once(text: str, first: bool) -> str:
    """In a column that says it only on the first of its lines."""
    return text if first else Cell("", getattr(text, "value", None), ditto=text)


def margin(row: Row) -> str:
    """The wider side of the median's interval."""
    if not row.time_us or row.ci_low_us is None or row.ci_high_us is None:
        return ""
    percent = 100 * max(row.time_us - row.ci_low_us, row.ci_high_us - row.time_us) / row.time_us
    if percent >= 999.5:
        return ">999%"
    return f"±{percent:.{int(percent < 9.95)}f}%"


def family(topo: str) -> str:
    """A topology's name without the parameters that grow with the rank count."""
    name, _, rest = topo.partition(":")
    sizing = ("dim=", "shape=", "servers=")
    kept = ",".join(item for item in rest.split(",") if not item.startswith(sizing))
    return f"{name}:{kept}" if kept else name


def ranks_left(rows: Sequence[Row]) -> str:
    counts = listed(str(row.survivors) for row in rows if row.lost)
    return counts and f"{counts} rank{'s' * (counts != '1')} left"


def varies(rows: Sequence[Row], column: str) -> bool:
    return len({getattr(row, column) for row in rows}) > 1


def heading(rows: Sequence[Row], mixed: bool = False) -> list[str]:
    """Two lines that say where figures come from: the case, then what it ran on."""
    ranks = [str(count) for count in sorted({row.ranks for row in rows if row.ranks})]
    hosts = [str(count) for count in sorted({row.hosts for row in rows if row.hosts})]
    topos = {row.topo for row in rows}
    case = [
        listed(row.label for row in rows),
        listed(r.source + (f" at {r.rate_mbit:g} Mbit/s" if r.rate_mbit else "") for r in rows),
        listed(row.topo if len(topos) == 1 else family(row.topo) for row in rows),
        f"{span(ranks)} rank{'s' * (ranks != ['1'])}" if ranks else "",
        ranks_left([row for row in rows if not row.fault]),
        f"{span(hosts)} hosts" if hosts not in ([], ["1"]) else "",
        listed(row.groups and f"groups: {row.groups}" for row in rows),
        listed(row.workload and f"replay of {row.workload}" for row in rows),
        *kinds(rows, mixed),
        listed(f"{row.dtype} {row.op}".strip() for row in rows if not row.workload),
        listed(row.mode for row in rows),
    ]
    setting = [
        listed(row.library or row.backend for row in rows),
        listed(row.transport for row in rows),
        listed(row.device for row in rows),
        listed(row.machine for row in rows),
    ]
    lines = (" · ".join(filter(None, parts)) for parts in (case, setting))
    return [line for line in lines if line]
