"""Test data. Any rank can regenerate any block of any rank's input, so none is ever stored.

There are two patterns. "exact" holds whole numbers whose every partial result fits the type, so
that any order of reduction gives the same bits. "random" exercises rounding.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.runtime.buffers import Buffer

BLOCK = 1 << 15  # elements

# Significant bits, and the smallest step, of the floating-point types.
PRECISION = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}
TINY = {"float64": 2.0**-1022, "float32": 2.0**-126, "float16": 2.0**-14, "bfloat16": 2.0**-126}
_WHOLE = {"int8": 127, "uint8": 255, "int32": 2**31 - 1, "int64": 2**53}
_WHOLE |= {name: 2**bits for name, bits in PRECISION.items()}


def patterns(dtype: str) -> tuple[str, ...]:
    return ("exact", "random") if dtype in PRECISION else ("exact",)


def encode(values: NDArray[Any], dtype: str) -> NDArray[np.uint8]:
    if dtype == "bfloat16":  # which numpy lacks: the upper half of a float32
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(dtype).view(np.uint8)


def decode(raw: NDArray[np.uint8], dtype: str) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        if dtype == "bfloat16":
            return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return raw.view(dtype).astype(np.float64)


@dataclass(frozen=True)
class Inputs:
    pattern: str
    dtype: str
    op: str
    count: int
    ranks: int  # at the start: a rank's input does not change when others die
    seed: int

    @property
    def blocks(self) -> range:
        return range(-(-self.count // BLOCK))

    def span(self, block: int) -> tuple[int, int]:
        """The block's bytes."""
        itemsize = ITEMSIZE[self.dtype]
        return block * BLOCK * itemsize, min(self.count, (block + 1) * BLOCK) * itemsize

    def fill(self, buffer: Buffer, rank: int) -> None:
        for block in self.blocks:
            buffer.write(self.span(block)[0], self.block(rank, block))

    def block(self, rank: int, block: int) -> NDArray[np.uint8]:
        length = min(BLOCK, self.count - block * BLOCK)
        generator = np.random.Generator(np.random.SFC64([self.seed, rank, block]))
        uniform = generator.random(length)
        if self.pattern == "exact":
            return encode(self._whole(uniform, block * BLOCK + rank), self.dtype)
        signed = 2 * uniform - 1
        if self.op == "prod":  # near ±1, so that the product neither overflows nor vanishes
            signed = np.sign(signed) + signed / self.ranks
        return encode(signed, self.dtype)

    def _whole(self, uniform: NDArray[np.float64], phase: int) -> NDArray[np.float64]:
        """Never the identity, except where the type is too narrow: then ranks take turns."""
        limit = _WHOLE[self.dtype]
        if self.op == "prod":  # at most four factors of 2 or 3 meet
            values = np.floor(2 + 4 * uniform % 2)
            room, identity = 4, 1
        else:
            top = max(1, limit // self.ranks) if self.op in ("sum", "avg") else limit
            values = np.floor(uniform * top) + 1
            room, identity = limit if self.op in ("sum", "avg") else self.ranks, 0
        if (turns := -(-self.ranks // room)) > 1:
            values[(np.arange(len(values)) + phase) % turns != 0] = identity
        if self.dtype != "uint8":
            values *= 1 - 2 * ((uniform * 4096).astype(np.int16) & 1)
        return values
