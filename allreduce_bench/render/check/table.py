"""This module prints the tables of `arb check`.

They say whether each schedule was proved correct, or what share of random fault trials survived.
"""

from collections.abc import Iterator, Sequence

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.survival import faults, survival
from allreduce_bench.render import cells
from allreduce_bench.render.check.history import history
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.results_format import CORRECT
from allreduce_bench.studies.check.proofs import Checked
from allreduce_bench.units import format_count

_FINGERPRINTS = (
    "too large to track exactly, so checked with random fingerprints, which miss an "
    "error with a chance of about 1 in 4 billion; its programs were not searched for wait cycles."
)
_SETTING = ("topo", "ranks", "rate_mbit", "collective", "parameters", "dtype", "op")


def print_proofs(verdicts: Sequence[Checked]) -> None:
    settings = grouped(verdicts, lambda v: v.row.cells((*_SETTING, "fault")))
    print_sheets([*map(_proofs, settings), *_histories(verdicts)])


def print_curve(verdicts: Sequence[Checked]) -> None:
    settings = grouped(verdicts, lambda v: (v.row.cells(_SETTING), faults(v.row.fault).kinds))
    print_sheets([*map(_curve, settings), *_histories(verdicts)])


def _histories(verdicts: Sequence[Checked]) -> list[Sheet]:
    """Return a table for each wrong algorithm, with the transfers that led to its first error."""
    flawed = grouped((v for v in verdicts if v.flaw), lambda v: v.row.algo)
    return [history(same[0]) for same in flawed]


def title(first: Row, fault: str) -> str:
    rate = f"{first.rate_mbit:g} Mbit/s" if first.rate_mbit else ""
    elements = first.dtype if first.op == "sum" else f"{first.dtype} {first.op}"
    parts = [
        first.topo,
        format_count(first.ranks or 0, "rank"),
        rate,
        *cells.kinds([first]),
        elements.strip(),
        fault,
    ]
    return " · ".join(filter(None, parts))


def _curve(verdicts: list[Checked]) -> Sheet:
    first = verdicts[0].row
    lines = [
        {
            "algo": point.algo,
            "size": cells.size(point.bytes),
            "faults": str(point.faults),
            "proved": f"{point.survived}/{point.trials}",
            "survival": f"{point.survival:.1%}",
            "×bound": cells.ratio(point.median_over_bound, ""),
            "slowdown": cells.ratio(point.median_slowdown),
            "worst": cells.ratio(point.worst_slowdown),
        }
        for point in survival(verdict.row for verdict in verdicts)
    ]
    flawed = [v for v in verdicts if v.row.status in ("wrong", "unsupported")]
    notes = [
        "A trial survives if a repaired schedule is proved. Times are simulated.",
        *list(_complaints(flawed))[:20],
    ]
    if not all(v.exact for v in verdicts):
        notes.append(f"Some were {_FINGERPRINTS}")
    return sheet([title(first, faults(first.fault).kinds)], lines, ["algo"], notes)


def _proofs(verdicts: list[Checked]) -> Sheet:
    first = verdicts[0].row
    drawn = f" · drawn: {first.culprit}" if faults(first.fault).random else ""
    lines = [
        {
            "algo": v.row.algo,
            "size": cells.size(v.row.bytes),
            "steps": _whole(v.row.steps),
            "transfers": _whole(v.transfers),
            "rank": _buffers(v.row.sent_bytes, v.row.bytes),
            "link": _buffers(v.busiest_link_bytes, v.row.bytes),
            "bound": cells.ratio(v.over_bound),
            "result": _result(v),
        }
        for v in verdicts
    ]
    return sheet(
        [title(first, first.fault) + drawn], lines, ["algo", "result"], list(_notes(verdicts))
    )


def _result(checked: Checked) -> str:
    if checked.row.status not in CORRECT:
        return checked.row.status
    return "proved" if checked.exact else "proved*"


def _notes(verdicts: list[Checked]) -> Iterator[str]:
    if any(verdict.over_bound for verdict in verdicts):
        yield "rank, link: buffers sent by the busiest rank, and over the busiest link."
        yield (
            "bound: the busiest link's time, "
            f"divided by the least time that any {verdicts[0].row.collective} needs."
        )
    planned = (v.row for v in verdicts if v.row.plan not in ("", v.row.algo))
    for same in grouped(planned, lambda row: row.plan):
        yield f"Plan at {cells.listed(cells.size(row.bytes) for row in same)}: {same[0].plan}"
    for plan in dict.fromkeys(v.otherwise for v in verdicts if v.otherwise):
        yield f"At 4M the plan is different; to see it, use --sizes 4M: {plan}"
    counts = [set(v.also_proved) for v in verdicts if v.row.status in CORRECT]
    if counts and (common := ", ".join(map(str, sorted(set.intersection(*counts))))):
        each = "Each" if len(counts) == len(verdicts) else "Each proved schedule"
        yield f"{each} is also proved on element counts of {common}."
    if not all(verdict.exact for verdict in verdicts):
        yield f"proved*: {_FINGERPRINTS}"
    yield from _complaints(verdicts)


def _complaints(verdicts: Sequence[Checked]) -> Iterator[str]:
    noted = (v for v in verdicts if v.row.note)
    for first, *_ in grouped(noted, lambda v: (v.row.algo, v.row.note)):
        row = first.row
        outcome = "failed" if row.status == "failed" else f"is {row.status}"
        if row.status in CORRECT:
            outcome = "is proved, but note"
        elif row.status == "wrong" and not (first.plan and first.plan.defect):
            outcome += f" at {row.bytes} bytes"  # a defect of a file is the same at every size
            if row.culprit:
                outcome += f" after faults on {row.culprit}"
        yield f"{row.algo} {outcome}: {row.note}"


def _whole(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _buffers(sent: int | None, size: int | None) -> str:
    """Format the bytes `sent` as a multiple of the buffer's size."""
    return cells.number(sent / size) if sent is not None and size else ""
