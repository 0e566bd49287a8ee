"""The Python half of the torch backend: it joins the ranks, plans, and ends the group.

Calls do not pass through here. c10d/backend.cpp takes them from torch to the communicator's queue.
"""

import os
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from allreduce_bench.errors import ArbError, InputError, Unsupported
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.api import torch_build
from allreduce_bench.runtime.joining import Placement, join
from allreduce_bench.runtime.planning import STABLE, Planner, SizeClassPlans, one_algorithm
from allreduce_bench.runtime.torch_groups import unused_part
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.topology.load import load_topology

NAME = "arb"
# Of links within a host and between hosts, in GB/s. Only their ratio guides the choice of a plan.
_HOSTS = "rail:intra=10,nic=1"
_SERVERS = 2  # as Gloo has, so that a future's callback may wait for a later call


@dataclass(frozen=True)
class Seat:
    """What torch tells a backend about a new group."""

    store: Any
    rank: int
    size: int
    timeout: timedelta
    name: str
    global_ranks: list[int]  # empty for the default group

    @property
    def global_rank(self) -> int:
        return self.global_ranks[self.rank] if self.global_ranks else self.rank

    def connect(self) -> GlooTransport:
        members = Members.of_group(self.rank, self.size, self.timeout.total_seconds())
        return GlooTransport.connect(unused_part(self.store, self.rank), members)


def create_backend(options: Any, backend_options: Any = None) -> Any:
    """Make the backend of a new group, from what torch's extended API passes."""
    seat = Seat(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.group_id,
        list(options.global_ranks_in_group),
    )
    return _backend(seat, options)


def group_of(process_group: Any) -> "Group | None":
    """Return our half of one of torch's process groups, if its backend is ours."""
    return torch_build.load().group_of(torch_private.host_backend_of(process_group))


def _backend(seat: Seat, options: Any = None) -> Any:
    direct = seat.connect()
    if obstacle := _first_obstacle(direct):
        _warn_of_fallback(obstacle)
        torch_private.name_gloo_group(direct.group, seat.name, seat.global_ranks)
        return direct.group
    try:
        group = Group(seat, direct)
    except ArbError as error:
        raise dist.DistBackendError(f"arb: {error}") from None
    communicator = group.communicator
    in_turn, gloos_name = group.in_turn.group, seat.name
    if stop_recording := torch_private.attach_flight_recorder(options):
        communicator.at_release(stop_recording)
        gloos_name += ":gloo"  # or the group would show the calls that Gloo runs twice
    torch_private.name_gloo_group(in_turn, gloos_name, seat.global_ranks)
    torch_private.pass_views_to(NAME)
    make = torch_build.load().make_backend
    return make(group, communicator.queue.address, in_turn, direct.group, seat.timeout, gloos_name)


def _first_obstacle(transport: GlooTransport) -> str:
    """Build the C++ if need be, and return why some rank has none. Empty if all have it."""
    someone_builds = not all(transport.gather(torch_build.cached_file().exists()))
    try:
        torch_build.load()
        obstacle = ""
    except Unsupported as reason:
        obstacle = f"rank {transport.members.node}: {reason}"
    timeout = transport.timeout
    if someone_builds:
        transport.set_timeout(timeout + torch_build.LONGEST_BUILD)
    obstacles = transport.gather(obstacle)
    transport.set_timeout(timeout)
    return next(filter(None, obstacles), "")


_has_warned = False


def _warn_of_fallback(obstacle: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"arb: Gloo runs every call, as the backend is missing on {obstacle}", stacklevel=1
        )


class Group:
    """backend.cpp holds this, and calls its public methods."""

    def __init__(self, seat: Seat, direct: GlooTransport) -> None:
        """`direct` carries the user's sends and receives, which must not queue."""
        self._seat = seat
        self.in_turn = seat.connect()
        joined = join(self.in_turn, self._read_variables, None, seat.global_rank == 0, _SERVERS)
        self.communicator = joined.communicator
        self.communicator.transports.append(direct)
        plans = SizeClassPlans(Planner(joined, self._registry, self._topology), self._spec)
        self.communicator.in_python = plans.plan_and_run

    def _read_variables(self, placement: Placement) -> str:
        runs = placement.runs
        has_levels = placement.has_even_hosts and runs[0] > 1
        self._topology = load_topology(_HOSTS if has_levels else "full", self._seat.size, runs)
        try:
            named = os.environ.get("ARB_ALGO")
            self._spec = one_algorithm(named) if named else STABLE
            files = os.environ.get("ARB_PLUGINS", "").split(os.pathsep)
            self._registry = Registry.load([Path(file).expanduser() for file in files if file])
            self._registry.expand([self._spec], self._topology)
        except ArbError as refusal:
            raise InputError(f"ARB_ALGO or ARB_PLUGINS: {refusal}") from None
        return f"ARB_ALGO={self._spec}"

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.communicator.abort()

    def close(self) -> None:
        self.communicator.close()

    def split(self, store: Any, ranks: list[int], timeout: timedelta, name: str) -> Any:
        """Return the backend of a new group, of those `ranks` of this one."""
        seat = self._seat
        global_ranks = [seat.global_ranks[rank] if seat.global_ranks else rank for rank in ranks]
        return _backend(
            Seat(store, ranks.index(seat.rank), len(ranks), timeout, name, global_ranks)
        )
