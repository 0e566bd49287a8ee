"""Train a DDP model, and go on with the ranks that are left whenever one is lost.

torchrun ends all ranks when one dies, so use a launcher that does not, such as:

    srun --no-kill -K0 bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS \
        MASTER_ADDR=node1 MASTER_PORT=29500 python examples/survivors.py 2000'
"""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from allreduce_bench.torch_backend import lost_ranks


def new_model():
    model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def rebuilt(model, optimizer, step):
    """Give all ranks a fresh copy of rank 0's state.

    A failed call may have ended on some ranks and not on others, so they can be a step apart. The
    old DDP wrapper has hooks on the old parameters, and those still name the old group.
    """
    state = [copy.deepcopy((model.state_dict(), optimizer.state_dict(), step))]
    dist.broadcast_object_list(state, src=0)
    weights, momentum, step = state[0]
    model, optimizer = new_model()
    model.load_state_dict(weights)
    optimizer.load_state_dict(momentum)
    return model, optimizer, step


def train_one_step(parallel, optimizer):
    inputs = torch.randn(64, 32)
    loss = nn.functional.mse_loss(parallel(inputs), inputs[:, :4].sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()  # a lost rank raises here, before the weights change
    optimizer.step()
    return loss.item()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(steps):
    dist.init_process_group("arb")
    torch.manual_seed(dist.get_rank())  # each rank has data of its own
    (model, optimizer), step = new_model(), 0
    while step < steps:
        try:
            model, optimizer, step = rebuilt(model, optimizer, step)
            parallel = DistributedDataParallel(model)
            while step < steps:
                loss = train_one_step(parallel, optimizer)
                step += 1
                if step % 100 == 0 or step == steps:
                    say(f"step {step} on {dist.get_world_size()} ranks: loss {loss:.4f}")
        except RuntimeError:
            lost = lost_ranks()
            if not lost or dist.get_rank() in lost:  # another error, or this rank is cut off
                raise
            dist.shrink_group(lost)
            say(f"step {step}: going on without ranks {lost}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
