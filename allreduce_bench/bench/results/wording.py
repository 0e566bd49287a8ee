"""These short phrases about rows are shared by error messages, written files and tables."""

from collections.abc import Iterable, Sequence

from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import ALLREDUCE, IN_PLACE


def span(values: Sequence[str]) -> str:
    """Return the first and the last of some sorted values, as in `1K–4M`."""
    return values[0] if values[0] == values[-1] else f"{values[0]}–{values[-1]}"


def listed(values: Iterable[str], most: int = 4) -> str:
    """Join the distinct values with commas. Values beyond the first `most` are only counted."""
    distinct = [value for value in dict.fromkeys(values) if value]
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def kinds(rows: Sequence[Row], mixed: bool = False) -> list[str]:
    """Return phrases for a heading: the rows' collectives, their parameters, and their placement.

    A phrase is empty if it would name only the default: allreduce, or in place. The phrase for the
    parameters, such as "root=3", is empty unless every row has parameters. `mixed` says that other
    collectives are shown nearby, so that allreduce must be named too.
    """
    collectives = listed(row.collective for row in rows if not row.workload)
    if collectives == ALLREDUCE.name and not mixed:
        collectives = ""
    parameters = ""
    if all(row.parameters for row in rows):  # else the heading would be false of the other rows
        parameters = listed(row.parameters for row in rows)
    placements = listed(row.placement for row in rows)
    return [collectives, parameters, "" if placements == IN_PLACE else placements]
