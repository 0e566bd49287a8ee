"""Train a mixture of experts, with one expert on each rank. The splits change at every step."""

import hashlib

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single

WIDTH, STEPS = 16, 12


def exchange(rows, sent, received, group):
    return all_to_all_single(rows.new_empty(sum(received), WIDTH), rows, received, sent, group)


def train(group):
    """Return a hash of this rank's losses and weights."""
    group = group or dist.group.WORLD
    rank, ranks = group.rank(), group.size()
    torch.manual_seed(rank)
    router, expert = torch.randn(WIDTH, ranks), torch.nn.Linear(WIDTH, WIDTH)
    dist.broadcast(router, ranks - 1, group)
    optimizer, digest = torch.optim.SGD(expert.parameters(), lr=0.01), hashlib.sha256()
    for step in range(STEPS):
        tokens = torch.randn((step + rank) % 4 * 3 ** (step % 8), WIDTH, requires_grad=True)
        chosen = (tokens @ router).argmax(1)
        sent, received = chosen.bincount(minlength=ranks), torch.empty(ranks, dtype=torch.int64)
        dist.all_to_all_single(received, sent, group=group)
        sent, received = sent.tolist(), received.tolist()
        arrived = exchange(tokens[chosen.argsort(stable=True)], sent, received, group)
        loss = exchange(expert(arrived).tanh(), received, sent, group).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        worst = loss.detach().clone()
        dist.reduce(worst, 0, dist.ReduceOp.MAX, group)
        for tensor in (worst if rank == 0 else loss, tokens.grad, expert.weight):
            digest.update(tensor.detach().numpy().tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()}: {train(None)}\n", end="")
    dist.destroy_process_group()
