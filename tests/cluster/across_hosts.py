"""The torch backend answers as Gloo does, and sends nothing to a rank of its own host."""

import socket
import sys
from pathlib import Path

import torch.distributed as dist

import allreduce_bench.torch_backend  # noqa: F401
from allreduce_bench.runtime.transports.base import FIRST_TAG
from allreduce_bench.runtime.transports.gloo import GlooTransport

sys.path.insert(0, str(Path(__file__).parent.parent))
from call_sequences import require_gloos_answers

peers, start = set(), GlooTransport.start


def start_and_note(self, outgoing, memory, peer, tag):
    if tag >= FIRST_TAG:  # the tags below are for setting up
        peers.add(peer)
    return start(self, outgoing, memory, peer, tag)


GlooTransport.start = start_and_note

dist.init_process_group("arb")
gloo = dist.new_group(backend="gloo")
for number in range(3):
    require_gloos_answers(number, dist.group.WORLD, gloo)
dist.all_gather_object(hosts := [None] * dist.get_world_size(), socket.gethostname())
assert peers and all(hosts[peer] != socket.gethostname() for peer in peers)
dist.barrier()
print("right on every rank")
dist.destroy_process_group()
