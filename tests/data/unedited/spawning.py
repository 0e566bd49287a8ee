"""This starts its own two ranks, which name Gloo and exit without destroying their groups."""

import os

import torch.multiprocessing as mp
from gloo import main


def run(rank):
    main("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)


if __name__ == "__main__":
    mp.spawn(run, nprocs=2)
