"""An MPI program that calls allreduce as the benchmark never does, and checks the results.

Its arguments are a segment size in bytes, which some calls must exceed, and the rank counts to try.
"""

import functools
import itertools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

WRONG = 42  # its exit code, if only the non-commutative operator fails
_LONGEST = 1 << 22  # elements

Words = NDArray[np.uint32]


def compose(first: Words, second: Words) -> Words:
    """A word is the map x -> a·x + b modulo 2¹⁶. Composing is associative, and does not commute."""
    a, b, c, d = first >> 16, first & 0xFFFF, second >> 16, second & 0xFFFF
    return (a * c) << 16 | (c * b + d) & 0xFFFF


def _words(rank: int, count: int) -> Words:
    words = np.random.default_rng(rank).integers(1 << 32, size=count, dtype=np.uint32)
    return words | np.uint32(1 << 16)


def _is_right(mpi: Any, comm: Any, op: Any, function: Any, segment: int) -> bool:
    right, longest = True, min(_LONGEST, max(100_003, comm.size * segment // 2 + 1))
    for count, in_place in itertools.product((1, comm.size + 1, 1031, longest), (False, True)):
        result = _words(comm.rank, count)
        source = mpi.IN_PLACE if in_place else [result.copy(), mpi.UINT32_T]
        comm.Allreduce(source, [result, mpi.UINT32_T], op)
        expected = functools.reduce(function, (_words(rank, count) for rank in range(comm.size)))
        right &= bool((result == expected).all())
    return right


def main(segment: int, *counts: int) -> int:
    from mpi4py import MPI

    def composing(first: Any, second: Any, _: Any) -> None:
        into = np.frombuffer(second, np.uint32)
        into[:] = compose(np.frombuffer(first, np.uint32), into)

    world, op, code = MPI.COMM_WORLD, MPI.Op.Create(composing, commute=False), 0
    for count in counts:
        comm = world.Split(world.rank < count)
        if world.rank < count:
            code = max(code, WRONG * (not _is_right(MPI, comm, op, compose, segment)))
            code = max(
                code, (WRONG + 1) * (not _is_right(MPI, comm, MPI.BXOR, np.bitwise_xor, segment))
            )
    return max(world.allgather(code))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
