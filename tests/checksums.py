"""An MPI program that knows nothing of arb. Each algorithm adds floats in an order of its own.

Its arguments are sizes in bytes. It prints a checksum for each, on every rank count from 3 up.
COLLECTIVE may name another than allreduce.
"""

import json
import os
import sys
import zlib

import numpy as np
from mpi4py import MPI

world, found = MPI.COMM_WORLD, {}
for ranks in range(3, world.size + 1):
    comm = world.Split(world.rank < ranks)
    for size in map(int, sys.argv[1:] if world.rank < ranks else ()):
        data = np.random.default_rng(world.rank).standard_normal(size // 4).astype("f")
        block, collective = len(data) // ranks, os.environ.get("COLLECTIVE")
        if collective == "reduce_scatter":
            comm.Reduce_scatter_block(data[: block * ranks].copy(), data[:block])
        elif collective == "allgather":
            try:
                comm.Allgather(data[:block].copy(), data[: block * ranks])
            except MPI.Exception:
                data = data[:0]
        else:
            comm.Allreduce(MPI.IN_PLACE, data)
        found[f"{ranks} {size}"] = zlib.crc32(data)
if world.rank == 0:
    print(json.dumps(found))
