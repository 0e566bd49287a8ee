"""This module defines a call as a profiler trace shows it, and pairs sends with receives."""

from collections import deque
from dataclasses import dataclass, replace

from allreduce_bench.collectives import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    COLLECTIVES,
    REDUCE,
    REDUCE_SCATTER,
    SENDRECV,
    Kind,
)

SEND, RECEIVE = "send", "recv"
_MOST_IN_FLIGHT = 256  # how many unpaired messages back we look for a message's partner


@dataclass(frozen=True)
class TracedCall:
    """This is one call of one rank. A field that the trace does not give is None."""

    time: float
    end: float  # when the call was complete, or the program began to wait for it
    name: str  # the call's name in the trace
    elements: int = 0  # how many elements the input has
    dtype: str | None = None
    group: int | None = None
    strided: bool | None = False  # None if the trace does not show which ranks the group has
    # The next two ranks are numbered within the group.
    rank: int | None = None  # the traced rank
    peer: int | None = None  # the root, or the other end of a message
    is_even: bool | None = None  # whether the blocks of an all-to-all are equally long
    distance: int | None = None  # how many ranks further on a sendrecv sends

    @property
    def action(self) -> str:
        return action_named(self.name)

    @property
    def kind(self) -> Kind | None:
        return COLLECTIVES.get(self.action)


def action_named(name: str) -> str:
    """Return what a name such as `_allgather_base` stands for, or "" if a replay cannot use it.

    The result is the name of one of arb's collectives, or SEND or RECEIVE.
    """
    plain = name.replace("_", "").lower()
    if plain == "allreducebarrier":  # this is how NCCL names its barrier
        return BARRIER.name
    for kind in (ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL):
        if plain.startswith(kind.name.replace("_", "")):
            return kind.name
    # The other names must match exactly. For example, NCCL's `_broadcast_oop` is not a broadcast,
    # but a part of an uneven all-gather.
    exact = (BROADCAST.name, REDUCE.name, BARRIER.name, SENDRECV.name, SEND, RECEIVE)
    return plain if plain in exact else ""


def with_sendrecvs(calls: list[TracedCall]) -> list[TracedCall]:
    """Return `calls`, with each matching pair of a send and a receive merged into one sendrecv.

    `calls` must be in order of time. Other sends and receives stay as they are.
    """
    found: list[TracedCall] = []
    unpaired: deque[int] = deque(maxlen=_MOST_IN_FLIGHT)  # as indices into `found`
    for call in calls:
        if call.action not in (SEND, RECEIVE):
            found.append(call)
            continue
        for index in unpaired:
            if distance := _ring_distance(found[index], call):
                found[index] = replace(found[index], name=SENDRECV.name, distance=distance)
                unpaired.remove(index)
                break
        else:
            unpaired.append(len(found))
            found.append(call)
    return found


def _ring_distance(first: TracedCall, second: TracedCall) -> int:
    """Return the distance of the sendrecv that two messages make up, or 0 if they are not one.

    The two messages must be a send and a receive with the same size, type and group, and must be in
    flight at once. The send must go as far ahead in the ring of ranks as the receive comes from
    behind. A stage of a pipeline, which receives, computes and then sends, fails this test. The
    distance is negative if the shorter way round is backwards.
    """
    if second.time > first.end or first.action == second.action:
        return 0
    if len({(m.elements, m.dtype, m.group, m.strided, m.rank) for m in (first, second)}) > 1:
        return 0
    send, receive = (first, second) if first.action == SEND else (second, first)
    rank, ranks = send.rank, send.group
    if not ranks or rank is None or send.peer is None or receive.peer is None:
        return 0
    ahead, behind = (send.peer - rank) % ranks, (rank - receive.peer) % ranks
    if ahead != behind:
        return 0
    return ahead if ahead <= ranks // 2 else ahead - ranks
