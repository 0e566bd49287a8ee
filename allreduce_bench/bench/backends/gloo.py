"""Gloo, through torch.distributed's process groups."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.cluster.interfaces import Interface, holding
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.backend import Backend, Members, Needs, Store
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Direct, Reduction
from allreduce_bench.runtime.torch_groups import libraries_of, load_torch, reduce_op, require_torch
from allreduce_bench.schedule.tape import TAGS
from allreduce_bench.topology.graph import Costs

_INTERFACES = "GLOO_SOCKET_IFNAME"


class Gloo(Backend):
    name = "gloo"
    preference = 1
    vendor_names: ClassVar = {
        ALLREDUCE: "Gloo allreduce",
        REDUCE_SCATTER: "Gloo reduce-scatter",
        ALLGATHER: "Gloo allgather",
    }
    copies_first = notices = True
    costs = Costs(latency=100e-6, overhead=50e-6, reduce_rate=5e9)
    variables = "(TORCH_)?GLOO_"

    def __init__(self, members: Members, store: Any) -> None:
        """Connect through one of torch's stores."""
        import torch
        import torch.distributed as dist

        super().__init__(members)
        self.library = f"Gloo (torch {torch.__version__})"
        self._store, self._copies = store, itertools.count()  # C++ would not keep its Python half

        def group(name: str, size: int) -> Any:
            own, limit = dist.PrefixStore(name, store), timedelta(seconds=members.timeout)
            return dist.ProcessGroupGloo(own, members.index[members.node], size, limit)

        self._ranks = self._everyone = group("everyone", len(members.nodes))
        if members.ranks < len(members.nodes):
            self._ranks = None if members.is_helper else group("ranks", members.ranks)

    @classmethod
    def is_default(cls, launcher: Launcher | None, gpu_each: bool) -> bool:
        return True

    @classmethod
    def require(cls, needs: Needs) -> None:
        require_torch()

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        lacks = "torch exposes one allreduce of it, and one of each half; use --backend mpi or nccl"
        return Library("Gloo", environment, lacks)

    @classmethod
    def preload(cls) -> None:
        load_torch()

    @classmethod
    def prefer(cls, usual: list[Interface]) -> None:
        """By itself it would look up the host's name, which often leads to loopback."""
        if usual and not os.environ.get(_INTERFACES):
            os.environ[_INTERFACES] = usual[0].name

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        named = os.environ.get(_INTERFACES, "").split(",")
        return [each for each in interfaces if each.name in named] or holding(address, interfaces)

    @classmethod
    def join(cls, members: Members, needs: Needs, store: Store, address: str) -> "Gloo":
        """Over the control channel: no port to open, and no rank to outlive."""
        load_torch()
        import torch.distributed as dist

        class Through(dist.Store):
            def set(self, key: str, value: Any) -> None:
                store.put(key, value)

            def get(self, key: str) -> bytes:
                return store.get([key])[0]

            def wait(self, keys: list[str], timeout: Any = None) -> None:
                store.get(keys)

        machine.forgo_preemption()
        return cls(members, Through())

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        return cls.devices if libraries_of(group) else ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "Gloo":
        """It gets connections of its own, since a timeout closes all of a group's."""
        import torch.distributed as dist

        store = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore(f"arb/{store.add(f'arb/connections/{group.rank()}', 1)}", store)
        return cls.connect(store, Members.of_group(group.rank(), group.size(), timeout))

    @classmethod
    def connect(cls, store: Any, members: Members) -> "Gloo":
        """In a user's program."""
        made: Future[Gloo] = Future()

        def connect() -> None:
            machine.forgo_preemption()  # Gloo's threads inherit it, and the user's do not
            try:
                made.set_result(cls(members, store))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        return made.result()

    @property
    def group(self) -> Any:
        """torch's ProcessGroupGloo."""
        return self._everyone

    def close(self) -> None:
        """Gloo's threads can abort a process if they still run while the interpreter ends."""
        self._everyone = self._ranks = None

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        return (self._everyone.send if outgoing else self._everyone.recv)([memory.raw], peer, tag)

    def wait(self, request: Any) -> None:
        request.wait(timedelta(seconds=self.members.timeout))

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        import torch.distributed as dist

        from allreduce_bench.runtime.executor import divider

        kind, ranks = reduction.collective, self._ranks
        given, owed = (each.tensor(reduction.dtype) for each in (operands.input, operands.output))
        options = dist.AllreduceOptions() if kind.gathers else dist.ReduceScatterOptions()
        options.reduceOp = reduce_op(reduction.combine)
        if kind == ALLREDUCE:
            start = partial(ranks.allreduce, [owed], options)
        elif kind == REDUCE_SCATTER:
            start = partial(ranks._reduce_scatter_base, owed, given, options)
        else:
            start = partial(ranks._allgather_base, owed, given)
        divide = divider(operands.output, reduction)
        copies = kind == ALLREDUCE and not reduction.in_place

        def call() -> None:
            if copies:
                owed.copy_(given)
            start().wait()
            if reduction.op == "avg":  # as Gloo's own average does, in the versions that have one
                divide()

        return Direct(operands, call)

    def barrier(self) -> Callable[[], None]:
        return lambda: self._ranks.barrier().wait()

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        found = [np.empty_like(mine) for _ in self.members.nodes]
        work = self._everyone.allgather([[Buffer(each).raw for each in found]], [Buffer(mine).raw])
        self.poll(work.is_completed, work)
        work.wait()
        return found

    def duplicate(self) -> Backend:
        import torch.distributed as dist

        return Gloo(self.members, dist.PrefixStore(f"copy{next(self._copies)}", self._store))

    def split(self, groups: Sequence[Sequence[int]]) -> Backend:
        import torch.distributed as dist

        number, members = self.members.among(groups)
        return Gloo(members, dist.PrefixStore(f"group{next(self._copies)}.{number}", self._store))

    def abort(self) -> None:
        # A stuck wait ignores the group's abort(). But any timeout closes all of the group's
        # connections, so a receive that nobody answers frees it. Closed peers refuse at once.
        super().abort()
        for group in {self._everyone, self._ranks} - {None}:
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    nothing = [Buffer.allocate(1).raw]
                    group.recv(nothing, peer, TAGS).wait(timedelta(milliseconds=1))
