"""Choose the transport for a user's group, and set it up on all ranks together."""

import warnings
from collections.abc import Sequence
from functools import partial

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.runtime import stats
from allreduce_bench.runtime.addresses import LOOPBACK, address_across_hosts
from allreduce_bench.runtime.heartbeats import Heartbeats
from allreduce_bench.runtime.hosts import Placement
from allreduce_bench.runtime.transports import shm
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.tcp import Sockets
from allreduce_bench.transport_names import (
    P2P,
    SHM,
    SHM_TCP,
    TCP,
    TRANSPORT_NAMES,
    shares_memory,
    uses_sockets,
)

_has_warned = False


def require_known(transport: str | None, given_as: str) -> None:
    """Raise InputError unless `transport` is None or a known transport's name.

    `given_as` names the argument or environment variable, for the error message.
    """
    if transport not in (None, *TRANSPORT_NAMES):
        raise InputError(
            f"{given_as}={transport!r} is unknown; use one of {', '.join(TRANSPORT_NAMES)}"
        )


def choose_transport(
    transport: Transport,
    placement: Placement,
    is_native: bool,
    asked: str | None,
    heartbeats: Heartbeats,
    stats_to: stats.Destination | None,
) -> str:
    """Set up the transport named by `asked`. If `asked` is None, set up the fastest that works.

    Return the name of the chosen transport. Every rank must call this.
    """
    if asked is None:
        chosen = _set_up_default(transport, placement, heartbeats, stats_to) if is_native else P2P
    else:
        chosen = asked
        _require_possible(asked, transport, is_native)
        if shares_memory(asked):
            shm.meet_neighbours(transport, placement.local)
        if uses_sockets(asked, len(set(placement.host_of))):
            _open_sockets(transport, placement, heartbeats, shares_memory(asked))
    if stats_to:
        stats_to.transport = chosen
    return chosen


def _require_possible(asked: str, transport: Transport, is_native: bool) -> None:
    if asked not in transport.transports:
        raise Unsupported(
            f"{transport.library} has its own transport; for {asked}, pass a Gloo group"
        )
    if asked != P2P and not is_native:
        raise Unsupported(
            f"the transport {asked} needs arb's C core on every rank; install a C compiler and "
            'install arb again, or use transport="p2p"'
        )


def _set_up_default(
    transport: Transport,
    placement: Placement,
    heartbeats: Heartbeats,
    stats_to: stats.Destination | None,
) -> str:
    some_share_a_host = len(set(placement.host_of)) < len(placement.host_of)
    wants_sockets = transport.prefers_sockets and not placement.is_one_host
    shares = SHM in transport.transports and (some_share_a_host or wants_sockets)
    if shares:
        try:
            shm.meet_neighbours(transport, placement.local)
        except Unsupported:
            shares = False
    without_sockets = SHM if shares and some_share_a_host else P2P
    if not wants_sockets:
        return without_sockets
    warns = transport.members.node == 0
    fall_back = partial(_fall_back, transport.library, without_sockets, warns, stats_to)
    try:
        _open_sockets(transport, placement, heartbeats, shares)
    except Unsupported as reason:
        transport.drop_sockets()
        fall_back(reason)
        return without_sockets
    transport.sockets.on_fallback = fall_back
    return SHM_TCP if shares else TCP


def _open_sockets(
    transport: Transport, placement: Placement, heartbeats: Heartbeats, shares: bool
) -> None:
    """Open arb's own sockets to this rank's `first_peers`, or raise Unsupported on every rank.

    Connecting now shows at once whether the sockets work, and lets each rank notice when a peer
    ends. If `shares` is true, peers on this host are skipped, because they use shared memory.
    """
    rank, ranks = transport.members.node, transport.members.ranks
    address, problem = LOOPBACK, ""
    try:
        if not placement.shares_loopback:
            address = address_across_hosts(transport.interfaces_variable)
    except Unsupported as reason:
        problem = f"arb's own sockets cannot connect: on rank {rank}, {reason}"
    if first := next(filter(None, transport.gather(problem)), None):
        raise Unsupported(first)
    transport.sockets = Sockets(ranks, address, heartbeats)
    peers = first_peers(placement.host_of)[rank]
    transport.sockets.reach(transport, peers - set(placement.local) if shares else peers)


def first_peers(host_of: Sequence[int]) -> list[set[int]]:
    """Return the peers that each rank connects to at the start: those 1, 2, 4, … ranks away.

    If all of a rank's peers are on its own host, the rank also gets one peer on another host.
    Otherwise no survivor would notice its end when all ranks of that host end together.
    """
    ranks = len(host_of)
    offsets = [way << step for step in range((ranks - 1).bit_length()) for way in (1, -1)]
    peers = [{(rank + offset) % ranks for offset in offsets} for rank in range(ranks)]
    for rank, host in enumerate(host_of):
        is_unseen = all(host_of[peer] == host for peer in peers[rank])
        if is_unseen and (remote := [peer for peer in range(ranks) if host_of[peer] != host]):
            watcher = remote[rank % len(remote)]
            peers[rank].add(watcher)
            peers[watcher].add(rank)
    return peers


def _fall_back(
    library: str, name: str, warns: bool, stats_to: stats.Destination | None, reason: Unsupported
) -> None:
    global _has_warned
    if stats_to:
        stats_to.transport = name
    if warns and not _has_warned:
        _has_warned = True
        warnings.warn(f"arb: {library} carries the data between hosts, as {reason}", stacklevel=1)
