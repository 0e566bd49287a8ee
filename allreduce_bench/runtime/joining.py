"""How the ranks of a user's group come to one communicator, and then to each of its plans."""

import contextlib
import itertools
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from allreduce_bench.errors import ArbError, InputError, Unsupported
from allreduce_bench.plan.planner import Target
from allreduce_bench.runtime import stats
from allreduce_bench.runtime.communicator import Communicator
from allreduce_bench.runtime.hosts import View, hosts_of, is_oversubscribed
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.shared_notes import SharedNotes
from allreduce_bench.runtime.transports import shm
from allreduce_bench.runtime.transports.base import Transport


@dataclass(frozen=True)
class _Hello:
    view: View
    has_core: bool
    pid: int
    token: str


@dataclass(frozen=True)
class Placement:
    """How a group's ranks lie on hosts."""

    host_of: tuple[int, ...]  # for each rank, the lowest rank on its host
    pids: dict[int, int]  # of the ranks on this host
    oversubscribed: bool

    @property
    def local(self) -> list[int]:
        return list(self.pids)

    @property
    def runs(self) -> list[int]:
        """The lengths of the runs of consecutive ranks that share a host."""
        return [len(list(run)) for _, run in itertools.groupby(self.host_of)]

    @property
    def is_one_host(self) -> bool:
        return len(set(self.host_of)) == 1

    @property
    def has_even_hosts(self) -> bool:
        """Whether several hosts each have one run of ranks, and all runs are as long."""
        return len(self.runs) == len(set(self.host_of)) > 1 and len(set(self.runs)) == 1


class Joined(NamedTuple):
    communicator: Communicator
    placement: Placement
    transport: str  # "shm" or "p2p"

    def target(self, library: type[Transport]) -> Target:
        """Return what the planner must know of this group, for data that `library` carries."""
        transport = self.transport if self.transport in library.transports else "p2p"
        hosts = self.placement.host_of, self.placement.oversubscribed
        return Target(library.traits(), transport, library.devices[0], "", *hosts)


def join(
    transport: Transport,
    settle: Callable[[Placement], str],
    asked: str | None,
    is_first_rank: bool,
) -> Joined:
    """Make a supervised communicator over `transport`, or raise on every rank.

    `settle` reads this rank's settings, and returns words for them that all ranks must share.
    `asked` is the transport that the user named. The job's first rank writes the statistics.
    """
    try:
        here = replace(View.here(), name=host_name())
        hello = _Hello(here, binding.is_built(), os.getpid(), secrets.token_hex(8))
        hellos = transport.gather(hello)
        placement = _placement(hellos, transport.members.node)
        transport.control.oversubscribed = placement.oversubscribed
        is_native = all(each.has_core for each in hellos)
        stats_to = None
        try:
            stats_to = stats.Destination.from_environment() if is_first_rank else None
            settings: str | ArbError = settle(placement)
        except ArbError as refusal:
            settings = refusal
        agree(transport, settings)
        chosen = _choose_transport(transport, placement, is_native, asked)
        if chosen == "shm" and placement.is_one_host:
            transport.short_allgather = SharedNotes(transport)
    except BaseException:
        transport.close()
        raise
    if stats_to:
        stats_to.transport = chosen
    communicator = Communicator(transport, is_native, stats_to)
    channel = transport.side_channel(hellos[0].token)
    communicator.supervise(channel, placement.pids, transport.allows_threads)
    return Joined(communicator, placement, chosen)


def agree(transport: Transport, intention: str | ArbError) -> None:
    """Raise on every rank, unless all of them have the same `intention` and none an error."""
    everyone = transport.gather((isinstance(intention, ArbError), str(intention)))
    require_agreement(intention, everyone)


def require_agreement(own: str | ArbError, everyone: Sequence[tuple[bool, str]]) -> None:
    """`everyone` says for each rank whether it has failed, and its error or its intention."""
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
    """Containers can share a host name, but memory is shared only within one PID namespace."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _placement(hellos: Sequence[_Hello], rank: int) -> Placement:
    hosts = hosts_of([hello.view for hello in hellos])
    pids = {peer: hellos[peer].pid for peer, host in enumerate(hosts) if host == hosts[rank]}
    return Placement(tuple(map(hosts.index, hosts)), pids, is_oversubscribed(hosts))


def _choose_transport(
    transport: Transport, placement: Placement, is_native: bool, asked: str | None
) -> str:
    """Choose shared memory where it helps and works, unless the user asked otherwise."""
    some_share_a_host = len(set(placement.host_of)) < len(placement.host_of)
    if asked == "p2p" or not (asked or some_share_a_host):
        return "p2p"
    try:
        if "shm" not in transport.transports:
            raise Unsupported(
                f"{transport.library} has its own transport; for shm, pass a Gloo group"
            )
        if not is_native:
            raise Unsupported(
                "shared memory needs arb's C core on every rank; install a C compiler and "
                'install arb again, or use transport="p2p"'
            )
        shm.meet_neighbours(transport, placement.local)
    except Unsupported:
        if asked:
            raise
        return "p2p"
    return "shm"
