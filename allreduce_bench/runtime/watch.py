"""Check whether a stalled call can still finish, and fail the group on all ranks if it cannot."""

from allreduce_bench.runtime.descriptions import Called
from allreduce_bench.runtime.native.binding import Stall
from allreduce_bench.runtime.queues import Queue
from allreduce_bench.runtime.side_channels import Failure, SideChannel
from allreduce_bench.runtime.transports.base import Transport

# `look` runs every 50 ms during a stall. After a second, only every third run asks the other ranks.
_EAGER_LOOKS, _LATER_STRIDE = 20, 3


class Watch:
    """A watch compares this rank's stalled call with the other ranks' calls, through `channel`.

    When the group fails, the watch aborts every transport in `transports`. The caller may append to
    that list later.
    """

    def __init__(self, queue: Queue, transports: list[Transport], channel: SideChannel) -> None:
        self._queue, self._transports, self.channel = queue, transports, channel
        self._number = self._looks = 0  # the stalled call's number, and its checks so far

    def look(self, stall: Stall) -> None:
        """Fail the group if another rank has made a different call, or has announced a failure."""
        transport = self._transports[0]
        self._looks = self._looks + 1 if stall.number == self._number else 0
        self._number = stall.number
        if self._looks > _EAGER_LOOKS and self._looks % _LATER_STRIDE:
            return
        rank, is_new = transport.members.node, bool(stall.is_new)
        if failure := self.channel.compare(
            Called.of(rank, stall.number, stall.description, is_new)
        ):
            self.fail(failure)

    def fail(self, failure: Failure) -> None:
        """Fail the group on this rank, and tell the other ranks why.

        If another rank has already announced a failure, its reason is used instead. The
        announcement goes out before the connections close. Otherwise the other ranks would see only
        a closed connection, and blame this rank.
        """
        self._queue.fail(self.channel.announce(failure).reason)
        for transport in self._transports:
            transport.abort()
