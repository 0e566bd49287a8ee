"""This backend starts Gloo. Its ranks exchange their addresses through the coordinator."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from allreduce_bench.bench.backends.base import Backend, Needs, Store
from allreduce_bench.bench.cluster.interfaces import Interface, holding
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.cluster.torch_loading import load_torch, require_torch
from allreduce_bench.bench.vendors.gloo_calls import GlooCalls
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.gloo import GlooTransport

_INTERFACES = GlooTransport.interfaces_variable


class Gloo(Backend):
    """This is torch's Gloo library, the default when no other backend suits the run better."""

    name = "gloo"
    preference = 1
    transport_type, calls_type = GlooTransport, GlooCalls
    notices = True
    variables = "(TORCH_)?GLOO_"

    transport: GlooTransport

    def __init__(self, transport: GlooTransport) -> None:
        super().__init__(transport)
        self._offspring = itertools.count()  # numbers its duplicates and splits

    @classmethod
    def is_default(cls, launcher: Launcher | None, gpu_each: bool) -> bool:
        return True

    @classmethod
    def require(cls, needs: Needs) -> None:
        require_torch()

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        lacks = (
            "torch offers only one algorithm for each of Gloo's collectives; "
            "use --backend mpi or nccl"
        )
        return Library("Gloo", environment, lacks)

    @classmethod
    def preload(cls) -> None:
        load_torch()

    @classmethod
    def prefer(cls, usual: list[Interface]) -> None:
        """Set GLOO_SOCKET_IFNAME to the first of the `usual` interfaces, unless it is set.

        Without that variable, Gloo uses the address of the host's name, which is often a loopback
        address.
        """
        if usual and not os.environ.get(_INTERFACES):
            os.environ[_INTERFACES] = usual[0].name

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        named = os.environ.get(_INTERFACES, "").split(",")
        return [each for each in interfaces if each.name in named] or holding(address, interfaces)

    @classmethod
    def join(cls, members: Members, needs: Needs, store: Store, address: str) -> "Gloo":
        """Form a new Gloo group. The nodes exchange their addresses through `store`.

        Unlike torch's TCPStore, `store` needs no further open port, and survives the death of any
        rank.
        """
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
        return cls(GlooTransport(members, Through()))

    def duplicate(self) -> Backend:
        return self._connect(self.members, f"copy{next(self._offspring)}")

    def split(self, groups: Sequence[Sequence[int]]) -> Backend:
        number, members = self.members.among(groups)
        return self._connect(members, f"group{next(self._offspring)}.{number}")

    def _connect(self, members: Members, prefix: str) -> Backend:
        import torch.distributed as dist

        return Gloo(GlooTransport(members, dist.PrefixStore(prefix, self.transport.store)))
