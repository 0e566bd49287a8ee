"""Train one model twice, with stock DDP and with arb's hook, and compare the weights.

torchrun --standalone --nproc-per-node 2 examples/ddp.py [ALGORITHM [cuda]]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from allreduce_bench import Allreduce, ddp_hook


def train(device, allreduce=None):
    """Returns the weights, and the first and last loss."""
    torch.manual_seed(0)
    layers = nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), bucket_cap_mb=0.1)
    if allreduce:
        model.register_comm_hook(allreduce, ddp_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(1 + dist.get_rank())  # each rank has data of its own
    losses = []
    for _ in range(30):
        inputs = torch.randn(64, 32).to(device)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return nn.utils.parameters_to_vector(model.parameters()).detach(), losses[0], losses[-1]


def main(algo="auto", device="cpu"):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    stock, _, _ = train(device)
    with Allreduce(algo=algo) as allreduce:
        weights, first, last = train(device, allreduce)
        plans = ", ".join(sorted(set(allreduce.plans.values())))
    difference = (weights - stock).abs().max().item()
    if dist.get_rank() == 0:
        print(f"{plans} over {allreduce.transport}: the loss fell from {first:.3f} to {last:.3f}")
        print(f"largest difference from stock DDP's weights: {difference:.1e}")
    dist.destroy_process_group()
    return 0 if difference < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
