"""Import this, and `torch.distributed.init_process_group("arb")` runs collectives on arb.

ARB_ALGO names the algorithm, and ARB_PLUGINS lists files of your own, as PATH lists folders.
"""

import functools
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from allreduce_bench.errors import ArbError, InputError
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.api.elastic import Elastic
from allreduce_bench.runtime.api.group import Connection
from allreduce_bench.runtime.api.plans import Plans, one_algorithm
from allreduce_bench.runtime.api.process_group import NAME, ArbGroup, Backends, with_backends
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.gloo import GlooTransport
from allreduce_bench.topology.load import load_topology

__all__: list[str] = []

_Kind = dist.ProcessGroup.BackendType
# Of links within a host and between hosts, in GB/s. Only their ratio guides the choice of a plan.
_HOSTS = "rail:intra=10,nic=1"


def _create(group: Any, options: Any) -> Any:
    # torch makes no other backend for a group of Python's, nor says which were asked for.
    asked = sys._getframe(1).f_locals["backend_config"].get_device_backend_map()
    rank, size, timeout = group.group_rank, group.group_size, group.timeout
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("direct", group.store), rank, size, timeout)
    members = Members.of_group(rank, size, timeout.total_seconds())
    try:
        connection = Connection(ours := GlooTransport.connect(group.store, members))
        if not connection.is_native:
            connection.close()
            _warn_of_fallback()
            return gloo
        elastic = _elastic(connection)
    except ArbError as error:
        raise dist.DistBackendError(f"arb: {error}") from None
    backends: Backends = dict.fromkeys(("cpu", "cuda"), (_Kind.GLOO, gloo))
    for device, name in asked.items():
        if name not in (NAME, dist.Backend.GLOO):
            backends[device] = _Kind.NCCL, _nccl(name, group, options)

    def plain(backends: Backends) -> Any:
        return with_backends(dist.ProcessGroup(group.store, rank, size), backends)

    return ArbGroup(elastic, plain({"cpu": (_Kind.GLOO, ours.group)}), plain(backends), backends)


def _elastic(connection: Connection) -> Elastic:
    ranks, hosts = connection.control.members.ranks, connection.hosts
    topology = load_topology(
        _HOSTS if connection.has_even_hosts and hosts[0] > 1 else "full", ranks, hosts
    )
    try:
        spec = one_algorithm(os.environ.get("ARB_ALGO") or "auto")
        files = os.environ.get("ARB_PLUGINS", "").split(os.pathsep)
        registry = Registry.load([Path(file).expanduser() for file in files if file])
        registry.expand([spec], topology)
    except ArbError as refusal:
        connection.agree(InputError(f"ARB_ALGO or ARB_PLUGINS: {refusal}"))
    connection.agree(f"ARB_ALGO={spec}")
    return Elastic(Plans(connection, registry, topology, connection.choose_transport(None)), spec)


def _nccl(name: str, group: Any, options: Any) -> Any:
    if name != dist.Backend.NCCL:
        raise dist.DistBackendError(f"arb: it goes with nccl or gloo, not with {name}")
    if not dist.is_nccl_available():
        raise dist.DistBackendError('arb: this torch has no NCCL; use init_process_group("arb")')
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = group.timeout, group.group_id
    options.global_ranks_in_group = group.global_ranks_in_group
    store = dist.PrefixStore("nccl", group.store)
    return dist.ProcessGroupNCCL(store, group.group_rank, group.group_size, options)


@functools.cache
def _warn_of_fallback() -> None:
    warnings.warn(
        "arb: a rank lacks the C core, so Gloo runs every call; install a C compiler and install "
        "arb again",
        stacklevel=1,
    )


@functools.wraps(_monitored := dist.monitored_barrier)
def _monitored_barrier(
    group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
) -> Any:
    """torch refuses this call by the backend's name."""
    if group is dist.GroupMember.NON_GROUP_MEMBER or NAME not in dist.get_backend(group):
        return _monitored(group, timeout, wait_all_ranks)
    limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    limit = limit or distributed_c10d.default_pg_timeout
    group = group or distributed_c10d._get_default_group()
    return group.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
dist.monitored_barrier = distributed_c10d.monitored_barrier = _monitored_barrier
