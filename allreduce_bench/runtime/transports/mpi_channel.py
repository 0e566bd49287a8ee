"""The side channel over MPI, on which stalled ranks compare calls and announce failures.

It sends small messages with reserved tags, from the thread that made the stalled call.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from allreduce_bench.runtime import codec
from allreduce_bench.runtime.descriptions import Called
from allreduce_bench.runtime.side_channels import Failure, SideChannel, mismatch
from allreduce_bench.runtime.transports.base import FAILURE_TAG, STALL_TAG
from allreduce_bench.runtime.transports.mpi_library import load

_FLUSH = 0.2  # seconds that a failing rank waits, at most, for its announcement to be sent
_TELL_ALL_AFTER = 0.4  # seconds that a broadcast or a reduce stalls before all ranks are told


class MpiChannel(SideChannel):
    """On this channel, a stalled rank sends its call's description to the ranks 1, 2, 4, … ahead.

    Those few peers are enough if all ranks stall. In a broadcast or a reduce, those peers may
    already have finished. So a rank that has stalled in such a call for a while sends the
    description to all ranks.

    The sends are synchronous, and at most one is in progress to each peer. A rank that never stalls
    never reads these messages, and this limit keeps them from piling up there.
    """

    def __init__(self, comm: Any) -> None:
        self._mpi, self._comm = load(), comm
        self._others = [peer for peer in range(comm.size) if peer != comm.rank]
        distances = (1 << power for power in range((comm.size - 1).bit_length()))
        self._peers = [(comm.rank + distance) % comm.size for distance in distances]
        # The number of the latest stalled call, and the time at which its stall was noticed.
        self._number, self._stalled_at = 0, 0.0
        self._told: dict[int, tuple[int, Any]] = {}  # by peer: the call's number, and the send
        self._heard: dict[int, Called] = {}  # the latest stalled call of each peer
        self._failure: Failure | None = None  # the first that this rank heard of or announced
        self._announcements: list[Any] = []

    def compare(self, stalled: Called) -> Failure | None:
        if self._mpi.Is_finalized():  # a cached call on shared memory still works then
            return None
        if stalled.number != self._number:
            self._number, self._stalled_at = stalled.number, time.monotonic()
        tells_all = stalled.has_root and time.monotonic() - self._stalled_at > _TELL_ALL_AFTER
        for peer in self._others if tells_all else self._peers:
            number, send = self._told.get(peer, (0, self._mpi.REQUEST_NULL))
            if number != stalled.number and send.Test():
                send = self._comm.Issend(codec.encode(stalled), peer, STALL_TAG)
                self._told[peer] = stalled.number, send
        self._listen()
        found = (mismatch(stalled, other) for other in self._heard.values())
        return self._failure or next(filter(None, found), None)

    def announce(self, failure: Failure) -> Failure:
        if self._mpi.Is_finalized():
            return failure
        with contextlib.suppress(self._mpi.Exception):
            self._listen()
            if self._failure is None:
                self._failure = failure
                self._tell_everyone(codec.encode(failure))
        return self._failure or failure

    @property
    def has_unread_messages(self) -> bool:
        """Whether a peer has not yet received one of this rank's messages about a stalled call."""
        self._listen()
        return not all(send.Test() for _, send in self._told.values())

    def _tell_everyone(self, text: bytes) -> None:
        comm, deadline = self._comm, time.monotonic() + _FLUSH
        for peer in self._others:
            self._announcements.append(comm.Isend(text, peer, FAILURE_TAG))
        while not self._mpi.Request.Testall(self._announcements) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _listen(self) -> None:
        for called in self._arrived(STALL_TAG):
            self._heard[called.rank] = called
        for failure in self._arrived(FAILURE_TAG):
            self._failure = self._failure or failure

    def _arrived(self, tag: int) -> Iterator[Any]:
        status = self._mpi.Status()
        self._comm.Iprobe(tag=tag)  # Open MPI's first probe only fetches what has arrived
        while message := self._comm.Improbe(tag=tag, status=status):
            text = bytearray(status.Get_count(self._mpi.BYTE))
            message.Recv(text)
            yield codec.decode(text)
