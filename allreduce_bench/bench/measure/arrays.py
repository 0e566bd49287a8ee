"""Array arithmetic on the device that holds a buffer: numpy on the host, torch on a GPU.

Validation is written once, with the operators and functions that numpy and torch spell alike. This
file holds the few operations that they spell differently.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.runtime.buffers import Buffer

Array = Any  # numpy's or torch's
_ODD = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x369DEA0F31A53F85)


def scramble(words: Array) -> Array:
    """Mix the bits of 32-bit or 64-bit integers in place, and return the array.

    Different integers stay different, and even integers stay even.
    """
    half = 4 * words.itemsize
    for odd in _ODD:
        words ^= (words >> half) & (2**half - 2)
        words *= odd % 2 ** (2 * half - 1)
    return words


class Arrays:
    """Array operations for a buffer in host memory.

    Temporary arrays are reused from chunk to chunk, so that they stay in the CPU's cache.
    """

    xp: Any = np
    chunk = 1 << 16  # elements that are worked on at once

    def __init__(self, buffer: Buffer) -> None:
        self.bytes: Array = buffer.data
        self._temporaries: dict[tuple[str, str], Array] = {}

    @staticmethod
    def of(buffer: Buffer) -> "Arrays":
        return Tensors(buffer) if buffer.device == "cuda" else Arrays(buffer)

    def temporary(self, name: str, dtype: str, shape: tuple[int, ...]) -> Array:
        """Return a scratch array. The next request with this `name` and `dtype` may reuse it."""
        found = self._temporaries.get((name, dtype))
        if found is None or found.shape != shape:
            found = self._temporaries[name, dtype] = self._empty(dtype, shape)
        return found

    def converted(self, values: Array, dtype: str, name: str) -> Array:
        """Return a copy of `values` as `dtype`, stored in the temporary array called `name`."""
        result = self.temporary(name, dtype, values.shape)
        result[...] = values
        return result

    def view(self, values: Array, dtype: str) -> Array:
        return values.view(getattr(self.xp, dtype))

    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Array:
        return np.empty(shape, dtype)

    def positions(self, count: int) -> Array:
        return np.arange(count)

    def put(self, values: NDArray[Any]) -> Array:
        """Return a small numpy array as an array on the buffer's device."""
        return values

    def get(self, scalars: Sequence[Array]) -> list[Any]:
        """Return `scalars` as Python numbers. On a GPU, this waits for the queued work to end."""
        return np.array(scalars).tolist()

    def hash(self, parts: Sequence[Array]) -> int:
        """Return a hash of the bytes of `parts`. The host and a GPU give different hashes."""
        value = 0
        for part in parts:
            value = zlib.crc32(part, value)
        return value


class Tensors(Arrays):
    """Array operations for a buffer on a GPU.

    Chunks are large, so that a kernel runs for longer than its launch takes.
    """

    chunk = 1 << 22

    def __init__(self, buffer: Buffer) -> None:
        import torch

        super().__init__(buffer)
        self.xp, self.bytes = torch, buffer.raw

    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Array:
        return self.bytes.new_empty(shape, dtype=getattr(self.xp, dtype))

    def positions(self, count: int) -> Array:
        return self.xp.arange(count, device=self.bytes.device)

    def put(self, values: NDArray[Any]) -> Array:
        return self.xp.tensor(values).to(self.bytes.device, non_blocking=True)

    def get(self, scalars: Sequence[Array]) -> list[Any]:
        return self.xp.stack(list(scalars)).tolist() if scalars else []

    def hash(self, parts: Sequence[Array]) -> int:
        """Return a hash of the bytes of `parts`: the sum of all words, each mixed with its index.

        The host's CRC is serial, and so does not suit a GPU.
        """
        padding = self.bytes.new_zeros(8 - sum(map(len, parts)) % 8)
        words = self.view(self.xp.cat([*parts, padding]), "int64")
        words += self.positions(len(words)) * _ODD[0]
        return self.get([scramble(words).sum()])[0]
