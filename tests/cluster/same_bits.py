"""Prints whether `rmult` with a radix gives the very bits that MPI's own allreduce does."""

import sys

import numpy as np
from mpi4py import MPI

from allreduce_bench import Allreduce

world = MPI.COMM_WORLD
theirs = np.random.default_rng(world.rank).standard_normal(1000).astype("f")
with Allreduce(world, f"rmult:radix={sys.argv[1]}", transport="p2p") as allreduce:
    ours = allreduce(theirs.copy())
world.Allreduce(MPI.IN_PLACE, theirs)
if not any(world.allgather(not np.array_equal(ours, theirs))) and world.rank == 0:
    print("same")
