"""This module implements `--within`, which tests that times are close to their lower bounds.

The times are tested at the largest size of each setting. A wrong or failed case of any size also
fails the test.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from allreduce_bench.bench.results.row import CONTEST, Row, grouped
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT

SERIES = tuple(column for column in CONTEST if column != "bytes")  # equal in a sweep over sizes
MAX_RATIO = 1e9
_WITHOUT_DATA = {name for name, kind in COLLECTIVES.items() if not kind.has_data}


@dataclass(frozen=True)
class Acceptance:
    """This is the outcome of `--within`."""

    ratio: float
    judged: list[Row]  # the correct rows at the largest sizes
    broken: list[Row]  # the rows of any size that are wrong or failed

    @property
    def too_slow(self) -> list[Row]:
        return [row for row in self.judged if (row.over_bound or 0) > self.ratio]

    @property
    def passed(self) -> bool:
        return not self.too_slow and not self.broken


def parse_ratio(text: str) -> float:
    """Return the ratio in a text such as `1.25` or `1.25x`."""
    try:
        if 0 < (ratio := float(text.strip().rstrip("xX×"))) <= MAX_RATIO:
            return ratio
    except ValueError:
        pass
    raise InputError(f"'{text}' is not a ratio above 0; write 1.25 to allow 25% over the bound")


def require_data(collectives: Collection[str]) -> None:
    """Raise InputError if all `collectives` move no data, so that `--within` has nothing to test.

    Only a barrier moves no data. An empty `collectives` is accepted.
    """
    if collectives and _WITHOUT_DATA.issuperset(collectives):
        raise InputError(
            f"--within: a {min(collectives)} moves no data, so it has no bound to be judged by; "
            "add another collective, or leave out --within"
        )


def at_largest_size(rows: Iterable[Row]) -> list[Row]:
    """Return the correct rows at the largest size that ran in each setting."""
    ran = (row for row in rows if row.status != "unsupported")
    largest = []
    for same in grouped(ran, lambda row: row.cells(SERIES)):
        top = max(row.bytes or 0 for row in same)
        largest += [row for row in same if (row.bytes or 0) == top and row.status in CORRECT]
    return largest


def acceptance(rows: list[Row], ratio: float) -> Acceptance:
    """Test whether the rows at the largest sizes take at most `ratio` times their lower bound.

    Raise InputError if such a row has no bound or no time, so that it cannot pass without a test.
    """
    broken = [row for row in rows if row.status in ("wrong", "failed")]
    largest = at_largest_size(rows)
    if not broken:
        require_data({row.collective for row in largest})
    # The bound counts bytes, so a barrier beside other collectives needs only to be correct.
    judged = [row for row in largest if row.collective not in _WITHOUT_DATA]
    if unknown := [row for row in judged if row.over_bound is None]:
        row = unknown[0]
        lacks = "no bound; give the network with --topo" if row.bound_us is None else "no time"
        if row.bound_us == 0:
            lacks = "a bound of 0, since it sends nothing"
        name = " of ".join(filter(None, [row.algo, row.label]))
        raise InputError(f"--within: {name} at {row.bytes or 0} bytes has {lacks}")
    if not judged and not broken:
        raise InputError("--within: every case is unsupported, so there is nothing to judge")
    return Acceptance(ratio, judged, broken)
