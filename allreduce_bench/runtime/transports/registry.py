"""The transports that can run over a user's process group or communicator."""

from typing import Any

from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.runtime.transports.mpi import MpiTransport
from allreduce_bench.runtime.transports.nccl import NcclTransport

# Where two serve the same device, the later one is taken.
TRANSPORTS: tuple[type[Transport], ...] = (GlooTransport, MpiTransport, NcclTransport)


def transports_for(group: Any) -> dict[str, type[Transport]]:
    """Return, for each device, the transport to `adopt` the group with. Empty if none serves it."""
    return {device: kind for kind in TRANSPORTS for device in kind.serves(group)}
