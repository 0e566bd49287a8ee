"""The torch backend answers as Gloo does, and has sockets only to the ranks of other hosts."""

import socket
import sys
from pathlib import Path

import torch.distributed as dist

import allreduce_bench.torch_backend  # noqa: F401
from allreduce_bench.runtime.api.torch_group import group_of

sys.path.insert(0, str(Path(__file__).parent.parent))
from call_sequences import require_gloos_answers

dist.init_process_group("arb")
gloo = dist.new_group(backend="gloo")
for number in range(3):
    require_gloos_answers(number, dist.group.WORLD, gloo)
dist.all_gather_object(hosts := [None] * dist.get_world_size(), socket.gethostname())
ours = group_of(dist.group.WORLD)
peers = ours.communicator.transport.sockets._connections
assert ours.joined.transport == "shm+tcp"
assert peers and all(hosts[peer] != socket.gethostname() for peer in peers)
dist.barrier()
print("right on every rank")
dist.destroy_process_group()
