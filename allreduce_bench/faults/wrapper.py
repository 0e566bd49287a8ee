"""A node's side of fault injection: a wrapper round its tapes, its calls and its beacons."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from allreduce_bench.runtime.backend import Broken
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.schedule.tape import Hook, Instruction, Tape, Wait


@dataclass(frozen=True)
class Orders:
    """What the injector asks of one node."""

    trigger: bool = False  # pause in the next call while the injector strikes for real
    stop: str = ""  # play dead in the next call: "kill" or "hang"
    delay: float = 0.0
    corrupt: int | None = None  # the byte to change in the next call
    dark: tuple[int, ...] = ()  # nodes whose messages no longer arrive
    slow: tuple[tuple[int, float], ...] = ()  # nodes whose messages take more seconds per byte


class Wrapper:
    def __init__(self, orders: Orders, strike: Callable[[], None], die: Callable[[], None]) -> None:
        """`strike` returns once the injector has struck; `die` closes this node's connections."""
        self.orders, self._strike, self._die = orders, strike, die
        self._released = threading.Event()
        self._due = threading.Lock()  # held by whichever thread strikes first, and never freed
        self._corrupt = orders.corrupt

    @property
    def silent(self) -> bool:
        return bool(self.orders.stop) and self._due.locked() and not self._released.is_set()

    def wrap(self, tape: Tape, itemsize: int) -> Tape:
        instructions: list[Instruction] = []
        slow = dict(self.orders.slow)
        for each in tape.instructions:
            envelope = tape.envelopes[each.envelope] if isinstance(each, Wait) else None
            if envelope and not envelope.outgoing and envelope.peer in self.orders.dark:
                instructions.append(Hook(self._block))
            instructions.append(each)
            if envelope and not envelope.outgoing and envelope.peer in slow:
                seconds = (envelope.hi - envelope.lo) * itemsize * slow[envelope.peer]
                instructions.append(Hook(partial(time.sleep, seconds)))
        if self.orders.trigger or self.orders.stop:
            instructions.insert(_middle(instructions), Hook(self.strike))
        return replace(tape, instructions=tuple(instructions))

    def arrive(self, taped: bool) -> None:
        """Between the barrier and the call. A library's own call has no middle to strike in."""
        if self.orders.delay:
            self._released.wait(self.orders.delay)
        if not taped:
            self.strike()

    def leave(self, buffer: Buffer) -> None:
        if self._corrupt is not None:
            byte = buffer.read(self._corrupt, self._corrupt + 1)
            buffer.write(self._corrupt, byte ^ np.uint8(0x40))
            self._corrupt = None

    def strike(self) -> None:
        if not self._due.acquire(blocking=False):
            return
        if self.orders.trigger:
            self._strike()
        if self.orders.stop == "kill":
            self._die()
        if self.orders.stop:
            self._block()

    def overdue(self) -> None:
        """A node that was to stop in this call does so, though another fault held it up."""
        if self.orders.stop and self._due.acquire(blocking=False) and self.orders.stop == "kill":
            self._die()

    def release(self) -> None:
        self._released.set()

    def _block(self) -> None:
        self._released.wait()
        raise Broken("aborted")


def _middle(instructions: list[Instruction]) -> int:
    """Just before the wait that is halfway through, with messages in flight."""
    waits = [index for index, each in enumerate(instructions) if isinstance(each, Wait)]
    return waits[(len(waits) - 1) // 2] if waits else 0
