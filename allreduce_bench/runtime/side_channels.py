"""How ranks that wait for long compare their calls, and tell each other of a failure.

Ranks that make different calls take none of each other's data, so they all stall in the same place
of the sequence. There they find the difference, on a channel that a healthy call never uses.
"""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from allreduce_bench.runtime import codec
from allreduce_bench.runtime.descriptions import Called

_LINGER = 0.3  # seconds for which a rank that knows of a mismatch lets the others hear of it
_PATIENCE = 0.6  # seconds after which a store counts as unreachable


@dataclass(frozen=True)
class Failure:
    reason: str
    is_mismatch: bool = False


def mismatch(one: Called, other: Called) -> Failure | None:
    """Return the failure that two stalled calls amount to, if any."""
    if one.is_new and other.is_new:  # planning finds that difference, and the group survives it
        return None
    difference = one.difference_from(other)
    return Failure(difference, is_mismatch=True) if difference else None


class SideChannel(ABC):
    @abstractmethod
    def compare(self, stalled: Called) -> Failure | None:
        """Offer this rank's stalled call. Returns a mismatch, or a failure of a peer."""

    @abstractmethod
    def announce(self, failure: Failure) -> Failure:
        """Tell the other ranks of `failure`. Returns the earliest known: the true cause."""

    def close(self) -> None:  # noqa: B027
        """Give back what the channel holds."""


class StoreChannel(SideChannel):
    """One key in a torch store holds the latest stalled call of any rank, or else the failure.

    So a stalled rank makes one request for each look, however many ranks there are.
    """

    def __init__(self, store: Any, token: str, ranks: int) -> None:
        """`token` is unique to the group, since a store can outlive groups and restarts."""
        self._store, self._ranks = store, ranks
        self._key, self._count_key = f"{token}/latest", f"{token}/told"
        self._announcing = threading.Lock()
        self._announced: Failure | None = None

    def compare(self, stalled: Called) -> Failure | None:
        try:
            latest = self._post(stalled)
        except RuntimeError:  # the store's host is gone; the call's own timeout still applies
            return None
        return latest if isinstance(latest, Failure) else mismatch(stalled, latest)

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
            earliest = self._post(known[0])
            assert isinstance(earliest, Failure)
            known.append(earliest)
            if earliest.is_mismatch:
                self._linger()

    def _linger(self) -> None:
        """Wait until all ranks have heard, since this process may host the store and exit next."""
        store, deadline = self._reachable_store(), time.monotonic() + _LINGER
        told = store.add(self._count_key, 1)
        while told < self._ranks and time.monotonic() < deadline:
            time.sleep(0.02)
            told = store.add(self._count_key, 0)

    def _post(self, news: Called | Failure) -> Called | Failure:
        """Put `news` under the key, unless it holds something as recent. Returns its value."""
        store, expected = self._reachable_store(), b""
        while True:
            text = store.compare_set(self._key, expected, codec.encode(news))
            held = codec.decode(text)
            if isinstance(held, Failure):
                return held
            if isinstance(news, Called) and held.number >= news.number:
                return held
            expected = text

    def _reachable_store(self) -> Any:
        if (store := self._store) is None:
            raise RuntimeError("the channel has been closed")
        return store
