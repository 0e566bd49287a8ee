"""This module prints on stderr what a user could miss by looking only at the DataFrame."""

from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.bench.results.row import Row
from allreduce_bench.render.terminal import tell
from allreduce_bench.units import format_count


def tell_folder(folder: Path, scratch: Path) -> None:
    """Print the run folder's path, unless it is inside the temporary folder `scratch`."""
    if not folder.is_relative_to(scratch):
        tell(f"Results: {folder}")


def tell_bad_rows(rows: Sequence[Row]) -> None:
    """Print how many rows are wrong or failed, with the note of the first of each kind.

    pandas hides the middle columns of a wide DataFrame, and `status` is one of them.
    """
    for status in ("wrong", "failed"):
        if bad := [row for row in rows if row.status == status]:
            first = bad[0]
            tell(
                f"Status '{status}' in {len(bad)} of {format_count(len(rows), 'row')}. "
                f"The first is {first.algo} with ranks={first.ranks}: {first.note}"
            )
