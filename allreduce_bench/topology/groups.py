"""Implements `--groups`: sets of ranks that each run their own collective at the same time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec, arguments, choose
from allreduce_bench.topology.routing import Ints
from allreduce_bench.units import parse_count, within

_STANDS_OUT = 1.3  # a group is reported as slow at this multiple of the other groups' median time
Members = tuple[tuple[int, ...], ...]  # the ranks of each group
Size = Annotated[int, within(parse_count, 1, 1 << 30)]


@dataclass(frozen=True)
class Groups:
    """This class holds equal groups of ranks. `kind` says how they were formed, such as `host`."""

    kind: str
    members: Members

    def __str__(self) -> str:
        return f"{len(self.members)} {self.kind}"

    @property
    def size(self) -> int:
        return len(self.members[0])

    def remarks(self, seconds: Mapping[int, ArrayLike]) -> Iterator[str]:
        """Yield notes about groups that lost ranks, and about a group that is unusually slow.

        `seconds` holds the timing samples of each live rank. The slowest group is compared only
        with groups that have as many live ranks.
        """
        left = [[np.asarray(seconds[r]) for r in group if r in seconds] for group in self.members]
        name = self.kind if self.kind in ("host", "rail") else "group"
        shrunk = [
            f"{name} {n} has {len(own)}" for n, own in enumerate(left) if len(own) < self.size
        ]
        if shrunk:
            yield f"ranks left: {', '.join(shrunk[:8])}"
        times = {n: float(np.median(np.max(own, axis=0))) for n, own in enumerate(left) if own}
        slowest = max(times, key=times.__getitem__)
        alike = [t for n, t in times.items() if n != slowest and len(left[n]) == len(left[slowest])]
        usual = float(np.median(alike)) if alike else 0.0
        if usual and times[slowest] >= _STANDS_OUT * usual:
            ranks = self.members[slowest]
            listed = ", ".join(map(str, ranks[:8]))
            if len(ranks) > 8:
                listed += ", …"
            ratio = times[slowest] / usual
            yield f"{name} {slowest} (ranks {listed}) took {ratio:.1f}× as long as the others"


def blocks(hosts: Ints, size: Size | None = None) -> Ints:
    """Return groups of `size` consecutive ranks, one group per row.

    `hosts` has one entry for each rank, and only its length is used. Raise InputError if `size` is
    missing or does not divide the number of ranks.
    """
    return np.arange(len(hosts)).reshape(-1, _dividing(len(hosts), size, "blocks"))


def strided(hosts: Ints, size: Size | None = None) -> Ints:
    """Return groups of `size` evenly spaced ranks, one group per row.

    `hosts` has one entry for each rank, and only its length is used. Raise InputError if `size` is
    missing or does not divide the number of ranks.
    """
    return np.arange(len(hosts)).reshape(_dividing(len(hosts), size, "strided"), -1).T


def host(hosts: Ints) -> Ints:
    """Return one group for each host, which holds the ranks on that host."""
    if len(counts := np.unique(np.unique(hosts, return_counts=True)[1])) > 1:
        raise InputError(
            f"--groups needs equal groups, but the hosts have {counts[0]} to {counts[-1]} ranks"
        )
    return np.argsort(hosts, kind="stable").reshape(-1, counts[0])


def rail(hosts: Ints) -> Ints:
    """Return one group for each local rank: group i holds the i-th rank of every host."""
    if len(by_host := host(hosts)) < 2:
        raise InputError(
            "--groups rail joins the ranks that have one place on each host, and there is one "
            "host; launch on several, or use --topo rail:servers=2,gpus=2"
        )
    return by_host.T


_KINDS: dict[str, Callable[..., Ints]] = {f.__name__: f for f in (blocks, strided, host, rail)}


def make_groups(spec: Spec, hosts: Sequence[int], slots: Sequence[int] = ()) -> Groups:
    """Return the groups that `spec` describes.

    `hosts` gives the host of each rank. If `slots` gives the slot of each rank, then `hosts` gives
    the host of each slot instead.
    """
    kind = choose(spec.name, _KINDS, "kind of groups")
    members = kind(np.array(hosts), **arguments(spec, kind, skip=1))
    if slots and kind in (host, rail):
        members = np.argsort(slots)[members]
    return Groups(spec.name, tuple(map(tuple, np.sort(members).tolist())))


def _dividing(ranks: int, size: int | None, kind: str) -> int:
    """Return `size` if it divides `ranks`, or raise an InputError that lists sizes which do."""
    if not size or ranks % size:
        fitting = ", ".join([str(n) for n in range(1, ranks + 1) if ranks % n == 0][:12])
        cause = f"size={size} does not divide" if size else "needs a size=K that divides"
        raise InputError(f"--groups {kind}: {cause} the {ranks} ranks; use one of {fitting}")
    return size
