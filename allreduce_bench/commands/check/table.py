"""What `arb check` prints: a table of proofs, or a survival curve."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from allreduce_bench.commands.check.proofs import Checked, curve
from allreduce_bench.render import cells
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.results.row import CORRECT

_FINGERPRINTS = (
    "proved*: too large to track exactly, so checked with random fingerprints, which miss an "
    "error with a chance of about 1 in 4 billion; its programs were not searched for wait cycles."
)


def print_proofs(verdicts: Sequence[Checked]) -> None:
    settings = defaultdict(list)
    for verdict in verdicts:
        row = verdict.row
        settings[row.topo, row.ranks, row.rate_mbit, row.dtype, row.fault].append(verdict)
    print_sheets(map(_proofs, settings.values()))


def print_curve(verdicts: Sequence[Checked]) -> None:
    settings = defaultdict(list)
    for point in curve(list(verdicts)):
        settings[point.topo, point.ranks].append(
            {
                "algo": point.algo,
                "size": cells.size(point.bytes),
                "faults": str(point.faults),
                "proved": f"{point.survived}/{point.trials}",
                "survival": f"{point.survival:.1%}",
                "slowdown": cells.ratio(point.median_slowdown),
                "worst": cells.ratio(point.worst_slowdown),
            }
        )
    drawn = re.sub(r",count=\d+", "", verdicts[0].row.fault)
    flawed = [v for v in verdicts if v.row.status in ("wrong", "unsupported")]
    notes = [
        "A trial survives if a repaired schedule is proved. Slowdowns are simulated.",
        *list(_complaints(flawed))[:20],
        *[_FINGERPRINTS.replace("proved*:", "Some were")] * (not all(v.exact for v in verdicts)),
    ]
    print_sheets(
        sheet([f"{topo} · {ranks} ranks · {drawn}"], lines, ["algo"], notes)
        for (topo, ranks), lines in settings.items()
    )


def _proofs(verdicts: list[Checked]) -> Sheet:
    first = verdicts[0].row
    title = [first.topo, cells.counted(first.ranks or 0, "rank"), first.dtype]
    title += [first.fault] if first.fault else []
    title += [f"drawn: {first.culprit}"] if "random" in first.fault.lower() else []
    lines = [
        {
            "algo": v.row.algo,
            "size": cells.size(v.row.bytes),
            "steps": _whole(v.row.steps),
            "transfers": _whole(v.transfers),
            "rank": _buffers(v.row.sent_bytes, v.row.bytes),
            "link": _buffers(v.busiest_link_bytes, v.row.bytes),
            "bound": cells.ratio(v.over_bound),
            "result": "proved" + "*" * (not v.exact) if v.row.status in CORRECT else v.row.status,
        }
        for v in verdicts
    ]
    return sheet([" · ".join(title)], lines, ["algo", "result"], list(_notes(verdicts)))


def _notes(verdicts: list[Checked]) -> Iterator[str]:
    if any(verdict.over_bound for verdict in verdicts):
        yield "rank, link: buffers sent by the busiest rank, and over the busiest link."
        yield "bound: that link's time over the least that any allreduce needs."
    plans: dict[str, list[str]] = defaultdict(list)
    for row in (verdict.row for verdict in verdicts):
        if row.plan and row.plan != row.algo:
            plans[row.plan].append(cells.size(row.bytes))
    yield from (f"Plan at {cells.listed(sizes)}: {plan}" for plan, sizes in plans.items())
    if counts := [set(verdict.also_proved) for verdict in verdicts if verdict.also_proved]:
        common = ", ".join(map(str, sorted(set.intersection(*counts))))
        yield f"Each is also proved on element counts of {common}."
    if not all(verdict.exact for verdict in verdicts):
        yield _FINGERPRINTS
    yield from _complaints(verdicts)


def _complaints(verdicts: Sequence[Checked]) -> Iterator[str]:
    said = set()
    for row in (verdict.row for verdict in verdicts):
        if row.note and (row.algo, row.note) not in said:
            said.add((row.algo, row.note))
            damage = f" after faults on {row.culprit}" if row.culprit else ""
            place = f" is wrong at {row.bytes} bytes{damage}" if row.status == "wrong" else ""
            named = not place and row.note.startswith(f"{row.algo} ")
            yield row.note if named else f"{row.algo}{place}: {row.note}"


def _whole(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _buffers(sent: int | None, size: int | None) -> str:
    return cells.number(sent / size) if sent is not None and size else ""
