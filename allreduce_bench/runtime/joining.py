"""Set up a communicator among the ranks of a user's group, and check that their settings agree."""

import contextlib
import ctypes
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from allreduce_bench.errors import ArbError, InputError
from allreduce_bench.plan.planner import Target
from allreduce_bench.runtime import heartbeats, machine, stats
from allreduce_bench.runtime.choosing import choose_transport
from allreduce_bench.runtime.communicator import Communicator
from allreduce_bench.runtime.heartbeats import Heartbeats
from allreduce_bench.runtime.hosts import HostView, Placement, hosts_of, is_oversubscribed
from allreduce_bench.runtime.losses import Losses
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.shared_notes import SharedNotes
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.transport_names import P2P, shares_memory


@dataclass(frozen=True)
class _Hello:
    view: HostView
    has_core: bool
    pid: int
    token: str
    network: str  # identifies the rank's network namespace


class Joined(NamedTuple):
    communicator: Communicator
    placement: Placement
    transport: str  # one of TRANSPORT_NAMES
    losses: Losses

    def lost_ranks(self) -> list[int]:
        """Return the ranks that the survivors agree are lost. This fails the group if it works."""
        self.communicator.abort("asked which ranks are lost")
        return self.losses.agree(self.communicator.transport.timeout)

    def close(self) -> None:
        self.communicator.close()
        if not self.communicator.is_forked:
            self.losses.close()

    def target(self, library: type[Transport]) -> Target:
        """Describe this group's transport, device and hosts for the planner.

        `library` is the transport class that carries the call's data: Gloo's, MPI's or NCCL's.
        """
        transport = self.transport if self.transport in library.transports else P2P
        hosts = self.placement.host_of, self.placement.oversubscribed
        return Target(library.traits(), transport, library.devices[0], "", *hosts)


def join(
    transport: Transport,
    settle: Callable[[Placement], str],
    asked: str | None,
    is_first_rank: bool,
) -> Joined:
    """Make a communicator over `transport`, in which an error on one rank fails all ranks.

    All ranks must call this together. `settle` reads this rank's settings and returns them as text.
    If the texts differ, or any rank's settings are refused, every rank raises an error. `asked` is
    the transport that the user named, if any. `is_first_rank` is true on rank 0 of the whole job,
    which writes the `ARB_STATS` statistics.
    """
    rank = transport.members.node
    try:
        hellos = transport.gather(_own_hello())
        placement = _placement(hellos, rank)
        transport.control.oversubscribed = placement.oversubscribed
        is_native = all(each.has_core for each in hellos)
        stats_to, link_timeout = None, 0
        try:
            stats_to = stats.Destination.from_environment() if is_first_rank else None
            link_timeout = heartbeats.link_timeout()
            settings: str | ArbError = settle(placement)
        except ArbError as refusal:
            settings = refusal
        agree(transport, settings)
        remote = set(transport.members.nodes) - set(placement.local)
        beats = Heartbeats(remote, link_timeout)
        chosen = choose_transport(transport, placement, is_native, asked, beats, stats_to)
        if shares_memory(chosen) and placement.is_one_host:
            transport.short_allgather = SharedNotes(transport)
    except BaseException:
        transport.close()
        raise
    pids = placement.pids if machine.sees_own_processes() else {}
    by_rank = [pids.get(peer, 0) for peer in transport.members.nodes]
    transport.control.pids = (ctypes.c_int32 * len(by_rank))(*by_rank)
    communicator, token = Communicator(transport, is_native, stats_to), hellos[0].token
    communicator.supervise(transport.side_channel(token), transport.allows_threads)
    if remote and transport.sockets:
        communicator.fail_on_dark_links(beats)
    losses = Losses(transport.lasting_store(), token, rank, placement.host_of, pids, beats)
    return Joined(communicator, placement, chosen, losses)


def _own_hello() -> _Hello:
    network = ""
    with contextlib.suppress(OSError):
        network = os.readlink("/proc/self/ns/net")
    here = replace(HostView.here(), name=host_name())
    return _Hello(here, binding.is_built(), os.getpid(), secrets.token_hex(8), network)


def agree(transport: Transport, intention: str | ArbError) -> None:
    """Check that all ranks pass the same text as `intention`, and raise on every rank if not.

    A rank that has met an error passes that error instead, and then every rank raises too.
    """
    everyone = transport.gather((isinstance(intention, ArbError), str(intention)))
    require_agreement(intention, everyone)


def require_agreement(own: str | ArbError, everyone: Sequence[tuple[bool, str]]) -> None:
    """Raise an error if any rank has failed, or if the ranks asked for different things.

    `own` is this rank's request as text, or its error. `everyone` has a pair for each rank: whether
    the rank failed, and the text of its error or request.
    """
    if isinstance(own, ArbError):
        raise own
    for rank, (has_failed, text) in enumerate(everyone):
        if has_failed:
            raise InputError(f"on rank {rank}: {text}")
    for rank, (_, text) in enumerate(everyone):
        if text != everyone[0][1]:
            raise InputError(
                f"rank 0 asked for {everyone[0][1]}, but rank {rank} for {text}; "
                "every rank must ask for the same"
            )


def host_name() -> str:
    """Return a name that is equal only for processes that can share memory.

    The host name is not enough, because separate containers can have the same one. So on Linux the
    result also holds the boot id and the PID namespace.
    """
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _placement(hellos: Sequence[_Hello], rank: int) -> Placement:
    hosts = hosts_of([hello.view for hello in hellos])
    pids = {peer: hellos[peer].pid for peer, host in enumerate(hosts) if host == hosts[rank]}
    shares_loopback = len({(hello.view.name, hello.network) for hello in hellos}) == 1
    return Placement(
        tuple(map(hosts.index, hosts)), pids, is_oversubscribed(hosts), shares_loopback
    )
