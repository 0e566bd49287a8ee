"""Symbolic values stand for partial sums, and tell which inputs were added in which order.

Two floating-point sums are sure to be equal bit for bit if they are the same tree of additions, up
to swapping the two sides of an addition. Expressions are equal in exactly that case. So are
Fingerprints, except for a rare collision.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.steps import Ints


def members(bits: int) -> list[int]:
    """Return the nodes in a bit mask, in ascending order."""
    return [node for node, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]


class Addable(Protocol):
    """This is what running a schedule symbolically needs: the nodes' inputs, and an addition."""

    inputs: NDArray  # what each node starts with; a helper's value must never reach a result

    def add(self, a: NDArray, b: NDArray) -> NDArray: ...


class Values(Addable, Protocol):
    """This is what the checker needs: symbolic values that can also tell if a sum is complete."""

    def are_complete(self, sums: NDArray) -> NDArray[np.bool_]:
        """Return whether each sum holds every live rank's input once, and nothing else."""
        ...


class Expressions:
    """Expressions are exact symbolic values: each distinct tree of additions gets a number.

    Node i's input has the number i.
    """

    def __init__(self, nodes: int, ranks: Ints, once: bool = True) -> None:
        """If `once` is false, an input may be counted twice, as min and max allow."""
        self.inputs: NDArray = np.arange(nodes)
        self.counts_once = once
        self.wanted = sum(1 << rank for rank in ranks.tolist())
        self._numbers: dict[int, int] = {}
        self._pairs: list[int] = []  # the two sides of each tree that is not an input
        # For each tree, the nodes whose inputs it holds at least once and at least twice, as bits.
        self._once = [1 << node for node in range(nodes)]
        self._twice = [0] * nodes

    def add(self, a: NDArray, b: NDArray) -> NDArray:
        pairs = (np.minimum(a, b) << 32 | np.maximum(a, b)).tolist()
        return np.array([self._numbers.get(pair) or self._new(pair) for pair in pairs], np.int64)

    def _new(self, pair: int) -> int:
        """Give a new tree of additions a number, and return that number.

        `pair` packs the numbers of the tree's two operands into 64 bits.
        """
        a, b = divmod(pair, 1 << 32)
        self._numbers[pair] = len(self._once)
        self._pairs.append(pair)
        again = self._once[a] & self._once[b] if self.counts_once else 0
        self._twice.append(self._twice[a] | self._twice[b] | again)
        self._once.append(self._once[a] | self._once[b])
        return self._numbers[pair]

    def are_complete(self, sums: NDArray) -> NDArray[np.bool_]:
        good = [n for n in np.unique(sums) if self._once[n] == self.wanted and not self._twice[n]]
        return np.isin(sums, good)

    def contents(self, tree: int) -> tuple[int, int]:
        """Return bit masks of the inputs that a sum holds at least once and at least twice."""
        return self._once[tree], self._twice[tree]

    def sides(self, tree: int) -> tuple[int, ...]:
        """Return the two trees that were added to give `tree`, or () if it is an input."""
        index = tree - len(self.inputs)
        return divmod(self._pairs[index], 1 << 32) if index >= 0 else ()

    def subtrees(self, tree: int) -> set[int]:
        """Return `tree` and all the partial sums and inputs that it was built from."""
        found, waiting = set[int](), [tree]
        while waiting:
            if (each := waiting.pop()) not in found:
                found.add(each)
                waiting += self.sides(each)
        return found


class Fingerprints:
    """Fingerprints are 64-bit hashes of sums, for schedules that are too large for Expressions.

    Each node's input is a random number. The low 32 bits of a value are the sum of its inputs, and
    the high 32 bits are a hash of the order of additions. A wrong sum passes as correct with a
    chance of about 2⁻³².
    """

    _LOW = np.uint64(0xFFFFFFFF)
    _MIXER = np.uint64(0x9E3779B97F4A7C15)

    def __init__(self, nodes: int, ranks: Ints, seed: int) -> None:
        self.inputs: NDArray = np.random.default_rng(seed).integers(1 << 64, size=nodes, dtype="u8")
        self._wanted = self.inputs[ranks].sum() & self._LOW

    def add(self, a: NDArray, b: NDArray) -> NDArray:
        total = a + b
        tree = total >> np.uint64(29)
        tree ^= total
        tree *= self._MIXER
        tree &= ~self._LOW
        total &= self._LOW
        total |= tree
        return total

    def are_complete(self, sums: NDArray) -> NDArray[np.bool_]:
        return sums & self._LOW == self._wanted
