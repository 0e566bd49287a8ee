"""This module writes the footnotes of a table: the rows' notes, and the plans that ran."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.render import cells

MAX_NOTES = 30
_PLAN_LINE = 150  # characters


class Footnotes:
    """This gives a footnote number to each distinct note of a table's rows.

    A note that all the rows share is printed without a number. Notes in `said` have been printed
    already, and are left out.
    """

    def __init__(self, rows: Sequence[Row], said: Sequence[str] = ()) -> None:
        notes = dict.fromkeys(map(note_of, rows))
        self._shared = next(iter(notes)) if len(notes) == 1 else ""
        self._said = {"", *said}
        self._numbers: dict[str, int] = {}
        self._oversubscribed = any(row.oversubscribed for row in rows)

    def mark(self, row: Row) -> str:
        """Return the row's footnote mark, such as "[2]", or nothing if the row needs none."""
        if note_of(row) in self._said or note_of(row) == self._shared:
            return ""
        return f"[{self._numbers.setdefault(note_of(row), len(self._numbers) + 1)}]"

    def lines(self) -> Iterator[str]:
        """Yield the footnotes. Call this after `mark` has seen all the rows."""
        for note, number in itertools.islice(self._numbers.items(), MAX_NOTES):
            yield f"[{number}] {note}"
        if len(self._numbers) > MAX_NOTES:
            yield f"The other {len(self._numbers) - MAX_NOTES} notes are in the CSV."
        if self._shared not in self._said:
            yield self._shared
        if self._oversubscribed:
            yield "More ranks than cores: short times include waiting for a core."


def note_of(row: Row) -> str:
    """Return the note to print for a row.

    The note of a correct row from another tool's log is not printed, because it only holds the
    log's other figures. Such a row gets a warning instead, if the log did not validate its results.
    """
    if row.source == "imported" and row.status == "ok":
        return "The log's results were not validated." if row.max_error is None else ""
    return row.note


def refusals(rows: Sequence[Row], name: Callable[[Row], str]) -> dict[str, str]:
    """Return a footnote for each algorithm whose rows are all unsupported.

    The keys are the algorithms' labels, as `name` gives them. A table shows the footnote instead of
    those rows.
    """
    return {
        name(own[0]): f"{name(own[0])} is unsupported: {own[0].note}".rstrip(": ")
        for own in grouped(rows, name)
        if all(row.status == "unsupported" for row in own)
    }


def plans(rows: Sequence[Row], name: Callable[[Row], str]) -> Iterator[str]:
    """Yield footnotes that say which plan each algorithm ran, at which sizes and rank counts.

    An example is the algorithm that `auto` chose. An algorithm gets no footnote if its `plan`
    column only repeats its name.
    """
    scaling, sizes = cells.varies(rows, "ranks"), cells.varies(rows, "bytes")
    size = cells.sizes(rows)

    def where(same: list[Row]) -> str:
        at = cells.span([size(count) for count in sorted({row.bytes or 0 for row in same})])
        on = cells.span([str(row.ranks) for row in same])
        return (f" at {at}" if sizes else "") + (f" on {on} ranks" if scaling else "")

    for own in grouped((row for row in rows if row.plan), name):
        runs = [list(same) for _, same in itertools.groupby(own, lambda row: row.plan)]
        if any(row.plan != row.algo for row in own):
            each = [_short(same[0]) + (where(same) if len(runs) > 1 else "") for same in runs]
            if len(each) > 2 and len("; ".join(each)) > _PLAN_LINE:
                each[1:-1] = [f"{len(each) - 2} more in the plan column"]
            yield f"{name(own[0])} ran {'; '.join(each)}"


def _short(row: Row) -> str:
    """Return the name of the row's plan, without the algorithm's name in front."""
    return row.plan.removeprefix(row.algo.partition(":")[0] + ":")
