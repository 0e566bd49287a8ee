"""A node's side of fault injection: hooks in its tapes, around its calls and on its beacons."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from allreduce_bench.bench.faults.fault import Fault
from allreduce_bench.bench.faults.routes import route_links
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.schedule.tape import Envelope, Hook, Instruction, Tape, Wait
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Injection:
    """What the injector asks of the nodes."""

    faults: tuple[Fault, ...] = ()  # to wrap
    trigger: int | None = None  # the node that pauses midway, while the real ones strike
    seed: int = 0
    seconds_per_byte: float = 0.0

    @property
    def on_links(self) -> "Injection":
        """Return only the faults on links, which affect a probe's messages as well."""
        return replace(self, faults=tuple(f for f in self.faults if f.link), trigger=None)


class Wrapper:
    """Applies the wrapped faults on one node. The faults' hooks get it as their `Victim`."""

    def __init__(
        self,
        injection: Injection,
        node: int,
        topology: Topology,
        itemsize: int,
        strike: Callable[[], None],
        disconnect: Callable[[], None],
    ) -> None:
        """`strike` asks the injector to apply the real faults, and returns once it has."""
        self.itemsize, self.seed = itemsize, injection.seed
        self.seconds_per_byte, self._disconnect = injection.seconds_per_byte, disconnect
        self._node, self._topology = node, topology
        self._strike = strike if injection.trigger == node else None
        self._own = [fault for fault in injection.faults if fault.rank == node]
        self._on_links = [fault for fault in injection.faults if fault.link]
        self._released, self._silent = threading.Event(), False
        self._once = threading.Lock()  # held by whichever thread is midway first, and never freed
        self.in_calls = bool(self._own or self._strike)

    @property
    def silent(self) -> bool:
        return self._silent and not self._released.is_set()

    def wrap(self, tape: Tape, size_of: Callable[[Envelope], int] | None = None) -> Tape:
        """Return `tape` with the faults' hooks added.

        `size_of` gives a message's bytes if the tape is cut to a shorter length when it runs.
        """
        instructions: list[Instruction] = []
        for each in tape.instructions:
            instructions.append(each)
            if isinstance(each, Wait) and not (sent := tape.envelopes[each.envelope]).outgoing:
                size = size_of(sent) if size_of else sent.room * self.itemsize
                met = self._met_by(sent.peer)
                instructions += [Hook(partial(fault.on_message, self, size)) for fault in met]
        if self.in_calls:
            instructions.insert(_middle(instructions), Hook(self._midway))
        return replace(tape, instructions=tuple(instructions))

    def hears(self, peer: int) -> bool:
        """Return whether no wrapped fault hides the beacons of `peer`."""
        return not any(fault.hides_beacons() for fault in self._met_by(peer))

    def arrive(self, taped: bool) -> None:
        """Run the hooks that come between the barrier and the call.

        A call without a tape, such as the library's own, has no middle. Its `midway` hooks run
        here.
        """
        for fault in self._own:
            fault.on_arrival(self)
        if not taped:
            self._midway()

    def leave(self, result: Buffer) -> None:
        for fault in self._own:
            fault.on_return(self, result)

    def overdue(self) -> None:
        """Run the faults' `midway` hooks, unless they have already run.

        A roll call does this too, since another fault may have stopped the call before its middle.
        """
        if self._own and self._once.acquire(blocking=False):
            for fault in self._own:
                fault.midway(self)

    def release(self) -> None:
        """End every wait that a fault has imposed, because the call is being aborted."""
        self._released.set()

    def sleep(self, seconds: float) -> None:
        self._released.wait(seconds)

    def block(self) -> None:
        self._released.wait()
        raise Broken("aborted")

    def fall_silent(self) -> None:
        self._silent = True

    def disconnect(self) -> None:
        self._disconnect()

    def _midway(self) -> None:
        strike, self._strike = self._strike, None
        if strike:
            strike()
        self.overdue()
        if self._silent:
            self.block()

    def _met_by(self, peer: int) -> list[Fault]:
        """Return the faults on the links of the route from `peer` to this node."""
        if not (self._on_links and self._topology.reachable(peer, self._node)):
            return []
        links = route_links(self._topology, peer, self._node)
        return [fault for fault in self._on_links if fault.link in links]


def _middle(instructions: list[Instruction]) -> int:
    """Return the index of the tape's middle wait, just before which messages are in flight."""
    waits = [index for index, each in enumerate(instructions) if isinstance(each, Wait)]
    return waits[(len(waits) - 1) // 2] if waits else 0
