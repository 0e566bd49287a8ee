"""The coordinator's side of fault injection. The diagnosis never sees the faults held here."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from allreduce_bench.bench.faults.fault import Fault, Means
from allreduce_bench.bench.faults.wrapper import Injection


class Injector:
    """Injects the faults of one case, and keeps track of which faults have struck.

    It applies a fault itself where it can, by a signal or on the emulated network: such a fault is
    "real". It tells the nodes to imitate the other faults, which are "wrapped".
    """

    def __init__(self, faults: Sequence[Fault], means: Means, seed: int) -> None:
        self.faults, self._means, self._base = faults, means, Injection(seed=seed)
        self._due: list[Fault] = []
        self._struck: list[Fault] = []
        self._victimless: list[Fault] = []
        self.struck_at: float | None = None

    @property
    def injection(self) -> str:
        """Return the value of the `injection` column: 'real', 'wrapped', or empty."""
        real = all(fault.is_real(self._means) for fault in self.faults)
        if not self.faults:
            return ""
        return "real" if real else "wrapped"

    @property
    def is_imitating(self) -> bool:
        """Return whether some fault that is due or has struck is imitated by the nodes.

        Unlike a real fault, an imitated fault ends when the case ends.
        """
        return any(not fault.is_real(self._means) for fault in [*self._struck, *self._due])

    def schedule(self, call: int, seconds_per_byte: float) -> bool:
        """Mark the faults that strike in timed call `call` as due. Return whether there are any.

        `seconds_per_byte` is the time that a healthy link takes per byte. The nodes need it to
        imitate a slow link.
        """
        due = [fault for fault in self.faults if fault.at == call]
        self._due += due
        self._base = replace(self._base, seconds_per_byte=seconds_per_byte)
        return bool(due)

    def for_nodes(self, ranks: Sequence[int], dead: Collection[int]) -> Injection:
        """Return the instructions that tell the nodes which faults to imitate from now on.

        If a real fault is due, the result also names the trigger: the node that pauses in the
        middle of the call so that the coordinator can strike. The trigger is one of the live
        `ranks`, since helpers take no part in the library's own collective. A due fault on a `dead`
        node is dropped.
        """
        lost = [fault for fault in self._due if any(node in dead for node in fault.nodes)]
        self._victimless += lost
        self._due = [fault for fault in self._due if fault not in lost]
        real = [fault for fault in self._due if fault.is_real(self._means)]
        near = [node for fault in real for node in fault.nodes if node in ranks]
        wrapped = (f for f in [*self._struck, *self._due] if not f.is_real(self._means))
        return replace(self._base, faults=(*wrapped,), trigger=[*near, *ranks][0] if real else None)

    def begin(self) -> None:
        """Record, at the start of a call, that the imitated faults that were due have struck.

        A fault that corrupts data is recorded later, by `end`.
        """
        self._record([f for f in self._due if not f.is_real(self._means) and not f.on_data])

    def strike(self) -> None:
        """Apply the real faults that are due. Faults on links go first, before any rank dies."""
        real = [fault for fault in self._due if fault.is_real(self._means)]
        for fault in sorted(real, key=lambda fault: not fault.link):
            fault.strike(self._means)
        self._record(real)

    def end(self, size: int) -> None:
        """Record, at the end of a call, that the due faults that corrupt data have struck.

        If the result's `size` is 0 bytes, there was nothing to corrupt, and these faults stay due.
        """
        self._record([fault for fault in self._due if fault.on_data and size])

    @property
    def missed(self) -> list[Fault]:
        """Return the faults that have not struck, except those whose target was already dead."""
        return [f for f in self.faults if f not in self._struck and f not in self._victimless]

    def has_struck(self, fault: Fault) -> bool:
        return fault in self._struck

    def excuses(self) -> Iterator[str]:
        """Yield a note for each fault that could not strike because its target was already dead."""
        return (
            f"{fault} was not injected, because its target was already dead"
            for fault in self._victimless
        )

    def _record(self, faults: list[Fault]) -> None:
        if faults:
            self._struck += faults
            self._due = [fault for fault in self._due if fault not in faults]
            self.struck_at = time.monotonic()
