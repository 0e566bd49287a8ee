"""A run uses NCCL through one of torch's process groups, for schedules and NCCL's own calls."""

import contextlib
import threading
from typing import Any

from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.runtime.transports.nccl import NcclTransport, device_of, uses_nccl

_DEFAULT_GROUP = threading.Lock()  # torch has one per process, and aborts come from other threads


class GroupTransport(NcclTransport):
    """This transport sends on a process group that arb created, and that arb may therefore end."""

    def __init__(self, members: Members, group: Any) -> None:
        import torch

        self.group, device = group, device_of(group)
        super().__init__(members, group._get_backend(torch.device(device)), device)

    def abort(self) -> None:
        """Abort the default group. torch aborts all others with it, so none waits for another."""
        Transport.abort(self)
        end_default_group(self.group)


def end_default_group(group: Any) -> None:
    """End `group` if it is still torch's default group. Wait for any other thread that does so."""
    import torch.distributed as dist

    with _DEFAULT_GROUP:
        if group is None or group is not dist.group.WORLD:
            return
        if uses_nccl(group):  # destroying it would wait for dead peers
            with contextlib.suppress(RuntimeError):
                dist.distributed_c10d._abort_process_group(group)
        if dist.is_initialized():
            dist.destroy_process_group()
