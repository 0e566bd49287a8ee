"""The Python half of the torch backend: it connects the ranks, plans calls, and ends the group.

A call that already has a plan does not pass through this module. c10d/backend.cpp takes calls from
torch straight to the communicator's queue.
"""

import os
import threading
import warnings
import weakref
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from allreduce_bench.errors import ArbError, InputError, Unsupported
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.api import torch_build
from allreduce_bench.runtime.choosing import require_known
from allreduce_bench.runtime.communicator import started
from allreduce_bench.runtime.hosts import Placement
from allreduce_bench.runtime.joining import join
from allreduce_bench.runtime.planning import STABLE, Planner, SizeClassPlans, one_algorithm
from allreduce_bench.runtime.rendezvous import unused_part
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.topology.load import load_topology

NAME = "arb"
# The assumed bandwidths within a host and between hosts, in GB/s. Only their ratio guides planning.
_HOSTS = "rail:intra=10,nic=1"
_CALLBACK_THREADS = 2  # c10d/completions.hpp says why
_groups = weakref.WeakSet["BackendState"]()  # of this process


@dataclass(frozen=True)
class GroupRequest:
    """A request holds what torch tells a backend about a new group, and this rank's place in it."""

    store: Any
    rank: int
    size: int
    timeout: timedelta
    name: str
    global_ranks: list[int]  # empty for the default group

    @property
    def global_rank(self) -> int:
        return self.global_ranks[self.rank] if self.global_ranks else self.rank

    def connect(self, store: Any, purpose: str) -> GlooTransport:
        members = Members.of_group(self.rank, self.size, self.timeout.total_seconds())
        return GlooTransport.connect(dist.PrefixStore(purpose, store), members)


def create_backend(options: Any, backend_options: Any = None) -> Any:
    """Return the backend for a new process group. torch calls this with the group's `options`."""
    request = GroupRequest(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.group_id,
        list(options.global_ranks_in_group),
    )
    return _backend(request, torch_private.group_to_record(options))


def group_of(process_group: Any) -> "BackendState | None":
    """Return the `BackendState` of a torch process group, or None if it has another backend."""
    return torch_build.load().group_of(torch_private.host_backend_of(process_group))


def lost_ranks(group: Any = None) -> list[int]:
    """After an error, return the ranks of `group` that are gone, for `dist.shrink_group`.

    Every survivor must call this, and all get the same answer. The call makes `group` fail, if it
    has not failed yet. If `group` is the default group, all other arb groups of this process fail
    too, because a survivor may be waiting in one of them.
    """
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or not (ours := group_of(group)):
        raise ValueError("lost_ranks needs a process group of the arb backend that has this rank")
    if group is dist.group.WORLD:
        for each in list(_groups):
            each.communicator.abort("asked which ranks are lost")
    try:
        return ours.joined.lost_ranks()
    except ArbError as error:
        raise dist.DistBackendError(f"arb: {error}") from None


def _token_of(backend: Any) -> str | None:
    """Return the random string that identifies the group of `backend`; None if it is not arb's."""
    ours = torch_build.load().group_of(backend)
    return ours.joined.losses.token if ours else None


def _backend(request: GroupRequest, to_record: Any = None) -> Any:
    """Connect the ranks of a new group, and return arb's backend for it.

    If any rank cannot build the C++ extension, warn and return a plain Gloo backend instead.
    `to_record` is the new process group if torch's flight recorder should show its calls, and
    otherwise None.
    """
    try:
        store = unused_part(
            request.store, request.rank, request.size, request.timeout.total_seconds()
        )
        direct = request.connect(store, "direct")
        if obstacle := _first_obstacle(direct):
            _warn_of_fallback(obstacle)
            torch_private.name_gloo_group(direct.group, request.name, request.global_ranks)
            return direct.group
        in_turn = request.connect(store, "in_turn")
        group = BackendState(request, in_turn, direct, to_record)
    except ArbError as error:
        raise dist.DistBackendError(f"arb: {error}") from None
    # If Gloo had the group's own name, the flight recorder would list each call of Gloo's twice.
    gloos_name = request.name if to_record is None else f"{request.name}:gloo"
    torch_private.name_gloo_group(in_turn.group, gloos_name, request.global_ranks)
    torch_private.pass_views_to(NAME)
    return torch_build.load().make_backend(
        group,
        group.communicator.queue.address,
        in_turn.group,
        direct.group,
        group.completions,
        request.timeout,
        gloos_name,
    )


def _first_obstacle(transport: GlooTransport) -> str:
    """Load the C++ extension on all ranks, and return why one rank could not, or "" if all could.

    The extension is compiled first if it is not in the cache.
    """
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


class BackendState:
    """This class is the Python state of one process group of the arb backend.

    The C++ backend in backend.cpp holds the object, and calls its public methods.
    """

    def __init__(
        self, request: GroupRequest, in_turn: GlooTransport, direct: GlooTransport, to_record: Any
    ) -> None:
        """Set up the group over two Gloo transports.

        `in_turn` serves the collectives, which run in the queue's order. `direct` carries the
        user's sends and receives, which must not wait in that queue.
        """
        self._request, self._to_record = request, to_record
        self._asked = os.environ.get("ARB_TRANSPORT", "").strip().lower() or None
        self.joined = joined = join(
            in_turn, self._read_variables, self._asked, request.global_rank == 0
        )
        self.communicator = joined.communicator
        self.communicator.transports.append(direct)
        plans = SizeClassPlans(Planner(joined, self._registry, self._topology), self._spec)
        self.communicator.in_python = plans.plan_and_run
        self.completions = torch_build.load().Completions()
        self._threads = [started(self.completions.run) for _ in range(_CALLBACK_THREADS)]
        self.communicator.at_release(self._end_callbacks)
        _groups.add(self)

    def _end_callbacks(self) -> None:
        """Stop the threads that run the callbacks of futures, and wait for the last callbacks.

        If a callback is itself closing the group, do not wait, because that would deadlock.
        """
        self.completions.stop()
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def start_recording(self) -> None:
        process_group, self._to_record = self._to_record, None
        if process_group is not None:
            self.communicator.at_release(torch_private.attach_flight_recorder(process_group))

    def _read_variables(self, placement: Placement) -> str:
        require_known(self._asked, "ARB_TRANSPORT")
        runs = placement.runs
        has_levels = placement.has_even_hosts and runs[0] > 1
        self._topology = load_topology(_HOSTS if has_levels else "full", self._request.size, runs)
        try:
            named = os.environ.get("ARB_ALGO")
            self._spec = one_algorithm(named) if named else STABLE
            files = os.environ.get("ARB_PLUGINS", "").split(os.pathsep)
            self._registry = Registry.load([Path(file).expanduser() for file in files if file])
            self._registry.expand([self._spec], self._topology)
        except ArbError as refusal:
            raise InputError(f"ARB_ALGO or ARB_PLUGINS: {refusal}") from None
        return f"ARB_ALGO={self._spec}" + (f", ARB_TRANSPORT={self._asked}" if self._asked else "")

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.communicator.abort()

    def close(self) -> None:
        self.joined.close()

    def shrink(self, excluded: list[int], timeout: timedelta) -> Any:
        """Return the backend of a new group without the `excluded` ranks.

        Only the remaining ranks call this.
        """
        torch_private.repair_shrunken_groups(_token_of)
        request, name = self._request, f"{self._request.name}:shrunk"

        def connect(kept: list[int], store: Any) -> Any:
            global_ranks = (
                [request.global_ranks[rank] for rank in kept] if request.global_ranks else []
            )
            rank = kept.index(request.rank)
            return _backend(GroupRequest(store, rank, len(kept), timeout, name, global_ranks))

        try:
            return self.joined.losses.regroup(excluded, connect)
        except ArbError as error:
            raise dist.DistBackendError(f"arb: {error}") from None

    def split(self, store: Any, ranks: list[int], timeout: timedelta, name: str) -> Any:
        """Return the backend of a new subgroup of `ranks`, which are numbered as in this group."""
        request = self._request
        global_ranks = [
            request.global_ranks[rank] if request.global_ranks else rank for rank in ranks
        ]
        return _backend(
            GroupRequest(store, ranks.index(request.rank), len(ranks), timeout, name, global_ranks)
        )
