"""The base classes of faults. A named subclass, in a file in kinds/, is a choice for `--fault`.

The subclass's fields are its spec's parameters, and the first line of its docstring is its text in
`arb list`. A fault is real if the coordinator can apply it, by signalling a process or changing the
fabric. Otherwise it is wrapped: the workers imitate it with hooks around their calls.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, ClassVar, Protocol

from allreduce_bench.bench.cluster.fabric.network import Fabric
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.topology.graph import Link, Topology

DEFAULT_AT = 6  # six healthy calls are enough for a median with a confidence interval


@dataclass(frozen=True)
class Means:
    """The processes and the emulated network on which the coordinator can inject real faults."""

    pids: Mapping[int, int]
    fabric: Fabric | None
    seed: int = 0


class Victim(Protocol):
    """The actions with which a node imitates a fault that the coordinator cannot really inject."""

    itemsize: int
    seed: int
    seconds_per_byte: float  # of a healthy link

    def sleep(self, seconds: float) -> None: ...

    def block(self) -> None:
        """Wait until the call is aborted."""

    def fall_silent(self) -> None:
        """Stop the running call and answer no more commands, as a frozen process would."""

    def disconnect(self) -> None: ...


class _Placed:
    rank: int | None = None
    link: Link | None = None


@dataclass(frozen=True, kw_only=True)
class Fault(_Placed):
    """The base class of all faults.

    A fault strikes during timed call number `at`, counted from 0, and lasts from then on.
    """

    count: int = 1  # how many ranks or links to draw, if the place is random
    at: int = DEFAULT_AT

    name: ClassVar[str]
    stalls: ClassVar[bool] = False  # the fault makes calls hang, so only a timeout reveals it
    on_data: ClassVar[bool] = False  # the fault changes a result, so it strikes after a call
    on_packets: ClassVar[bool] = False  # the fault needs the fabric; nothing can imitate it

    @property
    def culprit(self) -> str:
        """Return where the fault strikes, as in 'rank 3' or 'link 0-1'."""
        return f"link {self.link[0]}-{self.link[1]}" if self.link else f"rank {self.rank}"

    @property
    def nodes(self) -> tuple[int, ...]:
        """Return the fault's rank or its link's ends, or nothing if the place is still random."""
        return self.link or (() if self.rank is None else (self.rank,))

    def __str__(self) -> str:
        own = (f.name for f in fields(self) if f.name not in ("rank", "link", "count", "at"))
        values = [self.culprit.replace(" ", "="), *(f"{key}={self.spell(key)}" for key in own)]
        if self.at != DEFAULT_AT:
            values.append(f"at={self.at}")
        return f"{self.name}:{','.join(values)}"

    def spell(self, key: str) -> str:
        """Return the value of parameter `key` as a user would write it in a spec."""
        value = getattr(self, key)
        return f"{value:g}" if isinstance(value, float) else str(value)

    # For plans and the model

    def leaves(self, topology: Topology) -> Topology:
        """Return what is left of `topology` once the fault has struck."""
        return topology

    # For real, on the coordinator

    def is_real(self, means: Means) -> bool:
        """Return whether the coordinator can apply the fault itself, with `strike`."""
        return False

    def strike(self, means: Means) -> None:
        raise NotImplementedError

    # Otherwise wrapped: on its rank, or on the receivers of messages that cross its link

    def on_arrival(self, victim: Victim) -> None:
        """Imitate the fault before each call, between the barrier and the start of the call."""

    def on_only_input(self, victim: Victim, given: Buffer) -> None:
        """Imitate the fault before a call in which this rank has an input, `given`, but no output.

        That is so on every rank of a reduce except the root, for example.
        """

    def midway(self, victim: Victim) -> None:
        """Imitate the fault once, in the middle of a call, while messages are in flight."""

    def on_return(self, victim: Victim, result: Buffer) -> None:
        """Imitate the fault after each call, whose result is in the buffer `result`."""

    def on_message(self, victim: Victim, size: int) -> None:
        """Imitate the fault after a message of `size` bytes has arrived over the fault's link."""

    def hides_beacons(self) -> bool:
        """Return whether nodes must ignore beacons (UDP probes) that cross the fault's link."""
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
    """A fault that strikes one rank."""

    rank: Annotated[int | None, _rank] = field()

    stops: ClassVar[bool] = False  # the rank takes no part in later calls

    def leaves(self, topology: Topology) -> Topology:
        return topology.without(nodes=self.nodes) if self.stops else topology


@dataclass(frozen=True)
class LinkFault(Fault):
    """A fault that strikes one link."""

    link: Annotated[Link | None, _link] = field()

    def is_real(self, means: Means) -> bool:
        return means.fabric is not None and self.is_real_on(means.fabric.topology)

    def is_real_on(self, emulated: Topology) -> bool:
        """Return whether the emulated network can really inject this fault on topology `emulated`.

        On a crossbar, where all ranks meet at one switch, two ranks have no wire of their own that
        could be cut or slowed. There, only a fault that acts on packets can be real.
        """
        return self.on_packets or not emulated.crossbar
