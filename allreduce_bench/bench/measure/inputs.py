"""Test data. Any rank can generate any block of any rank's input, so no rank stores another's.

There are three patterns. "exact" holds whole numbers whose every partial result fits the type, so
that any order of reduction gives the same bits. "random" exercises rounding. "overflow" holds
integers from the type's whole range, whose sums wrap around.

Every pattern starts from one pseudo-random word for each element, `(column ^ a) * b`. `column`
comes from a fixed table with an entry for each position in a block. The keys `a` and `b` are a hash
of the seed, the rank and the block's number.
"""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.measure.arrays import Array, Arrays, scramble
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.runtime.buffers import Buffer

BLOCK = 1 << 16  # elements

# Significant bits, and the smallest step, of the floating-point types.
PRECISION = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}
TINY = {"float64": 2.0**-1022, "float32": 2.0**-126, "float16": 2.0**-14, "bfloat16": 2.0**-126}
_WHOLE = {"int8": 127, "uint8": 255, "int32": 2**31 - 1, "int64": 2**53}
_WHOLE |= {name: 2**bits for name, bits in PRECISION.items()}


PATTERNS = ("exact", "random")
OVERFLOW = "overflow"


def patterns(dtype: str) -> tuple[str, ...]:
    """Return the names of the input patterns on which `dtype` is validated."""
    return PATTERNS if dtype in PRECISION else PATTERNS[:1]


def tries_overflow(dtype: str, op: str) -> bool:
    """Return whether `dtype` and `op` are also validated on inputs whose sum overflows.

    This is done for 8-bit sums, which vector instructions may saturate instead of wrapping around.
    """
    return op == "sum" and dtype in ("int8", "uint8")


@dataclass(frozen=True)
class Inputs:
    """A description from which any rank can generate the input of any rank."""

    pattern: str
    dtype: str
    op: str
    count: int
    ranks: int  # before any fault, so that a rank's input does not change when others die
    seed: int
    part: int = 0  # which block of the collective's vector this is

    @property
    def blocks(self) -> range:
        return range(-(-self.count // BLOCK))

    def in_batch(self, index: int) -> "Inputs":
        """Return the inputs of call `index` of a batch, which differ from every other call's."""
        return replace(self, pattern="exact", seed=self.seed + 1 + index)

    def fill(self, buffer: Buffer, rank: int) -> None:
        data = Data(self, buffer)
        for chunk in data.chunks(self.blocks):
            data.encode(data.values(rank, chunk), data.stored(chunk))


@functools.cache
def _columns(bits: int) -> NDArray[np.signedinteger]:
    """Return the fixed table of one pseudo-random word for each position in a block.

    The words have `bits` bits. They are even, and all different.
    """
    return scramble(np.arange(0, 2 * BLOCK, 2, dtype=f"int{bits}"))


class Data:
    """Generates inputs on the device that holds `buffer`.

    Data is made one chunk at a time. A chunk is a range of blocks, and its array has one row for
    each block.
    """

    def __init__(self, inputs: Inputs, buffer: Buffer) -> None:
        self.inputs, self.arrays = inputs, Arrays.of(buffer)
        self._bits = 64 if ITEMSIZE[inputs.dtype] == 8 else 32
        self._word, self._real = f"int{self._bits}", f"float{self._bits}"
        self.kind = self._real if inputs.pattern == "random" else self._word  # of the values
        self._columns = self.arrays.put(_columns(self._bits)[: inputs.count])
        self._cycle: Array = None
        # numpy lacks bfloat16, which is the upper half of a float32.
        self.storage = "int16" if inputs.dtype == "bfloat16" else inputs.dtype

    def chunks(self, blocks: range) -> Iterator[range]:
        """Split `blocks` into chunks. A short last block is a chunk of its own."""
        has_short_block = self.inputs.count // BLOCK in blocks
        whole = len(blocks) - 1 if has_short_block else len(blocks)
        rows = self.arrays.chunk // BLOCK
        for first in range(0, whole, rows):
            yield blocks[first : min(first + rows, whole)]
        if blocks[whole:]:
            yield blocks[whole:]

    def stored(self, chunk: range) -> Array:
        """Return a view of the part of the buffer that holds `chunk`."""
        size, width = ITEMSIZE[self.inputs.dtype], self._width(chunk)
        span = self.arrays.bytes[chunk[0] * BLOCK * size : (chunk[-1] * BLOCK + width) * size]
        return self.arrays.view(span, self.storage).reshape(-1, width)[:: chunk.step]

    def encode(self, values: Array, into: Array) -> None:
        """Store `values` in the buffer's element type, which must hold them exactly."""
        if self.inputs.dtype == "bfloat16":
            values = self.arrays.view(self.arrays.converted(values, "float32", "upper"), "int32")
            values >>= 16
        into[...] = values

    def decode(self, stored: Array, name: str) -> Array:
        """Return `stored` as float64, in the temporary array called `name`."""
        if self.inputs.dtype == "bfloat16":
            stored = self.arrays.converted(stored, "int32", "upper")
            stored <<= 16
            stored = self.arrays.view(stored, "float32")
        return self.arrays.converted(stored, "float64", name)

    def values(self, rank: int, chunk: range) -> Array:
        """Return a chunk of the input of `rank`, as integers or floats of 32 or 64 bits.

        The array is valid until the next call of this method.
        """
        words = self._words(rank, chunk)
        if self.inputs.pattern == "random":
            return self._random(words)
        return self._whole(words, rank, chunk)

    def _width(self, chunk: range) -> int:
        return min(BLOCK, self.inputs.count - chunk[0] * BLOCK)

    def _words(self, rank: int, chunk: range) -> Array:
        """Return one pseudo-random word for each element of `chunk` in the input of `rank`.

        The words are odd, and so never zero. Their high bits are the most random.
        """
        arrays, width, size = self.arrays, self._width(chunk), self._bits // 8
        first = self.inputs.part << 32
        names = [b"%d %d %d" % (self.inputs.seed, rank, first + block) for block in chunk]
        hashes = b"".join([hashlib.blake2s(name, digest_size=2 * size).digest() for name in names])
        keys = arrays.put(np.frombuffer(hashes, f"<i{size}").reshape(-1, 2) | 1)
        words = arrays.temporary("words", self._word, (len(chunk), width))
        arrays.xp.bitwise_xor(self._columns[:width], keys[:, :1], out=words)
        words *= keys[:, 1:]
        return words

    def _random(self, words: Array) -> Array:
        """Turn `words` into floats that are uniform between -1 and 1, or near ±1 for `prod`."""
        arrays, inputs = self.arrays, self.inputs
        if inputs.dtype == "float16":  # which has nothing finer than 2^-24
            words &= -1 << 7
        values = arrays.converted(words, self._real, "values")
        if inputs.op == "prod":  # near ±1, so that the product neither overflows nor vanishes
            values *= 2.0 ** (1 - self._bits) / inputs.ranks
            words >>= self._bits - 1
            words |= 1
            values += arrays.converted(words, self._real, "signs")
        else:
            values *= 2.0 ** (1 - self._bits)
        if spare := PRECISION[self._real] - PRECISION[inputs.dtype]:
            bits = arrays.view(values, self._word)
            bits &= -1 << spare
        return values

    def _whole(self, words: Array, rank: int, chunk: range) -> Array:
        """Turn `words` into whole numbers, small enough that their reduction fits the type.

        A value is normally not the operator's identity (0 for a sum), so that validation notices a
        missing contribution. But if the type is too narrow for the values of all ranks, only some
        ranks contribute to each element, and the others hold the identity. The overflow pattern has
        no limit on its sums.
        """
        xp, inputs = self.arrays.xp, self.inputs
        top, room = _WHOLE[inputs.dtype], inputs.ranks
        if inputs.op == "prod":  # at most four factors of 2 or 3 meet
            top, room = 2, 4
        elif inputs.op in ("sum", "avg") and inputs.pattern != OVERFLOW:
            top, room = max(1, top // inputs.ranks), top
        signs = words >> (self._bits - 1)
        # From -top to top - 1; then those from 0 up, whose words were negative, rise by one.
        step, excess = divmod(2 ** (self._bits - 1), top)
        words //= -step
        if excess:
            xp.clip(words, -top, top - 1, out=words)
        words -= signs
        if (turns := -(-inputs.ranks // room)) > 1:
            words *= self._turn(rank, chunk, turns)
        if inputs.op == "prod":
            signs |= 1
            words -= signs
        return xp.abs(words, out=words) if inputs.dtype == "uint8" else words

    def _turn(self, rank: int, chunk: range, turns: int) -> Array:
        """Return a mask that is true where position plus `rank` is a multiple of `turns`."""
        phases = np.array([[-(block * BLOCK + rank) % turns] for block in chunk], np.int32)
        if self._cycle is None:
            positions = self.arrays.positions(len(self._columns))
            self._cycle = self.arrays.converted(positions % turns, "int32", "cycle")
        return self._cycle[: self._width(chunk)] == self.arrays.put(phases)
