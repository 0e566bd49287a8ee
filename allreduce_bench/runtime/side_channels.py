"""Side channels, on which stalled ranks compare their calls and announce failures.

Ranks that make different calls do not accept each other's messages, so some rank stalls in each of
these calls, at the same call number. Those ranks then find the difference through the side channel.
After a broadcast or a reduce, other ranks may have gone on, and stall in later calls. A call that
does not stall never uses the channel.
"""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from allreduce_bench.runtime import codec
from allreduce_bench.runtime.descriptions import Called

_LINGER = 0.3  # seconds that a rank waits, at most, for the other ranks to read a mismatch
_PATIENCE = 0.6  # seconds after which a store counts as unreachable


@dataclass(frozen=True)
class Failure:
    reason: str
    is_mismatch: bool = False


def mismatch(one: Called, other: Called) -> Failure | None:
    """Return a `Failure` if two ranks' stalled calls have the same number but differ.

    Return None if both calls are new and still being planned, because planning reports that
    mismatch without failing the group.
    """
    if one.is_new and other.is_new:  # planning compares new calls, and the group stays usable
        return None
    difference = one.difference_from(other)
    return Failure(difference, is_mismatch=True) if difference else None


class SideChannel(ABC):
    @abstractmethod
    def compare(self, stalled: Called) -> Failure | None:
        """Tell the other ranks which call this rank is stalled in, and check what they have said.

        Return a failure if a peer made a different call or has announced a failure. Otherwise
        return None.
        """

    @abstractmethod
    def announce(self, failure: Failure) -> Failure:
        """Tell the other ranks of `failure`, and return the earliest failure that is known.

        The earliest failure is the real cause, and may have come from another rank.
        """

    def close(self) -> None:  # noqa: B027
        """Free the channel's resources."""


class StoreChannel(SideChannel):
    """This side channel uses a torch key-value store.

    One key holds the failure, once a rank has announced one. Each of the other keys holds the first
    report of a stalled call, and call n uses the key n modulo the number of ranks. So a stalled
    rank needs only two or three requests for each check, however many ranks there are.

    That many keys are enough. A rank can get ahead of a stalled rank, but each further call stalls
    at least one more rank. So no rank gets as many calls ahead as there are ranks.
    """

    def __init__(self, store: Any, token: str, ranks: int) -> None:
        """Use keys that start with `token`, which must be unique to this group.

        A store can outlive groups and restarts, and still hold their keys.
        """
        self._store, self._ranks = store, ranks
        self._failure_key, self._count_key = f"{token}/failure", f"{token}/told"
        self._calls_prefix = f"{token}/stalled"
        self._announcing = threading.Lock()
        self._announced: Failure | None = None

    def compare(self, stalled: Called) -> Failure | None:
        try:
            store = self._reachable_store()
            if store.check([self._failure_key]):
                return codec.decode(store.get(self._failure_key))
            return mismatch(stalled, self._post(stalled))
        except RuntimeError:  # the store's host is gone; the call's own timeout still applies
            return None

    def announce(self, failure: Failure) -> Failure:
        with self._announcing:
            if self._announced is None:
                known = [failure]
                # A request to a frozen host blocks for minutes, so a thread of its own makes it.
                thread = threading.Thread(target=self._publish, args=(known,), daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # Python 3.12 starts no thread at exit
                    self._publish(known)
                else:
                    thread.join(_PATIENCE)
                self._announced = known[-1]
            return self._announced

    def close(self) -> None:
        self._store = None

    def _publish(self, known: list[Failure]) -> None:
        with contextlib.suppress(RuntimeError):
            store, text = self._reachable_store(), codec.encode(known[0])
            earliest = codec.decode(store.compare_set(self._failure_key, b"", text))
            known.append(earliest)
            if earliest.is_mismatch:
                self._linger()

    def _linger(self) -> None:
        """Wait briefly until all ranks have read the failure from the store.

        This process may be the one that hosts the store, and may be about to exit.
        """
        store, deadline = self._reachable_store(), time.monotonic() + _LINGER
        told = store.add(self._count_key, 1)
        while told < self._ranks and time.monotonic() < deadline:
            time.sleep(0.02)
            told = store.add(self._count_key, 0)

    def _post(self, stalled: Called) -> Called:
        """Write `stalled` to the key for its number, and return the call that the key then holds.

        The key's call is overwritten only by a call with a higher number.
        """
        store, expected = self._reachable_store(), b""
        key = f"{self._calls_prefix}/{stalled.number % self._ranks}"
        while True:
            text = store.compare_set(key, expected, codec.encode(stalled))
            held = codec.decode(text)
            if held.number >= stalled.number:
                return held
            expected = text

    def _reachable_store(self) -> Any:
        if (store := self._store) is None:
            raise RuntimeError("the channel has been closed")
        return store
