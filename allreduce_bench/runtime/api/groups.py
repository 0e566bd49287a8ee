"""What a user may pass as a group: a torch process group, a DeviceMesh or an MPI communicator."""

import sys
from dataclasses import dataclass
from typing import Any

from allreduce_bench.errors import InputError
from allreduce_bench.runtime.rendezvous import unused_part
from allreduce_bench.runtime.torch_groups import libraries_of
from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.runtime.transports.registry import transports_for


@dataclass(frozen=True)
class UsersGroup:
    handle: Any
    libraries: dict[str, type[Transport]]  # the transport class for each device

    def connect(self, timeout: float) -> Transport:
        """Open arb's own connections among the members, for data on the CPU."""
        return self.libraries["cpu"].adopt(self.handle, timeout)

    @property
    def can_shrink(self) -> bool:
        return self.libraries["cpu"] is GlooTransport

    def among(self, rank: int, size: int, store: Any) -> "Survivors":
        """Return the group of the `size` survivors of this group, who connect through `store`.

        `rank` is this process's rank among the survivors.
        """
        libraries: dict[str, type[Transport]] = dict.fromkeys(GlooTransport.devices, GlooTransport)
        return Survivors(store, libraries, rank, size, self.is_first_rank)

    @property
    def is_world(self) -> bool:
        """Whether it is torch's default group."""
        dist = sys.modules.get("torch.distributed")
        return dist is not None and self.handle is dist.group.WORLD

    @property
    def is_first_rank(self) -> bool:
        """Whether this process is rank 0 of the whole job."""
        if libraries_of(self.handle):
            return sys.modules["torch.distributed"].get_rank() == 0
        return sys.modules["mpi4py.MPI"].COMM_WORLD.rank == 0


@dataclass(frozen=True)
class Survivors(UsersGroup):
    """This group holds the surviving ranks of a failed group. Its `handle` is a torch store."""

    rank: int
    size: int
    was_first_rank: bool

    def connect(self, timeout: float) -> Transport:
        store = unused_part(self.handle, self.rank, self.size, timeout)
        return GlooTransport.connect(store, Members.of_group(self.rank, self.size, timeout))

    @property
    def is_first_rank(self) -> bool:
        return self.was_first_rank


def resolve(group: Any) -> UsersGroup:
    """Check the `group` that a user passed, and return it with the transports that can use it.

    None stands for torch's default group. This function imports neither torch nor mpi4py: a caller
    that holds a group has already imported its library.
    """
    if isinstance(group, UsersGroup):
        return group
    if group is None:
        dist = sys.modules.get("torch.distributed")
        group = dist.group.WORLD if dist else None
    if group is None:
        raise InputError(
            "torch has no default process group; call torch.distributed.init_process_group "
            "first, or pass an mpi4py communicator"
        )
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if meshes and isinstance(group, meshes.DeviceMesh):
        if group.ndim > 1:
            raise InputError(f"the mesh has {group.ndim} dimensions; pass one, as mesh[name]")
        group = group.get_group()
    if not (libraries := transports_for(group)):
        raise InputError(
            f"{group!r} is not a group that this rank belongs to; pass a torch process group "
            "or an mpi4py intracommunicator, on its members only"
        )
    return UsersGroup(group, libraries)
