"""A worker's side of fault injection: hooks that imitate faults inside and around its calls."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from allreduce_bench.bench.faults.fault import Fault
from allreduce_bench.bench.faults.routes import route_links
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.schedule.tape import Envelope, Hook, Instruction, Tape, Wait
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Injection:
    """The coordinator's instructions to the nodes: which faults to imitate, and who pauses."""

    faults: tuple[Fault, ...] = ()  # the faults that the nodes must imitate
    trigger: int | None = None  # the node that pauses in mid-call, while real faults strike
    seed: int = 0
    seconds_per_byte: float = 0.0

    @property
    def on_links(self) -> "Injection":
        """Return a copy with only the faults on links, for use while the links are probed."""
        return replace(self, faults=tuple(f for f in self.faults if f.link), trigger=None)


class Wrapper:
    """Imitates faults on one node, by calling each fault's hooks at the right moments.

    The hooks receive this object as their `Victim`.
    """

    def __init__(
        self,
        injection: Injection,
        node: int,
        topology: Topology,
        itemsize: int,
        strike: Callable[[], None],
        disconnect: Callable[[], None],
    ) -> None:
        """Prepare to imitate the faults of `injection` on `node`.

        `strike` asks the coordinator to apply the real faults, and returns once it has.
        `disconnect` imitates the death of this process.
        """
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
        """Return `tape`, this node's list of instructions, with calls to the faults' hooks added.

        `size_of` returns the bytes that a message really carries. It is needed only for a tape that
        serves several sizes, whose messages may be shorter than their envelopes say.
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
        """Return whether beacons from `peer` count, which they do unless a fault hides them."""
        return not any(fault.hides_beacons() for fault in self._met_by(peer))

    def arrive(self, operands: Operands, taped: bool) -> None:
        """Run the faults' hooks that come between the barrier and the call.

        `taped` is false for a call that has no tape to hold a hook, such as the library's own
        collective. The `midway` hooks of such a call run here too.
        """
        for fault in self._own:
            fault.on_arrival(self)
            if not operands.output.size:
                fault.on_only_input(self, operands.input)
        if not taped:
            self._midway()

    def leave(self, result: Buffer) -> None:
        for fault in self._own:
            fault.on_return(self, result)

    def overdue(self) -> None:
        """Run the `midway` hooks of this node's faults, unless they have already run.

        The worker also calls this when the coordinator asks for its state after a failure, since
        another fault may have stopped the call before it reached its middle.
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
    """Return the index of the middle `Wait` in `instructions`, or 0 if there is no `Wait`.

    Messages are in flight just before a wait, so a fault that strikes there interrupts them.
    """
    waits = [index for index, each in enumerate(instructions) if isinstance(each, Wait)]
    return waits[(len(waits) - 1) // 2] if waits else 0
