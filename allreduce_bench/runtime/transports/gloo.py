"""The Gloo transport, which sends through a ProcessGroupGloo that is separate from the user's."""

import contextlib
import threading
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime import machine, torch_private
from allreduce_bench.runtime.background import in_background
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.side_channels import SideChannel, StoreChannel
from allreduce_bench.runtime.torch_groups import libraries_of, own_store
from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.topology.graph import Costs

# No message may have this tag: Gloo ends the process if one is longer than its receive.
ABORT_TAG = (1 << 31) - 1


class GlooTransport(Transport):
    name = "gloo"
    interfaces_variable = "GLOO_SOCKET_IFNAME"
    prefers_sockets = True
    costs = Costs(latency=100e-6, overhead=50e-6, reduce_rate=5e9)

    @classmethod
    def traits(cls) -> Traits:
        """Return what the planner needs to know about this transport.

        Within one host the cores move Gloo's bytes, so cutting a vector into chunks gains nothing.
        """
        return Traits(cls.name, cls.costs, replace(cls.costs, by_cores=True), cls.tags)

    def __init__(self, members: Members, store: Any) -> None:
        """Connect the members through `store`, which is one of torch's key-value stores."""
        import torch
        import torch.distributed as dist

        super().__init__(members, largest_tag=ABORT_TAG - 1)
        self.library = f"Gloo (torch {torch.__version__})"
        self.store = store  # C++ would not keep the Python half of a store
        own, limit = dist.PrefixStore("everyone", store), timedelta(seconds=members.timeout)
        rank, size = members.index[members.node], len(members.nodes)
        self.group: Any = dist.ProcessGroupGloo(own, rank, size, limit)

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        return cls.devices if libraries_of(group) else ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "GlooTransport":
        """Return a transport with new Gloo connections among the members of `group`.

        The user's connections are not reused, because a Gloo timeout closes all connections of the
        group in which it happens.
        """
        return cls.connect(
            own_store(group, timeout), Members.of_group(group.rank(), group.size(), timeout)
        )

    @classmethod
    def connect(cls, store: Any, members: Members) -> "GlooTransport":
        """Connect `members` through `store`, and return the transport.

        A temporary thread does the connecting. So Gloo's threads inherit the scheduling policy that
        `forgo_preemption` sets, and the user's threads keep their own.
        """

        def connect() -> GlooTransport:
            machine.forgo_preemption()  # only Gloo's threads inherit this policy
            return cls(members, store)

        return in_background(connect).result()

    def side_channel(self, token: str) -> SideChannel:
        return StoreChannel(self.store, token, self.members.ranks)

    def lasting_store(self) -> Any:
        return self.store

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        if self.group is not None:  # Gloo's own collectives have a timeout too
            torch_private.set_timeout(self.group, timedelta(seconds=seconds))

    def close(self) -> None:
        """Free the Gloo group now, because at exit its threads could abort the process."""
        if self.abandoned:
            self.abort()  # once the connections are closed, no message can land any more
            self.abandoned.clear()
        self.group = self.store = None
        super().close()

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        return (self.group.send if outgoing else self.group.recv)([memory.raw], peer, tag)

    def wait(self, request: Any) -> None:
        self.wait_within(request, self.timeout)

    def wait_within(self, request: Any, seconds: float) -> None:
        request.wait(timedelta(seconds=seconds))

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """Return every node's bytes, using point-to-point messages.

        Gloo's own all-gather would appear in torch's flight recorder as if the user had called it.
        On the main thread, a background thread does the work, so that signal handlers can still
        run.
        """
        gather = partial(super().allgather, mine)
        is_main = threading.current_thread() is threading.main_thread()
        return in_background(gather).result() if is_main else gather()

    def abort(self) -> None:
        # A stuck wait ignores the group's abort(). But any timeout closes all of the group's
        # connections, and that ends the wait. So post a receive that nobody answers, and let it
        # time out. A receive on a connection that is already closed fails at once.
        super().abort()
        if (group := self.group) is None:
            return
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                nothing = [Buffer.allocate(1).raw]
                group.recv(nothing, peer, ABORT_TAG).wait(timedelta(milliseconds=1))
