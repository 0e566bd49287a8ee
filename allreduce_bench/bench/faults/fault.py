"""What a fault is. A subclass with a `name`, in a file in kinds/, is a choice for `--fault`.

Its fields are its spec's parameters, and its docstring's first line is its text in `arb list`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, ClassVar, Protocol

from allreduce_bench.bench.cluster.fabric.network import Fabric
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.topology.graph import Link, Topology

DEFAULT_AT = 6  # enough healthy calls come first for a median with an interval


@dataclass(frozen=True)
class Means:
    """What the coordinator can really break: its own children, and its own network."""

    pids: Mapping[int, int]
    fabric: Fabric | None
    seed: int = 0


class Victim(Protocol):
    """The node that a wrapped fault acts on."""

    itemsize: int
    seed: int
    seconds_per_byte: float  # of a healthy link

    def sleep(self, seconds: float) -> None: ...

    def block(self) -> None:
        """Wait until the call is aborted."""

    def fall_silent(self) -> None:
        """Stop, and answer nothing from now on."""

    def disconnect(self) -> None: ...


class _Placed:
    rank: int | None = None
    link: Link | None = None


@dataclass(frozen=True, kw_only=True)
class Fault(_Placed):
    """It strikes during timed call `at`, counted from 0, and lasts from then on."""

    count: int = 1  # of random places
    at: int = DEFAULT_AT

    name: ClassVar[str]
    stalls: ClassVar[bool] = False  # only a timeout shows it
    on_data: ClassVar[bool] = False  # it has struck only once a call has given a result
    on_packets: ClassVar[bool] = False  # only the fabric has any: it is not wrapped or modelled

    @property
    def culprit(self) -> str:
        """'rank 3' or 'link 0-1'."""
        return f"link {self.link[0]}-{self.link[1]}" if self.link else f"rank {self.rank}"

    @property
    def nodes(self) -> tuple[int, ...]:
        """Its rank, or its link's ends; none while it is random."""
        return self.link or (() if self.rank is None else (self.rank,))

    def __str__(self) -> str:
        own = (f.name for f in fields(self) if f.name not in ("rank", "link", "count", "at"))
        values = [self.culprit.replace(" ", "="), *(f"{key}={self.spell(key)}" for key in own)]
        return f"{self.name}:{','.join(values)}" + f",at={self.at}" * (self.at != DEFAULT_AT)

    def spell(self, key: str) -> str:
        value = getattr(self, key)
        return f"{value:g}" if isinstance(value, float) else str(value)

    # For plans and the model

    def leaves(self, topology: Topology) -> Topology:
        return topology

    @property
    def lateness(self) -> float:
        """Seconds by which its rank starts each call after the others."""
        return 0.0

    # For real, on the coordinator

    def is_real(self, means: Means) -> bool:
        return False

    def strike(self, means: Means) -> None:
        raise NotImplementedError

    # Otherwise wrapped: on its rank, or on the receivers of messages that cross its link

    def on_arrival(self, victim: Victim) -> None:
        """Between the barrier and each call."""

    def midway(self, victim: Victim) -> None:
        """Once, with messages in flight."""

    def on_return(self, victim: Victim, result: Buffer) -> None:
        """After each call."""

    def on_message(self, victim: Victim, size: int) -> None:
        """After each message of `size` bytes has arrived."""

    def hides_beacons(self) -> bool:
        return False


def _rank(text: str) -> int | None:
    if text.lower() == "random":
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise InputError(f"'{text}' is not a rank; write a number, as 3, or random")
    return int(text)


def _link(text: str) -> Link | None:
    if text.lower() == "random":
        return None
    ends = re.fullmatch(r"([0-9]{1,10})\s*-\s*([0-9]{1,10})", text)
    if not ends or int(ends[1]) == int(ends[2]):
        raise InputError(f"'{text}' is not a link; write two different nodes, as 0-1, or random")
    low, high = sorted(map(int, ends.groups()))
    return low, high


@dataclass(frozen=True)
class RankFault(Fault):
    rank: Annotated[int | None, _rank] = field()

    stops: ClassVar[bool] = False

    def leaves(self, topology: Topology) -> Topology:
        return topology.without(nodes=self.nodes) if self.stops else topology


@dataclass(frozen=True)
class LinkFault(Fault):
    link: Annotated[Link | None, _link] = field()

    def is_real(self, means: Means) -> bool:
        return means.fabric is not None and self.is_real_on(means.fabric.topology)

    def is_real_on(self, emulated: Topology) -> bool:
        """A pair on a crossbar has no wire of its own, but it does have its own packets."""
        return self.on_packets or not emulated.crossbar
