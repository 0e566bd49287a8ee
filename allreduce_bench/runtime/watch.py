"""What a rank does about a call that has waited for long, and how it fails its group."""

from allreduce_bench.runtime.descriptions import Called
from allreduce_bench.runtime.native.binding import Stall
from allreduce_bench.runtime.queues import Queue
from allreduce_bench.runtime.side_channels import Failure, SideChannel
from allreduce_bench.runtime.transports.base import Transport

# A stalled call is looked at every 50 ms. After a second, only every third look asks the others.
_EAGER_LOOKS, _LATER_STRIDE = 20, 3


class Watch:
    """`transports` may gain more later."""

    def __init__(self, queue: Queue, transports: list[Transport], channel: SideChannel) -> None:
        self._queue, self._transports, self.channel = queue, transports, channel
        self._number = self._looks = 0  # of the stalled call

    def look(self, stall: Stall) -> None:
        """Fail the group if the stalled call can never end."""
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
        """Fail the group here and on the other ranks, for the earliest reason that any rank has.

        The others are told first: once the connections close, they would blame this rank.
        """
        self._queue.fail(self.channel.announce(failure).reason)
        for transport in self._transports:
            transport.abort()
