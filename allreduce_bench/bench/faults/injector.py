"""The coordinator's side of fault injection. The diagnosis never sees the faults held here."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from allreduce_bench.bench.faults.fault import Fault, Means
from allreduce_bench.bench.faults.wrapper import Injection


class Injector:
    """Applies the faults that it really can, and tells the nodes to imitate the others."""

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
        """Return whether the nodes now imitate a fault, which they stop doing after the case."""
        return any(not fault.is_real(self._means) for fault in [*self._struck, *self._due])

    def schedule(self, call: int, seconds_per_byte: float) -> bool:
        """Mark the faults of timed call `call` as due, and return whether there are any.

        `seconds_per_byte` is the speed of a healthy link, from which a slow link is imitated.
        """
        due = [fault for fault in self.faults if fault.at == call]
        self._due += due
        self._base = replace(self._base, seconds_per_byte=seconds_per_byte)
        return bool(due)

    def for_nodes(self, ranks: Sequence[int], dead: Collection[int]) -> Injection:
        """Return what the nodes must do about the faults that are due or have struck.

        The trigger is one of the live `ranks`, since helpers take no part in `vendor`.
        """
        lost = [fault for fault in self._due if any(node in dead for node in fault.nodes)]
        self._victimless += lost
        self._due = [fault for fault in self._due if fault not in lost]
        real = [fault for fault in self._due if fault.is_real(self._means)]
        near = [node for fault in real for node in fault.nodes if node in ranks]
        wrapped = (f for f in [*self._struck, *self._due] if not f.is_real(self._means))
        return replace(self._base, faults=(*wrapped,), trigger=[*near, *ranks][0] if real else None)

    def begin(self) -> None:
        """Record that a call starts, so the wrapped faults strike, except those on data."""
        self._record([f for f in self._due if not f.is_real(self._means) and not f.on_data])

    def strike(self) -> None:
        """Apply the real faults that are due. Links go first, while every node is still there."""
        real = [fault for fault in self._due if fault.is_real(self._means)]
        for fault in sorted(real, key=lambda fault: not fault.link):
            fault.strike(self._means)
        self._record(real)

    def end(self, size: int) -> None:
        """Record that a call has given a result of `size` bytes, which faults on data strike."""
        self._record([fault for fault in self._due if fault.on_data and size])

    @property
    def missed(self) -> list[Fault]:
        """Return the faults that have not struck, except those whose victim was already dead."""
        return [f for f in self.faults if f not in self._struck and f not in self._victimless]

    def excuses(self) -> Iterator[str]:
        """Return a note for each fault that could not strike because its victim was dead."""
        return (
            f"{fault} was not injected, because its target was already dead"
            for fault in self._victimless
        )

    def _record(self, faults: list[Fault]) -> None:
        if faults:
            self._struck += faults
            self._due = [fault for fault in self._due if fault not in faults]
            self.struck_at = time.monotonic()
