"""Stand-ins for partial sums, which tell what went into a sum and in what order.

Two sums are equal bit for bit if they are the same tree of additions, up to swapping the two
sides of an addition. Both kinds of value here are equal in just that case.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.steps import Ints


def members(bits: int) -> list[int]:
    """The nodes in a set that is held as bits."""
    return [node for node, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]


class Addable(Protocol):
    inputs: NDArray  # what each node starts with; a helper's is rubbish

    def add(self, a: NDArray, b: NDArray) -> NDArray: ...


class Values(Addable, Protocol):
    def are_complete(self, sums: NDArray) -> NDArray[np.bool_]:
        """Whether each holds every rank's input once, and nothing else."""
        ...


class Expressions:
    """Exact values: each distinct tree of additions gets a number."""

    def __init__(self, nodes: int, ranks: Ints, once: bool = True) -> None:
        """Unless `once`, an input may be counted twice, as min and max allow."""
        self.inputs: NDArray = np.arange(nodes)
        self._counting = once
        self.wanted = sum(1 << rank for rank in ranks.tolist())
        self._numbers: dict[int, int] = {}
        self._pairs: list[int] = []  # of the trees after the inputs
        # For each tree, the nodes whose inputs it holds at least once and at least twice, as bits.
        self._once = [1 << node for node in range(nodes)]
        self._twice = [0] * nodes

    def add(self, a: NDArray, b: NDArray) -> NDArray:
        pairs = (np.minimum(a, b) << 32 | np.maximum(a, b)).tolist()
        return np.array([self._numbers.get(pair) or self._new(pair) for pair in pairs], np.int64)

    def _new(self, pair: int) -> int:
        a, b = divmod(pair, 1 << 32)
        self._numbers[pair] = len(self._once)
        self._pairs.append(pair)
        again = self._once[a] & self._once[b] if self._counting else 0
        self._twice.append(self._twice[a] | self._twice[b] | again)
        self._once.append(self._once[a] | self._once[b])
        return self._numbers[pair]

    def are_complete(self, sums: NDArray) -> NDArray[np.bool_]:
        good = [n for n in np.unique(sums) if self._once[n] == self.wanted and not self._twice[n]]
        return np.isin(sums, good)

    def contents(self, tree: int) -> tuple[int, int]:
        """The nodes whose inputs a sum holds at least once and at least twice, as bits."""
        return self._once[tree], self._twice[tree]

    def sides(self, tree: int) -> tuple[int, ...]:
        """The two trees that were added; none for an input."""
        index = tree - len(self.inputs)
        return divmod(self._pairs[index], 1 << 32) if index >= 0 else ()

    def subtrees(self, tree: int) -> set[int]:
        found, waiting = set[int](), [tree]
        while waiting:
            if (each := waiting.pop()) not in found:
                found.add(each)
                waiting += self.sides(each)
        return found


class Fingerprints:
    """One word per value: a sum of random inputs in the low half, a hash of the tree in the high.

    A wrong value passes with a chance of about 2⁻³².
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
