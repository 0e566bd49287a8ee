"""This module prints whether the results passed the test of `--within`."""

from allreduce_bench.bench.results.acceptance import Acceptance
from allreduce_bench.bench.results.row import Row
from allreduce_bench.render import cells
from allreduce_bench.render.sheet import printable
from allreduce_bench.render.terminal import tell
from allreduce_bench.units import format_count

_MOST_LISTED = 20  # at most this many failing cases are listed


def print_acceptance(result: Acceptance) -> None:
    """Tell the user whether `--within` passed, and which cases did not."""
    flag = f"--within {result.ratio:g}"
    rows = [*result.broken, *sorted(result.too_slow, key=lambda row: -(row.over_bound or 0))]
    columns = cells.telling_apart([*result.broken, *result.judged])

    def described(row: Row) -> str:
        setting = cells.listed((str(getattr(row, column) or "") for column in columns), 8)
        name = f"{row.algo} ({setting})" if setting else row.algo
        if row.bytes is not None:
            name += f" at {cells.size(row.bytes)}"
        if row.over_bound:
            return printable(f"{name} takes {row.over_bound:.4g} times its bound")
        return printable(f"{name} {'is wrong' if row.status == 'wrong' else 'failed'}")

    if not rows:
        slowest = max(result.judged, key=lambda row: row.over_bound or 0)
        tell(f"{flag} passed: at worst, {described(slowest)}.")
        fastest = min(result.judged, key=lambda row: row.over_bound or 0)
        if (fastest.over_bound or 0) < cells.BEATS_BOUND:
            tell(
                f"But {described(fastest)}, so the test may be too easy: the library reduces in "
                "its switches, or the real links are faster than the topology says."
            )
    for row in rows[:_MOST_LISTED]:
        tell(f"{flag} failed: {described(row)}.")
    if len(rows) > _MOST_LISTED:
        tell(f"{flag} failed for {format_count(len(rows) - _MOST_LISTED, 'more case')}.")
