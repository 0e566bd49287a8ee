"""On three ranks, make each call beyond allreduce once, and write rank 1's trace."""

import sys

import torch
import torch.distributed as dist

import allreduce_bench.torch_backend  # noqa: F401

dist.init_process_group(sys.argv[1])
rank = dist.get_rank()
with torch.profiler.profile(record_shapes=True) as profile:
    dist.broadcast(torch.zeros(11), 2)
    dist.reduce(torch.zeros(12), 1)
    dist.barrier()
    dist.all_to_all_single(torch.zeros(21), torch.zeros(21))
    dist.all_to_all_single(torch.zeros(3 * rank + 3), torch.zeros(6), [rank + 1] * 3, [1, 2, 3])
    send = dist.P2POp(dist.isend, torch.zeros(13), (rank - 1) % 3)
    receive = dist.P2POp(dist.irecv, torch.zeros(13), (rank + 1) % 3)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    if rank > 0:  # a pipeline, whose two messages are not a sendrecv
        dist.recv(torch.zeros(14), rank - 1)
    if rank < 2:
        dist.send(torch.zeros(14), rank + 1)
if rank == 1:
    profile.export_chrome_trace("trace.json")
dist.destroy_process_group()
