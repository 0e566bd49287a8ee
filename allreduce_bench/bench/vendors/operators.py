"""This MPI program checks a collective with operators and counts that the benchmark never uses.

`arb tune` runs it before it writes a tuning rule, to see that the rule's algorithm is safe for
other programs. The arguments are the collective, the algorithm's segment size in bytes, and the
rank counts to try. Some calls are made long enough to need several segments.
"""

import functools
import itertools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.collectives import COLLECTIVES, Kind

WRONG = 42  # its exit code, if only the non-commutative operator fails
_LONGEST = 1 << 22  # elements

Words = NDArray[np.uint32]


def compose(first: Words, second: Words) -> Words:
    """Combine two arrays with an operator that is associative but not commutative.

    Each 32-bit word stands for the map x -> a·x + b modulo 2¹⁶, and the maps are composed.
    """
    a, b, c, d = first >> 16, first & 0xFFFF, second >> 16, second & 0xFFFF
    return (a * c) << 16 | (c * b + d) & 0xFFFF


def _words(rank: int, count: int) -> Words:
    """Return a rank's input. Every rank can compute every other rank's input."""
    words = np.random.default_rng(rank).integers(1 << 32, size=count, dtype=np.uint32)
    return words | np.uint32(1 << 16)


def _is_right(mpi: Any, comm: Any, kind: Kind, op: Any, function: Any, segment: int) -> bool:
    """Return whether the MPI collective `kind` gives correct results with the operator `op`.

    `function` is the same operator in numpy, and gives the expected results. Several element counts
    are tried, both in place and out of place.
    """
    right = True
    longest = min(_LONGEST, max(100_003, comm.size * segment // 2 + 1))
    for count, in_place in itertools.product((1, comm.size + 1, 1031, longest), (False, True)):
        length = count * kind.blocks(comm.size)
        inputs = [_words(rank, length) for rank in range(comm.size)]
        own = comm.rank * count  # where this rank's block starts
        result = inputs[comm.rank].copy()
        word = mpi.UINT32_T
        given = inputs[comm.rank] if kind.reduces else inputs[comm.rank][own:][:count]
        source = mpi.IN_PLACE if in_place else [given, word]
        expected = functools.reduce(function, inputs)
        if not kind.in_blocks:
            comm.Allreduce(source, [result, word], op)
        elif kind.reduces:
            comm.Reduce_scatter_block(source, [result if in_place else result[:count], word], op)
            result, expected = result[:count], expected[own:][:count]
        else:
            comm.Allgather(source, [result, word])
            expected = np.concatenate([each[n * count :][:count] for n, each in enumerate(inputs)])
        right &= bool((result == expected).all())
    return right


def main(kind: Kind, segment: int, *counts: int) -> int:
    """Test the collective on each of the rank `counts`, and return the program's exit code.

    The code is 0 if all results are correct, WRONG if only the non-commutative operator `compose`
    gives wrong results, and WRONG + 1 if MPI_BXOR does.
    """
    from mpi4py import MPI

    def composing(first: Any, second: Any, _: Any) -> None:
        into = np.frombuffer(second, np.uint32)
        into[:] = compose(np.frombuffer(first, np.uint32), into)

    world = MPI.COMM_WORLD
    op = MPI.Op.Create(composing, commute=False)
    code = 0
    for count in counts:
        comm = world.Split(world.rank < count)
        if world.rank < count:
            if not _is_right(MPI, comm, kind, op, compose, segment):
                code = max(code, WRONG)
            if not _is_right(MPI, comm, kind, MPI.BXOR, np.bitwise_xor, segment):
                code = WRONG + 1
    return max(world.allgather(code))


if __name__ == "__main__":
    sys.exit(main(COLLECTIVES[sys.argv[1]], *map(int, sys.argv[2:])))
