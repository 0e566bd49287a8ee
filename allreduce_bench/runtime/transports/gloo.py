"""Messages over Gloo, through a ProcessGroupGloo of our own."""

import contextlib
import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.runtime import machine
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.torch_groups import libraries_of
from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.schedule.tape import TAGS
from allreduce_bench.topology.graph import Costs


class GlooTransport(Transport):
    name = "gloo"
    costs = Costs(latency=100e-6, overhead=50e-6, reduce_rate=5e9)

    def __init__(self, members: Members, store: Any) -> None:
        """Connect through one of torch's stores."""
        import torch
        import torch.distributed as dist

        super().__init__(members)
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
        """It gets connections of its own, since a timeout closes all of a group's."""
        import torch.distributed as dist

        store = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore(f"arb/{store.add(f'arb/connections/{group.rank()}', 1)}", store)
        return cls.connect(store, Members.of_group(group.rank(), group.size(), timeout))

    @classmethod
    def connect(cls, store: Any, members: Members) -> "GlooTransport":
        """In a user's program."""
        made: Future[GlooTransport] = Future()

        def connect() -> None:
            machine.forgo_preemption()  # Gloo's threads inherit it, and the user's do not
            try:
                made.set_result(cls(members, store))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        return made.result()

    def close(self) -> None:
        """Gloo's threads can abort a process if they still run while the interpreter ends."""
        self.group = None

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        return (self.group.send if outgoing else self.group.recv)([memory.raw], peer, tag)

    def wait(self, request: Any) -> None:
        request.wait(timedelta(seconds=self.members.timeout))

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        found = [np.empty_like(mine) for _ in self.members.nodes]
        work = self.group.allgather([[Buffer(each).raw for each in found]], [Buffer(mine).raw])
        self.poll(work.is_completed, work)
        work.wait()
        return found

    def abort(self) -> None:
        # A stuck wait ignores the group's abort(). But any timeout closes all of the group's
        # connections, so a receive that nobody answers frees it. Closed peers refuse at once.
        super().abort()
        if (group := self.group) is None:
            return
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                nothing = [Buffer.allocate(1).raw]
                group.recv(nothing, peer, TAGS).wait(timedelta(milliseconds=1))
