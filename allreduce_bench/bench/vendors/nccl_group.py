"""This module holds the NCCL transport of `arb run`, which uses a torch process group.

arb's own algorithms and NCCL's built-in collectives both run on that group.
"""

import contextlib
import threading
from typing import Any

from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.runtime.transports.nccl import NcclTransport, device_of, uses_nccl

_DEFAULT_GROUP = threading.Lock()  # torch has one per process, and aborts come from other threads


class GroupTransport(NcclTransport):
    """This NCCL transport uses a torch process group that arb itself has created.

    Since the group does not belong to a user's program, `abort` may destroy it.
    """

    def __init__(self, members: Members, group: Any) -> None:
        import torch

        self.group, device = group, device_of(group)
        super().__init__(members, group._get_backend(torch.device(device)), device)

    def abort(self) -> None:
        """Abort this transport, and end its process group if that is torch's default group.

        torch then aborts all other groups too, so that no group is left waiting for another.
        """
        Transport.abort(self)
        end_default_group(self.group)


def end_default_group(group: Any) -> None:
    """Abort and destroy `group`, if it is still torch's default process group.

    If another thread is already doing so, wait until that thread has finished.
    """
    import torch.distributed as dist

    with _DEFAULT_GROUP:
        if group is None or group is not dist.group.WORLD:
            return
        if uses_nccl(group):  # destroying it would wait for dead peers
            with contextlib.suppress(RuntimeError):
                dist.distributed_c10d._abort_process_group(group)
        if dist.is_initialized():
            dist.destroy_process_group()
