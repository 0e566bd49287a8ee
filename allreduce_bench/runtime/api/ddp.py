"""A communication hook for torch's DistributedDataParallel."""

# DDP compares the hook's annotations with the real types, so they must not be postponed.
import torch
import torch.distributed as dist

from allreduce_bench.runtime.api.allreduce import Allreduce


def ddp_hook(allreduce: Allreduce, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients: `model.register_comm_hook(Allreduce(), ddp_hook)`."""
    gradients = allreduce(bucket.buffer(), "avg")
    devices: list[int | str | torch.device] = [gradients.device] if gradients.is_cuda else []
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
    future.set_result(gradients)
    return future
