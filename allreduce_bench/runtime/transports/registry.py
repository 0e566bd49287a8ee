"""The transports that can run over a user's process group or communicator."""

from typing import Any

from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.runtime.transports.mpi import MpiTransport
from allreduce_bench.runtime.transports.nccl import NcclTransport

# Where two serve the same device, the later one is taken.
TRANSPORTS: tuple[type[Transport], ...] = (GlooTransport, MpiTransport, NcclTransport)


def transports_for(group: Any) -> dict[str, type[Transport]]:
    """Return the transport class for each device, such as "cpu", that a user's `group` supports.

    The result is empty if no transport can run over `group`.
    """
    return {device: kind for kind in TRANSPORTS for device in kind.serves(group)}
