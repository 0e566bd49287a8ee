"""The tables of `arb compare`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from allreduce_bench.bench.results.row import CASE, grouped
from allreduce_bench.bench.results.significance import Difference
from allreduce_bench.render import cells, markup
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.render.terminal import tell
from allreduce_bench.results_format import CORRECT
from allreduce_bench.studies.compare.changes import Change, Comparison
from allreduce_bench.studies.compare.sides import Outcome
from allreduce_bench.units import format_count
from allreduce_bench.writing import output

MAX_LINES = 200  # with more cases than this, only the cases that changed are listed
_SHARED = tuple(column for column in CASE if column not in ("algo", "bytes"))


def show_comparison(comparison: Comparison, markdown: str | None) -> None:
    """Print the warnings and the tables. `markdown` names a file for the tables, or '-'."""
    for warning in comparison.warnings:
        tell(f"warning: {warning}")
    sheets = list(_sheets(comparison))
    if markdown:
        with output(markdown) as stream:
            stream.writelines(markup.markdown(sheets))
    if markdown != "-":
        print_sheets(sheets)


def _sheets(comparison: Comparison) -> Iterator[Sheet]:
    """Yield a table for each setting, and then one line that counts the cases by verdict."""
    shown = comparison.changes
    if len(shown) > MAX_LINES:
        shown = [change for change in shown if change.verdict not in ("same", "untimed")]
        shown = sorted(shown, key=lambda change: change.verdict != "regression")[:MAX_LINES]
    mixed = cells.varies([change.row for change in comparison.changes], "collective")
    for changes in grouped(shown, lambda change: change.row.cells(_SHARED)):
        changes.sort(key=lambda change: change.row.bytes or 0)
        fault = [f"fault {changes[0].row.fault}"] if changes[0].row.fault else []
        lines = [
            _line(change, comparison.metric)
            for change in changes
            if change.verdict != "untimed" or change.row.status not in CORRECT
        ]
        title = [*cells.heading([change.row for change in changes], mixed), *fault]
        yield sheet(title, lines, ("algorithm", "verdict"), list(dict.fromkeys(_notes(changes))))
    yield Sheet([_total(comparison)], (), (), (), list(_advice(comparison, len(shown))))


def _line(change: Change, metric: str) -> dict[str, str]:
    """Return one case's line of the table, by column: its old and new figures, and the verdict."""

    def figure(outcome: Outcome | None) -> str:
        if not outcome or outcome.row.status not in CORRECT or not (side := outcome.cost(metric)):
            return outcome.row.status if outcome else "missing"
        cost = math.exp(side.centre)
        return cells.duration(cost) if metric == "time" else cells.ratio(1 / cost)

    found = change.difference if change.row.status in CORRECT else None
    slowdown = f"{math.expm1(found.change):+.1%}" if found else ""
    if found and change.relative:
        slowdown += "*"
    return {
        "size": cells.size(change.row.bytes),
        "algorithm": change.row.algo,
        "old": figure(change.old),
        "new": figure(change.new),
        "slowdown": slowdown,
        "noise": f"±{2 * found.error:.1%}" if found and found.error else "",
        "verdict": "" if change.verdict in ("same", "untimed") else change.verdict,
    }


def _notes(changes: Sequence[Change]) -> Iterator[str]:
    """Yield the footnotes, such as which cases changed their status or their plan."""
    if any(change.relative for change in changes):
        yield "* Against vendor in the same launches, since the machine's speed varied among them."
    for change in changes:
        if change.old and change.new and change.verdict not in ("same", "untimed"):
            old, new = change.old.row, change.new.row
            if old.status != new.status:
                yield f"{new.algo} was {old.status} and is {new.status}: {new.note}".rstrip(": ")
            elif old.lost != new.lost:
                yield f"{new.algo} lost {format_count(old.lost, 'rank')}, and now {new.lost}"
            elif old.plan != new.plan:
                yield f"{new.algo} ran {old.plan}, and now runs {new.plan}"
            elif old.variant and new.variant and old.variant != new.variant:
                yield f"{new.algo} had the variant '{old.variant}', and now has '{new.variant}'"


def _total(comparison: Comparison) -> str:
    """Return the closing line, which counts the cases by verdict."""
    counts = Counter(change.verdict for change in comparison.changes)
    regressions = format_count(counts["regression"], "regression")
    others = ("slower", "faster", "unclear", "fixed", "new", "gone")
    rest = "".join(f", {counts[verdict]:,} {verdict}" for verdict in others if counts[verdict])
    cases = format_count(len(comparison.changes), "case")
    by = f"{comparison.metric}, threshold {100 * comparison.threshold:g}%"
    return f"{regressions if comparison.regressed else 'No regression'} in {cases}{rest} ({by})"


def _slower(difference: Difference | None) -> bool:
    return bool(difference and difference.beyond_noise and difference.change > 0)


def _advice(comparison: Comparison, shown: int) -> Iterator[str]:
    """Yield hints on what to try next. `shown` is the number of cases that were listed."""
    if any(change.verdict == "unclear" for change in comparison.changes):
        yield "unclear: past the threshold but within the noise; more --runs would settle it."
    slowed = (c for c in comparison.changes if c.verdict == "regression" and _slower(c.difference))
    if any(c.row.algo == "vendor" and c.row.source != "imported" for c in slowed):
        yield "vendor itself is slower. If only the machine was busier, use --metric speedup."
    if hidden := len(comparison.changes) - shown:
        yield f"{hidden:,} cases are not listed; narrow with --where."
