"""A workload: calls in their order, and what its file leaves open."""

from dataclasses import dataclass

from allreduce_bench.collectives import Kind

MAX_CALLS = 100_000
MAX_DISTINCT = 512


@dataclass(frozen=True)
class Call:
    """What the file does not say is None."""

    size: int  # bytes of the whole vector
    dtype: str | None = None
    collective: Kind | None = None
    group: int | None = None  # ranks
    strided: bool = False


@dataclass(frozen=True)
class Workload:
    calls: tuple[Call, ...]
    ranks: int | None = None  # of the job that made them
    notes: tuple[str, ...] = ()  # what was skipped or assumed
    name: str = ""  # of the file, with its hash
