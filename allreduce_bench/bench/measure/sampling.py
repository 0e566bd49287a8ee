"""A case's samples, and the rule for when there are enough."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.results.details import Detail
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import MIN_FOR_INTERVAL, summarize
from allreduce_bench.bench.results.tally import Histogram

PRECISION = 0.02
BUDGET = 1.0  # seconds per case


@dataclass(frozen=True)
class Block:
    """A few consecutive samples of one case. `seconds[sample, i]` is the time of `ranks[i]`."""

    phase: str  # healthy, struck, after or stall
    ranks: list[int]
    seconds: NDArray[np.float64]
    numbers: NDArray[np.int64]  # each sample's index among all samples of the case


@dataclass(frozen=True)
class Result:
    """The outcome of a case in one launch.

    The row's time columns are still empty, since they are computed over all launches.
    """

    row: Row
    blocks: list[Block] = field(default_factory=list)
    times_us: list[float] = field(default_factory=list)  # the samples that the row reports
    cut_short: bool = False
    contended: bool = False  # other programs took CPU time
    details: Sequence[Detail] = ()
    tally: Histogram | None = None  # counts all samples of a soak, which stores only some

    def samples(self) -> Iterator[tuple[int, int, str, float]]:
        """Yield (iteration, rank, phase, microseconds) for every sample of every rank."""
        for block in self.blocks:
            for iteration, line in zip(block.numbers.tolist(), block.seconds.tolist()):
                for rank, seconds in zip(block.ranks, line):
                    yield iteration, rank, block.phase, seconds * 1e6


def enough(times: list[float], spent: float, budget: float = BUDGET) -> bool:
    """Return whether a case has enough samples, given their `times` and the seconds `spent`.

    There must be enough samples for a confidence interval of the median. Then either that interval
    must be within `PRECISION` of the median, or `spent` must have reached `budget`.
    """
    if len(times) < MIN_FOR_INTERVAL:
        return False
    summary = summarize(times)
    assert summary.low is not None and summary.high is not None
    margin = max(summary.high - summary.median, summary.median - summary.low)
    return spent >= budget or margin <= PRECISION * summary.median
