"""Formats figures and settings, so that they look the same in every table and plot."""

import math
from collections.abc import Callable, Iterable, Sequence

from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.wording import kinds, listed, span
from allreduce_bench.render.sheet import Cell
from allreduce_bench.units import format_size, format_time

BEATS_BOUND = 0.995  # a time / bound below this ratio is too low to be a rounding effect
_SETTINGS = (
    *("label", "library", "backend", "transport", "topo", "ranks", "collective", "parameters"),
    *("dtype", "op", "mode", "tuning", "fault"),
)


def number(value: float | None, unit: str = "") -> str:
    """Format a value without an exponent, with enough decimals for three significant digits.

    At most six decimals are shown. None, NaN and infinity give the empty string.
    """
    if value is None or not math.isfinite(value):
        return ""
    rounded = float(f"{value:.3g}")
    decimals = 2 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return Cell(f"{value:.{min(max(decimals, 0), 6)}f}{unit}", value)


def ratio(value: float | None, unit: str = "×") -> str:
    """Format a ratio with two decimals if it is between 0.1 and 10, or else as `number` does."""
    if value is None or not math.isfinite(value):
        return ""
    return Cell(f"{value:.2f}{unit}", value) if 0.1 <= value < 10 else number(value, unit)


def share(part: int, whole: int) -> str:
    return Cell(f"{100 * part / whole:.4g}%", part / whole)


def error(value: float | None) -> str:
    """Format a rounding error with two significant digits, and with an exponent if it is tiny."""
    return "" if value is None else Cell(f"{value:.2g}", value)


def duration(microseconds: float | None) -> str:
    if microseconds is None or math.isnan(microseconds):
        return ""
    return Cell(format_time(microseconds / 1e6), microseconds)


def size(count: int | None) -> str:
    return "" if count is None else Cell(format_size(count), count)


def sizes(rows: Iterable[Row]) -> Callable[[int | None], str]:
    """Return a function that formats the sizes of these rows in one style.

    If any size of 1K or more cannot be written with K, M or G, all are written in plain bytes.
    """
    if all(count < 1024 or not count % 1024 for row in rows if (count := row.bytes)):
        return size
    return lambda count: "" if count is None else Cell(str(count), count)


def once(text: str, first: bool) -> str:
    """Return `text` if `first` is true, or else a blank cell that remembers the text.

    A table uses this to show a repeated value, such as the size, only on the first of its lines.
    """
    return text if first else Cell("", getattr(text, "value", None), ditto=text)


def margin(row: Row) -> str:
    """Format the row's confidence interval as "±x%" of its median, using the wider side."""
    if not row.time_us or row.ci_low_us is None or row.ci_high_us is None:
        return ""
    percent = 100 * max(row.time_us - row.ci_low_us, row.ci_high_us - row.time_us) / row.time_us
    if percent >= 999.5:
        return ">999%"
    decimals = 1 if percent < 9.95 else 0
    return f"±{percent:.{decimals}f}%"


def family(topo: str) -> str:
    """Return a topology's spec without the parameters that grow with the rank count."""
    name, _, rest = topo.partition(":")
    sizing = ("dim=", "shape=", "servers=")
    kept = ",".join(item for item in rest.split(",") if not item.startswith(sizing))
    return f"{name}:{kept}" if kept else name


def ranks_left(rows: Sequence[Row]) -> str:
    """Say how many ranks survived. The text is empty if no row lost a rank."""
    counts = listed(str(row.survivors) for row in rows if row.lost)
    if not counts:
        return ""
    return "1 rank left" if counts == "1" else f"{counts} ranks left"


def varies(rows: Sequence[Row], column: str) -> bool:
    return len({getattr(row, column) for row in rows}) > 1


def telling_apart(rows: Sequence[Row]) -> list[str]:
    """Return the names of a few columns that are enough to tell the rows' settings apart.

    A column is left out if the columns that were chosen before it already determine its value.
    """
    columns: list[str] = []
    for column in _SETTINGS:
        if len({r.cells([*columns, column]) for r in rows}) > len({r.cells(columns) for r in rows}):
            columns.append(column)
    return columns


def heading(rows: Sequence[Row], mixed: bool = False) -> list[str]:
    """Return the lines of a table's heading, at most two.

    The first line says what was measured, such as the topology, rank count and data type. The
    second gives the library, transport, device and machine. With `mixed`, the collective is named
    even if it is allreduce.
    """
    ranks = [str(count) for count in sorted({row.ranks for row in rows if row.ranks})]
    hosts = [str(count) for count in sorted({row.hosts for row in rows if row.hosts})]
    topos = {row.topo for row in rows}
    noun = "rank" if ranks == ["1"] else "ranks"
    case = [
        listed(row.label for row in rows),
        listed(r.source + (f" at {r.rate_mbit:g} Mbit/s" if r.rate_mbit else "") for r in rows),
        listed(row.topo if len(topos) == 1 else family(row.topo) for row in rows),
        f"{span(ranks)} {noun}" if ranks else "",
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
