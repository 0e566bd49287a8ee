"""An MPI program that knows nothing of arb. Each algorithm adds floats in an order of its own.

Its arguments are sizes in bytes. It prints a checksum for each, on every rank count from 3 up.
"""

import json
import sys
import zlib

import numpy as np
from mpi4py import MPI

world, found = MPI.COMM_WORLD, {}
for ranks in range(3, world.size + 1):
    comm = world.Split(world.rank < ranks)
    for size in map(int, sys.argv[1:] if world.rank < ranks else ()):
        data = np.random.default_rng(world.rank).standard_normal(size // 4).astype("f")
        comm.Allreduce(MPI.IN_PLACE, data)
        found[f"{ranks} {size}"] = zlib.crc32(data)
if world.rank == 0:
    print(json.dumps(found))
